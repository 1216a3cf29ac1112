defmodule GpuMat.Memory.Pressure do
  @moduledoc false
  # Runs calls that may allocate. One that runs out of memory or descriptors is tried again in rounds.
  # The first round collects the caller, and later ones every process that has had a mat. The core
  # decides whether to go on and how long to wait (`GpuMat.Native.relieve/3`). No other Elixir code
  # retries after a shortage.

  alias GpuMat.Native
  alias GpuMat.Diagnostics.Report
  alias GpuMat.Memory.{Collector, Debt}
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.{Config, Deadline, Result}

  @typep nif(value) :: (reference() -> Native.answer(value))

  @doc "Runs a call that may allocate, and retries it after a shortage, but not past the deadline."
  @spec run(nif(value), Deadline.t()) :: Result.t(value) when value: var
  def run(nif, deadline \\ :infinity) do
    prepare()
    retry(Call.await(nif), nif, deadline)
  end

  @doc "What `run/2` does before a call's first attempt."
  @spec prepare() :: term()
  def prepare do
    Debt.collect_if_due()
    Config.apply_memory_limit()
  end

  @doc "Like `run/2`, for a call whose first attempt has been made."
  @spec retry(Native.result(value), nif(value), Deadline.t()) :: Result.t(value)
        when value: var
  def retry(answer, nif, deadline \\ :infinity)

  def retry({:error, {{_, _lacking}, _, _}} = answer, nif, deadline),
    do: retry(answer, nif, deadline, 0, System.monotonic_time(:millisecond))

  def retry(answer, _nif, _deadline), do: Call.wrap(answer)

  defp retry({:error, {{_, lacking}, _, _}} = error, nif, deadline, round, since) do
    collect(round, deadline)
    elapsed = System.monotonic_time(:millisecond) - since
    shortage = %{of_descriptors: lacking == :descriptors, round: round, elapsed_ms: elapsed}

    case Call.await(&Native.relieve(&1, shortage, Deadline.ms(deadline))) do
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
    Debt.collect()
    # Destructors run after the collection, when the scheduler next has a moment.
    :erlang.yield()
  end

  defp collect(_round, deadline), do: Collector.collect(deadline)
end
