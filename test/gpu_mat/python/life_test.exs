defmodule GpuMat.Python.LifeTest do
  # A pool in a supervision tree: its start, restarts, reloads and stop.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  defp supervise(opts), do: supervise_child([name: Supervised] ++ opts ++ [script: script()])

  defp supervise_child(opts) do
    start = {Supervisor, :start_link, [[], [strategy: :one_for_one, max_restarts: 99]]}
    spec = %{id: :supervisor, start: start, type: :supervisor, restart: :temporary}
    tap(start_supervised!(spec), &({:ok, _} = Supervisor.start_child(&1, {Python, opts})))
  end

  defp crash do
    pool = Process.whereis(Supervised)
    Process.exit(pool, :kill)
    eventually(fn -> Process.whereis(Supervised) != pool and Python.ready?(Supervised) end)
  end

  defp weights,
    do: GpuMat.Memory.Buffer.using(Python.call!(Supervised, :get, [:init]), &GpuMat.download!/1)

  describe "a restart" do
    test "has the mats that the user has released, and then those of the last reload" do
      old = GpuMat.upload!("old", :u8, {3})
      supervisor = supervise(init: old)
      GpuMat.release!(old)
      crash()
      assert weights() == "old"

      new = GpuMat.upload!("newer", :u8, {5})
      :ok = Python.reload(Supervised, init: new, workers: 2)
      GpuMat.release!(new)
      eventually(fn -> collect_everything().live_bytes == 5 end)
      assert reason(Python.reload(Supervised, init: %{fail: :raise})) == :python
      crash()
      eventually(fn -> states(Supervised) == [:idle, :idle] end)
      assert weights() == "newer"

      :ok = Supervisor.terminate_child(supervisor, Supervised)
      {:ok, _} = Supervisor.restart_child(supervisor, Supervised)
      assert weights() == "newer"
      :ok = Supervisor.terminate_child(supervisor, Supervised)
      :ok = Supervisor.delete_child(supervisor, Supervised)
      :erlang.garbage_collect()
      eventually(fn -> stat(:live_bytes) == 0 end)
    end

    test "and a reload run the init function again, and a worker's death does not" do
      runs = :counters.new(1, [])

      init = fn ->
        :counters.add(runs, 1, 1) && GpuMat.upload!(<<:counters.get(runs, 1)>>, :u8, {1})
      end

      supervise(init: init, workers: 2)
      assert reason(Python.call(Supervised, :fail, [:kill])) == :worker_down
      eventually(fn -> states(Supervised) == [:idle, :idle] end)
      assert weights() == <<1>>
      :ok = Python.reload(Supervised)
      assert weights() == <<2>>
      eventually(fn -> stat(:live_buffers) == 1 end)
      assert reason(Python.reload(Supervised, init: fn -> raise "no weights" end)) == :init

      assert reason(Python.reload(Supervised, init: fn -> GpuMat.Safetensors.load!("none") end)) ==
               :not_found

      assert weights() == <<2>>
      crash()
      assert weights() == <<3>>
    end

    for source <- [[script: "main.py"], [module: "main"]] do
      test "and a replaced worker run the code that was loaded (#{inspect(source)})", %{
        tmp_dir: dir
      } do
        write = &File.write!(Path.join(dir, &1), &2)
        write.("main.py", "import sibling\ndef f(): return sibling.VALUE\ndef die(): exit(1)")
        write.("sibling.py", "VALUE = 1")
        supervise_child([name: Supervised, cd: dir] ++ unquote(source))
        write.("sibling.py", "VALUE = 2")
        :ok = Python.reload(Supervised)
        write.("sibling.py", "VALUE = (")
        assert reason(Python.reload(Supervised)) == :python
        File.rm!(Path.join(dir, "main.py"))
        assert reason(Python.call(Supervised, :die, [])) == :worker_down
        assert Python.call(Supervised, :f, [], timeout: 30_000) == {:ok, 2}
        crash()
        assert Python.call(Supervised, :f, []) == {:ok, 2}
      end
    end
  end

  describe "a start" do
    test "answers info and ready? meanwhile, and keeps calls waiting", %{tmp_dir: dir} do
      gate = Path.join(dir, "gate")

      starter =
        Task.async(fn ->
          Process.unlink(
            elem(Python.start_link(name: Slow, script: script(), init: %{gate: gate}), 1)
          )
        end)

      eventually(fn -> match?(%{workers: [%{state: :starting}]}, Python.info(Slow)) end)
      refute Python.ready?(Slow) or Python.ready?(NoPool) or Python.ready?({:distributed, Slow})

      assert {:error, %{reason: :timeout, message: message}} =
               Python.call(Slow, :pid, [], timeout: 10)

      assert message =~ "Slow.pid timed out after 10 ms" and message =~ "is starting"
      [task] = enqueue(Slow, [fn -> Python.call(Slow, :square, [3], timeout: 50_000) end])
      File.touch!(gate)

      assert {Task.await(task), Task.await(starter), Python.ready?(Slow)} ==
               {{:ok, 9}, true, true}

      GenServer.stop(Slow)
    end

    test "with :async tries again until the init function and the script work", %{tmp_dir: dir} do
      [weights, broken] = for name <- ["weights", "broken"], do: Path.join(dir, name)
      File.touch!(broken)

      pool =
        start_pool(start: :async, init: fn -> %{weights: File.read!(weights), unless: broken} end)

      cause = fn -> elem(Python.call(pool, :pid, [], timeout: 10), 1).message end
      eventually(fn -> cause.() =~ ":init function failed" end)
      File.write!(weights, "w")
      eventually(fn -> cause.() =~ "the weights are missing" end)
      refute Python.ready?(pool)
      File.rm!(broken)
      assert {:ok, %{"weights" => "w"}} = Python.call(pool, :get, [:init], timeout: 50_000)
    end

    test "fails with an init function that raises, is killed, hangs or gives no message" do
      for {init, reason} <- [
            {fn -> raise "no" end, :init},
            {fn -> Process.exit(self(), :kill) end, :init},
            {fn -> self() end, :init},
            {fn -> Process.sleep(:infinity) end, :timeout}
          ] do
        opts = [name: Failing, module: "math", init: init, start_timeout: 2_000]
        assert {:error, %{reason: ^reason, message: message}} = Python.start_link(opts)
        assert message =~ ":init" and Process.whereis(Failing) == nil
      end
    end
  end

  describe "a reload" do
    test "has one more worker than the pool at most, however busy they are", %{tmp_dir: dir} do
      pool = start_pool(workers: 3)
      gate = Path.join(dir, "gate")

      calls =
        for _ <- 1..3, do: Task.async(fn -> Python.call(pool, :gate, [gate], timeout: 50_000) end)

      eventually(fn -> states(pool) == [:busy, :busy, :busy] end)
      reloads = for _ <- 1..2, do: Task.async(fn -> Python.reload(pool) end)
      eventually(fn -> :idle in states(pool) end)
      assert Enum.sort(states(pool)) == [:busy, :busy, :busy, :idle]
      File.touch!(gate)
      counts = Stream.repeatedly(fn -> length(states(pool)) end)

      assert Enum.max(
               Enum.take_while(counts, fn _ -> Enum.any?(reloads, &Process.alive?(&1.pid)) end),
               fn -> 4 end
             ) == 4

      assert Task.await_many(reloads) == [:ok, :ok]
      assert [ok: _, ok: _, ok: _] = Task.await_many(calls)
    end

    test "changes the numbers of workers and spares, unless it fails" do
      pool = start_pool()

      for {opts, states} <- [
            {[workers: 3, spares: 1], [:idle, :idle, :idle, :spare]},
            {[workers: 1], [:idle, :spare]},
            {[workers: 3, spares: 0, init: %{fail: :raise}], [:idle, :spare]}
          ] do
        assert Python.reload(pool, opts) == :ok == (opts[:init] == nil)
        eventually(fn -> states(pool) == states end)
      end

      assert reason(Python.reload(pool, workers: 2_000)) == :limit
    end

    test "waits for an endless call no longer than start_timeout" do
      pool = start_pool()
      endless = Task.async(fn -> Python.call(pool, :fail, [:loop], timeout: :infinity) end)
      eventually(fn -> states(pool) == [:busy] end)
      assert {Python.reload(pool), Python.reload(pool, start_timeout: 5_000)} == {:ok, :ok}
      assert {:error, %{reason: :worker_down, message: message}} = Task.await(endless)
      assert message =~ "ended by a reload"
    end
  end

  describe "a planned stop" do
    test "finishes running, queued and batched calls and streams, and refuses new ones", %{
      tmp_dir: dir
    } do
      supervisor = supervise(shutdown: 50_000, batch: [doubled: [size: 2]])
      open = occupy(Supervised, dir)

      doubled = fn ->
        GpuMat.download!(Python.call!(Supervised, :doubled, [GpuMat.upload!(<<1>>, :u8, {1})]))
      end

      tasks =
        enqueue(Supervised, [
          doubled,
          fn -> Enum.to_list(Python.stream(Supervised, :echo, [1, 2])) end
        ])

      stop = Task.async(fn -> Supervisor.stop(supervisor) end)
      eventually(fn -> not Python.ready?(Supervised) end)

      assert {:error, %{reason: :unreachable, message: message}} =
               Python.call(Supervised, :pid, [])

      assert message =~ "is stopping" and Python.info(Supervised).queued == 2
      open.()
      assert Task.await_many(tasks ++ [stop]) == [<<2>>, [1, 2], :ok]
    end

    test "gives up after :shutdown, and says which calls never ran" do
      pool = start_pool(shutdown: 50)
      running = Task.async(fn -> Python.call(pool, :fail, [:loop], timeout: :infinity) end)
      eventually(fn -> states(pool) == [:busy] end)
      [queued] = enqueue(pool, [fn -> Python.call(pool, :pid, [], timeout: :infinity) end])
      [worker] = os_pids(pool)
      GenServer.stop(pool)

      assert Enum.map(Task.await_many([running, queued]), &reason/1) == [
               :worker_down,
               :unreachable
             ]

      refute running?(worker)
    end

    test "ends descendants that have left the worker's session", %{tmp_dir: dir} do
      source = """
      import subprocess
      def start():
          script = "sleep 600 >/dev/null & echo $!"
          orphan = subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
          return [int(orphan.stdout), subprocess.Popen(["sleep", "600"], start_new_session=True).pid]
      def parent(): import os; return os.getppid()
      """

      for ending <- [&GenServer.stop/1, &signal(Python.call!(&1, :parent, []), "KILL")] do
        pool = start_script(dir, source)
        children = Python.call!(pool, :start, [])
        assert Enum.all?(children, &running?/1)
        ending.(pool)
        eventually(fn -> not Enum.any?(children, &running?/1) end)
      end
    end
  end

  test "SIGTERM ends neither a worker nor its launcher, but still ends the script's children", %{
    tmp_dir: dir
  } do
    source = """
    import multiprocessing, os, subprocess, time
    def pids(): return [os.getpid(), os.getppid()]
    def terminate():
        children = [multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]), subprocess.Popen(["sleep", "600"])]
        children[0].start()
        for it in children: it.terminate()
        children[0].join()
        return children[0].exitcode, children[1].wait()
    """

    pool = start_script(dir, source)
    pids = Python.call!(pool, :pids, [])
    open = occupy(pool, dir)
    Enum.each(pids, &signal(&1, "TERM"))
    open.()

    assert {Python.call!(pool, :pids, []), Python.call!(pool, :terminate, [])} ==
             {pids, {-15, -15}}
  end
end
