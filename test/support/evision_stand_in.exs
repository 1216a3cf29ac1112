# The little of Evision that GpuMat calls. As in OpenCV, an image is a header that `release` empties
# in place, and memory of its own is freed with its last header. That memory is GpuMat's, and the
# headers are in the calling process's dictionary.

defmodule Evision.Constant do
  def cv_maketype(depth, channels), do: depth + 32 * (channels - 1)
end

defmodule Evision.CUDA.GpuMat do
  defstruct [:ref]

  def on(mat), do: tap(%__MODULE__{ref: make_ref()}, &Process.put(&1.ref, mat))
  def headers, do: Enum.count(Process.get_keys(), &is_reference/1)
  def mat(image), do: Process.get(image.ref)

  def gpuMat(image, {x, y, width, height}) do
    if mat = mat(image),
      do: on(GpuMat.slice(GpuMat.retain!(mat), [y..(y + height - 1), x..(x + width - 1)])),
      else: {:error, "Assertion failed: 0 <= roi.x"}
  end

  def release(image), do: GpuMat.release!(Process.delete(image.ref))
  def clone(image), do: on(GpuMat.clone!(mat(image)))
  def download(image), do: GpuMat.download!(mat(image))

  def cudaPtr(image) do
    <<address::64-little>> =
      :binary.list_to_bin(GpuMat.to_pointer!(mat(image), :local, pin: false, strided: true))

    address
  end
end

defmodule Evision.CUDA do
  def createGpuMatFromCudaMemory(rows, cols, type, address, step: step) do
    depth = Enum.at(~w(u8 s8 u16 s16 s32 f32)a, rem(type, 32))
    shape = {rows, cols, div(type, 32) + 1}
    Evision.CUDA.GpuMat.on(GpuMat.from_pointer!(address, depth, shape, step: step))
  end
end
