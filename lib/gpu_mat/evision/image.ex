defmodule GpuMat.Evision.Image do
  @moduledoc false
  # The calls into Evision, which is not there when this is compiled. An image is a header that
  # points at memory. Several headers may share the memory, and OpenCV frees it with the last.

  alias GpuMat.Runtime.Result

  @type t :: struct()

  @image Evision.CUDA.GpuMat
  # OpenCV's number for each type. Those after `f16` came with OpenCV 5.
  @depths Map.new(Enum.with_index(~w(u8 s8 u16 s16 s32 f32 f64 f16 bf16 bool u64 s64 u32)a))

  @doc """
  What to hold for the option `:keep_alive`. An image's `release`, or an `upload` of another size,
  makes its header let go of the memory. So this gives a second header, on its first pixel.
  """
  @spec keeper(term()) :: Result.t(term())
  def keeper(%{__struct__: @image} = image) do
    with {:error, why} <- made(apply(@image, :gpuMat, [image, {0, 0, 1, 1}])), do: empty(why)
  end

  def keeper(other), do: {:ok, other}

  @spec empty(term()) :: {:error, GpuMat.Error.t()}
  def empty(why) do
    Result.error(
      :invalid_pointer,
      "Evision has no image here: its upload failed, or it was released (#{inspect(why)})"
    )
  end

  @doc "A header on memory that it does not own, which carries `keeper` with it."
  @spec on(non_neg_integer(), map(), term()) :: Result.t(t())
  def on(address, %{rows: rows, cols: cols, channels: channels, step: step, type: type}, keeper) do
    raw_type = apply(Evision.Constant, :cv_maketype, [Map.fetch!(@depths, type), channels])
    arguments = [rows, cols, raw_type, address, [step: step]]

    case made(apply(Evision.CUDA, :createGpuMatFromCudaMemory, arguments)) do
      {:ok, image} -> {:ok, Map.put(image, __MODULE__, keeper)}
      {:error, why} -> Result.error(:not_exportable, "Evision refused the mat: #{inspect(why)}")
    end
  end

  @spec check_loaded() :: GpuMat.status()
  def check_loaded do
    if Code.ensure_loaded?(@image),
      do: :ok,
      else: Result.error(:unavailable, "Evision is not available: add :evision, built with CUDA")
  end

  @spec release(t()) :: term()
  def release(image), do: apply(@image, :release, [image])

  @doc "The image, or a copy of it if it starts at one of the addresses."
  @spec copy_if_in(t(), Range.t()) :: t()
  def copy_if_in(image, addresses) do
    if apply(@image, :cudaPtr, [image]) in addresses,
      do: apply(@image, :clone, [image]),
      else: image
  end

  defp made(%{__struct__: @image} = image), do: {:ok, image}
  defp made({:error, _} = error), do: error
end
