defmodule GpuMat.StallTest do
  # A stopped peer delays only the calls that need it. No test here is timed: a call that would
  # wait for the stopped peer has no deadline, so whatever stands behind it would hang.
  use GpuMat.Test.Case

  # More than the library has threads.
  @many 100

  defp start_many(fun), do: for(index <- 1..@many, do: Task.async(fn -> fun.(index) end))

  defp assert_others_go_on(healthy) do
    {mat, bytes} = noise_mat({64})
    assert GpuMat.download!(mat) == bytes
    handle = run(healthy, fn -> GpuMat.share!(GpuMat.upload!("abc", :u8, {3})) end)
    assert read!(handle) == "abc"
    assert %{live_buffers: _} = GpuMat.stats()
    GpuMat.release(mat)
  end

  defp share_from(peer, opts),
    do: run(peer, fn -> GpuMat.share!(GpuMat.new!(:u8, {4}), opts) end)

  test "forwards and revokes wait for a stopped owner without holding a thread" do
    [owner, healthy] = [Peer.start(), Peer.start()]
    theirs = GpuMat.open!(share_from(owner, []))
    handle = share_from(owner, [])
    Peer.pause(owner)

    tasks =
      start_many(fn _ -> GpuMat.share(theirs, timeout: :infinity) end) ++
        start_many(fn _ -> GpuMat.revoke(handle, timeout: :infinity) end)

    for call <- [
          &GpuMat.share(theirs, &1),
          &GpuMat.revoke(handle, &1),
          &GpuMat.revoke(theirs, &1)
        ],
        do: assert(reason(call.(timeout: 20)) == :timeout)

    assert_others_go_on(healthy)
    assert Enum.all?(Task.yield_many(tasks, 0), &match?({_, nil}, &1))

    Peer.resume(owner)
    {forwards, revokes} = tasks |> Task.await_many(30_000) |> Enum.split(@many)
    assert Enum.all?(forwards, &match?({:ok, %GpuMat.Handle{}}, &1))
    assert Enum.uniq(revokes) == [:ok]
    GpuMat.revoke!(theirs)
    assert run(owner, fn -> stat(:handles) end) == 0
  end

  test "a move that times out keeps its mat, and leaves no handle" do
    owner = Peer.start()
    mat = GpuMat.open!(share_from(owner, move: true))
    Peer.pause(owner)
    assert reason(GpuMat.share(mat, move: true, timeout: 20)) == :timeout
    Peer.resume(owner)
    GpuMat.revoke!(mat)
    assert %{handles: 0, leases: 1} = run(owner, &GpuMat.stats/0)
    assert GpuMat.fill(mat, 1) == :ok
  end

  test "writes that must ask a stopped owner hold up no other call, not even their mat's release" do
    [owner, healthy] = [Peer.start(), Peer.start()]
    mats = for _ <- 1..@many, do: GpuMat.open!(share_from(owner, move: true))
    Enum.each(mats, &read!(GpuMat.share!(&1)))
    Peer.pause(owner)

    writes = start_many(&GpuMat.fill(Enum.at(mats, &1 - 1), 7))
    assert_others_go_on(healthy)
    assert GpuMat.release(hd(mats)) == :ok
    assert Enum.all?(Task.yield_many(tl(writes), 0), &match?({_, nil}, &1))

    Peer.resume(owner)
    assert Enum.uniq(tl(Task.await_many(writes, 30_000))) == [:ok]
    assert GpuMat.download!(List.last(mats)) == <<7, 7, 7, 7>>
  end

  test "allocations that a stopped holder keeps from memory fail, and succeed once it goes on" do
    configure(:memory_limit, 10_000_000)
    [holder, healthy] = [Peer.start(), Peer.start()]
    [held, cached] = for _ <- 1..2, do: GpuMat.new!(:u8, {4_000_000})
    [first, second] = Enum.map([held, cached], &GpuMat.share!/1)
    run(holder, fn -> keep(:mat, GpuMat.open!(first)) && read!(second) && :ok end)
    Peer.pause(holder)
    GpuMat.release(cached)

    allocations = start_many(fn _ -> GpuMat.new(:u8, {5_000_000}) end)
    assert_others_go_on(healthy)

    assert Enum.uniq(Enum.map(Task.await_many(allocations, 30_000), &reason/1)) == [
             :out_of_memory
           ]

    Peer.resume(holder)
    eventually(fn -> stat(:freeing_bytes) == 0 end)
    assert {:ok, _} = GpuMat.new(:u8, {5_000_000})
  end

  test "a burst of first opens leaves the holder its spare descriptors" do
    holder = Peer.start(wrapper: ["sh", "-c", ~S(ulimit -n 128 && exec "$@"), "sh"])

    handles =
      for n <- 1..500, do: GpuMat.share!(GpuMat.upload!(<<n::16>>, :u8, {2}, device: :host))

    run(holder, fn -> :code.ensure_modules_loaded(Application.spec(:gpu_mat, :modules)) end)

    # `Native.open` is not tried again, so any open that found no descriptor would show.
    open = fn %{token: token} ->
      elem(GpuMat.Native.Call.await(&GpuMat.Native.open(&1, token, {nil, false}, {"", nil})), 0)
    end

    burst = fn -> Task.await_many(Enum.map(handles, &Task.async(fn -> open.(&1) end)), 30_000) end
    assert Enum.uniq(run(holder, burst)) == [:ok]
  end
end
