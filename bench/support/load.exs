defmodule Bench.Load do
  @moduledoc false
  # Many callers of one job, which gives `{:ok, _}` when it has been answered.

  @type job :: (-> term())

  @doc "Each caller sends its next call when it has its answer. Gives the answers a second."
  @spec closed_loop(pos_integer(), job()) :: float()
  def closed_loop(callers, job) do
    # The answers, and whether to stop.
    counts = :counters.new(2, [:write_concurrency])

    step = fn ->
      case job.() do
        {:ok, _} -> :counters.add(counts, 1, 1)
        :failed_as_meant -> :ok
      end
    end

    loop = fn -> Enum.find(Stream.repeatedly(step), fn _ -> :counters.get(counts, 2) > 0 end) end
    callers = for _ <- 1..callers, do: Task.async(loop)
    Process.sleep(700)
    rate = rate(counts, 2_000)
    :counters.add(counts, 2, 1)
    Task.await_many(callers, :infinity)
    rate
  end

  @doc "How much the first counter grows in a second, measured over the next `ms`."
  @spec rate(:counters.counters_ref(), pos_integer()) :: float()
  def rate(counts, ms) do
    before = :counters.get(counts, 1)
    time = Bench.time(fn -> Process.sleep(ms) end)
    (:counters.get(counts, 1) - before) * 1.0e6 / time
  end

  @doc """
  Callers arrive at this rate for 3 s, whatever becomes of the earlier ones. The first second is not
  counted.
  """
  @spec open_loop(number(), job()) :: map()
  def open_loop(rate, job) do
    {test, start, sources} = {self(), System.monotonic_time(:microsecond), 8}
    now = fn -> System.monotonic_time(:microsecond) - start end

    call = fn ->
      began = now.()
      with {:ok, _} <- job.(), do: send(test, {:answered, now.(), (now.() - began) / 1000})
    end

    arrive = fn _tick, sent ->
      Process.sleep(1)
      due = trunc(min(now.(), 3.0e6) * rate / 1.0e6 / sources)
      for _ <- (sent + 1)..due//1, do: spawn_link(call)
      if now.() < 3.0e6, do: {:cont, due}, else: {:halt, due}
    end

    tasks =
      for _ <- 1..sources,
          do: Task.async(fn -> Enum.reduce_while(Stream.cycle([0]), 0, arrive) end)

    [first, _, last] = for second <- 1..3, do: peak_memory(fn -> now.() < second * 1.0e6 end)
    sent = Enum.sum(Task.await_many(tasks, :infinity))
    times = for {at, ms} <- answers(), at > 1.0e6 and at < 3.0e6, do: ms

    %{
      offered: sent * 1.0e6 / 3.0e6,
      answered: length(times) / 2,
      times: times,
      first: first,
      last: last
    }
  end

  defp answers,
    do: receive(do: ({:answered, at, ms} -> [{at, ms} | answers()]), after: (500 -> []))

  # One sample would say little: memory rises and falls by a batch's size many times a second.
  defp peak_memory(go_on?) do
    Stream.interval(25)
    |> Stream.take_while(fn _ -> go_on?.() end)
    |> Stream.map(fn _ -> (:erlang.memory(:total) + GpuMat.stats().live_bytes) / 1024 ** 2 end)
    |> Enum.max()
  end
end
