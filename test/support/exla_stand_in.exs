# The little of Nx and EXLA that GpuMat calls, with the habits that matter to it:
#
#   * An upload, or a copy to another device, is only queued. It happens when the back end itself
#     next reads the tensor, which is the latest moment that XLA allows.
#   * A tensor from a pointer keeps nothing alive, and a deallocated one raises.
#   * A computation waits for the device, so each is counted. One on a donated tensor writes its
#     result over that.
#   * A client starts when it is first used, and fails if its platform is missing.
#
# Its memory is GpuMat's own. All of its state is in the calling process's dictionary.

defmodule EXLA.Client do
  def get_supported_platforms, do: Process.get(:platforms, %{host: 1})

  def default_name do
    preferred = if Map.has_key?(get_supported_platforms(), :cuda), do: :cuda, else: :host
    Application.get_env(:exla, :default_client, preferred)
  end

  def fetch!(name) do
    Process.put(:clients, Enum.uniq([name | Process.get(:clients, [])]))
    platform = Application.fetch_env!(:exla, :clients)[name][:platform]
    count = get_supported_platforms()[platform] || raise("EXLA.Client has crashed")
    %{platform: platform, device_count: count}
  end
end

defmodule Nx.Tensor do
  defstruct [:type, :shape, :data, donatable?: false]
end

defmodule Nx.Pointer do
  defstruct [:kind, :address, :data_size, :handle]
end

defmodule Nx.BinaryBackend do
  defstruct [:state]
  def init(opts), do: Keyword.validate!(opts, [])
end

defmodule EXLA.Backend do
  defstruct [:buffer]

  def init(opts), do: Keyword.validate!(opts, [:client, :device_id])

  def at(tensor, address, opts) do
    {name, id} = {opts[:client] || EXLA.Client.default_name(), opts[:device_id] || 0}
    device = if EXLA.Client.fetch!(name).platform == :cuda, do: {:cuda, id}, else: :host

    buffer = %{
      client_name: name,
      device_id: id,
      ref: make_ref(),
      device: device,
      address: address
    }

    %{tensor | data: %__MODULE__{buffer: buffer}}
  end

  def queue(tensor, opts, source) do
    %{data: %{buffer: buffer}} = at(tensor, nil, opts)
    mat = GpuMat.new!(tensor.type, tensor.shape, device: buffer.device)
    buffer = Map.merge(buffer, %{address: GpuMat.Test.Helpers.address(mat), own: mat})
    Process.put({:queued, buffer.ref}, source)
    %{tensor | data: %__MODULE__{buffer: buffer}}
  end

  def buffer!(%{data: %{buffer: buffer}}) do
    if Process.get({:deleted, buffer.ref}), do: raise("the buffer was deleted or donated")
    buffer
  end

  def read(tensor) do
    %{ref: ref, address: address, device: device} = buffer!(tensor)
    mat = GpuMat.from_pointer!(address, tensor.type, tensor.shape, device: device)
    if source = Process.delete({:queued, ref}), do: GpuMat.write!(mat, source.())
    tap(GpuMat.download!(mat), fn _ -> GpuMat.release!(mat) end)
  end

  def deallocate(%{data: %{buffer: buffer}}) do
    Process.put({:deleted, buffer.ref}, true)
    if own = buffer[:own], do: GpuMat.fill(own, 0) && GpuMat.release(own)
  end

  def compute(%{data: %{buffer: buffer}} = tensor, shape, fun) do
    Process.put(:computations, Process.get(:computations, 0) + 1)
    {bytes, opts} = {fun.(read(tensor)), [client: buffer.client_name]}
    out = %{tensor | shape: shape, donatable?: false}

    if tensor.donatable? do
      Process.put({:deleted, buffer.ref}, true)
      result = at(out, buffer.address, opts)
      Process.put({:queued, result.data.buffer.ref}, fn -> bytes end)
      tap(result, &read/1)
    else
      queue(out, opts, fn -> bytes end)
    end
  end
end

defmodule Nx do
  alias EXLA.Backend

  if Process.get(:donation), do: def(donatable(tensor), do: %{tensor | donatable?: true})

  def default_backend, do: {Backend, []}
  def devectorize(tensor), do: tensor
  def tensor(0, opts), do: from_binary(<<0::size(elem(opts[:type], 1))>>, opts[:type], opts)

  def from_binary(bytes, {_, bits} = type, opts) do
    data = %Nx.BinaryBackend{state: bytes}
    tensor = %Nx.Tensor{type: type, shape: {div(bit_size(bytes), bits)}, data: data}
    backend_transfer(tensor, opts[:backend])
  end

  def backend_transfer(tensor, Nx.BinaryBackend), do: tensor
  def backend_transfer(tensor, backend), do: backend_copy(tensor, backend)

  def backend_copy(tensor, {Backend, opts}),
    do: Backend.queue(tensor, opts, fn -> to_binary(tensor) end)

  def backend_deallocate(tensor), do: Backend.deallocate(tensor)

  def to_binary(tensor, opts \\ [])
  def to_binary(%{data: %Nx.BinaryBackend{state: bytes}}, _opts), do: bytes
  def to_binary(tensor, _opts), do: Backend.read(tensor)

  def reshape(%{data: %Nx.BinaryBackend{}} = tensor, shape), do: %{tensor | shape: shape}

  def broadcast(%{shape: {1}} = tensor, shape) when shape in [{}, {1}],
    do: %{tensor | shape: shape}

  def broadcast(tensor, shape),
    do: Backend.compute(tensor, shape, &:binary.copy(&1, Tuple.product(shape)))

  def slice(%{type: {_, bits}} = tensor, _starts, ones),
    do: Backend.compute(tensor, List.to_tuple(ones), &binary_part(&1, 0, div(bits, 8)))

  def bitwise_not(tensor),
    do: Backend.compute(tensor, tensor.shape, &for(<<byte <- &1>>, into: "", do: <<255 - byte>>))

  def to_pointer(%{type: {_, bits}} = tensor, _opts \\ []) do
    size = Tuple.product(tensor.shape) * div(bits, 8)
    %Nx.Pointer{kind: :local, address: Backend.buffer!(tensor).address, data_size: size}
  end

  def from_pointer({Backend, opts}, pointer, type, shape),
    do: Backend.at(%Nx.Tensor{type: type, shape: shape}, pointer.address, Backend.init(opts))
end
