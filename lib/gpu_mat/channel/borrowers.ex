defmodule GpuMat.Channel.Borrowers do
  @moduledoc false
  # The queue of callers that wait in `loan/2` for a free buffer, oldest first. It needs no limit of
  # its own, since each entry is a live process on this node.
  #
  # A caller is identified by the reference of its monitor. The channel gets `{:borrower_down, ref,
  # ...}` if the caller exits and `{:overdue, ref}` at its deadline, and calls `remove/2` for both.

  alias GpuMat.Runtime.Deadline

  @type borrower :: {GenServer.from(), timeout()}
  @opaque t :: %{
            line: :gb_trees.tree(integer(), reference()),
            waiting: %{reference() => {integer(), reference() | nil, borrower()}}
          }

  @spec new() :: t()
  def new, do: %{line: :gb_trees.empty(), waiting: %{}}

  @spec empty?(t()) :: boolean()
  def empty?(borrowers), do: map_size(borrowers.waiting) == 0

  @spec add(t(), borrower(), Deadline.t()) :: t()
  def add(borrowers, {{pid, _tag}, _timeout} = borrower, deadline) do
    ref = :erlang.monitor(:process, pid, tag: :borrower_down)
    place = System.unique_integer([:monotonic])

    timer =
      if deadline != :infinity,
        do: Process.send_after(self(), {:overdue, ref}, Deadline.left(deadline))

    %{
      line: :gb_trees.insert(place, ref, borrowers.line),
      waiting: Map.put(borrowers.waiting, ref, {place, timer, borrower})
    }
  end

  @doc "Removes the one that has waited longest. There must be one."
  @spec pop(t()) :: {borrower(), t()}
  def pop(borrowers), do: remove(borrowers, elem(:gb_trees.smallest(borrowers.line), 1))

  @spec remove(t(), reference()) :: {borrower() | nil, t()}
  def remove(borrowers, ref) do
    case Map.pop(borrowers.waiting, ref) do
      {{place, timer, borrower}, waiting} ->
        # No :flush, which would search the mailbox. A late message finds nothing to remove.
        Process.demonitor(ref)
        if timer, do: Process.cancel_timer(timer, async: true, info: false)
        {borrower, %{line: :gb_trees.delete(place, borrowers.line), waiting: waiting}}

      {nil, _} ->
        {nil, borrowers}
    end
  end
end
