defmodule GpuMat.Memory.View do
  @moduledoc false
  # Slices, permutes, reshapes and bitcasts. A view only changes the layout fields of the struct, so
  # nothing here calls the NIF or touches memory.

  alias GpuMat.Args.{Layout, Options, Type}
  alias GpuMat.Native.Mat

  @spec slice(GpuMat.t(), term()) :: GpuMat.t()
  def slice(mat, indices) do
    axes = axes!(mat)

    unless is_list(indices) and not List.improper?(indices) and length(indices) <= length(axes),
      do: Options.malformed!("a list of at most #{length(axes)} ranges or indices", indices)

    {cut, whole} = Enum.split(axes, length(indices))
    {kept, skips} = cut |> Enum.zip_with(indices, &cut!/2) |> Enum.unzip()
    view = with_axes(mat, Enum.concat(kept) ++ whole)
    # An empty view has no first element, and its would-be position may be out of bounds.
    if Tuple.product(view.shape) == 0,
      do: view,
      else: %{view | offset: mat.offset + Enum.sum(skips)}
  end

  defp cut!({size, stride}, index) when is_integer(index) and index >= -size and index < size,
    do: {[], from_end(index, size) * stride}

  defp cut!({size, stride}, first..last//step = range) when step > 0 do
    {first, last} = {from_end(first, size), from_end(last, size)}
    count = Range.size(first..last//step)

    if first in 0..size and last >= -1 and first + (count - 1) * step < size,
      do: {[{count, if(count > 1, do: stride * step, else: stride)}], first * stride},
      else: Options.malformed!("a range within an axis of size #{size}", range)
  end

  defp cut!({size, _stride}, other) do
    Options.malformed!(
      "an index within an axis of size #{size}, or a range with a positive step such as 1..-1//1",
      other
    )
  end

  defp from_end(index, size), do: if(index < 0, do: index + size, else: index)

  @spec permute(GpuMat.t(), term()) :: GpuMat.t()
  def permute(mat, order) do
    axes = axes!(mat)
    rank = length(axes)

    with true <- is_list(order) and not List.improper?(order) and Enum.all?(order, &is_integer/1),
         positions = Enum.map(order, &from_end(&1, rank)),
         true <- Enum.sort(positions) == Enum.to_list(0..(rank - 1)//1) do
      with_axes(mat, Enum.map(positions, &Enum.at(axes, &1)))
    else
      false -> Options.malformed!("a list with each of the #{rank} axes once", order)
    end
  end

  @spec reshape(GpuMat.t(), term()) :: GpuMat.t()
  def reshape(mat, shape) do
    axes = axes!(mat)
    shape = shape |> infer(Tuple.product(mat.shape)) |> Layout.shape!()

    cond do
      Tuple.product(shape) != Tuple.product(mat.shape) ->
        Options.malformed!(
          "a shape with the #{Tuple.product(mat.shape)} elements of #{inspect(mat.shape)}",
          shape
        )

      contiguous?(mat) ->
        %{mat | shape: shape, strides: mat.type |> Layout.arrange!(shape) |> elem(0)}

      true ->
        runs = axes |> Enum.reject(&match?({1, _}, &1)) |> Enum.reduce([], &merge/2)
        sizes = shape |> Tuple.to_list() |> Enum.reverse()

        with_axes(
          mat,
          regroup(sizes, runs, []) || impossible!(mat, "reshaped to #{inspect(shape)}")
        )
    end
  end

  defp infer(shape, count) do
    with true <- is_tuple(shape),
         {before, [:auto | rest]} <- shape |> Tuple.to_list() |> Enum.split_while(&(&1 != :auto)),
         known when known > 0 <-
           (before ++ rest) |> List.to_tuple() |> Layout.shape!() |> Tuple.product() do
      put_elem(shape, length(before), div(count, known))
    else
      _ -> shape
    end
  end

  # Joins an axis to the one outside it if there is no gap between them. The result is a list of
  # *runs*, stretches of evenly spaced elements, with the innermost first.
  defp merge({size, stride}, [{outer, outer_stride} | runs]) when outer_stride == size * stride,
    do: [{outer * size, stride} | runs]

  defp merge(axis, runs), do: [axis | runs]

  # Cuts the runs into the new axes, innermost first. An axis cannot span two runs.
  defp regroup([], _runs, axes), do: axes

  defp regroup([size | _] = sizes, [{1, _} | runs], axes) when size > 1,
    do: regroup(sizes, runs, axes)

  defp regroup([size | sizes], [{left, stride} | runs], axes) when rem(left, size) == 0,
    do: regroup(sizes, [{div(left, size), stride * size} | runs], [{size, stride} | axes])

  defp regroup(_sizes, _runs, _axes), do: nil

  @spec bitcast(GpuMat.t(), term()) :: GpuMat.t()
  def bitcast(mat, type) do
    {axes, type} = {axes!(mat), Type.normalize!(type)}
    {old, new} = {Type.size(mat.type), Type.size(type)}

    case Enum.split(axes, -1) do
      _ when old == new ->
        %{mat | type: type}

      {outer, [{size, stride}]} when (stride == old or size <= 1) and rem(size * old, new) == 0 ->
        starts = [mat.offset | for({size, stride} <- outer, size > 1, do: stride)]

        if Enum.any?(starts, &(rem(&1, new) != 0)),
          do: impossible!(mat, "aligned for #{inspect(type)}")

        with_axes(%{mat | type: type}, outer ++ [{div(size * old, new), new}])

      _ ->
        raise ArgumentError,
              "cannot bitcast #{inspect(mat)} to #{inspect(type)}: " <>
                "the last axis must be dense and hold a multiple of #{new} bytes"
    end
  end

  @spec contiguous?(GpuMat.t()) :: boolean()
  def contiguous?(mat) do
    axes!(mat)
    Layout.contiguous?(mat.type, mat.shape, mat.strides)
  end

  @spec impossible!(GpuMat.t(), String.t()) :: no_return()
  defp impossible!(mat, what) do
    raise ArgumentError, "#{inspect(mat)} cannot be #{what} without a copy: clone it first"
  end

  defp axes!(mat) do
    %{shape: shape, strides: strides} = Mat.well_formed!(mat)
    Enum.zip(Tuple.to_list(shape), Tuple.to_list(strides))
  end

  defp with_axes(mat, axes) do
    {shape, strides} = Enum.unzip(axes)
    %{mat | shape: List.to_tuple(shape), strides: List.to_tuple(strides)}
  end
end
