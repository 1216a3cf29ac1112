defmodule GpuMat.CudaStream do
  @moduledoc """
  A CUDA stream, for the option `:stream`. On the host it has no effect.

      iex> stream = GpuMat.CudaStream.new!()
      iex> mat = GpuMat.new!(:u8, {4}, stream: stream)
      iex> GpuMat.fill!(mat, 7, stream: stream)
      iex> GpuMat.download!(mat)
      <<7, 7, 7, 7>>

  Work on one buffer is ordered across streams automatically, so streams are never needed for
  correctness. Name one to let independent work overlap, or to work beside another library:
  when foreign code has seen a buffer's address, a call that names no stream waits for the whole
  GPU, and one that names a stream trusts that the foreign work is on it.

  A stream from `new/1` is destroyed when it is garbage collected and its work is done.
  """

  alias GpuMat.Native
  alias GpuMat.Args.{BarePointer, Device, Options}
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Result

  @type t :: %__MODULE__{device: GpuMat.device(), ref: reference()}

  @enforce_keys [:device, :ref]
  defstruct @enforce_keys

  @doc "A new stream, which does not wait for the legacy default stream. Takes `:device`."
  @spec new(keyword()) :: GpuMat.result(t())
  def new(opts \\ []) do
    device = opts |> Options.check!([:device]) |> Device.option!()
    make(&Native.stream_new(&1, device))
  end

  @doc """
  Wraps another library's `CUstream`, given as 8 bytes or an integer. It is never destroyed here,
  and must stay alive while work is queued on it.

  The stream must be in its GPU's primary context, as those of the CUDA runtime are. `0` is the
  legacy default stream of `:device`. An unmapped address is refused, but the driver cannot tell
  whether other memory is a stream: a wrong pointer can crash the VM.

      iex> stream = GpuMat.CudaStream.new!()
      iex> {:ok, same} = GpuMat.CudaStream.from_pointer(GpuMat.CudaStream.to_pointer!(stream))
      iex> GpuMat.CudaStream.synchronize(same)
      :ok
      iex> GpuMat.CudaStream.to_pointer(same) == GpuMat.CudaStream.to_pointer(stream)
      true
  """
  @spec from_pointer([byte()] | binary() | non_neg_integer(), keyword()) :: GpuMat.result(t())
  def from_pointer(pointer, opts \\ []) do
    address = BarePointer.parse!(pointer, :local)
    device = opts |> Options.check!([:device]) |> Device.named!()
    device = device || if(address in 0..1, do: Device.option!([]))
    make(&Native.stream_borrow(&1, address, device))
  end

  defp make(nif) do
    with {:ok, {ref, device}} <- Call.run(nif), do: {:ok, %__MODULE__{device: device, ref: ref}}
  end

  @doc """
  The `CUstream` as 8 little-endian bytes; zeroes on the host. Keep the struct for as long as the
  pointer is in use.
  """
  @spec to_pointer(t()) :: GpuMat.result([byte()])
  def to_pointer(stream) do
    with {:ok, address} <- Call.wrap(Native.stream_address(ref!(stream))) do
      {:ok, :binary.bin_to_list(<<address::64-little>>)}
    end
  end

  @doc "Waits for all the work that is queued on the stream."
  @spec synchronize(t()) :: GpuMat.status()
  def synchronize(stream), do: Result.done(Call.run(&Native.stream_synchronize(&1, ref!(stream))))

  @doc "Like `new/1`, but raises."
  @spec new!(keyword()) :: t()
  def new!(opts \\ []), do: Result.unwrap!(new(opts))

  @doc "Like `from_pointer/2`, but raises."
  @spec from_pointer!([byte()] | binary() | non_neg_integer(), keyword()) :: t()
  def from_pointer!(pointer, opts \\ []), do: Result.unwrap!(from_pointer(pointer, opts))

  @doc "Like `to_pointer/1`, but raises."
  @spec to_pointer!(t()) :: [byte()]
  def to_pointer!(stream), do: Result.unwrap!(to_pointer(stream))

  @doc "Like `synchronize/1`, but raises."
  @spec synchronize!(t()) :: :ok
  def synchronize!(stream), do: Result.unwrap!(synchronize(stream))

  @doc false
  @spec option!(keyword()) :: Native.stream()
  def option!(opts), do: if(stream = opts[:stream], do: ref!(stream))

  @doc false
  @spec only_option!(keyword()) :: Native.stream()
  def only_option!([]), do: nil
  def only_option!(opts), do: opts |> Options.check!([:stream]) |> option!()

  defp ref!(%__MODULE__{ref: ref}) when is_reference(ref), do: ref
  defp ref!(other), do: Options.malformed!("a %GpuMat.CudaStream{}", other)
end
