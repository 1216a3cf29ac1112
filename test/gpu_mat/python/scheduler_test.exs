defmodule GpuMat.Python.SchedulerTest do
  use ExUnit.Case, async: true
  alias GpuMat.Error
  alias GpuMat.Python.{Call, Scheduler, Slots}
  alias GpuMat.Test.PoolModel

  for slots <- [1, 3] do
    test "under any arrivals, departures, deaths and reloads, each caller gets its own answer " <>
           "once and nothing is left, with #{slots} slot(s) a worker" do
      seen = for seed <- 1..150, {kind, _} <- PoolModel.run(seed, unquote(slots), 400), do: kind

      assert Enum.sort(Enum.uniq(seen)) ==
               Enum.sort(
                 [if(unquote(slots) == 1, do: :kill, else: :replace)] ++
                   ~w(done drained error item object refused result rows stalled unopened)a
               )
    end
  end

  defp run(events, limits \\ []) do
    limits = limits ++ [max_queue: 100_000, max_queue_bytes: :infinity, kill_after: 100]

    Enum.flat_map_reduce(
      events,
      struct!(Scheduler, Map.new(Enum.reverse(limits))),
      &Scheduler.step(&2, &1, 0)
    )
  end

  defp batched(id, fields \\ []),
    do: struct!(%Call{id: id, kind: :batch, function: "f", group: :g, size: 8}, fields)

  defp prepared(actions), do: for({:prepare, job} <- actions, do: Enum.map(job.calls, & &1.id))

  test "a batch that fails runs again in halves, or with its suspects apart" do
    start = [{:submit, Enum.map(1..8, &batched/1)}, {:workers, %{a: 0}}]
    {actions, _} = run(start ++ [{:failed, 8, %Error{reason: :python}, []}])
    assert prepared(actions) == [Enum.to_list(1..8), [1, 2, 3, 4], [5, 6, 7, 8]]
    {actions, _} = run(start ++ [{:failed, 8, %Error{reason: :python}, [2, 7]}])
    assert tl(prepared(actions)) == [[1, 3, 4, 5, 6, 8], [2], [7]]
  end

  test "a slow prepare holds up neither plain calls nor other functions" do
    calls = [batched(1), batched(2, function: "other", group: :other), %Call{id: 3}]
    {actions, _} = run([{:workers, %{a: 0}} | Enum.map(calls, &{:submit, [&1]})])
    assert prepared(actions) == [[1], [2]]
    assert [%{calls: [%{id: 3}]}] = for({:run, job} <- actions, do: job)
  end

  test "a worker with many slots gets two batches that are not full, and then only full ones" do
    run_one = fn id -> [{:submit, [batched(id)]}, {:prepared, 2 * id - 1, {:batch, ""}}] end

    events =
      [{:workers, %{a: 0}}] ++
        run_one.(1) ++ run_one.(2) ++ for(id <- 3..11, do: {:submit, [batched(id)]})

    {actions, _} = run(events, slots: %Slots{each: 64})
    assert prepared(actions) == [[1], [2], Enum.to_list(3..10)]
  end

  test "a call goes to a worker with the newest model" do
    {actions, _} = run([{:workers, %{a: 1, b: 2, c: 1}}, {:submit, [%Call{id: 1}]}])
    assert [%{worker: :b}] = for({:run, job} <- actions, do: job)
  end

  test "the work for each call does not grow with the queue" do
    [small, large] =
      for count <- [200, 20_000] do
        submits =
          for id <- 1..count, do: {:submit, [batched(id, group: rem(id, div(count, 2)), wait: 9)]}

        leaves = for id <- count..1//-1, do: {:leave, id, :abandoned}
        {:reductions, before} = Process.info(self(), :reductions)
        {_, scheduler} = run([{:workers, %{a: 0}} | submits] ++ leaves)
        assert Scheduler.idle?(scheduler)
        (elem(Process.info(self(), :reductions), 1) - before) / count
      end

    assert large < 3 * small
  end
end
