defmodule GpuMat.Python.Queue do
  @moduledoc false
  # The calls that wait in a pool, and the choice of which go next. It is pure.
  #
  # Calls that can be joined share a group. Those that are never joined share the group `:single`.
  # The group with the oldest call goes first. Each step takes logarithmic time, except that groups
  # that are still waiting to fill are skipped one by one.

  @typedoc """
  `number` orders the calls. `size` is the most rows in a batch. `due` is the time, in ms, until
  which the call may wait for others.
  """
  @type call :: %{
          :number => integer(),
          :group => term(),
          :rows => non_neg_integer(),
          :size => pos_integer(),
          :due => integer(),
          optional(atom()) => term()
        }
  @type t :: %__MODULE__{}

  defstruct count: 0,
            # For each group: its calls by number, and their rows.
            groups: %{},
            # Each group, under the number of its oldest call.
            oldest: :gb_trees.empty(),
            # The groups of joinable calls that have enough rows for a batch, as keys.
            full: %{}

  @spec new() :: t()
  def new, do: %__MODULE__{}

  @spec put(t(), call()) :: t()
  def put(queue, call),
    do: change(queue, call, 1, &:gb_trees.insert(call.number, call, &1))

  @spec delete(t(), call()) :: t()
  def delete(queue, call), do: change(queue, call, -1, &:gb_trees.delete(call.number, &1))

  defp change(queue, %{group: group} = call, sign, edit) do
    {before, rows} = Map.get(queue.groups, group, {:gb_trees.empty(), 0})
    {calls, rows} = {edit.(before), rows + sign * call.rows}

    oldest =
      if number = first(before), do: :gb_trees.delete(number, queue.oldest), else: queue.oldest

    number = first(calls)

    %__MODULE__{
      count: queue.count + sign,
      groups:
        if(number,
          do: Map.put(queue.groups, group, {calls, rows}),
          else: Map.delete(queue.groups, group)
        ),
      oldest: if(number, do: :gb_trees.insert(number, group, oldest), else: oldest),
      full:
        if(group != :single and rows >= call.size,
          do: Map.put(queue.full, group, true),
          else: Map.delete(queue.full, group)
        )
    }
  end

  defp first(calls),
    do: if(:gb_trees.is_empty(calls), do: nil, else: elem(:gb_trees.smallest(calls), 0))

  @doc "The oldest call that need not wait any longer, or else the time when there will be one."
  @spec peek(t(), integer()) :: {:ok, call()} | {:later, integer()} | :empty
  def peek(queue, now), do: peek(queue, :gb_trees.iterator(queue.oldest), now, :empty)

  defp peek(queue, groups, now, later) do
    with {number, group, rest} <- :gb_trees.next(groups) do
      call = :gb_trees.get(number, elem(queue.groups[group], 0))

      cond do
        call.due <= now or is_map_key(queue.full, group) -> {:ok, call}
        later == :empty -> peek(queue, rest, now, {:later, call.due})
        true -> peek(queue, rest, now, min(later, {:later, call.due}))
      end
    else
      :none -> later
    end
  end

  @doc "Removes the oldest call of a group, and those after it that fit into its batch."
  @spec take(t(), call()) :: {[call()], t()}
  def take(queue, %{group: :single} = call), do: {[call], delete(queue, call)}
  def take(queue, call), do: take(queue, call.group, call.size, [])

  defp take(queue, group, room, taken) do
    with {calls, _rows} <- queue.groups[group],
         {_, call} when call.rows <= room <- :gb_trees.smallest(calls) do
      take(delete(queue, call), group, room - call.rows, [call | taken])
    else
      _ -> {Enum.reverse(taken), queue}
    end
  end
end
