defmodule GpuMat.Memory.Data do
  @moduledoc false
  # Reads and writes the elements of an existing mat.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Options, Type}
  alias GpuMat.Diagnostics.Report
  alias GpuMat.Memory.Pressure
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Deadline, Result}

  @resume_timeout 5_000

  @spec download(term(), keyword()) :: Result.t(binary())
  def download(mat, opts) do
    stream = CudaStream.only_option!(opts)

    with {:ok, src} <- Mat.to_native(mat),
         do: Call.run(&Native.download(&1, src, {0, nil}, stream))
  end

  @spec write(term(), term(), keyword()) :: GpuMat.status()
  def write(mat, data, opts) do
    {binary, stream} = {Options.binary!(data), CudaStream.only_option!(opts)}
    change(mat, &Native.write(&1, &2, binary, stream))
  end

  @spec fill(term(), term(), keyword()) :: GpuMat.status()
  def fill(mat, value, opts) do
    stream = CudaStream.only_option!(opts)

    change(mat, fn tag, {_, {type, shape, _, _}} = dst ->
      Native.fill(tag, dst, elements!(value, type, shape), stream)
    end)
  end

  defp elements!(values, type, shape) when length(values) == elem(shape, tuple_size(shape) - 1),
    do: Enum.map_join(values, &Type.encode!(&1, type))

  defp elements!(values, _type, shape) when is_list(values) do
    Options.malformed!(
      "one value, or a list with one for each index of the last axis of #{inspect(shape)}",
      values
    )
  end

  defp elements!(value, type, _shape), do: Type.encode!(value, type)

  @spec copy(term(), term(), keyword()) :: GpuMat.status()
  def copy(src, dst, opts) do
    stream = CudaStream.only_option!(opts)
    with {:ok, src} <- Mat.to_native(src), do: change(dst, &Native.copy(&1, src, &2, stream))
  end

  @doc "Runs a NIF that writes to `mat`. The function `nif` gets the call's tag and the native mat."
  @spec change(term(), (reference(), Native.mat() -> Native.answer(nil))) ::
          GpuMat.status()
  def change(mat, nif) do
    with {:ok, dst} <- Mat.to_native(mat),
         :ok <- if(mat.origin == :allocated, do: :ok, else: resume([dst])) do
      (&nif.(&1, dst)) |> Pressure.run() |> Report.explain(mat) |> Result.done()
    end
  end

  @doc """
  Call this before writing to these mats. A holder that shares its writable mat for reading gives
  up writing until those readers have gone. For such a mat, this asks the owner whether they have.
  """
  @spec resume([Native.mat()]) :: GpuMat.status()
  def resume(mats) do
    deadline = Deadline.new(@resume_timeout)

    Enum.find_value(mats, :ok, fn {ref, _layout} ->
      with {:ok, nil} <- Call.run(&Native.resume(&1, ref, Deadline.ms(deadline))), do: nil
    end)
  end

  @spec synchronize(term(), keyword()) :: GpuMat.status()
  def synchronize(mat, opts) do
    stream = CudaStream.only_option!(opts)

    with {:ok, ref} <- Mat.ref(mat),
         do: Result.done(Call.run(&Native.synchronize(&1, ref, stream)))
  end

  @doc "Returns the error that a write would get now, if any, by writing no elements."
  @spec check_writable(GpuMat.t()) :: GpuMat.status()
  def check_writable(mat), do: write(%{mat | shape: {0}, strides: {0}}, "", [])
end
