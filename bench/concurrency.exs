# Many calls in one worker: streams of small items, and the cost of a call on an object.
#
#     mix run bench/concurrency.exs
Code.require_file("support/bench.exs", __DIR__)

defmodule ConcurrencyBench do
  alias GpuMat.Python

  @script Path.expand("concurrency.py", __DIR__)
  @items 200_000

  @spec run() :: :ok
  def run do
    Bench.header("Many calls in one worker")
    {:ok, serial} = Python.start_link(script: @script)
    {:ok, parallel} = Python.start_link(script: @script, concurrency: 10_000)

    one = items_a_second(serial, :count, 1)

    rows =
      for streams <- [100, 1_000, 10_000] do
        [streams | Enum.map([:count_async, :count], &items_a_second(parallel, &1, streams))]
      end

    head = ["Open streams", "Items a second, async generators", "Plain generators"]

    Bench.table([
      head,
      ["1, with `concurrency: 1`", items_a_second(serial, :count_async, 1), one] | rows
    ])

    [[_, plain, _, method] | _] =
      calls =
      for {name, pool} <- [{"1", serial}, {"10,000", parallel}], do: [name | lone_calls(pool)]

    Bench.table([["`concurrency:`", "µs for a function", "A coroutine", "A method"] | calls])

    [[_, hundred, _], [_, thousand, _], [_, most, _]] = rows
    Bench.target("1,000 async streams / one plain stream", thousand / one, :>=, 2)
    Bench.target("time for an item, 10,000 streams / 100", hundred / most, :<=, 1.5)
    Bench.target("a method / a function", method / plain, :<=, 1.05)
  end

  # No stream goes past its first item until all are open.
  defp items_a_second(pool, function, streams) do
    # Thousands of threads are slow.
    items = if function == :count and streams > 1, do: div(@items, 5), else: @items
    {bench, limit} = {self(), div(items, streams)}

    check = fn
      0, 0 -> send(bench, :open) && receive(do: (:go -> 1))
      number, number -> number + 1
    end

    stream = Python.stream(pool, function, [limit], timeout: 600_000)

    readers =
      for _ <- 1..streams, do: Task.async(fn -> ^limit = Enum.reduce(stream, 0, check) end)

    for _ <- readers, do: receive(do: (:open -> :ok))

    time =
      Bench.time(fn ->
        for reader <- readers, do: send(reader.pid, :go)
        Task.await_many(readers, :infinity)
      end)

    (items - streams) * 1.0e6 / time
  end

  # The three take turns in a random order, so that they see the same machine.
  defp lone_calls(pool) do
    targets = [{pool, :echo}, {pool, :echo_async}, {Python.object!(pool, :Echo, []), :echo}]

    time = fn {target, function} ->
      Bench.time(fn -> 7 = Python.call!(target, function, [7]) end)
    end

    rounds = for _ <- 1..5_000, do: Map.new(Enum.shuffle(targets), &{&1, time.(&1)})
    for target <- targets, do: Bench.median(Enum.map(rounds, & &1[target]))
  end
end

ConcurrencyBench.run()
