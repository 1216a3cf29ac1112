defmodule GpuMat.PythonStormTest do
  # The pool's faults together, in an order that ExUnit's seed picks.
  use GpuMat.Test.Case, peer: true
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag timeout: 300_000

  @expected [:overloaded, :timeout, :worker_down]

  # One request. Its answer must be its own, or an error that a fault explains.
  def request(pool, {kind, value, rows, timeout}) do
    mat = GpuMat.upload!(:binary.copy(<<value>>, rows), :u8, {rows})
    names = List.duplicate(value, rows)
    doubled = :binary.copy(<<2 * value>>, rows)

    case kind do
      :single ->
        assert GpuMat.download!(Python.call!(pool, :doubled, [mat], timeout: timeout)) == doubled

      :batched ->
        result = Python.call!(pool, :rows, [mat, names, 2], timeout: timeout)
        assert {GpuMat.download!(result["values"]), result["names"]} == {doubled, names}

      :stream ->
        [a, b] = pool |> Python.stream(:count, [], timeout: timeout) |> Enum.take(2)
        assert rem(hd(GpuMat.to_list!(a)) + 1, 256) == hd(GpuMat.to_list!(b))
    end

    :ok
  rescue
    error in GpuMat.Error ->
      if error.reason in @expected, do: error.reason, else: reraise(error, __STACKTRACE__)
  after
    refute_received _
  end

  # Some callers are killed in mid-call.
  def storm(pool, plans) do
    run = fn {lifetime, plan} ->
      {pid, monitor} = spawn_monitor(fn -> exit({:shutdown, request(pool, plan)}) end)
      if lifetime, do: :timer.kill_after(lifetime, pid)
      receive(do: ({:DOWN, ^monitor, _, _, reason} -> reason))
    end

    plans
    |> Task.async_stream(run, max_concurrency: 12, timeout: :infinity, ordered: false)
    |> Enum.frequencies_by(&elem(&1, 1))
  end

  defp plans(count) do
    for _ <- 1..count do
      kind = Enum.random([:single, :batched, :batched, :stream])
      plan = {kind, Enum.random(0..127), Enum.random(1..6), Enum.random([0, 2, 60_000, 60_000])}
      {Enum.random([0, 2, nil, nil, nil]), plan}
    end
  end

  test "reloads, kills, timeouts and overload mix up no answer and leak nothing", %{b: b} do
    pool = start_pool(workers: 2, max_queue: 16, batch: [rows: [size: 4]])

    for round <- 1..4 do
      {near, far} = {plans(400), plans(200)}

      tasks = [
        Task.async(fn -> storm(pool, near) end),
        Task.async(fn -> run(b, fn -> storm(pool, far) end) end)
      ]

      case round do
        1 -> assert Python.reload(pool, init: GpuMat.new!(:u8, {1})) == :ok
        2 -> signal(hd(os_pids(pool)), "KILL")
        3 -> assert Python.reload(pool, init: nil) == :ok
        4 -> :ok
      end

      for outcomes <- Task.await_many(tasks, :infinity) do
        assert Map.keys(outcomes) -- [:killed | for(it <- [:ok | @expected], do: {:shutdown, it})] ==
                 []
      end
    end

    eventually(fn -> states(pool) == [:idle, :idle] end)

    eventually(fn ->
      %{scheduler: scheduler, actions: actions} = :sys.get_state(pool)
      assert GpuMat.Python.Scheduler.idle?(scheduler)
      assert {scheduler.jobs, actions.batches, actions.monitors} == {%{}, %{}, %{}}
    end)

    # The worker that answered last gets the stream, so the other is asked next.
    assert_worker_empty(pool)

    pool
    |> Python.stream(:count, [])
    |> Stream.each(fn _ -> assert_worker_empty(pool) end)
    |> Enum.take(1)

    eventually(fn ->
      assert %{live_bytes: 0, handles: 0, leases: 0} = run(b, fn -> collect_everything() end)
    end)
  end

  test "a stopped node costs its callers only their timeout, and nothing is left afterwards" do
    peer = Peer.start()
    script = script()
    pool = run(peer, fn -> tap(elem(Python.start_link(script: script), 1), &Process.unlink/1) end)
    mat = GpuMat.upload!(<<1>>, :u8, {1})
    assert GpuMat.download!(Python.call!(pool, :doubled, [mat])) == <<2>>

    Peer.pause(peer)
    # More than the link can buffer.
    large = :binary.copy("x", 20_000_000)

    for _ <- 1..3,
        do: assert(reason(Python.call(pool, :echo, [mat, large], timeout: 50)) == :timeout)

    assert_raise GpuMat.Error, fn ->
      Enum.take(Python.stream(pool, :count, [], timeout: 50), 1)
    end

    eventually(fn -> GpuMat.fill(mat, 2) == :ok end)
    Peer.resume(peer)

    assert GpuMat.download!(Python.call!(pool, :doubled, [mat], timeout: 30_000)) == <<4>>
    collect_everything()
    assert_worker_empty(pool)
    refute_received _
  end
end
