defmodule GpuMat.Python.Queue do
  @moduledoc false
  # The calls that wait in a pool, in the groups that may be joined. It is pure, and knows nothing of
  # workers. Each step takes constant time for a call, and logarithmic time for a group.
  #
  # Each batched function is a *lane* of groups. So is each worker, with a group for each of its objects.
  # All other calls are the one group of the lane `:single`. Only a batched function's are taken together.

  alias GpuMat.Python.{Call, Sorted}

  defmodule Group do
    @moduledoc false
    # `ids` has `count` calls that wait, of which `first` is the oldest, and `gone` that have left.
    # A group is `:later` while it waits for more rows, and otherwise `:held`, `:due` or `:full`.
    defstruct [:first, :status, ids: :queue.new(), count: 0, gone: 0, rows: 0, cost: 0]
  end

  @type lane :: String.t() | :single | {:worker, term()}
  @type t :: %__MODULE__{}

  defstruct calls: %{},
            bytes: 0,
            # How many of the calls close an object. They are the pool's own, and take no room.
            closes: 0,
            groups: %{},
            # The keys of the groups that must not go now.
            held: %{},
            # For each lane with a group that can go: those as `{number, key}`, and how many are full.
            lanes: %{},
            # The other groups, as `{time, key}`.
            later: Sorted.new()

  @spec count(t()) :: non_neg_integer()
  def count(queue), do: map_size(queue.calls) - queue.closes

  @spec put(t(), Call.t(), integer()) :: t()
  def put(queue, %Call{group: key} = call, now) do
    old = Map.get(queue.groups, key, %Group{first: call})
    new = %{old | ids: :queue.in(call.id, old.ids), count: old.count + 1}
    queue = %{queue | calls: Map.put(queue.calls, call.id, call), bytes: queue.bytes + call.bytes}
    new = %{new | rows: old.rows + call.rows, cost: old.cost + call.cost}
    store(count_close(queue, call, 1), key, old, new, now)
  end

  @doc "Keeps a group's calls from going, or lets them go again."
  @spec hold(t(), term(), boolean(), integer()) :: t()
  def hold(%{held: held} = queue, key, held?, now) do
    queue = %{queue | held: if(held?, do: Map.put(held, key, true), else: Map.delete(held, key))}
    if group = queue.groups[key], do: store(queue, key, group, group, now), else: queue
  end

  @spec members(t(), term()) :: [Call.t()]
  def members(queue, key) do
    ids = :queue.to_list(Map.get(queue.groups, key, %Group{}).ids)
    for id <- ids, call = queue.calls[id], do: call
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
    {calls, queue, new} = take(queue, old, old.first.size, 0, [])
    {calls, store(queue, key, old, new, now)}
  end

  defp take(queue, %{first: call} = group, room, spent, taken)
       when call != nil and
              (taken == [] or (call.rows <= room and spent + call.cost <= call.budget)) do
    {queue, group} = remove(queue, %{group | ids: :queue.drop(group.ids)}, call)
    take(queue, advance(group, queue.calls), room - call.rows, spent + call.cost, [call | taken])
  end

  defp take(queue, group, _room, _spent, taken), do: {:lists.reverse(taken), queue, group}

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
    queue = %{queue | calls: Map.delete(queue.calls, call.id), bytes: queue.bytes - call.bytes}
    group = %{group | rows: group.rows - call.rows, cost: group.cost - call.cost}
    {count_close(queue, call, -1), %{group | count: group.count - 1}}
  end

  defp count_close(queue, %{kind: :close}, sign), do: %{queue | closes: queue.closes + sign}
  defp count_close(queue, _call, _sign), do: queue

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
        is_map_key(queue.held, key) -> :held
        new.rows >= first.size or new.cost >= first.budget -> :full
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
  defp index(queue, _key, %{status: status}, _sign) when status in [nil, :held], do: queue

  defp index(queue, key, %{status: :later, first: first}, sign),
    do: %{queue | later: Sorted.edit(queue.later, {first.arrived + first.wait, key}, sign)}

  defp index(%{lanes: lanes} = queue, key, %{status: status, first: first}, sign) do
    lane = lane(first)
    {groups, full} = Map.get(lanes, lane, {Sorted.new(), 0})
    groups = Sorted.edit(groups, {first.number, key}, sign)

    if Sorted.first(groups) == nil,
      do: %{queue | lanes: Map.delete(lanes, lane)},
      else: %{queue | lanes: Map.put(lanes, lane, {groups, full + full(status) * sign})}
  end

  defp lane(%{kind: :batch, function: function}), do: function
  defp lane(%{worker: nil}), do: :single
  defp lane(%{worker: worker}), do: {:worker, worker}

  defp full(status), do: if(status == :full, do: 1, else: 0)
end
