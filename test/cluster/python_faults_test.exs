defmodule GpuMat.PythonFaultsTest do
  # Workers, callers and nodes that fail, and pools on other nodes.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  for {how, reason, text} <- [
        {"raise", :python, "ValueError: bad input"},
        {"return", :python, "['bad']"},
        {"kill", :worker_down, "signal 9 (SIGKILL). Its last output:\nabout to kill"},
        {"segfault", :worker_down, "SIGSEGV"},
        {"interrupt", :python, "KeyboardInterrupt"},
        {"exit", :worker_down, "exited with status 3"},
        {"_exit", :worker_down, "exited with status 4"},
        {"exit_with_thread", :worker_down, "killed by its pool"},
        {"linger", :worker_down, "about to linger"}
      ] do
    test "#{how} in mid-batch answers each caller once, and leaves nothing", %{tmp_dir: dir} do
      pool = start_pool(batch: [fail: []])
      [before] = os_pids(pool)
      earlier = Python.call!(pool, :doubled, [GpuMat.upload!(<<1>>, :u8, {1})])
      open = occupy(pool, dir)

      call = fn ->
        result = Python.call(pool, :fail, [unquote(how), GpuMat.new!(:u8, {1})], timeout: 30_000)
        {result, Python.call(pool, :pid, [], timeout: 30_000), Process.info(self(), :messages)}
      end

      tasks = enqueue(pool, [call, call, call])
      open.()

      for answers <- Task.await_many(tasks, 60_000) do
        assert {{:error, %{reason: unquote(reason)} = error}, {:ok, now}, {:messages, []}} =
                 answers

        assert error.message =~ unquote(text)
        assert now == before == unquote(reason) in [:python]
      end

      assert GpuMat.download!(earlier) == <<2>>
      GpuMat.release!(earlier)
      assert_worker_empty(pool)
    end
  end

  for how <- ["stop", "loop"] do
    test "a worker that is in a #{how} is killed once its caller has left" do
      pool = start_pool(kill_after: 50)
      [before] = os_pids(pool)
      mat = GpuMat.new!(:u8, {1})
      assert reason(Python.call(pool, :fail, [unquote(how), mat], timeout: 100)) == :timeout
      assert {:ok, now} = Python.call(pool, :pid, [], timeout: 30_000)
      assert now != before
      eventually(fn -> not running?(before) and GpuMat.fill(mat, 1) == :ok end)
    end
  end

  test "a large request to a stopped worker holds up neither the pool nor its end" do
    pool = start_pool(workers: 2, kill_after: :infinity)
    pids = os_pids(pool)
    # The worker that has just answered gets the next call too.
    signal(Python.call!(pool, :pid, []), "STOP")
    large = :binary.copy("x", 20_000_000)
    assert reason(Python.call(pool, :echo, [large], timeout: 500)) == :timeout
    assert Python.call(pool, :echo, [large], timeout: 30_000) == {:ok, [large]}
    GenServer.stop(pool)
    refute Enum.any?(pids, &running?/1)
  end

  describe "kill -9 of a worker's launcher ends the worker and its children" do
    test "and the worker is replaced" do
      pool = start_pool()
      [worker | _] = family = family(pool)
      signal(launcher(worker), "KILL")
      eventually(fn -> not Enum.any?(family, &running?/1) end)
      assert Python.call!(pool, :pid, [], timeout: 30_000) != worker
    end

    test "and the pool hears first, so that it gives the dead worker no call" do
      pool = start_pool()
      [worker | _] = family = family(pool)
      :erlang.suspend_process(pool)
      signal(launcher(worker), "KILL")
      eventually(fn -> not Enum.any?(family, &running?/1) end)
      {:messages, news} = Process.info(pool, :messages)
      :erlang.resume_process(pool)
      assert List.keymember?(news, :dying, 0)
    end

    test "when an order to the launcher is the first sign of it", %{tmp_dir: dir} do
      {pool, relay} = start_relayed_pool(dir)
      [worker | _] = family = family(pool)
      {launcher, process} = {launcher(worker), worker_process(pool)}
      signal(relay, "STOP")
      # The order must wait until the last of the launcher's threads has let go of its input.
      :erlang.suspend_process(process)
      signal(launcher, "KILL")
      eventually(fn -> not File.exists?("/proc/#{launcher}") end)
      :erlang.resume_process(process)
      eventually(fn -> not Enum.any?(family, &running?/1) end)
    end

    test "when the pool is killed with it" do
      pool = start_pool()
      [worker | _] = family = family(pool)
      process = worker_process(pool)
      :erlang.suspend_process(process)
      Process.exit(pool, :kill)
      signal(launcher(worker), "KILL")
      eventually(fn -> not running?(worker) end)
      :erlang.resume_process(process)
      eventually(fn -> not Enum.any?(family, &running?/1) end)
    end
  end

  test "a node that is late to read how a worker ended still tells the caller", %{tmp_dir: dir} do
    {pool, relay} = start_relayed_pool(dir)
    {[worker], process} = {os_pids(pool), worker_process(pool)}
    launcher = launcher(worker)
    signal(relay, "STOP")
    :erlang.suspend_process(process)
    task = Task.async(fn -> Python.call(pool, :fail, ["kill", nil], timeout: 30_000) end)
    eventually(fn -> not File.exists?("/proc/#{worker}") end)
    await_exit_or_block(launcher)
    :erlang.resume_process(process)
    signal(relay, "CONT")
    assert {:error, %{reason: :worker_down, message: message}} = Task.await(task, 60_000)
    assert message =~ "signal 9 (SIGKILL). Its last output:\nabout to kill"
  end

  describe "a node that is late to read a worker's last traceback still passes it on" do
    test "from its setup", %{tmp_dir: dir} do
      b = Peer.start()
      pool = start_on(b, [])
      [begun, gate] = for name <- ["begun", "gate"], do: Path.join(dir, name)
      init = %{once: begun, gate: gate, fail: "raise_at_length"}
      task = Task.async(fn -> Python.reload(pool, init: init) end)
      eventually(fn -> File.exists?(begun) end)
      open_while_paused(b, gate)
      assert {:error, %{reason: :python, message: message}} = Task.await(task, 60_000)
      assert message =~ "ValueError: bad input"
    end

    test "from a call whose error is one that breaks CUDA", %{tmp_dir: dir} do
      b = Peer.start()
      pool = start_on(b, [])
      {[before], gate} = {os_pids(pool), Path.join(dir, "gate")}
      args = [gate, "raise_sticky"]
      task = Task.async(fn -> Python.call(pool, :fail_after, args, timeout: 50_000) end)
      eventually(fn -> states(pool) == [:busy] end)
      open_while_paused(b, gate)
      assert {:error, %{reason: :python, message: message}} = Task.await(task, 60_000)
      assert message =~ "bad input" and message =~ "is being replaced"
      assert Python.call!(pool, :pid, [], timeout: 30_000) != before
      eventually(fn -> not running?(before) end)
    end
  end

  defp open_while_paused(peer, gate) do
    Peer.pause(peer)
    File.touch!(gate)
    passed = eventually(fn -> List.first(Path.wildcard(gate <> ".passed.*")) end)
    await_exit_or_block(passed |> Path.extname() |> String.trim_leading("."))
    Peer.resume(peer)
  end

  # Returns when the process has gone as far as it can without the node.
  defp await_exit_or_block(os_pid) do
    eventually(fn ->
      case File.read("/proc/#{os_pid}/status") do
        {:ok, status} -> status =~ ~r/^State:\s+[SZ]/m
        {:error, _} -> true
      end
    end)
  end

  test "retries: tries another worker, and a spare takes over", %{tmp_dir: dir} do
    pool = start_pool(spares: 1)
    [_first, spare] = os_pids(pool)

    assert Python.call(pool, :fail_once, [Path.join(dir, "once")], retries: 1) ==
             {:ok, "survived"}

    assert Python.call(pool, :pid, []) == {:ok, spare}
    eventually(fn -> states(pool) == [:idle, :spare] end)
    assert Python.info(pool).restarts == 1
  end

  test "a dead worker is replaced even while its socket is open", %{tmp_dir: dir} do
    pool = start_pool(spares: 1)
    args = [Path.join(dir, "once"), "linger"]
    assert Python.call(pool, :fail_once, args, retries: 1) == {:ok, "survived"}
    eventually(fn -> states(pool) == [:idle, :spare] end)
  end

  test "a crash loop backs off, tells callers why, and recovers", %{tmp_dir: dir} do
    pool = start_pool(init: %{unless: flag = Path.join(dir, "broken")})
    File.touch!(flag)
    signal(hd(os_pids(pool)), "KILL")
    # Only a pause leaves the pool without even a starting worker.
    eventually(fn -> match?(%{workers: [], restarts: n} when n >= 3, Python.info(pool)) end)

    assert {:error, %{reason: :timeout, message: message}} =
             Python.call(pool, :pid, [], timeout: 10)

    assert message =~ "the weights are missing"
    File.rm!(flag)
    assert {:ok, _} = Python.call(pool, :pid, [], timeout: 30_000)
  end

  for batch <- [[], [gate: []]], leave <- [:die, :time_out] do
    test "callers that #{leave}, running or queued, leave nothing (batch: #{inspect(batch)})", %{
      tmp_dir: dir
    } do
      pool = start_pool(batch: unquote(batch), kill_after: :infinity)
      {path, mat} = {Path.join(dir, "gate"), GpuMat.new!(:u8, {5})}
      timeout = unquote(if leave == :die, do: :infinity, else: 500)
      call = fn -> reason(Python.call(pool, :gate, [path, mat], timeout: timeout)) end
      running = Task.async(call)
      eventually(fn -> states(pool) == [:busy] end)
      tasks = [running | enqueue(pool, [call])]

      if unquote(leave == :die),
        do: Enum.each(tasks, &Task.shutdown(&1, :brutal_kill)),
        else: assert(Task.await_many(tasks) == [:timeout, :timeout])

      eventually(fn -> Python.info(pool).queued == 0 end)
      File.touch!(path)
      assert_worker_empty(pool)
      eventually(fn -> GpuMat.fill(mat, 1) == :ok end)
    end
  end

  test "a reply whose caller is killed before it opens it is freed", %{tmp_dir: dir} do
    pool = start_pool()

    caller =
      spawn(fn -> Python.call(pool, :gate, [Path.join(dir, "gate")], timeout: :infinity) end)

    eventually(fn -> states(pool) == [:busy] end)
    :erlang.suspend_process(caller)
    File.touch!(Path.join(dir, "gate"))
    assert %{"handles" => 1} = Python.call!(pool, :stats, [])
    Process.exit(caller, :kill)
    assert_worker_empty(pool)
  end

  test "kill -9 of a node, or of a pool, ends busy and stopped workers and their children" do
    for victim <- [:node, :pool] do
      b = Peer.start()
      pool = start_on(b, workers: 2)
      {_, children} = Python.call!(pool, :family, [], timeout: 50_000)

      calls =
        for how <- [:loop, :stop],
            do: Task.async(Python, :call, [pool, :fail, [how], [timeout: 50_000]])

      eventually(fn -> states(pool) == [:busy, :busy] end)
      processes = os_pids(pool) ++ children

      if victim == :node, do: Peer.kill(b), else: Process.exit(pool, :kill)
      assert Enum.all?(Task.await_many(calls), &(reason(&1) in [:unreachable, :worker_down]))
      eventually(fn -> not Enum.any?(processes, &running?/1) end)
    end
  end

  defp start_on(peer, opts) do
    opts = opts ++ [script: script()]
    run(peer, fn -> tap(elem(Python.start_link(opts), 1), &Process.unlink/1) end)
  end

  test "another node on this machine calls and streams in place" do
    b = Peer.start()
    start_on(b, name: Far, batch: [doubled: []])
    {pool, mat} = {{Far, b.node}, GpuMat.upload!(<<1, 2>>, :u8, {2})}
    result = Python.call!(pool, :doubled, [mat], timeout: 30_000)

    assert {result.origin, GpuMat.download!(result), GpuMat.fill(mat, 0)} ==
             {:shared, <<2, 4>>, :ok}

    items = Enum.take(Python.stream(pool, :count, []), 2)
    assert Enum.map(items, &GpuMat.download!/1) == [<<1, 1>>, <<2, 2>>]
    assert reason(Python.call(pool, :fail, [:raise])) == :python
    assert_raise ArgumentError, fn -> Python.call(pool, :echo, [self()]) end
    GpuMat.release_all!([result | items])
    assert_worker_empty(pool)

    Peer.pause(b)
    assert reason(Python.call(pool, :doubled, [mat], timeout: 100)) == :timeout
    Peer.resume(b)
  end

  @tag needs(:root)
  test "a node that cannot map the pool's memory gets copies, both ways" do
    stranger = Peer.start(Peer.as_stranger(GPU_MAT_DEVICE: "host"))
    [pool, other] = [start_pool(), start_pool()]

    assert run(stranger, fn ->
             once = Python.call!(pool, :doubled, [GpuMat.upload!(<<1, 2>>, :u8, {2})])

             [%{"x" => twice}] =
               Python.call!(other, :echo, [%{x: Python.call!(pool, :doubled, [once])}])

             [item] = Enum.take(Python.stream(pool, :count, []), 1)
             {twice.origin, GpuMat.download!(twice), GpuMat.download!(item)}
           end) == {:copied, <<4, 8>>, <<1, 1>>}

    assert_worker_empty(pool)
  end

  test "{:distributed, name} is the nearest pool that has room", %{tmp_dir: dir} do
    b = Peer.start()
    [far] = os_pids(start_on(b, name: Model))
    eventually(fn -> Python.call({:distributed, Model}, :pid, []) == {:ok, far} end)
    pool = start_pool(name: {:distributed, Model}, max_queue: 0)
    assert Python.call({:distributed, Model}, :pid, []) == {:ok, hd(os_pids(pool))}
    open = occupy(pool, dir)
    assert Python.call({:distributed, Model}, :pid, []) == {:ok, far}
    assert Enum.to_list(Python.stream({:distributed, Model}, :echo, [1])) == [1]
    open.()
  end

  test "{:distributed, name} avoids pools that have no worker or are stopping", %{tmp_dir: dir} do
    {b, name, flag} = {Peer.start(), {:distributed, Model}, Path.join(dir, "broken")}
    [far] = os_pids(start_on(b, name: Model))
    eventually(fn -> Python.ready?(name) end)
    pool = start_pool(name: Model, init: %{unless: flag}, shutdown: 50_000)
    call = fn -> Python.call(name, :pid, [], timeout: 50_000) end

    # This call is queued here when the last worker dies.
    spawn(fn -> Python.call(pool, :fail, [:loop], timeout: 50_000) end)
    eventually(fn -> states(pool) == [:busy] end)
    [queued] = enqueue(pool, [call])
    File.touch!(flag)
    signal(hd(os_pids(pool)), "KILL")
    assert {Task.await(queued), call.()} == {{:ok, far}, {:ok, far}}

    File.rm!(flag)
    eventually(fn -> Python.ready?(pool) end, System.monotonic_time(:second) + 50)
    open = occupy(pool, dir)
    stop = Task.async(fn -> GenServer.stop(pool) end)
    eventually(fn -> not Python.ready?(pool) end)
    assert call.() == {:ok, far}
    open.()
    Task.await(stop)
  end

  test "a call whose link is lost runs again only if it has retries", %{tmp_dir: dir} do
    peers = for _ <- 1..2, do: Peer.start()
    Enum.each(peers, &start_on(&1, name: Model, kill_after: 0))

    for {retries, runs} <- [{0, "x"}, {1, "xx"}] do
      Enum.each(peers, &Peer.heal/1)
      eventually(fn -> Enum.all?(peers, &(states({Model, &1.node}) == [:idle])) end)
      eventually(fn -> length(:pg.get_members(GpuMat.Python.Pools, Model)) == 2 end)
      [log, gate] = for name <- ["log", "gate"], do: Path.join(dir, "#{name}#{retries}")
      opts = [retries: retries, timeout: 50_000]
      task = Task.async(fn -> Python.call({:distributed, Model}, :note, [log, gate], opts) end)
      eventually(fn -> File.read(log) == {:ok, "x"} end)
      Node.disconnect(Enum.find(peers, &(states({Model, &1.node}) == [:busy])).node)
      File.touch!(gate)
      assert match?({:ok, _}, Task.await(task)) == retries > 0
      assert File.read!(log) == runs
    end
  end

  test "a stopped node's waiting calls hold up nobody else's, and go on when it does", %{
    tmp_dir: dir
  } do
    {b, test} = {Peer.start(), self()}
    pool = start_pool(batch: [first: []])
    open = occupy(pool, dir)

    run(b, fn ->
      for n <- 1..200, function = if(rem(n, 10) == 0, do: :first, else: :echo) do
        spawn(fn ->
          [mat] =
            Python.call!(pool, function, [[GpuMat.upload!(<<n>>, :u8, {1})]], timeout: 55_000)
            |> List.flatten()

          send(test, {:answer, n, GpuMat.download!(mat)})
        end)
      end
    end)

    eventually(fn -> Python.info(pool).queued == 200 end)
    [mine] = enqueue(pool, [fn -> Python.call(pool, :first, [["mine"]], timeout: 10_000) end])
    Peer.pause(b)
    open.()

    assert {Task.await(mine, :infinity), Python.call(pool, :square, [3])} ==
             {{:ok, ["mine"]}, {:ok, 9}}

    Peer.resume(b)
    for n <- 1..200, do: assert_receive({:answer, ^n, <<^n>>})
  end

  test "a node of an older version is refused with the reason" do
    pool = start_pool()
    proxy = spawn(GpuMat.Python.Remote, :serve, [1, self(), pool, :call, "pid"])
    assert_receive {:failed, %{reason: :unsupported, message: message}}
    assert message =~ "older GpuMat"
    Process.exit(proxy, :kill)
  end

  # The OS pids of the pool's only worker and of some children that it starts.
  defp family(pool) do
    {_results, children} = Python.call!(pool, :family, [], timeout: 50_000)
    os_pids(pool) ++ children
  end

  defp launcher(worker) do
    [_, parent] = Regex.run(~r/^PPid:\s+(\d+)/m, File.read!("/proc/#{worker}/status"))
    parent
  end

  defp worker_process(pool), do: hd(Map.keys(:sys.get_state(pool).roster.members))

  # The launcher's output goes through `cat`. Stopping that keeps the output from the node.
  defp start_relayed_pool(dir) do
    relayed = ~S[exec python3 "$0" > >(echo $BASHPID >relay; exec cat)]
    pool = start_pool(python: ["bash", "-c", relayed], cd: dir)
    relay = dir |> Path.join("relay") |> File.read!() |> String.trim()
    on_exit(fn -> signal(relay, "CONT") end)
    {pool, relay}
  end
end
