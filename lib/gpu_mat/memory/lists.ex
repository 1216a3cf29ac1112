defmodule GpuMat.Memory.Lists do
  @moduledoc false
  # Converts between mats and nested lists of their values.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Layout, Type}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  # A list takes 16 bytes or more for each item, and the VM aborts if it cannot have them.
  @max_items 50_000_000

  @spec from_list(term(), term(), keyword()) :: Result.t(GpuMat.t())
  def from_list(values, type, opts) do
    {type, sizes} = {Type.normalize!(type), sizes(values)}
    shape = Layout.shape!(List.to_tuple(sizes))
    Buffer.upload(encode!(values, sizes, [], type, <<>>), type, shape, opts)
  end

  # The first item at each depth gives the shape.
  defp sizes([first | _] = list) when length(list) > 0, do: [length(list) | sizes(first)]
  defp sizes([]), do: [0]
  defp sizes(_value), do: []

  # `path` has the indices that lead to the value, innermost first.
  defp encode!(value, [], path, type, bytes) when not is_list(value),
    do: <<bytes::binary, element!(value, type, path)::binary>>

  defp encode!(list, [size | inner], path, type, bytes) when length(list) == size do
    list
    |> Enum.reduce({0, bytes}, fn item, {index, bytes} ->
      {index + 1, encode!(item, inner, [index | path], type, bytes)}
    end)
    |> elem(1)
  end

  defp encode!(other, sizes, path, _type, _bytes) do
    expected = if sizes == [], do: "a single value", else: "a list of #{hd(sizes)}"

    raise ArgumentError,
          "the lists are ragged: expected #{expected} at #{at(path)}, " <>
            "got: #{inspect(other, limit: 12, charlists: :as_lists)}"
  end

  defp element!(value, type, path) do
    Type.encode!(value, type)
  rescue
    error in ArgumentError ->
      reraise ArgumentError, "at #{at(path)}, #{error.message}", __STACKTRACE__
  end

  defp at(path), do: inspect(Enum.reverse(path), charlists: :as_lists)

  @spec to_list(term(), keyword()) :: Result.t(term())
  def to_list(mat, opts) do
    stream = CudaStream.only_option!(opts)
    sizes = Tuple.to_list(Mat.well_formed!(mat).shape)

    with :ok <- check_items(sizes, mat.shape),
         {:ok, src} <- Mat.to_native(mat),
         do: Call.run(&Native.to_list(&1, src, stream))
  end

  # The empty lists of an empty mat count too.
  defp check_items(sizes, shape) do
    if sizes |> Enum.take_while(&(&1 > 0)) |> Enum.product() <= @max_items,
      do: :ok,
      else:
        Result.error(
          :limit,
          "to_list gives at most #{@max_items} values, and this mat has shape " <>
            "#{inspect(shape)}: slice it, or use GpuMat.download/2"
        )
  end
end
