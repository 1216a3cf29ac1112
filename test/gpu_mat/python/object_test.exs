defmodule GpuMat.Python.ObjectTest do
  use GpuMat.Test.Case, peer: true
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir
  @long [timeout: 60_000]

  defp assert_no_objects(pool) do
    eventually(fn -> Python.call!(pool, :stats, [])["objects"] == 0 end)
    assert_worker_empty(pool)

    assert %{scheduler: %{objects: objects}, actions: %{watchers: watchers}} =
             :sys.get_state(pool)

    assert {objects, watchers} == {%{}, %{}}
  end

  # Makes an object in a process that lives until it is killed.
  defp owned(pool, args, peer \\ nil) do
    test = self()

    make = fn ->
      send(test, Python.object(pool, :Counter, args, @long)) && Process.sleep(:infinity)
    end

    owner = if peer, do: run(peer, fn -> spawn(make) end), else: spawn(make)
    assert_receive {:ok, object}, 60_000
    {owner, object}
  end

  for concurrency <- [1, 8] do
    test "with a concurrency of #{concurrency}, each object stays on one worker and has one call at a time" do
      pool = start_many(workers: 2, concurrency: unquote(concurrency))
      objects = for name <- ~w(a b c d), do: Python.object!(pool, :Counter, [name])
      add = fn object -> {object, Python.call!(object, :add, [], @long)} end
      calls = objects |> Stream.cycle() |> Stream.take(400)
      counts = for {:ok, it} <- Task.async_stream(calls, add, max_concurrency: 50), do: it
      assert Enum.sort(counts) == Enum.sort(for object <- objects, n <- 1..100, do: {object, n})
      homes = Enum.frequencies_by(objects, &elem(Python.call!(&1, :where, []), 0))
      assert homes == Map.from_keys(os_pids(pool), 2)
      assert states(pool) == [:idle, :idle]
    end

    test "with a concurrency of #{concurrency}, a close waits for earlier calls and frees what the object kept",
         %{tmp_dir: dir} do
      {pool, gate} = {start_many(concurrency: unquote(concurrency)), new_path(dir)}
      mat = GpuMat.new!(:u8, {4})
      object = Python.object!(pool, :Counter, ["a"], kwargs: [kept: mat])
      assert {:error, %{reason: :shared}} = GpuMat.fill(mat, 0)
      running = Task.async(fn -> Python.call(object, :gate, [gate], @long) end)
      eventually(fn -> states(pool) == [:busy] end)
      queued = enqueue(pool, List.duplicate(fn -> Python.call(object, :add, [], @long) end, 3))
      assert {:error, %{reason: :timeout}} = Python.close(object, timeout: 10)
      assert {:error, %{reason: :closed}} = Python.call(object, :add, [])
      File.touch!(gate)
      assert Task.await_many([running | queued]) == [ok: "a", ok: 1, ok: 2, ok: 3]
      assert {Python.close(object), Python.close(object)} == {:ok, :ok}
      assert {:error, %{reason: :closed}} = Python.call(object, :add, [])
      assert Python.call(pool, :seen, []) == {:ok, ["closed object a"]}
      assert_no_objects(pool)
      eventually(fn -> GpuMat.fill(mat, 0) == :ok end)
    end
  end

  @tag :capture_log
  test "a constructor, a method or a close that raises gives its exception, and leaves nothing" do
    pool = start_many([])
    assert {:error, %{exception: "ValueError"}} = Python.object(pool, :Counter, ["bad"])
    assert {:error, %{exception: "AttributeError"}} = Python.object(pool, :Missing, [])
    object = Python.object!(pool, :Counter, ["bad close"])
    assert {:error, %{exception: "AttributeError"}} = Python.call(object, :missing, [])
    assert Python.call(object, :add, []) == {:ok, 1}
    assert {:error, %{exception: "OSError"}} = Python.close(object)
    assert_raise ArgumentError, fn -> Python.object(object, :Counter, []) end
    assert_raise ArgumentError, fn -> Python.close(pool) end
    assert_no_objects(pool)
  end

  test "an object whose maker has stopped waiting is closed", %{tmp_dir: dir} do
    {pool, gate} = {start_many([]), new_path(dir)}

    assert {:error, %{reason: :timeout}} =
             Python.object(pool, :Counter, ["late", nil, gate], timeout: 50)

    File.touch!(gate)
    eventually(fn -> Python.call!(pool, :seen, []) == ["closed object late"] end)
    assert_no_objects(pool)
  end

  test "an owner's exit ends its object after another's call, and ends its streams", %{
    tmp_dir: dir
  } do
    {pool, gate} = {start_many(concurrency: 4), new_path(dir)}
    {owner, object} = owned(pool, ["a"])
    call = Task.async(fn -> Python.call(object, :gate, [gate], @long) end)
    eventually(fn -> states(pool) == [:busy] end)
    Process.exit(owner, :kill)

    eventually(fn ->
      match?({:error, %{reason: :closed}}, Python.call(object, :add, [], timeout: 10))
    end)

    File.touch!(gate)
    assert Task.await(call) == {:ok, "a"}

    {owner, object} = owned(pool, ["b"])

    read = fn ->
      Enum.each(Python.stream(object, :numbers, []), fn _ -> Process.exit(owner, :kill) end)
    end

    assert %{reason: :closed} = assert_raise(GpuMat.Error, read)
    assert_no_objects(pool)
    assert Python.call!(pool, :seen, []) == ["closed b", "closed object a", "closed object b"]
  end

  test "a stream that is not read gives way to its object's other calls" do
    object = Python.object!(start_many(concurrency: 4), :Counter, ["a"])
    stream = Python.stream(object, :numbers, [], timeout: 300)

    read = fn ->
      Enum.each(stream, fn _ -> assert Python.call(object, :add, [], @long) == {:ok, 1} end)
    end

    assert %{reason: :timeout} = assert_raise(GpuMat.Error, read)
  end

  @tag :capture_log
  test "a worker that is killed with 64 calls and 100 objects answers each, and no object comes back",
       %{tmp_dir: dir} do
    pool = start_many(concurrency: 64, max_objects: 100)
    objects = for n <- 1..100, do: Python.object!(pool, :Counter, ["#{n}"])
    assert {:error, %{reason: :limit}} = Python.object(pool, :Counter, ["one more"])

    calls =
      for it <- objects, do: Task.async(fn -> Python.call(it, :gate, ["#{dir}/never"], @long) end)

    eventually(fn -> Python.info(pool).queued == 36 end)
    signal(hd(os_pids(pool)), "KILL")
    reasons = for {:error, error} <- Task.await_many(calls, 60_000), do: error.reason
    assert reasons == List.duplicate(:worker_down, 100)
    assert Python.call(Python.object!(pool, :Counter, ["new"], @long), :add, []) == {:ok, 1}

    for object <- objects do
      assert {:error, %{reason: :worker_down}} = Python.call(object, :add, [], retries: 1)
      assert Python.close(object) == :ok
    end
  end

  test "a reload does not wait for objects, which stay on their old workers until they end" do
    pool = start_many(workers: 2, init: 1)
    old = os_pids(pool)
    objects = for name <- ~w(a b), do: Python.object!(pool, :Counter, [name])
    assert Python.reload(pool, init: 2) == :ok

    assert Enum.sort(for it <- objects, do: Python.call!(it, :where, [])) ==
             Enum.sort(for pid <- old, do: {pid, 1})

    assert {_, 2} = Python.call!(Python.object!(pool, :Counter, ["new"]), :where, [])
    Enum.each(objects, &Python.close!/1)
    eventually(fn -> not Enum.any?(old, &running?/1) end)
  end

  test "objects are closed when an old worker's time is up, and when the pool stops", %{
    tmp_dir: dir
  } do
    pool = start_many(retire_after: 50)
    old = Python.object!(pool, :Counter, ["#{dir}/old"])
    assert Python.reload(pool) == :ok
    await_path("#{dir}/old")
    assert {:error, %{reason: :worker_down}} = Python.call(old, :add, [])
    new = Python.object!(pool, :Counter, ["#{dir}/new"])
    GenServer.stop(pool)
    assert File.exists?("#{dir}/new")

    assert {{:error, %{reason: :worker_down}}, :ok} =
             {Python.call(new, :add, []), Python.close(new)}
  end

  test "another node can make, call, stream and close objects, and its processes own them", %{
    b: peer
  } do
    pool = start_many(concurrency: 4, name: {:distributed, __MODULE__})
    mine = Python.object!(pool, :Counter, ["mine"])

    assert run(peer, fn ->
             {Python.call(mine, :add, []), Enum.take(Python.stream(mine, :numbers, []), 1)}
           end) ==
             {{:ok, 1}, [{"mine", 0}]}

    assert run(peer, fn -> Python.close(mine) end) == :ok
    eventually(fn -> run(peer, fn -> Python.ready?({:distributed, __MODULE__}) end) end)
    {owner, theirs} = owned({:distributed, __MODULE__}, ["theirs"], peer)
    eventually(fn -> :sys.get_state(pool).scheduler.started == %{} end)
    assert Python.call(theirs, :add, []) == {:ok, 1}
    Process.exit(owner, :kill)
    assert_no_objects(pool)
  end
end
