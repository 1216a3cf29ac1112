defmodule GpuMat.Python.Queue do
  @moduledoc false
  # The calls that wait in a pool, in the groups that may be joined. It is pure, and knows nothing of
  # workers. Each step takes constant time for a call, and logarithmic time for a group.
  #
  # Each batched function is a *lane* of groups. All other calls are the one group of the lane
  # `:single`, and are taken one at a time.

  alias GpuMat.Python.{Call, Sorted}

  defmodule Group do
    @moduledoc false
    # `ids` has `count` calls that wait, of which `first` is the oldest, and `gone` that have left.
    # A group is `:later` while it waits for more rows, and otherwise `:due` or `:full`.
    defstruct [:first, :status, ids: :queue.new(), count: 0, gone: 0, rows: 0]
  end

  @type lane :: String.t() | :single
  @type t :: %__MODULE__{}

  defstruct calls: %{},
            bytes: 0,
            groups: %{},
            # For each lane with a group that can go: those as `{number, key}`, and how many are full.
            lanes: %{},
            # The other groups, as `{time, key}`.
            later: Sorted.new()

  @spec count(t()) :: non_neg_integer()
  def count(queue), do: map_size(queue.calls)

  @spec put(t(), Call.t(), integer()) :: t()
  def put(queue, %Call{group: key} = call, now) do
    old = Map.get(queue.groups, key, %Group{first: call})
    new = %{old | ids: :queue.in(call.id, old.ids), count: old.count + 1}
    queue = %{queue | calls: Map.put(queue.calls, call.id, call), bytes: queue.bytes + call.bytes}
    store(queue, key, old, %{new | rows: old.rows + call.rows}, now)
  end

  @spec delete(t(), Call.t(), integer()) :: t()
  def delete(queue, %Call{group: key} = call, now) do
    old = queue.groups[key]
    {queue, new} = remove(queue, %{old | gone: old.gone + 1}, call)
    store(queue, key, old, advance(new, queue.calls), now)
  end

  @doc "Removes a group's oldest call, and those after it that fit into its batch."
  @spec take(t(), term(), integer()) :: {[Call.t(), ...], t()}
  def take(queue, key, now) do
    old = queue.groups[key]
    {calls, queue, new} = take(queue, old, old.first.size, [])
    {calls, store(queue, key, old, new, now)}
  end

  defp take(queue, %{first: call} = group, room, taken)
       when call != nil and (taken == [] or call.rows <= room) do
    {queue, group} = remove(queue, %{group | ids: :queue.drop(group.ids)}, call)
    take(queue, advance(group, queue.calls), room - call.rows, [call | taken])
  end

  defp take(queue, group, _room, taken), do: {:lists.reverse(taken), queue, group}

  @doc "For each lane, its oldest group that can go: `{number, key, lane, whether any is full}`."
  @spec candidates(t()) :: [{non_neg_integer(), term(), lane(), boolean()}]
  def candidates(queue) do
    for {lane, {groups, full}} <- :maps.to_list(queue.lanes) do
      {number, key} = Sorted.first(groups)
      {number, key, lane, full > 0}
    end
  end

  @doc "When the next group's wait ends."
  @spec next_due(t()) :: integer() | nil
  def next_due(queue), do: with({time, _key} <- Sorted.first(queue.later), do: time)

  @doc "Lets the groups go whose wait has ended."
  @spec tick(t(), integer()) :: t()
  def tick(queue, now) do
    with {time, key} when time <= now <- Sorted.first(queue.later) do
      tick(store(queue, key, queue.groups[key], queue.groups[key], now), now)
    else
      _ -> queue
    end
  end

  defp remove(queue, group, call) do
    {%{queue | calls: Map.delete(queue.calls, call.id), bytes: queue.bytes - call.bytes},
     %{group | count: group.count - 1, rows: group.rows - call.rows}}
  end

  # Finds the oldest call again. The ids of calls that have left are dropped when they reach the
  # front, or outnumber the others.
  defp advance(%{count: 0} = group, _calls), do: %{group | first: nil}

  defp advance(%{gone: gone, count: count} = group, calls) when gone > count,
    do: advance(%{group | ids: :queue.filter(&is_map_key(calls, &1), group.ids), gone: 0}, calls)

  defp advance(group, calls) do
    case Map.fetch(calls, :queue.get(group.ids)) do
      {:ok, call} -> %{group | first: call}
      :error -> advance(%{group | ids: :queue.drop(group.ids), gone: group.gone - 1}, calls)
    end
  end

  defp store(queue, key, old, %{count: 0}, _now),
    do: index(%{queue | groups: Map.delete(queue.groups, key)}, key, old, -1)

  defp store(queue, key, old, %{first: first} = new, now) do
    status =
      cond do
        new.rows >= first.size -> :full
        first.arrived + first.wait <= now -> :due
        true -> :later
      end

    new = %{new | status: status}
    queue = %{queue | groups: Map.put(queue.groups, key, new)}

    if status == old.status and first.number == old.first.number,
      do: queue,
      else: queue |> index(key, old, -1) |> index(key, new, 1)
  end

  # Adds a group to its index, or with a `sign` of -1 removes it.
  defp index(queue, _key, %{status: nil}, _sign), do: queue

  defp index(queue, key, %{status: :later, first: first}, sign),
    do: %{queue | later: Sorted.edit(queue.later, {first.arrived + first.wait, key}, sign)}

  defp index(%{lanes: lanes} = queue, key, %{status: status, first: first}, sign) do
    lane = if first.kind == :batch, do: first.function, else: :single
    {groups, full} = Map.get(lanes, lane, {Sorted.new(), 0})
    groups = Sorted.edit(groups, {first.number, key}, sign)

    if Sorted.first(groups) == nil,
      do: %{queue | lanes: Map.delete(lanes, lane)},
      else: %{queue | lanes: Map.put(lanes, lane, {groups, full + full(status) * sign})}
  end

  defp full(status), do: if(status == :full, do: 1, else: 0)
end
