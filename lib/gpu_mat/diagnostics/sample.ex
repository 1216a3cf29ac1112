defmodule GpuMat.Diagnostics.Sample do
  @moduledoc false
  # Downloads a bounded number of a mat's values, however large the mat is: for `GpuMat.preview/2`,
  # and to choose the black and white levels of a PNG.

  alias GpuMat.Preview
  alias GpuMat.Args.{Options, Type}
  alias GpuMat.Memory.{Lists, View}
  alias GpuMat.Native.Mat
  alias GpuMat.Runtime.Result

  @max_limit 10_000
  @range_side 128

  @spec preview(term(), keyword()) :: Result.t(Preview.t())
  def preview(mat, opts) do
    Options.check!(opts, [:limit, :edge, :stream])
    limit = Options.get!(opts, :limit, 200, {:range, 1..@max_limit})
    edge = Options.get!(opts, :edge, 3, {:range, 1..@max_limit})
    %{type: type, shape: shape} = Mat.well_formed!(mat)
    counts = counts(Tuple.to_list(shape), edge, limit)

    with {:ok, device} <- Mat.device(mat) do
      values = read(mat, counts, Keyword.take(opts, [:stream]))
      {:ok, %Preview{type: type, shape: shape, device: device, values: values}}
    end
  rescue
    error in GpuMat.Error -> {:error, error}
  end

  # How many indices of each axis to show. The inner axes get their share of `limit` first. An axis
  # of size 0 counts as 1, since its empty list is printed too.
  defp counts(sizes, edge, limit) do
    if Enum.reduce(sizes, 1, &(max(&1, 1) * &2)) <= limit do
      sizes
    else
      sizes
      |> List.foldr({[], limit}, fn size, {counts, room} ->
        count = Enum.min([size, 2 * edge, room])
        {[count | counts], div(room, max(count, 1))}
      end)
      |> elem(0)
    end
  end

  defp read(mat, [], stream), do: hd(elements(mat, stream))

  defp read(mat, [count | inner], stream) do
    size = elem(mat.shape, 0)

    part = fn
      range when inner == [] -> elements(View.slice(mat, [range]), stream)
      range -> for index <- range, do: read(View.slice(mat, [index]), inner, stream)
    end

    if count == size,
      do: part.(0..(size - 1)//1),
      else: part.(0..div(count - 1, 2)) ++ [:... | part.((size - div(count, 2))..(size - 1)//1)]
  end

  defp elements(mat, stream) do
    values = List.flatten([Result.unwrap!(Lists.to_list(mat, stream))])
    for value <- values, do: shorten(value, mat.type)
  end

  # The float with the fewest digits that still encodes to the same element. For 8 bits that would
  # be far from the exact value, which is short enough.
  defp shorten({real, imaginary}, {:c, 64}),
    do: {shorten(real, {:f, 32}), shorten(imaginary, {:f, 32})}

  defp shorten(value, {_, width} = type) when is_float(value) and width in [16, 32] do
    bits = Type.encode!(value, type)
    rounded = &elem(Float.parse(:erlang.float_to_binary(value, scientific: &1)), 0)
    0..8 |> Stream.map(rounded) |> Enum.find(&(Type.encode!(&1, type) == bits))
  end

  defp shorten(value, _type), do: value

  @doc "The least and greatest finite value on a grid over a picture. Nil if there is none."
  @spec range(GpuMat.t(), keyword()) :: Result.t({number(), number()} | nil)
  def range(%{shape: {height, width, _}} = picture, stream) do
    grid = for side <- [height, width], do: 0..-1//(div(side - 1, @range_side) + 1)

    with {:ok, rows} <- Lists.to_list(View.slice(picture, grid), stream) do
      finite = rows |> List.flatten() |> Enum.filter(&is_number/1)
      {:ok, Enum.min_max(finite, fn -> nil end)}
    end
  end
end
