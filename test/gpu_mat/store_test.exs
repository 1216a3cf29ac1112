defmodule GpuMat.StoreTest do
  use GpuMat.Test.Case, peer: true
  alias GpuMat.Store

  doctest Store

  setup do: [store: start_supervised!({Store, name: Weights}), remote: {Weights, node()}]

  defp mat(bytes), do: GpuMat.upload!(bytes, :u8, {byte_size(bytes)})

  defp put!(store, key, bytes) do
    mat = mat(bytes)
    Store.put!(store, key, mat)
    GpuMat.release!(mat)
  end

  defp bytes({:ok, mat}), do: tap(GpuMat.download!(mat), fn _ -> GpuMat.release!(mat) end)
  defp bytes(other), do: other
  defp get(store, key, opts \\ []), do: bytes(Store.fetch(store, key, opts))

  defp await_line(key, count) do
    eventually(fn ->
      line = :sys.get_state(Weights).lines[key]
      count == if(line, do: 1 + :gb_trees.size(line.waiting), else: 0)
    end)
  end

  # A caller whose loader reports `{:loading, pid}`, and then runs the function that it is sent.
  defp asker(store, key, test, opts \\ []) do
    load = fn -> send(test, {:loading, self()}) && receive(do: (fun -> fun.())) end
    spawn(fn -> send(test, {:got, self(), bytes(Store.fetch_or_put(store, key, load, opts))}) end)
  end

  defp assert_idle do
    eventually(fn ->
      %{opening: opening, lines: lines, tickets: tickets} = :sys.get_state(Weights)
      assert {opening, lines, tickets, stat(:handles)} == {%{}, %{}, %{}, 0}
    end)
  end

  test "any term comes back, with its mats in place and read-only", %{store: store} do
    {a, handle} = {mat("abcd"), GpuMat.share!(mat("h"))}
    keyed = Map.new(1..40, &{GpuMat.slice(a, [rem(&1, 4)..3]) |> GpuMat.retain!(), &1})
    Store.put!(store, {:model, 1}, {[a, GpuMat.slice(a, [1..2])], handle, 1..3, keyed})
    Store.put!(store, 1.5, :no_mats)

    assert {[whole, part], ^handle, 1..3//1, by_mat} = fetched = Store.fetch!(store, {:model, 1})
    assert {address(whole), GpuMat.download!(part), read!(handle)} == {address(a), "bc", "h"}
    assert for({mat, n} <- by_mat, uniq: true, do: elem(mat.shape, 0) + rem(n, 4)) == [4]
    assert reason(GpuMat.fill(whole, 0)) == :read_only
    assert {Store.list!(store), Store.fetch!(store, 1.5)} == {[1.5, {:model, 1}], :no_mats}

    GpuMat.release_all!(fetched)
    assert reason(GpuMat.fill(a, 0)) == :shared
    Store.delete!(store, {:model, 1})
    assert GpuMat.fill(a, 0) == :ok
    assert reason(Store.fetch(store, {:model, 1})) == :not_found
    assert Store.delete(store, {:model, 1}) == :ok
  end

  test "a replaced or deleted entry lives until its last reader lets go", %{b: b, remote: remote} do
    put!(Weights, :w, "old")
    old = Store.fetch!(Weights, :w)
    put!(Weights, :w, "new")
    assert run(b, fn -> keep(:new, Store.fetch!(remote, :w)) && kept(:new).origin end) == :shared
    Store.delete!(Weights, :w)
    churn({3})

    assert stat(:live_buffers) == 2
    assert bytes({:ok, old}) == "old"
    assert run(b, fn -> bytes({:ok, kept(:new)}) end) == "new"
    eventually(fn -> stat(:live_buffers) == 0 end)
  end

  test "a fetch among replacements gets all of one version", %{store: store} do
    put = &Store.put!(store, :w, [mat(<<&1>>), mat(<<&1>>)])
    put.(0)
    read = fn -> for _ <- 1..100, do: Enum.map(Store.fetch!(store, :w), &bytes({:ok, &1})) end
    readers = for _ <- 1..4, do: Task.async(read)
    Enum.each(1..100, put)

    assert readers
           |> Task.await_many(60_000)
           |> Enum.concat()
           |> Enum.all?(fn [a, b] -> a == b end)
  end

  test "a fetch can ask for a copy on another device", %{remote: remote} do
    put!(Weights, :w, noise(3_000_000))

    run(Peer.start(), fn ->
      assert {:ok, %{origin: :copied, device: :host}} =
               copy = Store.fetch(remote, :w, copy: :always, device: :host)

      assert bytes(copy) == noise(3_000_000)
    end)

    assert_idle()
  end

  @tag needs(:root)
  test "a node of another user fetches and puts by copy", %{remote: remote} do
    put!(Weights, :ours, "ours")

    assert run(Peer.start(Peer.as_stranger()), fn ->
             put!(remote, :theirs, "theirs")
             {Store.fetch!(remote, :ours).origin, get(remote, :ours)}
           end) == {:copied, "ours"}

    assert get(Weights, :theirs) == "theirs"
  end

  test "an entry outlives the node that put it", %{remote: remote} do
    putter = Peer.start()

    run(putter, fn ->
      Store.put!(remote, :w, [mat("a"), mat(""), GpuMat.slice(mat("abcde"), [0..4//2])])
      eventually(fn -> stat(:leases) == 0 end)
    end)

    Peer.kill(putter)
    assert Enum.map(Store.fetch!(Weights, :w), &bytes({:ok, &1})) == ["a", "", "ace"]
    assert stat(:live_buffers) == 1
  end

  test "many ask at once, one loads, and the store goes on meanwhile", %{b: b, remote: remote} do
    test = self()

    askers =
      for(_ <- 1..20, do: asker(Weights, :w, test)) ++
        run(b, fn -> for _ <- 1..5, do: asker(remote, :w, test) end)

    await_line(:w, 25)
    assert_receive {:loading, loader}, 10_000

    assert reason(Store.fetch(Weights, :w)) == :not_found
    assert bytes(Store.fetch_or_put(Weights, :other, fn -> {:ok, mat("o")} end)) == "o"
    assert reason(Store.fetch_or_put(Weights, :w, fn -> flunk() end, timeout: 0)) == :timeout

    send(loader, fn -> {:ok, mat("w")} end)
    for pid <- askers, do: assert_receive({:got, ^pid, "w"}, 10_000)
    refute_received {:loading, _}
    assert_idle()
    Enum.each([:w, :other], &Store.delete!(Weights, &1))
    eventually(fn -> stat(:live_buffers) == 0 end)
  end

  @tag :capture_log
  test "the next in line loads when a loader is killed, fails or raises, or its node dies", %{
    remote: remote
  } do
    {test, doomed} = {self(), Peer.start()}
    run(doomed, fn -> asker(remote, :w, test) end)
    await_line(:w, 1)

    [killed, failing, raising, gone, last, waiting] =
      for count <- 2..7, do: tap(asker(Weights, :w, test), fn _ -> await_line(:w, count) end)

    assert_receive {:loading, _on_the_peer}, 10_000
    Process.exit(gone, :kill)
    Peer.kill(doomed)
    assert_receive {:loading, ^killed}, 10_000
    Process.exit(killed, :kill)
    assert_receive {:loading, ^failing}, 10_000
    send(failing, fn -> GpuMat.Safetensors.load("no such file") end)
    assert_receive {:got, ^failing, {:error, %{reason: :not_found}}}, 10_000
    assert_receive {:loading, ^raising}, 10_000
    send(raising, fn -> exit(:shutdown) end)
    assert_receive {:loading, ^last}, 10_000
    send(last, fn -> {:ok, mat("w")} end)
    for pid <- [last, waiting], do: assert_receive({:got, ^pid, "w"}, 10_000)
    assert_idle()
  end

  test "a loader that raises, in a caller that lives on, frees the key" do
    assert_raise RuntimeError, fn -> Store.fetch_or_put(Weights, :w, fn -> raise "no" end) end

    assert_raise ArgumentError, ~r/the loader to return/, fn ->
      Store.fetch_or_put(Weights, :w, fn -> :w end)
    end

    assert Store.fetch_or_put!(Weights, :w, fn -> {:ok, 1} end) == 1
  end

  test "a put during a load answers those who wait, and is not overwritten" do
    loader = asker(Weights, :w, self())
    await_line(:w, 1)
    waiting = asker(Weights, :w, self())
    await_line(:w, 2)
    put!(Weights, :w, "put")
    assert_receive {:got, ^waiting, "put"}, 10_000
    send(loader, fn -> {:ok, mat("loaded")} end)
    assert_receive {:got, ^loader, "put"}, 10_000
    eventually(fn -> stat(:live_buffers) == 1 end)
  end

  test "a load that began before a delete is not stored", %{store: store} do
    for put_first? <- [true, false] do
      loader = asker(store, :key, self())
      assert_receive {:loading, ^loader}
      if put_first?, do: put!(store, :key, "new")
      Store.delete!(store, :key)
      send(loader, fn -> {:ok, mat("old")} end)
      assert_receive {:got, ^loader, "old"}
      assert reason(get(store, :key)) == :not_found
    end
  end

  test "a caller that leaves a long line costs what one of a short line does", %{store: store} do
    [short, long] =
      for count <- [200, 4_000] do
        waiters = for _ <- 1..count, do: asker(store, count, self())
        await_line(count, count)
        {:reductions, before} = Process.info(store, :reductions)
        waiters |> Enum.shuffle() |> Enum.each(&Process.exit(&1, :kill))
        await_line(count, 0)
        (elem(Process.info(store, :reductions), 1) - before) / count
      end

    assert long < 3 * short
  end

  test "a put of a stopped node's mat delays nothing else, and ends at its deadline" do
    owner = Peer.start()
    theirs = GpuMat.open!(run(owner, fn -> GpuMat.share!(mat("theirs")) end))
    Store.put!(Weights, :before, theirs)
    Peer.pause(owner)
    put = Task.async(fn -> Store.put(Weights, :during, theirs, timeout: 300) end)
    assert get(Weights, :before) == "theirs"
    assert reason(Task.await(put)) == :timeout
    Peer.resume(owner)
    GpuMat.release!(theirs)
    assert Store.list!(Weights) == [:before]
    assert_idle()
  end

  test "calls to a stopped store time out, and leave no handle on either side" do
    host = Peer.start()
    store = {Theirs, host.node}
    pid = run(host, fn -> tap(elem(Store.start_link(name: Theirs), 1), &put!(&1, :w, "w")) end)
    Peer.pause(host)

    for it <- [store, pid] do
      assert reason(Store.fetch(it, :w, timeout: 0)) == :timeout
      assert reason(Store.put(it, :late, mat("late"), timeout: 0)) == :timeout
      assert reason(Store.fetch_or_put(it, :late, fn -> flunk() end, timeout: 0)) == :timeout
    end

    eventually(fn -> stat(:handles) == 0 end)
    Peer.resume(host)
    assert Store.fetch_or_put!(store, :late, fn -> {:ok, :mine} end) == :mine
    eventually(fn -> run(host, fn -> stat(:handles) end) == 0 end)

    fetched = Store.fetch(store, :w)
    Peer.kill(host)
    assert {bytes(fetched), reason(Store.list(pid))} == {"w", :unreachable}
  end

  test "callers that are killed at any moment leave nothing", %{store: store} do
    put!(store, :w, "w")

    for n <- 1..150 do
      calls = fn -> put!(store, :other, "o") && get(store, :w) && Store.delete(store, :other) end
      pid = spawn(fn -> Stream.run(Stream.repeatedly(calls)) end)
      for _ <- 1..(n * 5), do: :erlang.yield()
      Process.exit(pid, :kill)
    end

    assert_idle()
    Store.delete!(store, :other)
    eventually(fn -> match?([%{holders: [%{leases: 1}]}], GpuMat.buffers()) end)
  end

  test "a store that ends frees its entries, and tells those who wait", %{store: store} do
    put!(store, :w, "w")

    [loader, waiting] =
      for count <- 1..2, do: tap(asker(store, :x, self()), fn _ -> await_line(:x, count) end)

    stop_supervised!(Weights)
    send(loader, fn -> {:ok, mat("x")} end)

    for pid <- [loader, waiting],
        do: assert_receive({:got, ^pid, {:error, %{reason: :unreachable}}}, 10_000)

    eventually(fn -> stat(:live_buffers) == 0 end)
  end

  test "a put that fails changes nothing, and malformed arguments raise", %{store: store} do
    put!(store, :w, "w")

    assert reason(Store.put(store, :w, [mat("a"), tap(mat("b"), &GpuMat.release!/1)])) ==
             :released

    assert get(store, :w) == "w"
    assert_raise ArgumentError, fn -> Store.fetch(store, :w, into: mat("a")) end
    assert_raise ArgumentError, fn -> Store.put(store, :w, 1, timeout: -1) end
    assert_raise ArgumentError, fn -> Store.fetch_or_put(store, :w, & &1) end
    assert_raise ArgumentError, fn -> Store.list("store") end
    assert_idle()
  end
end
