defmodule GpuMat.Args.Layout do
  @moduledoc false
  # Checks shapes and strides, and computes the strides of a dense or pitched array. This is
  # arithmetic only: the NIF checks every layout against the memory itself.

  alias GpuMat.Args.{Options, Type}

  @max_rank 8
  # `pitch: :aligned` rounds a row up to this many bytes, as cudaMallocPitch does.
  @row_alignment 512

  defguard is_axes(term) when is_tuple(term) and tuple_size(term) <= @max_rank

  @spec shape!(term()) :: GpuMat.shape()
  def shape!(shape) do
    if sizes?(shape),
      do: shape,
      else:
        Options.malformed!(
          "a shape: a tuple of at most #{@max_rank} non-negative integers",
          shape
        )
  end

  @spec strides!(term(), GpuMat.shape()) :: tuple()
  def strides!(strides, shape) do
    if sizes?(strides) and tuple_size(strides) == tuple_size(shape),
      do: strides,
      else:
        Options.malformed!(
          "a tuple of #{tuple_size(shape)} non-negative strides, in bytes",
          strides
        )
  end

  defp sizes?(term),
    do: is_axes(term) and Enum.all?(Tuple.to_list(term), &(is_integer(&1) and &1 >= 0))

  @doc "The bytes that the elements take, without any padding."
  @spec bytes(GpuMat.type(), GpuMat.shape()) :: non_neg_integer()
  def bytes(type, shape), do: Tuple.product(shape) * Type.size(type)

  @doc """
  The strides of a row-major array and the bytes that it takes, padding included. `pitch` is the
  value of the option `name`, or nil for a dense array.
  """
  @spec arrange!(GpuMat.type(), GpuMat.shape(), term(), atom()) :: {tuple(), non_neg_integer()}
  def arrange!(type, shape, pitch \\ nil, name \\ :pitch) do
    {padded, pitch} = pitch!(pitch, shape, name)
    element = Type.size(type)

    {strides, bytes} =
      Enum.reduce((tuple_size(shape) - 1)..0//-1, {[], element}, fn axis, {strides, dense} ->
        stride = if axis == padded, do: pad!(pitch, dense, element, name), else: dense
        {[stride | strides], stride * max(elem(shape, axis), 1)}
      end)

    {List.to_tuple(strides), if(Tuple.product(shape) == 0, do: 0, else: bytes)}
  end

  defp pitch!(nil, _shape, _name), do: {nil, nil}

  defp pitch!({axis, pitch}, shape, _name)
       when is_integer(axis) and axis in -tuple_size(shape)..(tuple_size(shape) - 1)//1,
       do: {Integer.mod(axis, tuple_size(shape)), pitch}

  defp pitch!(pitch, shape, _name) when not is_tuple(pitch) and tuple_size(shape) in 2..3,
    do: {0, pitch}

  defp pitch!(other, shape, name) do
    Options.malformed!(
      "#{inspect(name)} for shape #{inspect(shape)} to be {axis, bytes | :aligned}; " <>
        "the bare value is for {h, w} and {h, w, c} only",
      other
    )
  end

  defp pad!(:aligned, dense, _element, _name),
    do: div(dense + @row_alignment - 1, @row_alignment) * @row_alignment

  defp pad!(bytes, dense, element, _name)
       when is_integer(bytes) and bytes >= dense and rem(bytes, element) == 0, do: bytes

  defp pad!(other, dense, element, name) do
    Options.malformed!(
      "#{inspect(name)} to be :aligned, or a multiple of #{element} that is at least #{dense}",
      other
    )
  end

  @spec contiguous?(GpuMat.type(), GpuMat.shape(), tuple()) :: boolean()
  def contiguous?(type, shape, strides) do
    {dense, bytes} = arrange!(type, shape)

    bytes == 0 or
      Enum.all?(
        0..(tuple_size(shape) - 1)//1,
        &(elem(shape, &1) == 1 or elem(strides, &1) == elem(dense, &1))
      )
  end
end
