defmodule GpuMat.Sharing.Watcher do
  @moduledoc false
  # Revokes handles when a process that they watch exits.
  #
  # There is one monitor for each watched process, however many handles watch it. Those handles
  # carry a number, its *tag*, and the process's exit revokes all handles with that tag. The tags
  # are kept in the NIF, where callers read them without a message and where they survive a restart
  # of this server.
  #
  # A lost link is not an exit: the monitor is set again when the node comes back.
  #
  # Every `share` with a watch may need this server, so it must never block. It does not wait for a
  # revocation, and it does not signal other nodes, since a full link would suspend it. A
  # `GpuMat.Sharing.Watcher.Relay` for each node sets the monitors there.

  use GenServer
  alias GpuMat.Native
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution
  alias GpuMat.Sharing.Watcher.Relay

  @name GpuMat.Watcher

  @typedoc "`:exit` revokes on any exit. `:crash` spares a normal one. `:down` counts a lost link too."
  @type watch :: {pid(), :exit | :crash | :down}

  @type entry :: {key :: binary(), tag :: integer()}

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_arg), do: GenServer.start_link(__MODULE__, nil, name: @name)

  @doc "Calls `share` with the tags that the handle must carry."
  @spec tagging([watch()], ([integer()] -> result)) :: result when result: var
  def tagging([], share), do: share.([])

  def tagging(watches, share) do
    entries = Enum.map(watches, &watch/1)
    result = share.(Enum.map(entries, &elem(&1, 1)))
    Enum.each(entries, &tagged/1)
    result
  end

  @doc """
  Starts a watch that many handles will share. Give each handle the entry's tag, and call `tagged/1`
  after issuing it.
  """
  @spec watch(watch()) :: entry()
  def watch(watch) do
    key = :erlang.term_to_binary(watch)
    {key, Native.watch_get(key) || start_watching(key)}
  end

  @doc """
  If the watched process exited while `share` ran, its tag was revoked too early. This monitors it
  again, so that the new handle is revoked too.
  """
  @spec tagged(entry()) :: :ok
  def tagged({key, tag}),
    do:
      if(Native.watch_get(key) == tag,
        do: :ok,
        else: GenServer.cast(@name, {:monitor, key, tag})
      )

  @doc """
  Waits until the monitor has been sent, so that it reaches the process before the caller's next
  message does. A `:crash` watch needs that, because a monitor that arrives after a normal exit
  reports `:noproc`, which looks like a crash.
  """
  @spec await(watch(), Deadline.t()) :: :ok | :timeout
  def await({pid, _kind}, _deadline) when node(pid) == node(), do: :ok

  def await({pid, _kind} = watch, deadline) do
    key = :erlang.term_to_binary(watch)

    # Callers wait for a full link by themselves, so that they do not pile up in the server.
    with nil <- Native.watch_get(key),
         :ok <- Distribution.await_room(node(pid), deadline),
         server when is_pid(server) <- Process.whereis(@name),
         :timeout <- Distribution.call(server, {:await, key}, Deadline.at_least(deadline)) do
      :timeout
    else
      :timeout -> :timeout
      _watched_or_not_running -> :ok
    end
  end

  defp start_watching(key) do
    GenServer.call(@name, {:watch, key}, :infinity)
  catch
    # The server is not running. It monitors the processes of all stored tags when it starts.
    :exit, _not_running -> Native.watch_put(key)
  end

  @impl true
  def init(nil) do
    :ok = :net_kernel.monitor_nodes(true, node_type: :all)
    stored = Stream.unfold(Native.watch_next(""), &(&1 && {&1, Native.watch_next(elem(&1, 0))}))

    state = %{
      # The entry of each monitor. Its tag is nil until the relay has set the monitor, if callers of
      # `await/2` are waiting for that. `awaited` lists those callers by key.
      monitors: %{},
      awaited: %{},
      # Each node's relay and its number of monitors.
      relays: %{},
      # The entries of each node whose link is lost.
      cut_off: %{}
    }

    {:ok, Enum.reduce(stored, state, &monitor/2)}
  end

  @impl true
  def handle_call({:watch, key}, _from, state) do
    case Native.watch_get(key) do
      nil ->
        # Monitor first: a caller that finds the tag may send its handle at once.
        {ref, state} = start_monitor(pid(key), state)
        tag = Native.watch_put(key)
        {:reply, tag, put_in(state.monitors[ref], {key, tag})}

      tag ->
        {:reply, tag, state}
    end
  end

  def handle_call({:await, key}, from, state) do
    cond do
      Native.watch_get(key) -> {:reply, :ok, state}
      state.awaited[key] -> {:noreply, update_in(state.awaited[key], &[from | &1])}
      true -> {:noreply, monitor({key, nil}, put_in(state.awaited[key], [from]))}
    end
  end

  @impl true
  def handle_cast({:monitor, key, tag}, state), do: {:noreply, monitor({key, tag}, state)}

  @impl true
  def handle_info({:monitoring, ref}, state) do
    case state.monitors[ref] do
      {key, nil} ->
        tag = Native.watch_put(key)
        {callers, state} = pop_in(state.awaited[key])
        Enum.each(callers, &GenServer.reply(&1, :ok))
        {:noreply, put_in(state.monitors[ref], {key, tag})}

      _nobody_waits ->
        {:noreply, state}
    end
  end

  def handle_info({:DOWN, ref, :process, pid, reason}, state) do
    {{key, tag} = entry, state} = pop_in(state.monitors[ref])
    state = end_monitor(node(pid), state)

    case {:erlang.binary_to_term(key), reason} do
      {{_, :exit}, :noconnection} when node(pid) != node() ->
        {:noreply, await_node(node(pid), entry, state)}

      {{_, kind}, reason} ->
        Native.watch_delete(key, tag)
        # Do not wait for the result: it may need an answer from the owner of a forwarded handle.
        if kind != :crash or crash?(pid, reason), do: Native.revoke_tag(make_ref(), tag)
        {:noreply, state}
    end
  end

  def handle_info({:nodeup, node, _info}, state) do
    {entries, cut_off} = Map.pop(state.cut_off, node, [])
    {:noreply, Enum.reduce(entries, %{state | cut_off: cut_off}, &monitor/2)}
  end

  def handle_info(_other, state), do: {:noreply, state}

  defp await_node(node, entry, state) do
    if node in Node.list(:connected),
      do: monitor(entry, state),
      else: update_in(state.cut_off[node], &[entry | &1 || []])
  end

  defp crash?(pid, :noconnection), do: node(pid) == node()
  defp crash?(_pid, reason), do: reason != :normal

  defp monitor({key, _tag} = entry, state) do
    {ref, state} = start_monitor(pid(key), state)
    put_in(state.monitors[ref], entry)
  end

  defp start_monitor(pid, state) when node(pid) == node(), do: {Process.monitor(pid), state}

  defp start_monitor(pid, state) do
    {relay, count} = state.relays[node(pid)] || {Relay.start_link(), 0}
    {Relay.monitor(relay, pid), put_in(state.relays[node(pid)], {relay, count + 1})}
  end

  defp end_monitor(node, state) do
    case state.relays[node] do
      nil ->
        state

      {relay, 1} ->
        Relay.stop(relay)
        %{state | relays: Map.delete(state.relays, node)}

      {relay, count} ->
        put_in(state.relays[node], {relay, count - 1})
    end
  end

  defp pid(key), do: key |> :erlang.binary_to_term() |> elem(0)
end
