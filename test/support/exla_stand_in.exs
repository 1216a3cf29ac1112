# The little of EXLA that GpuMat calls, with the two habits that matter to it:
#
#   * An upload is only queued. It happens when the back end itself next reads the tensor, which is
#     the latest moment that XLA allows.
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
    unless get_supported_platforms()[platform], do: raise("EXLA.Client has crashed")
    platform
  end
end

defmodule EXLA.Backend do
  @compile {:no_warn_undefined, [Nx, Nx.BinaryBackend]}
  defstruct [:buffer]

  def init(opts), do: Keyword.validate!(opts, [:client, :device_id])

  def constant(out, number, opts),
    do: from_binary(out, Nx.to_binary(Nx.BinaryBackend.constant(out, number, [])), opts)

  def from_binary(out, binary, opts), do: queue(out, opts, fn -> binary end)

  def backend_copy(tensor, __MODULE__, opts), do: queue(tensor, opts, fn -> read(tensor) end)

  def to_binary(%{type: {_, bits}} = tensor, limit) do
    bytes = read(tensor)
    Process.put(:downloaded, Process.get(:downloaded, 0) + byte_size(bytes))
    binary_part(bytes, 0, limit * div(bits, 8))
  end

  def broadcast(out, tensor, shape, axes), do: compute(:broadcast, out, tensor, [shape, axes])
  def reshape(out, tensor), do: compute(:reshape, out, tensor, [])

  def slice(out, tensor, starts, lengths, strides),
    do: compute(:slice, out, tensor, [starts, lengths, strides])

  def backend_deallocate(tensor), do: GpuMat.release(tensor.data.buffer.mat)

  def to_pointer(%{data: %{buffer: %{mat: mat}}}, _opts),
    do: GpuMat.Nx.to_pointer!(mat, :local, pin: false)

  def from_pointer(pointer, type, shape, backend_opts, _opts) do
    {buffer, device} = buffer(backend_opts)
    mat = GpuMat.Nx.from_pointer!(pointer, type, shape, device: device)
    %{Nx.template(shape, type) | data: %__MODULE__{buffer: Map.put(buffer, :mat, mat)}}
  end

  defp buffer(opts) do
    {name, id} = {opts[:client] || EXLA.Client.default_name(), opts[:device_id] || 0}
    device = if EXLA.Client.fetch!(name) == :cuda, do: {:cuda, id}, else: :host
    {%{client_name: name, device_id: id, ref: make_ref()}, device}
  end

  defp queue(out, opts, source) do
    {buffer, device} = buffer(opts)
    Process.put({:queued, buffer.ref}, source)
    mat = GpuMat.new!(out.type, out.shape, device: device)
    %{out | data: %__MODULE__{buffer: Map.put(buffer, :mat, mat)}}
  end

  defp read(%{data: %{buffer: %{ref: ref, mat: mat}}}) do
    if source = Process.delete({:queued, ref}), do: GpuMat.write!(mat, source.())
    GpuMat.download!(mat)
  end

  defp compute(operation, out, %{data: %{buffer: buffer}} = tensor, arguments) do
    input = Nx.BinaryBackend.from_binary(tensor, read(tensor), [])
    if Map.get(tensor, :donatable?), do: backend_deallocate(tensor)
    result = apply(Nx.BinaryBackend, operation, [out, input | arguments])
    from_binary(out, Nx.to_binary(result), client: buffer.client_name)
  end
end
