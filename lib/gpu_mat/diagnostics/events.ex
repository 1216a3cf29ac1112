defmodule GpuMat.Diagnostics.Events do
  @moduledoc false
  # Emits the events that `GpuMat.Telemetry` lists. Callers emit their own through the functions
  # here. Events that arise inside the NIF, such as an expiry, are sent to this server, which emits
  # them.

  use GenServer
  import GpuMat.Native.Terms, only: [terms: 0, terms: 1]
  alias GpuMat.Native
  alias GpuMat.Args.Layout
  alias GpuMat.Diagnostics.Report
  alias GpuMat.Sharing.Offer

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_arg), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  # A macro, so that the arguments are not built unless :telemetry is loaded. Attaching a handler
  # loads it.
  defmacrop emit(name, measurements, metadata) do
    quote do
      if function_exported?(:telemetry, :execute, 3),
        do:
          apply(:telemetry, :execute, [
            [:gpu_mat, unquote(name)],
            unquote(measurements),
            unquote(metadata)
          ]),
        else: :ok
    end
  end

  @spec allocated(GpuMat.t(), non_neg_integer(), binary() | nil) :: :ok
  def allocated(%{type: type, shape: shape, device: device}, bytes, label),
    do:
      emit(:allocate, %{bytes: bytes}, %{
        type: type,
        shape: shape,
        device: device,
        label: Report.label(label)
      })

  @spec shared(Native.mat(), GpuMat.Native.Terms.t()) :: :ok
  def shared({_, {type, shape, _, _}}, terms(access: access, opens: opens, ttl: ttl, move: move?)) do
    emit(:share, %{bytes: Layout.bytes(type, shape)}, %{
      type: type,
      shape: shape,
      access: access,
      opens: opens || :infinity,
      ttl: ttl || :infinity,
      move: move?
    })
  end

  @doc "Emits `:share` once for each subscriber of a published frame."
  @spec published(Native.mat(), non_neg_integer()) :: :ok
  def published(frame, subscribers),
    do: Enum.each(1..subscribers//1, fn _ -> shared(frame, terms()) end)

  @doc """
  Emits `:open` if the open succeeded, and returns its result. `into?` is true if the bytes were
  copied into a mat that the caller gave.
  """
  @spec opened(result, boolean()) :: result when result: GpuMat.result(GpuMat.t())
  def opened({:ok, %{type: type, shape: shape} = mat} = ok, into?) do
    emit(:open, %{bytes: Layout.bytes(type, shape)}, %{
      type: type,
      shape: shape,
      device: mat.device,
      access: mat.access,
      origin: if(into?, do: :copied, else: mat.origin)
    })

    ok
  end

  def opened(error, _into?), do: error

  @doc "`start` is the monotonic time at which the copy began."
  @spec copied(Offer.t(), GpuMat.Error.t(), integer()) :: :ok
  def copied(offer, why, start) do
    emit(:copy_fallback, %{bytes: offer.bytes, duration: System.monotonic_time() - start}, %{
      node: Report.node_name(offer.owner),
      reason: why.reason,
      message: why.message
    })
  end

  @doc "`start` is the monotonic time at which the load began."
  @spec loaded(non_neg_integer(), non_neg_integer(), integer(), map()) :: :ok
  def loaded(bytes, total, start, metadata),
    do:
      emit(
        :load,
        %{bytes: bytes, total: total, duration: System.monotonic_time() - start},
        metadata
      )

  @impl true
  def init(nil), do: {:ok, Native.become_relay()}

  @impl true
  def handle_info(event, state) do
    relay(event)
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
