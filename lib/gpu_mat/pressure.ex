defmodule GpuMat.Pressure do
  @moduledoc false
  # The garbage collector sees a mat as a few words, whatever memory is behind it. This module
  # makes up for that in two ways.
  #
  # Each process counts the bytes that it has acquired and not released since it last collected,
  # and collects when they pass a threshold.
  #
  # A call that runs out of memory or descriptors is tried again after collecting ever more
  # widely: the caller, then this node and the nodes that hold its buffers.

  alias GpuMat.{Call, Collector, Config, Deadline, Native, Report}

  @shortages [:out_of_memory, :descriptors]
  @debt __MODULE__
  @threshold 128 * 1024 * 1024
  # A small buffer still takes a descriptor or a mapping.
  @least_cost 1024 * 1024
  # A collection costs in proportion to the heap, so a large heap may run up more debt first.
  @debt_per_heap_word 512
  # Pauses in ms. After the first, they are only for consumers that may be about to let go.
  @pauses [1, 2, 4, 8, 16, 32, 64, 128]
  # While an open is under way these are repeated, for so many ms: its holder may be starting CUDA.
  @last_pauses [64, 128]
  @opening_patience 5_000

  @doc "Like `run/1`, for a call that gives the process a mat of `bytes`."
  @spec acquire(non_neg_integer(), (reference() -> Native.answer(value))) :: Call.result(value)
        when value: var
  def acquire(bytes, nif) do
    collect_if_due()
    with {:ok, _} = ok <- run(nif), :ok <- acquired(bytes), do: ok
  end

  @spec collect_if_due() :: :ok
  def collect_if_due do
    if overdue?(Process.get(@debt, 0)), do: collect_self()
    :ok
  end

  @spec acquired(non_neg_integer()) :: :ok
  def acquired(bytes) do
    Process.put(@debt, Process.get(@debt, 0) + max(bytes, @least_cost))
    :ok
  end

  @doc "Takes the size that `acquire/2` was given, or nil if the mat was released already."
  @spec released(non_neg_integer() | nil) :: :ok
  def released(nil), do: :ok

  def released(bytes) do
    if debt = Process.get(@debt), do: Process.put(@debt, max(debt - max(bytes, @least_cost), 0))
    :ok
  end

  defp overdue?(debt) when debt < @threshold, do: false

  defp overdue?(debt) do
    {:total_heap_size, words} = Process.info(self(), :total_heap_size)
    debt >= words * @debt_per_heap_word
  end

  defp collect_self do
    :erlang.garbage_collect()
    Process.delete(@debt)
  end

  @doc "Runs a call that may allocate."
  @spec run((reference() -> Native.answer(value))) :: Call.result(value) when value: var
  def run(nif) do
    Config.apply_memory_limit()
    retry(Call.await(nif), nif)
  end

  @doc "Like `run/1`, for a call whose first attempt has been made."
  @spec retry(Native.result(value), (reference() -> Native.answer(value))) :: Call.result(value)
        when value: var
  def retry({:error, {reason, _, _}} = answer, nif) when reason in @shortages,
    do: retry(answer, nif, [:self | @pauses], Deadline.new(@opening_patience))

  def retry(answer, _nif), do: Call.wrap(answer)

  defp retry({:error, {reason, _, _}} = error, nif, remedies, deadline)
       when reason in @shortages do
    again? =
      List.first(remedies) in @last_pauses and Deadline.left(deadline) > 0 and
        Report.stats().opening > 0

    cond do
      not relieve(remedies, reason) -> error |> Call.wrap() |> Report.explain(nil)
      again? -> retry(Call.await(nif), nif, @last_pauses, deadline)
      true -> retry(Call.await(nif), nif, tl(remedies), deadline)
    end
  end

  defp retry(answer, _nif, _remedies, _deadline), do: Call.wrap(answer)

  defp relieve([], _reason), do: false

  defp relieve([:self | _], reason) do
    collect_self()
    # Destructors run after the collection, when the scheduler next has a moment.
    :erlang.yield()
    # Allocating trims by itself, but opening a socket does not.
    if reason == :descriptors, do: Report.trim()
    true
  end

  defp relieve([pause | _], _reason) do
    with true <- pause == hd(@pauses) or lent?() do
      Collector.collect()
      Process.sleep(pause)
      true
    end
  end

  defp lent?, do: not match?(%{handles: 0, opening: 0, leases: 0}, Report.stats())
end
