defmodule GpuMat.Memory.Pointer do
  @moduledoc false
  # Exports a mat's memory as a bare pointer, and wraps a bare pointer as a mat. A bare pointer
  # keeps nothing alive, so an export *pins* the memory on behalf of a process.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{BarePointer, Device, Layout, Options, Type}
  alias GpuMat.Evision.Image
  alias GpuMat.Memory.{Buffer, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  @modes [:local, :cuda_ipc]

  @spec export(term(), term(), keyword()) :: Result.t([byte()])
  def export(mat, mode, opts) do
    {mode, opts} = BarePointer.mode!(mode, opts, @modes, [:pin, :strided, :stream])
    pin = Options.get!(opts, :pin, self(), {:or, :local_pid, [false]})
    strided? = Options.get!(opts, :strided, false, :boolean)

    with {:ok, native} <- Mat.to_native(mat),
         {:ok, bytes} <- bytes(native, mode, strided?, CudaStream.option!(opts)),
         :ok <- if(pin, do: pin(mat, pin, nil), else: :ok) do
      {:ok, :binary.bin_to_list(bytes)}
    end
  end

  @doc """
  Pins `mat` for `pid`. If the pointer that was given out is to a copy of the mat, pass that copy as
  `stand_in`, and the pin keeps it too.
  """
  @spec pin(GpuMat.t(), pid(), GpuMat.t() | nil) :: GpuMat.status()
  def pin(mat, pid, stand_in),
    do: Result.done(Call.wrap(Native.pin(mat.ref, pid, stand_in && stand_in.ref)))

  defp bytes(mat, :cuda_ipc, strided?, stream),
    do: Call.run(&Native.ipc_handle(&1, mat, strided?, stream))

  defp bytes(mat, :local, strided?, stream) do
    with {:ok, address} <- Call.run(&Native.address(&1, mat, strided?, stream)),
         do: {:ok, <<address::64-little>>}
  end

  # This pins a second reference to the buffer, so that `fun`'s pointer stays valid even if `mat` is
  # unpinned or released meanwhile.
  @spec with_pointer(term(), term(), keyword(), ([byte()] -> result)) :: Result.t(result)
        when result: var
  def with_pointer(mat, mode, opts, fun) do
    Options.check!(opts, [:strided, :stream])
    CudaStream.option!(opts)
    Options.function!(fun)

    with {:ok, {_, layout} = native} <- Mat.to_native(mat),
         {:ok, made} <- Call.wrap(Native.duplicate(native)) do
      pinned = Mat.from_native(made, layout)

      try do
        with {:ok, bytes} <- export(pinned, mode, opts), do: {:ok, fun.(bytes)}
      after
        Buffer.release_anyway(pinned, opts)
      end
    end
  end

  @spec unpin(term(), term()) :: GpuMat.status()
  def unpin(mat, pid) do
    with {:ok, ref} <- Mat.ref(mat), do: Native.unpin(ref, Options.cast!(pid, :local_pid, :pid))
  end

  @doc "The options of `wrap/4` that apply to a pointer which carries its own mode and layout."
  @spec described_options() :: [atom()]
  def described_options, do: [:offset, :device, :access, :keep_alive, :notify, :stream]

  @spec wrap(term(), term(), term(), keyword()) :: Result.t(GpuMat.t())
  def wrap(pointer, type, shape, opts) do
    Options.check!(opts, [:mode, :strides, :step | described_options()])
    mode = Options.get!(opts, :mode, nil, {:in, @modes})
    borrow(BarePointer.parse!(pointer, mode), type, shape, opts)
  end

  @spec borrow(Native.foreign(), term(), term(), keyword()) :: Result.t(GpuMat.t())
  def borrow(pointer, type, shape, opts) do
    {type, shape} = {Type.normalize!(type), Layout.shape!(shape)}
    layout = {type, shape, strides!(type, shape, opts), offset!(opts)}
    access = Options.get!(opts, :access, nil, {:in, [:read, :write]})

    notify = Options.get!(opts, :notify, nil, :local_pid)
    {device, stream} = {Device.named!(opts), CudaStream.option!(opts)}

    with {:ok, kept} <- Result.map(Keyword.get_values(opts, :keep_alive), &Image.keeper/1),
         how = %{device: device, access: access, keep_alive: kept, notify: notify},
         {:ok, made} <- Pressure.run(&Native.borrow(&1, pointer, layout, how, stream)) do
      {:ok, Mat.from_native(made, layout)}
    end
  end

  @doc "The GPU that has an address, or nil."
  @spec locate(non_neg_integer()) :: GpuMat.device() | nil
  def locate(address) do
    with {:ok, device} <- Call.run(&Native.locate(&1, address)), do: device, else: (_ -> nil)
  end

  defp strides!(type, shape, opts) do
    case {opts[:strides], opts[:step]} do
      {nil, step} -> type |> Layout.arrange!(shape, step, :step) |> elem(0)
      {strides, nil} -> Layout.strides!(strides, shape)
      _ -> raise ArgumentError, "expected either :strides or :step, got both"
    end
  end

  defp offset!(opts) do
    case Keyword.get(opts, :offset, 0) do
      offset when is_integer(offset) and offset >= 0 -> offset
      other -> Options.malformed!(":offset to be a non-negative number of bytes", other)
    end
  end
end
