defmodule GpuMat.Python.ConcurrencyTest do
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir
  @long [timeout: 60_000]

  defp at_once(items, fun),
    do: items |> Enum.map(&Task.async(fn -> fun.(&1) end)) |> Task.await_many(60_000)

  # Starts a call that makes a folder once it runs, and kills its caller then.
  defp abandon(dir, call) do
    started = new_path(dir)
    caller = spawn(fn -> call.(started) end)
    await_path(started)
    Process.exit(caller, :kill)
  end

  test "coroutines, plain functions and batches overlap, and each caller gets its own answer" do
    for function <- [:meet, :meet_async] do
      pool = start_many(concurrency: 64)
      assert at_once(1..64, &Python.call!(pool, function, [64, &1], @long)) == Enum.to_list(1..64)
    end

    pool = start_many(concurrency: 3, batch: [meet_in_batch: [size: 1]])
    call = &Python.call!(pool, :meet_in_batch, [[&1]], [kwargs: [count: 3]] ++ @long)
    assert at_once(1..3, call) == [[1], [2], [3]]
  end

  test "a worker has no more calls than its concurrency, and the least loaded gets the next", %{
    tmp_dir: dir
  } do
    {pool, gate} = {start_many(concurrency: 2, workers: 2), new_path(dir)}
    call = fn -> Python.call(pool, :gate, [gate], @long) end
    first = [Task.async(call), Task.async(call)]
    eventually(fn -> states(pool) == [:busy, :busy] end)
    more = for _ <- 1..3, do: Task.async(call)
    eventually(fn -> Python.info(pool).queued == 1 end)
    File.touch!(gate)
    assert Enum.uniq(Task.await_many(first ++ more)) == [{:ok, nil}]
  end

  test "mats go both ways in coroutines, and are the caller's again afterwards" do
    pool = start_many(concurrency: 8)

    at_once(1..100, fn n ->
      mat = GpuMat.upload!(<<n, 0, 1>>, :u8, {3})
      reversed = Python.call!(pool, :reverse, [mat], @long)
      assert {GpuMat.download!(reversed), GpuMat.fill(mat, 0)} == {<<1, 0, n>>, :ok}
      GpuMat.release!(reversed)
    end)

    assert_worker_empty(pool)
  end

  for function <- [:numbers, :numbers_async] do
    test "streams of #{function} keep their order, and one that is not read delays no other" do
      {pool, function} = {start_many(concurrency: 201), unquote(function)}

      pool
      |> Python.stream(function, ["slow", 1], @long)
      |> Enum.each(fn {"slow", 0} ->
        at_once(1..200, fn name ->
          assert Enum.take(Python.stream(pool, function, [name], @long), 30) ==
                   for(number <- 0..29, do: {name, number})
        end)
      end)

      eventually(fn -> length(Python.call!(pool, :seen, [])) == 201 end)
    end
  end

  for concurrency <- [1, 4] do
    test "with a concurrency of #{concurrency}, a call whose caller has gone is cancelled", %{
      tmp_dir: dir
    } do
      pool = start_many(concurrency: unquote(concurrency), kill_after: :infinity)
      {worker, mat} = {os_pids(pool), GpuMat.new!(:u8, {4})}
      functions = ~w(poll poll_on_loop poll_on_thread wait wait_to_yield)

      for function <- functions do
        abandon(dir, fn started ->
          if function == "wait_to_yield",
            do: Enum.to_list(Python.stream(pool, function, [function, started, mat], @long)),
            else: Python.call(pool, function, [function, started, mat], @long)
        end)

        eventually(fn -> states(pool) == [:idle] end)
      end

      assert Python.call!(pool, :seen, []) == Enum.map(functions, &"cancelled #{&1}")
      assert os_pids(pool) == worker
      eventually(fn -> GpuMat.fill(mat, 0) == :ok end)
    end

    test "with a concurrency of #{concurrency}, the event loop runs between calls", %{
      tmp_dir: dir
    } do
      pool = start_many(concurrency: unquote(concurrency), init: "#{dir}/ticked")
      assert Python.call(pool, :start_ticking, []) == {:ok, nil}
      await_path("#{dir}/ticked")
    end
  end

  test "callers that leave at any moment disturb no other, and no worker" do
    for concurrency <- [1, 8] do
      pool = start_many(concurrency: concurrency, kill_after: :infinity)
      {worker, mat} = {os_pids(pool), GpuMat.upload!("ab", :u8, {2})}

      at_once(1..8, fn caller ->
        for round <- 1..100 do
          opts = [timeout: rem(round, 3)]
          Python.call(pool, :reverse, [mat], opts)
          spawn_link(fn -> Python.call(pool, :meet_async, [1, 0], opts) end)

          assert Enum.take(Python.stream(pool, :numbers_async, [caller], @long), 1) == [
                   {caller, 0}
                 ]
        end
      end)

      collect_everything()
      assert os_pids(pool) == worker
      assert_worker_empty(pool)
    end
  end

  @tag :capture_log
  test "a call that ignores its cancellation has its worker replaced once the others have ended",
       %{tmp_dir: dir} do
    {pool, gate} = {start_many(concurrency: 4, kill_after: 20), new_path(dir)}
    [old] = os_pids(pool)

    other =
      Task.async(fn -> GpuMat.download!(Python.call!(pool, :gated_result, [gate], @long)) end)

    eventually(fn -> states(pool) == [:busy] end)
    abandon(dir, &Python.call(pool, :stuck, [&1], @long))
    eventually(fn -> states(pool) == [:busy, :idle] end)
    assert {Python.call(pool, :seen, []), running?(old)} == {{:ok, []}, true}
    File.touch!(gate)
    assert Task.await(other) == "whole"
    eventually(fn -> states(pool) == [:idle] end)
    assert {Python.info(pool).restarts, running?(old)} == {1, false}
  end

  @tag :capture_log
  test "a coroutine that blocks the loop gets its worker replaced, and every caller an answer", %{
    tmp_dir: dir
  } do
    pool = start_many(concurrency: 4, kill_after: 20, retire_after: 200)
    {[old], started} = {os_pids(pool), new_path(dir)}
    patient = Task.async(fn -> Python.call(pool, :wait, ["a", started], timeout: :infinity) end)
    await_path(started)
    abandon(dir, &Python.call(pool, :stuck_on_loop, [&1], @long))
    assert {:error, %{reason: :worker_down, message: message}} = Task.await(patient, 60_000)
    assert message =~ ":retire_after"
    assert Python.call(pool, :meet_async, [1, 7], @long) == {:ok, 7}
    eventually(fn -> not running?(old) end)
  end

  @tag :capture_log
  test "a call that exits ends its worker, as with one call at a time" do
    pool = start_many(concurrency: 4)
    assert {:error, %{reason: :worker_down, message: message}} = Python.call(pool, :leave, [])
    assert message =~ "status 3"
  end

  test "a reload and a stop let open streams finish" do
    pool = start_many(concurrency: 4)
    {test, stream} = {self(), Python.stream(pool, :numbers_async, ["a", 3], @long)}
    step = fn item -> send(test, item) && receive(do: (:go -> item)) end
    reader = Task.async(fn -> Enum.map(stream, step) end)
    assert_receive {"a", 0}
    assert Python.reload(pool) == :ok
    stop = Task.async(fn -> GenServer.stop(pool) end)
    eventually(fn -> not Python.ready?(pool) end)
    for _ <- 1..3, do: send(reader.pid, :go)
    assert Task.await(reader) == [{"a", 0}, {"a", 1}, {"a", 2}]
    assert Task.await(stop) == :ok
  end

  test "streams that ask at once each get their own items, while others leave", %{tmp_dir: dir} do
    script = """
    def plain(first): yield from range(first, first + 9)
    async def on_loop(first):
        for item in plain(first): yield item
    """

    {pool, test} = {start_script(dir, script, workers: 2, concurrency: 100), self()}
    pause = &if(rem(&1, 10) == 0, do: send(test, :open) && receive(do: (:go -> :ok)))

    readers =
      for n <- 1..150, function = Enum.at([:plain, :on_loop], rem(n, 2)) do
        stream = pool |> Python.stream(function, [10 * n], @long) |> Stream.each(pause)
        Task.async(fn -> Enum.take(stream, Enum.at([2, 9, 10], rem(n, 3))) end)
      end

    for _ <- readers, do: assert_receive(:open, 60_000)
    for reader <- readers, do: send(reader.pid, :go)

    assert Task.await_many(readers, 60_000) ==
             for(
               n <- 1..150,
               do: Enum.to_list((10 * n)..(10 * n + if(rem(n, 3) == 0, do: 1, else: 8)))
             )
  end

  @tag needs(:torch)
  test "the threads have the gradient mode that setup has chosen", %{tmp_dir: dir} do
    script =
      "import torch\ndef setup(_): torch.set_grad_enabled(False)\nmode = torch.is_grad_enabled"

    assert Python.call(start_script(dir, script, concurrency: 2), :mode, []) == {:ok, false}
  end
end
