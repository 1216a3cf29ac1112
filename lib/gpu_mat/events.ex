defmodule GpuMat.Events do
  @moduledoc false
  # Emits the events that `GpuMat.Telemetry` lists. As a process, it relays those from the NIF.

  use GenServer
  import GpuMat.Terms, only: [terms: 1]
  alias GpuMat.{Layout, Native, Report}

  @typedoc "When a call began, or nil if nobody can be listening."
  @type start :: integer() | nil

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_arg), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @spec start() :: start()
  def start, do: if(possible?(), do: :erlang.monotonic_time())

  # Attaching a handler loads the module, so this need not look for it.
  defp possible?, do: function_exported?(:telemetry, :execute, 3)

  @spec allocated(start(), GpuMat.t(), non_neg_integer(), binary() | nil) :: :ok
  def allocated(nil, _mat, _bytes, _label), do: :ok

  def allocated(start, %{type: type, shape: shape, device: device}, bytes, label) do
    metadata = %{type: type, shape: shape, device: device, label: Report.label(label)}
    timed(:allocate, start, bytes, metadata)
  end

  @spec shared(start(), Native.mat(), GpuMat.Terms.t()) :: :ok
  def shared(nil, _mat, _terms), do: :ok

  def shared(start, {_, {type, shape, _, _}}, terms) do
    terms(access: access, opens: opens, ttl: ttl, move: move?) = terms

    timed(:share, start, Layout.bytes(type, shape), %{
      type: type,
      shape: shape,
      access: access,
      opens: opens || :infinity,
      ttl: ttl || :infinity,
      move: move?
    })
  end

  @doc "Passes the result of an open on. `into?` says that the mat was given, and has got a copy."
  @spec opened(result, start(), boolean()) :: result when result: GpuMat.result(GpuMat.t())
  def opened({:ok, %{type: type, shape: shape} = mat} = ok, start, into?) when start != nil do
    origin = if into?, do: :copied, else: mat.origin
    metadata = %{type: type, shape: shape, device: mat.device, access: mat.access, origin: origin}
    timed(:open, start, Layout.bytes(type, shape), metadata)
    ok
  end

  def opened(result, _start, _into?), do: result

  @spec copied(start(), GpuMat.Open.offer(), GpuMat.Error.t()) :: :ok
  def copied(nil, _offer, _why), do: :ok

  def copied(start, offer, why) do
    metadata = %{node: Report.node_name(offer.owner), reason: why.reason, message: why.message}
    timed(:copy_fallback, start, offer.bytes, metadata)
  end

  defp timed(name, start, bytes, metadata),
    do: emit(name, %{bytes: bytes, duration: :erlang.monotonic_time() - start}, metadata)

  defp emit(name, measurements, metadata),
    do: apply(:telemetry, :execute, [[:gpu_mat, name], measurements, metadata])

  @impl true
  def init(nil), do: {:ok, Native.become_relay()}

  @impl true
  def handle_info(event, state) do
    if possible?(), do: relay(event)
    {:noreply, state}
  end

  defp relay({:expired, bytes, device, label}),
    do: emit(:expire, %{bytes: bytes}, %{device: device, label: Report.label(label)})

  defp relay({:holder_down, name, os_pid, leases}),
    do: emit(:holder_down, %{leases: leases}, %{node: Report.node_name(name), os_pid: os_pid})

  defp relay({:owner_down, name}),
    do: emit(:owner_down, %{count: 1}, %{node: Report.node_name(name)})

  defp relay(_other), do: :ok
end
