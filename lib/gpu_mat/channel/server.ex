defmodule GpuMat.Channel.Server do
  @moduledoc false
  # The process of a channel. It allocates the ring, starts the NIF's *hub* on it, and keeps the list
  # of subscribing processes. The hub lends the buffers and delivers the frames, so neither passes
  # through this process.
  #
  # The server never signals another node itself, since a full link would suspend it.
  #
  # Protocol: subscribers may run other versions, so its calls and their replies must keep working.

  use GenServer
  require Logger
  alias GpuMat.Native
  alias GpuMat.Args.{Layout, Options, Placement, Type}
  alias GpuMat.Channel.{Courier, Probe}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Result}
  alias GpuMat.Sharing.{Distribution, Share, Watcher}

  @max_capacity 4096
  @finish_patience 1_000

  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(opts) do
    Options.check!(opts, [:name, :type, :shape, :capacity, :device, :pitch, :memory, :label])
    capacity = Options.get!(opts, :capacity, 4, {:range, 2..@max_capacity})
    placement = Keyword.take(opts, [:device, :pitch, :memory, :label]) ++ [label: opts[:name]]

    {type, shape} = {Type.normalize!(opts[:type]), Layout.shape!(opts[:shape])}
    new = &Buffer.new(type, shape, &1)
    name = Keyword.take(opts, [:name])
    GenServer.start_link(__MODULE__, {opts[:name], capacity, new, placement}, name)
  end

  @impl true
  def init({name, capacity, new, placement}) do
    Process.flag(:trap_exit, true)

    with {:ok, [{slot, revoked} | _] = slots, placement} <- allocate(capacity, new, placement),
         ring = Enum.map(slots, &Result.unwrap!(Mat.to_native(elem(&1, 0)))),
         {:ok, hub} <- Call.run(&Native.channel_start(&1, {ring, revoked.token})) do
      {:ok,
       %{
         name: name || self(),
         hub: hub,
         ring: ring,
         # A handle that opens nothing, but names the owner and proves the right to attach.
         address: revoked,
         placement: [device: slot.device] ++ Keyword.take(placement, [:memory]),
         # Each subscription by its reference.
         subscribers: %{}
       }}
    else
      {:error, error} -> {:stop, error}
    end
  end

  defp allocate(capacity, new, placement),
    do: Placement.preferring_vmm(placement, &allocate(capacity, new, &1, []))

  defp allocate(0, _new, placement, slots), do: {:ok, slots, placement}

  defp allocate(count, new, placement, slots) do
    # The first share of a block exports it, which is too slow to leave to the first frames.
    with {:ok, slot} <- new.(placement),
         {:ok, handle} <- Share.share(slot, []),
         :ok <- Share.revoke(handle) do
      allocate(count - 1, new, placement, [{slot, handle} | slots])
    end
  end

  @impl true
  def handle_call(:info, from, state), do: reply(from, Native.channel_info(state.hub), state)
  def handle_call(:address, from, state), do: reply(from, {:ok, state.address.token}, state)

  def handle_call(:probe, from, %{placement: placement} = state) do
    channel = self()

    spawn(fn ->
      case Probe.share_new(placement) do
        {:ok, _token} = ok -> GenServer.reply(from, ok)
        {:error, error} -> send(channel, {:probe_ring, from, error})
      end
    end)

    {:noreply, state}
  end

  def handle_call({:subscribe, inlet, ref, mode, max_held}, from, state),
    do: handle_call({:subscribe, inlet, ref, mode, max_held, nil}, from, state)

  def handle_call({:subscribe, inlet, ref, mode, max_held, _format}, {pid, _} = from, state) do
    {answer, state} = add(state, {pid, inlet, ref}, mode, max_held, :relay)
    reply(from, with({:ok, _reserved} <- answer, do: :ok), state)
  end

  # A subscriber on this node brings its mailbox. One on another node attaches to the hub next.
  def handle_call({:join, inlet, ref, mode, max_held, mailbox}, {pid, _} = from, state) do
    {answer, state} = add(state, {pid, inlet, ref}, mode, max_held, mailbox)
    reply(from, answer, state)
  end

  def handle_call({:explain, ref}, from, state) do
    case state.subscribers do
      %{^ref => %{id: id}} ->
        then_handle({:explained, from}, &Native.channel_explain(&1, state.hub, id), state)

      %{} ->
        reply(from, {:ok, nil}, state)
    end
  end

  # The courier replies, so that the reply follows its last frame.
  def handle_call({:unsubscribe, ref}, from, state) when is_map_key(state.subscribers, ref),
    do: forget(state, ref, fn -> GenServer.reply(from, :ok) end)

  def handle_call({:unsubscribe, _ref}, from, state), do: reply(from, :ok, state)

  def handle_call(_unknown, {pid, _} = from, state) do
    message = "#{node(pid)} and #{node()} run different versions of GpuMat: upgrade the older"
    reply(from, Result.error(:unsupported, message), state)
  end

  defp reply(from, answer, state) do
    Distribution.reply(from, answer)
    {:noreply, state}
  end

  @impl true
  def handle_info({:lost, ref}, state) when is_map_key(state.subscribers, ref),
    do: forget(state, ref, fn -> :ok end)

  def handle_info({{:forgotten, courier, done}, _result}, state) do
    Courier.cancel(courier, done)
    {:noreply, state}
  end

  def handle_info({{:explained, from}, result}, state), do: reply(from, Call.wrap(result), state)

  def handle_info({:starving, text}, state) do
    Logger.warning("GpuMat.Channel #{inspect(state.name)}: #{text}")
    {:noreply, state}
  end

  def handle_info({:EXIT, _pid, reason}, state) when reason != :normal, do: {:stop, reason, state}

  def handle_info({:probe_ring, from, error}, state) do
    case Probe.share_slot(state.hub) do
      {:ok, nil} -> reply(from, {:error, %{error | handle: state.address}}, state)
      answer -> reply(from, answer, state)
    end
  end

  def handle_info(_other, state), do: {:noreply, state}

  @impl true
  def terminate(reason, state) do
    stopped? = reason in [:normal, :shutdown] or match?({:shutdown, _}, reason)
    # This sends every frame that still waits. Their handles keep the buffers from now on.
    Call.run(&Native.channel_close(&1, state.hub, not stopped?))
    subscribers = Map.values(state.subscribers)
    Enum.each(subscribers, &Watcher.tagged(&1.watch))
    Courier.finish(for(%{relays?: true} = it <- subscribers, do: it.courier), @finish_patience)
    for {ref, _} <- state.ring, do: Call.run(&Native.release(&1, ref, nil))
  end

  defp add(state, {pid, inlet, ref}, mode, max_held, mailbox) do
    # The watch revokes the subscriber's unopened frames if it is lost after the channel has ended.
    {_key, tag} = watch = Watcher.watch({pid, :down})
    {courier, relay} = Courier.start_link(state.hub, watch, {inlet, ref}, mailbox == :relay)
    name = "#{inspect(pid)} on #{node(pid)}"
    wanted = %{name: name, is_latest: mode == :latest, max_held: max_held, watch: tag}
    subscribe = &Native.channel_subscribe(&1, state.hub, wanted, relay || mailbox, Config.place())

    case Call.run(subscribe) do
      {:ok, id} ->
        subscriber = %{id: id, courier: courier, watch: watch, relays?: relay != nil}
        {{:ok, {state.address.token, id}}, put_in(state.subscribers[ref], subscriber)}

      {:error, _} = error ->
        Courier.cancel(courier, fn -> :ok end)
        {error, state}
    end
  end

  defp forget(state, ref, done) do
    {%{id: id, courier: courier}, state} = pop_in(state.subscribers[ref])

    then_handle(
      {:forgotten, courier, done},
      &Native.channel_unsubscribe(&1, state.hub, id),
      state
    )
  end

  # Calls the NIF without waiting for it: `handle_info/2` gets `{tag, result}`.
  defp then_handle(tag, nif, state) do
    case nif.(tag) do
      :pending -> {:noreply, state}
      result -> handle_info({tag, result}, state)
    end
  end
end
