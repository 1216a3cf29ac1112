defmodule GpuMat.PythonPoolTest do
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  doctest Python

  test "mats go in and come out, and the arguments can be written again at once" do
    pool = start_pool()
    mat = GpuMat.new!(:u8, {2, 2})

    for value <- 1..100 do
      GpuMat.fill!(mat, value)
      result = Python.call!(pool, :doubled, [mat])
      assert {result.shape, GpuMat.download!(result)} == {{2, 2}, :binary.copy(<<2 * value>>, 4)}
      GpuMat.release!(result)
    end

    assert_worker_empty(pool)
  end

  test "a mat that the script keeps stays readable there, and is not written meanwhile" do
    pool = start_pool()
    mat = GpuMat.upload!("abc", :u8, {3})
    nil = Python.call!(pool, "keep", [mat])
    assert reason(GpuMat.fill(mat, 0)) == :shared
    assert Python.call!(pool, :kept, []) == "abc"
    eventually(fn -> GpuMat.fill(mat, 0) == :ok end)
  end

  test "each of many callers gets its own answer from several workers" do
    pool = start_pool(workers: 2)
    call = &(Python.call!(pool, :echo, [&1], timeout: 30_000) == [&1])

    assert Enum.all?(
             Task.async_stream(1..2_000, call, max_concurrency: 200),
             &(&1 == {:ok, true})
           )
  end

  test "threads and child processes work, and end with the pool" do
    pool = start_pool()
    assert {[4, 9, 9], children} = Python.call!(pool, :family, [], timeout: 50_000)
    processes = os_pids(pool) ++ children
    assert Enum.all?(processes, &running?/1)
    GenServer.stop(pool)
    eventually(fn -> not Enum.any?(processes, &running?/1) end)
  end

  test "a script imports its siblings, whatever its name and folder", %{tmp_dir: dir} do
    dir = tap(Path.join(dir, "my models; $(é)"), &File.mkdir!/1)
    File.write!(Path.join(dir, "sibling.py"), "VALUE = 7")

    for name <- ["os.py", "my-model.v2.py"] do
      source =
        "import os, sibling\nasync def f(): return sibling.VALUE, os.environ['A'], os.getcwd()"

      File.write!(Path.join(dir, name), source)
      pool = start_pool(script: name, cd: dir, env: %{"A" => "b c"}, python: ["env", "python3"])
      assert Python.call(pool, :f, []) == {:ok, {7, "b c", dir}}
    end
  end

  test "a Python without the package gets the one that was built with the NIF" do
    {:ok, pool} = Python.start_link(module: "builtins", python: ["python3", "-S", "-E"])

    assert Python.call(pool, :bytes, [GpuMat.upload!("abc", :u8, {3}, device: :host)]) ==
             {:ok, "abc"}

    GenServer.stop(pool)
  end

  test "whatever keeps a pool from starting is named, with its remedy", %{tmp_dir: dir} do
    File.mkdir!(Path.join(dir, "gpu_mat"))
    File.write!(Path.join(dir, "gpu_mat/__init__.py"), "")
    File.write!(broken = Path.join(dir, "broken.py"), "def f(:\n")

    for {opts, reason, text} <- [
          {[python: "no-such-python"], :unavailable, "name an interpreter with :python"},
          {[python: ["sh", "-c", "echo no project here; exit 2"]], :worker_down,
           "no project here"},
          {[script: "nowhere.py"], :unavailable, "nowhere.py does not exist"},
          {[cd: "/nowhere"], :unavailable, ":cd"},
          {[script: broken], :python, "SyntaxError"},
          {[env: [PYTHONPATH: dir]], :unavailable, "pip uninstall gpu_mat"},
          {[batch: [predict: []]], :python, "has no function 'predict'"},
          {[init: %{fail: :raise}], :python, ~s(raise ValueError\("bad input"\))},
          {[init: %{fail: :kill}], :worker_down, "SIGKILL"},
          {[init: %{fail: :segfault}], :worker_down, "SIGSEGV"},
          {[init: %{fail: :exit}], :worker_down, "status 3"},
          {[init: %{fail: :loop}, start_timeout: 500], :timeout, ":start_timeout"},
          {[init: %{fail: :exit_with_thread}], :worker_down, "killed by its pool"},
          {[init: %{fail: :interrupt}], :python, "KeyboardInterrupt"},
          {[init: %{once: Path.join(dir, "once")}, workers: 2], :python, "FileExistsError"},
          {[init: tap(GpuMat.new!(:u8, {1}), &GpuMat.release/1)], :released, "released"}
        ] do
      assert {:error, %{reason: ^reason} = error} = Python.start_link(opts ++ [script: script()])
      assert error.message =~ text
    end

    assert {:error, %{message: message}} = Python.start_link(module: "no_such_module")
    assert message =~ "Install it for"
  end

  test "a :python command that is stuck is killed, with its children", %{tmp_dir: dir} do
    stuck = [module: "math", cd: dir, python: ["sh", "-c", "sleep 600 & echo $! >pid; wait"]]

    child = fn ->
      eventually(fn -> match?({:ok, <<_, _::binary>>}, File.read("#{dir}/pid")) end)
      String.trim(File.read!("#{dir}/pid"))
    end

    assert reason(Python.start_link([start_timeout: 1_000] ++ stuck)) == :timeout
    eventually(fn -> not running?(child.()) end)

    File.rm!("#{dir}/pid")
    parent = spawn(fn -> Python.start_link(stuck) end)
    assert running?(child.())
    Process.exit(parent, :kill)
    eventually(fn -> not running?(child.()) end)
  end

  test "malformed options and arguments raise, and a missing pool or function is an error" do
    for opts <- [
          [],
          [script: "a", module: "b"],
          [module: "a", workers: 0],
          [module: "a", batch: [f: [size: 0]]],
          [module: "a", init: self()]
        ],
        do: assert_raise(ArgumentError, fn -> Python.start_link(opts) end)

    pool = start_pool()
    assert_raise ArgumentError, fn -> Python.call(pool, :echo, :no_list) end

    assert_raise ArgumentError, fn ->
      Python.call(pool, :echo, [GpuMat.new!(:u8, {1}), self()])
    end

    assert {:error, %{reason: :python, message: message}} = Python.call(pool, :ehco, [])
    assert message =~ "no function 'ehco'" and message =~ "echo"
    assert {:error, %{message: message}} = Python.call(pool, :count, [])
    assert message =~ "GpuMat.Python.stream"

    for name <- [NoPool, self(), {:distributed, NoPool}],
        do: assert(reason(Python.call(name, :echo, [])) == :unreachable)
  end

  test "a full queue refuses the next call", %{tmp_dir: dir} do
    for limit <- [0, 2] do
      pool = start_pool(max_queue: limit)
      open = occupy(pool, dir)
      tasks = enqueue(pool, List.duplicate(fn -> Python.call(pool, :echo, [1]) end, limit))
      assert reason(Python.call(pool, :echo, [GpuMat.new!(:u8, {1})])) == :overloaded
      open.()
      assert Task.await_many(tasks) == List.duplicate({:ok, [1]}, limit)
    end
  end

  test "max_queue_bytes bounds the mats and the text that waiting calls hold", %{tmp_dir: dir} do
    pool = start_pool(max_queue_bytes: 250_000, batch: [first: []])
    {mat, text} = {GpuMat.new!(:u8, {1, 100_000}), :binary.copy("a", 100_000)}
    assert Python.call(pool, :echo, [text <> text <> text]) == {:ok, [text <> text <> text]}
    open = occupy(pool, dir)

    tasks =
      enqueue(pool, [
        fn -> Python.call(pool, :echo, [text]) end,
        fn -> Python.call(pool, :first, [mat]) end
      ])

    assert Python.info(pool).queued_bytes in 200_000..201_000

    for function <- [:echo, :first], argument <- [mat, [text]] do
      assert {:error, %{reason: :overloaded} = error} = Python.call(pool, function, [argument])
      assert error.message =~ ":max_queue_bytes"
    end

    open.()
    assert [ok: _, ok: _] = Task.await_many(tasks)
    assert Python.info(pool).queued_bytes == 0
  end

  test "a timeout names the pool, the function, and where the time went", %{tmp_dir: dir} do
    hang = fn _ -> Process.sleep(:infinity) end
    pool = start_pool(name: Timed, kill_after: :infinity, batch: [first: [prepare: hang]])
    message = &elem(Python.call(Timed, &1, [&2], timeout: 200), 1).message

    assert message.(:first, [1]) =~
             "Timed.first timed out after 200 ms, while its batch was in :prepare"

    assert message.(:gate, Path.join(dir, "gate")) =~
             ~r/Timed.gate timed out after 200 ms, \d+ of them in a worker/

    assert message.(:echo, 1) =~
             ~r/Timed.echo timed out after 200 ms, \d+ of them in a queue of 1 call/

    File.touch!(Path.join(dir, "gate"))
    assert_worker_empty(pool)
  end

  test "the work for a call or an item does not grow with the caller's mailbox" do
    pool = start_pool(batch: [first: []])
    mat = GpuMat.new!(:u8, {1})

    work = fn ->
      {:reductions, before} = Process.info(self(), :reductions)

      for function <- [:echo, :first],
          _ <- 1..20,
          do: GpuMat.release_all!(Python.call!(pool, function, [mat]))

      Stream.run(Python.stream(pool, :echo, Enum.to_list(1..50)))
      elem(Process.info(self(), :reductions), 1) - before
    end

    # Polling would count as work, and so would the collection of the mailbox.
    configure(:busy_wait, 0)
    Process.flag(:message_queue_data, :off_heap)
    [_, empty] = [work.(), work.()]
    for _ <- 1..100_000, do: send(self(), :other)
    assert work.() < empty + 300_000
  end

  describe "a stream" do
    test "that is not read is ended once others wait and its timeout has passed" do
      {pool, test} = {start_pool(), self()}
      stream = Python.stream(pool, :count, [], timeout: 500)
      hold = fn _ -> send(test, :item) && receive(do: (:go -> :ok)) end
      reader = Task.async(fn -> assert_raise(GpuMat.Error, fn -> Enum.each(stream, hold) end) end)
      assert_receive :item
      # Nobody waits, so it may be slow.
      eventually(fn -> :sys.get_state(pool).scheduler.stalled != %{} end)
      send(reader.pid, :go)
      assert_receive :item
      assert Python.call(pool, :get, [:closed]) == {:ok, 1}
      send(reader.pid, :go)
      assert %{reason: :timeout, message: message} = Task.await(reader)
      assert message =~ "was not read for 500 ms"
      assert_worker_empty(pool)
    end

    test "takes kwargs" do
      {:ok, pool} = Python.start_link(module: "itertools")
      assert Enum.take(Python.stream(pool, :count, [], kwargs: [start: 5, step: 2]), 2) == [5, 7]
      GenServer.stop(pool)
    end

    test "runs at most one item ahead, and is closed when it halts" do
      pool = start_pool()
      items = pool |> Python.stream(:count, []) |> Stream.each(fn _ -> Process.sleep(20) end)

      assert items
             |> Enum.take(3)
             |> Enum.map(&tap(GpuMat.download!(&1), fn _ -> GpuMat.release(&1) end)) ==
               [<<1, 1>>, <<2, 2>>, <<3, 3>>]

      assert Python.call!(pool, :get, [:produced]) in 3..4
      assert Python.call!(pool, :get, [:closed]) == 1
      assert_worker_empty(pool)
    end

    test "ends with its generator, or raises its error" do
      pool = start_pool()
      assert Enum.to_list(Python.stream(pool, :echo, [1, 2])) == [1, 2]

      assert_raise GpuMat.Error, ~r/bad input/, fn ->
        Stream.run(Python.stream(pool, :count, [2, :raise]))
      end

      assert_raise GpuMat.Error, ~r/SIGKILL/, fn ->
        Stream.run(Python.stream(pool, :count, [4, :kill]))
      end
    end

    test "is closed when its consumer is killed" do
      pool = start_pool()

      in_process(fn ->
        Enum.each(Python.stream(pool, :count, []), fn _ -> exit({:shutdown, :ok}) end)
      end)

      consumer =
        spawn(fn ->
          Enum.each(Python.stream(pool, :count, []), fn _ -> Process.sleep(:infinity) end)
        end)

      eventually(fn -> states(pool) == [:busy] end)
      Process.exit(consumer, :kill)
      assert Python.call(pool, :get, [:closed]) in [ok: 1, ok: 2]
      assert_worker_empty(pool)
    end
  end

  describe "reload" do
    test "replaces every worker and loses no call, and the pool keeps init's mats" do
      weights = fn text -> GpuMat.upload!(text, :u8, {3}) end
      old = weights.("old")
      pool = start_pool(workers: 2, spares: 1, init: old)
      GpuMat.release!(old)
      before = os_pids(pool)

      read = fn ->
        GpuMat.Memory.Buffer.using(Python.call!(pool, :get, [:init]), &GpuMat.download!/1)
      end

      until_new = fn -> Enum.uniq(Enum.take_while(Stream.repeatedly(read), &(&1 != "new"))) end
      assert read.() == "old"
      callers = for _ <- 1..4, do: Task.async(until_new)

      assert Python.reload(pool, init: weights.("new")) == :ok
      assert Enum.all?(Task.await_many(callers), &(&1 in [["old"], []]))
      assert Enum.uniq(for _ <- 1..20, do: read.()) == ["new"]
      eventually(fn -> states(pool) == [:idle, :idle, :spare] end)
      refute Enum.any?(before, &running?/1)
      assert Python.info(pool).restarts == 0
      eventually(fn -> stat(:live_buffers) == 1 end)
    end

    test "does not wait for a worker that is stuck in the old setup", %{tmp_dir: dir} do
      pool = start_pool(init: %{stuck_if: "#{dir}/stuck"})
      File.touch!("#{dir}/stuck")
      assert reason(Python.call(pool, :fail, [:kill])) == :worker_down

      eventually(fn ->
        match?([%{state: :starting, os_pid: pid}] when pid != nil, Python.info(pool).workers)
      end)

      [stuck] = os_pids(pool)

      assert Python.reload(pool, init: "new") == :ok
      assert Python.call(pool, :get, [:init]) == {:ok, "new"}
      eventually(fn -> states(pool) == [:idle] and not running?(stuck) end)
    end

    test "keeps the old options if a new worker cannot start", %{tmp_dir: dir} do
      pool = start_pool(workers: 2, init: "old")
      before = os_pids(pool)
      assert reason(Python.reload(pool, init: %{fail: :raise})) == :python
      assert os_pids(pool) == before

      # The first new worker starts, and the second does not.
      assert reason(Python.reload(pool, init: %{once: Path.join(dir, "once")})) == :python
      eventually(fn -> states(pool) == [:idle, :idle] end)
      open = occupy(pool, dir)
      assert Python.call(pool, :get, [:init]) == {:ok, "old"}
      open.()
      assert Python.call(pool, :get, [:init]) == {:ok, "old"}
    end
  end

  @tag needs([:gpu, :torch])
  test "a PyTorch result stays readable after a CUDA fault has had its worker replaced" do
    pool = start_pool()
    [before] = os_pids(pool)
    mat = GpuMat.upload!(<<1, 2, 3, 4>>, :u8, {2, 2})
    sums = Python.call!(pool, :torch_sum, [mat], timeout: 50_000)
    assert GpuMat.copy(mat, mat) == :ok

    assert {:error, %{reason: :python, message: message}} =
             Python.call(pool, :cuda_fault, [], timeout: 50_000)

    assert message =~ "is being replaced"
    eventually(fn -> not running?(before) end)
    assert {sums.device, GpuMat.to_list!(sums)} == {mat.device, [3, 7]}
    assert GpuMat.to_list!(Python.call!(pool, :torch_sum, [mat], timeout: 50_000)) == [3, 7]
  end
end
