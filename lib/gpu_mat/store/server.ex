defmodule GpuMat.Store.Server do
  @moduledoc false
  # Knows which process holds each key's term, and who is loading or waiting for a missing one. It
  # touches no mat and signals no other node, so it never waits.
  #
  # The requests come from other nodes too, so they must keep their form. `GpuMat.Store.Client`
  # explains their tickets.

  use GenServer
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.Distribution
  alias GpuMat.Store.Entry

  @impl true
  def init(nil) do
    {:ok,
     %{
       # The entry of each key.
       entries: %{},
       # The put behind each entry that is still opening its mats.
       opening: %{},
       # For each key that is being loaded: the loader's monitor and ticket, and a tree of the callers
       # that wait, by their numbers.
       lines: %{},
       # What each monitor of a ticket stands for: `{:opening, entry}` or `{:line, key, number}`.
       tickets: %{}
     }}
  end

  @impl true
  def handle_call(request, from, state), do: {:noreply, request(request, from, state)}

  defp request(:list, from, state),
    do: reply(state, from, {:ok, Enum.sort(Map.keys(state.entries))})

  defp request({fetch, key, ticket}, from, state)
       when fetch in [:fetch, :fetch_or_wait] and is_map_key(state.entries, key) do
    Entry.fetch(state.entries[key], from, ticket)
    state
  end

  defp request({:fetch, key, _ticket}, from, state),
    do:
      reply(
        state,
        from,
        Result.error(:not_found, "the store has no entry #{inspect(key, limit: 12)}")
      )

  defp request({:fetch_or_wait, key, ticket}, from, state) do
    number = System.unique_integer([:monotonic])
    {ref, state} = watch(state, ticket, {:line, key, number})
    caller = %{ref: ref, from: from, ticket: ticket}

    case state.lines[key] do
      nil -> next_loader(state, key, :gb_trees.from_orddict([{number, caller}]))
      line -> put_in(state.lines[key].waiting, :gb_trees.insert(number, caller, line.waiting))
    end
  end

  defp request({verb, key, ticket, parcel}, from, state) when verb in [:put, :put_new] do
    entry = Entry.start(parcel)
    {ref, state} = watch(state, ticket, {:opening, entry})
    put_in(state.opening[entry], %{verb: verb, key: key, ref: ref, from: from, ticket: ticket})
  end

  defp request({:delete, key}, from, state) do
    {entry, state} = pop_in(state.entries[key])
    # A load that began before the delete must not bring the key back.
    state = if line = state.lines[key], do: replace_loader(state, key, line), else: state
    retire(state, entry, from)
  end

  defp request(_other, from, state),
    do:
      reply(
        state,
        from,
        Result.error(:unsupported, "this process is a store, and does not know the request")
      )

  @impl true
  def handle_info({:opened, entry}, state) when is_map_key(state.opening, entry) do
    {put, state} = pop_in(state.opening[entry])
    {:noreply, state |> unwatch(put.ref) |> install(put, entry) |> answer_line(put.key)}
  end

  def handle_info({:DOWN, ref, _, _, _}, state) when is_map_key(state.tickets, ref) do
    {what, state} = pop_in(state.tickets[ref])
    {:noreply, abandon(state, what, ref)}
  end

  def handle_info({:DOWN, _, _, entry, reason}, state) when is_map_key(state.opening, entry) do
    {put, state} = pop_in(state.opening[entry])
    {:noreply, state |> unwatch(put.ref) |> reply(put.from, failure(reason))}
  end

  def handle_info({:DOWN, _, _, entry, reason}, state) when reason != :normal,
    do: {:noreply, %{state | entries: Map.reject(state.entries, &(elem(&1, 1) == entry))}}

  def handle_info(_other, state), do: {:noreply, state}

  defp failure({:shutdown, {:error, _} = error}), do: error

  defp failure(reason),
    do: Result.error(:system, "the put failed: #{Exception.format_exit(reason)}")

  defp install(state, %{verb: :put, key: key, from: from}, entry),
    do: retire(put_in(state.entries[key], entry), state.entries[key], from)

  defp install(state, %{verb: :put_new, key: key, ticket: ticket} = put, entry) do
    Entry.fetch(state.entries[key] || entry, put.from, ticket)

    if match?(%{loader: %{ticket: ^ticket}}, state.lines[key]),
      do: put_in(state.entries[key], entry),
      else: tap(state, fn _ -> Entry.retire(entry, nil) end)
  end

  defp retire(state, nil, from), do: reply(state, from, :ok)
  defp retire(state, entry, from), do: tap(state, fn _ -> Entry.retire(entry, from) end)

  defp answer_line(%{entries: entries, lines: lines} = state, key)
       when is_map_key(entries, key) and is_map_key(lines, key) do
    {line, lines} = Map.pop!(lines, key)
    waiting = :gb_trees.values(line.waiting)
    Enum.each(waiting, &Entry.fetch(entries[key], &1.from, &1.ticket))
    Enum.reduce([line.loader | waiting], %{state | lines: lines}, &unwatch(&2, &1.ref))
  end

  defp answer_line(state, _key), do: state

  defp replace_loader(state, key, line),
    do: state |> unwatch(line.loader.ref) |> next_loader(key, line.waiting)

  defp next_loader(state, key, waiting) do
    if :gb_trees.is_empty(waiting) do
      %{state | lines: Map.delete(state.lines, key)}
    else
      {_number, loader, waiting} = :gb_trees.take_smallest(waiting)
      put_in(reply(state, loader.from, :load).lines[key], %{loader: loader, waiting: waiting})
    end
  end

  defp abandon(state, {:opening, entry}, _ref) do
    Process.exit(entry, :kill)
    %{state | opening: Map.delete(state.opening, entry)}
  end

  defp abandon(state, {:line, key, number}, ref) do
    case state.lines[key] do
      %{loader: %{ref: ^ref}} = line -> replace_loader(state, key, line)
      line -> put_in(state.lines[key].waiting, :gb_trees.delete(number, line.waiting))
    end
  end

  defp watch(state, ticket, what) do
    ref = Process.monitor(if node(ticket) == node(), do: ticket, else: stand_in(ticket))
    {ref, put_in(state.tickets[ref], what)}
  end

  # Monitoring over a full link would suspend the store, so a local process does it.
  defp stand_in(ticket) do
    spawn(fn ->
      Process.monitor(ticket)
      receive(do: (_down -> :ok))
    end)
  end

  defp unwatch(state, ref) do
    Process.demonitor(ref)
    %{state | tickets: Map.delete(state.tickets, ref)}
  end

  defp reply(state, from, reply), do: tap(state, fn _ -> Distribution.reply(from, reply) end)
end
