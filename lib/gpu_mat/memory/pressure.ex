defmodule GpuMat.Memory.Pressure do
  @moduledoc false
  # Makes garbage collection respond to the memory behind mats. The VM sees a mat as a few words,
  # however large its buffer, so it would not collect in time. This module helps in two ways.
  #
  # First, each process counts its *debt*: the bytes that it has acquired and not released since it
  # last collected. It collects when the debt passes a threshold.
  #
  # Second, a call that runs out of memory or descriptors is tried again in rounds. The first round
  # collects the caller, and later ones every process that has had a mat. The core decides whether
  # to go on and how long to wait (`GpuMat.Native.relieve/5`). No other Elixir code retries after a
  # shortage.

  alias GpuMat.Native
  alias GpuMat.Diagnostics.Report
  alias GpuMat.Memory.Collector
  alias GpuMat.Native.{Call, Mark}
  alias GpuMat.Runtime.{Config, Deadline}

  @debt __MODULE__
  @threshold 128 * 1024 * 1024
  # The least that a mat adds to the debt, since even a small one takes a descriptor or a mapping.
  @least_cost 1024 * 1024
  # A collection costs in proportion to the heap, so a large heap may run up more debt first.
  @debt_per_heap_word 512

  @typep nif(value) :: (reference() -> Native.answer(value))

  @doc "Like `run/2`, for a call that gives the process a mat of `bytes`."
  @spec acquire(non_neg_integer(), nif(value), Deadline.t()) :: Call.result(value) when value: var
  def acquire(bytes, nif, deadline \\ :infinity) do
    collect_if_due()
    with {:ok, _} = ok <- run(nif, deadline), :ok <- acquired(bytes), do: ok
  end

  @spec collect_if_due() :: :ok
  def collect_if_due do
    if overdue?(Process.get(@debt, 0)), do: collect_self()
    :ok
  end

  @doc "Adds a new mat's size to the calling process's debt."
  @spec acquired(non_neg_integer()) :: :ok
  def acquired(bytes) do
    Process.put(@debt, Process.get(@debt, 0) + max(bytes, @least_cost))
    Mark.mark_self()
  end

  @doc "Subtracts a released mat's size from the debt. The size is nil if it was released already."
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

  @doc "Runs a call that may allocate, and retries it after a shortage, but not past the deadline."
  @spec run(nif(value), Deadline.t()) :: Call.result(value) when value: var
  def run(nif, deadline \\ :infinity) do
    Config.apply_memory_limit()
    retry(Call.await(nif), nif, deadline)
  end

  @doc "Like `run/2`, for a call whose first attempt has been made."
  @spec retry(Native.result(value), nif(value), Deadline.t()) :: Call.result(value)
        when value: var
  def retry(answer, nif, deadline \\ :infinity)

  def retry({:error, {{_, _lacking}, _, _}} = answer, nif, deadline),
    do: retry(answer, nif, deadline, 0, System.monotonic_time(:millisecond))

  def retry(answer, _nif, _deadline), do: Call.wrap(answer)

  defp retry({:error, {{_, lacking}, _, _}} = error, nif, deadline, round, since) do
    collect(round, deadline)
    elapsed = System.monotonic_time(:millisecond) - since
    relieve = &Native.relieve(&1, lacking == :descriptors, round, elapsed, Deadline.ms(deadline))

    case Call.await(relieve) do
      {:ok, true} ->
        retry(Call.await(nif), nif, deadline, round + 1, since)

      # The core stops when no memory is left to come back. The last of it may have come back since
      # the attempt that failed, so only an attempt after that verdict is final.
      _ ->
        last = if Deadline.left(deadline) == 0, do: error, else: Call.await(nif)
        last |> Call.wrap() |> Report.explain(nil)
    end
  end

  defp retry(answer, _nif, _deadline, _round, _since), do: Call.wrap(answer)

  defp collect(0, _deadline) do
    collect_self()
    # Destructors run after the collection, when the scheduler next has a moment.
    :erlang.yield()
  end

  defp collect(_round, deadline), do: Collector.collect(deadline)
end
