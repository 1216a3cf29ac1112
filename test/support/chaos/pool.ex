defmodule GpuMat.Test.Chaos.Pool do
  @moduledoc false
  # A supervised Python pool on the judge's node, which every node calls. Its workers are killed and
  # stopped, and the pool itself is reloaded, crashed and drained. Its workers have one call at a time in
  # some runs, and four in others. Callers also make objects, and stream from them.
  #
  # Each reload gives the model a higher version. An agent has the newest that was loaded, and no
  # answer may come from an older one than that was when its call began.

  import ExUnit.Assertions
  alias GpuMat.Python
  alias GpuMat.Test.{Helpers, Pools}

  @excusable [:timeout, :unreachable, :worker_down, :owner_down, :overloaded]
  @supervisor __MODULE__.Supervisor
  @newest __MODULE__.Newest

  def name, do: @supervisor

  def start do
    opts = [name: __MODULE__, script: Pools.script(), workers: 2, kill_after: 500]
    opts = opts ++ [init: model(1), shutdown: 30_000, batch: [tagged: [size: 3]]]
    opts = opts ++ [concurrency: Enum.random([1, 4]), retire_after: 2_000]
    agent = %{id: @newest, start: {Agent, :start_link, [fn -> 1 end, [name: @newest]]}}
    limits = [strategy: :one_for_one, max_restarts: 1_000, name: @supervisor]
    {:ok, _} = Supervisor.start_link([agent, {Python, opts}], limits)
  end

  # It is a mat, so that a version which is never freed counts as a leak.
  defp model(version), do: GpuMat.from_list!([version], :s64)

  @doc "Makes one call and checks its answer. Returns whether there was one."
  def call(judge) do
    case newest(node(judge)) do
      nil ->
        false

      version ->
        pool = {__MODULE__, node(judge)}

        if :rand.uniform(4) == 1,
          do: Task.await(Task.async(fn -> use_object(pool) end), :infinity)

        check(pool, version, 200, @excusable)
    end
  end

  # The object keeps a mat, so it counts as a leak unless it ends with a close or with this process.
  defp use_object(pool) do
    {bytes, opts} = {:rand.bytes(4), [timeout: 200]}
    object = Python.object!(pool, :Tally, [GpuMat.upload!(bytes, :u8, {4})], opts)
    expected = for count <- 1..3, do: {:binary.bin_to_list(bytes), count}
    first = Python.call!(object, :add, [], opts)
    assert [first | Enum.take(Python.stream(object, :keep_adding, [], opts), 2)] == expected
    if :rand.uniform(2) == 1, do: Python.close!(object, opts)
  rescue
    error in GpuMat.Error -> assert error.reason in [:closed | @excusable], error.message
  end

  def newest, do: Agent.get(@newest, & &1, :infinity)

  defp newest(node) do
    :erpc.call(node, __MODULE__, :newest, [], 200)
  catch
    _kind, _stopped_or_unreachable -> nil
  end

  defp check(pool, version, timeout, excusable) do
    rows = :rand.uniform(4)
    bytes = :rand.bytes(3 * rows)
    mat = GpuMat.upload!(bytes, :u8, {rows, 3})
    tags = for _ <- 1..rows, do: Base.encode16(:rand.bytes(8))
    # One call in ten has a row that fails, either by itself or with its whole batch.
    tags = if :rand.uniform(10) == 1, do: [Enum.random(~w(row all)) | tl(tags)], else: tags
    function = Enum.random([:tagged, :tagged_alone])
    result = Python.call(pool, function, [mat, tags], timeout: timeout)
    GpuMat.release!(mat)
    bad? = hd(tags) == "all" or (hd(tags) == "row" and function == :tagged)

    case result do
      {:ok, %{"doubled" => doubled, "tags" => ^tags, "versions" => [answered | _] = versions}}
      when answered >= version and not bad? ->
        assert Enum.uniq(versions) == [answered]
        assert GpuMat.download!(doubled) == for(<<byte <- bytes>>, into: "", do: <<2 * byte>>)
        GpuMat.release!(doubled) == :ok

      {:error, %{exception: "ValueError"}} when bad? ->
        true

      other ->
        excused? = match?({:error, _}, other) and elem(other, 1).reason in excusable
        assert excused?, "#{inspect(tags)} got #{inspect(other)} at version #{version}"
        false
    end
  end

  def strike do
    pids = with %{workers: workers} <- Python.info(__MODULE__), do: workers, else: (_ -> [])

    case {Enum.random(~w(KILL KILL STOP reload reload crash drain)),
          for(%{os_pid: pid} <- pids, pid, do: pid)} do
      {"reload", _} -> reload()
      {"crash", _} -> if pool = Process.whereis(__MODULE__), do: Process.exit(pool, :kill)
      {"drain", _} -> drain()
      {_signal, []} -> :ok
      {"KILL", pids} -> Pools.signal(Enum.random(pids), "KILL")
      {"STOP", pids} -> pause(Enum.random(pids))
    end
  end

  # One at a time, so that they end in the order of their versions.
  defp reload do
    version = System.unique_integer([:positive, :monotonic]) + 1

    # It waits for its name, since a reload that is refused ends at once.
    run = fn ->
      receive(do: (:named -> :ok))

      with :ok <- Python.reload(__MODULE__, init: model(version)),
           do: Agent.cast(@newest, fn _ -> version end)
    end

    if Process.whereis(Reloader) == nil do
      Process.register(spawn(run), Reloader)
      send(Reloader, :named)
    end
  end

  # A stop may refuse a call that comes too late, but must answer each that the pool has taken.
  defp drain do
    await_workers(&(Enum.sort(&1) -- [:idle, :idle, :busy, :busy] == []))
    version = newest()
    call = fn -> check(__MODULE__, version, 60_000, [:unreachable]) end
    calls = for _ <- 1..20, do: Task.async(call)
    Process.sleep(Enum.random(0..2))
    :ok = Supervisor.terminate_child(@supervisor, __MODULE__)
    Task.await_many(calls, 60_000)
    {:ok, _} = Supervisor.restart_child(@supervisor, __MODULE__)
  end

  defp pause(os_pid) do
    Pools.signal(os_pid, "STOP")
    Process.sleep(Enum.random([20, 300]))
    Pools.signal(os_pid, "CONT")
  end

  defp await_workers(fit?) do
    Helpers.eventually(
      fn ->
        with %{workers: [_, _] = workers} <- Python.info(__MODULE__),
             do: fit?.(Enum.map(workers, & &1.state)) and Process.whereis(Reloader) == nil,
             else: (_ -> false)
      end,
      System.monotonic_time(:second) + 60
    )
  end

  @doc "Checks that the workers hold nothing, and that none outlives the pool."
  def stop do
    await_workers(&(&1 == [:idle, :idle]))
    assert check(__MODULE__, newest(), 60_000, [])
    processes = Pools.os_pids(__MODULE__)
    # The stream keeps one worker busy, so that the other is asked.
    Pools.assert_worker_empty(__MODULE__)

    Enum.each(Python.stream(__MODULE__, :echo, [1, 2]), fn _ ->
      Pools.assert_worker_empty(__MODULE__)
    end)

    Supervisor.stop(@supervisor)
    refute Enum.any?(processes, &Pools.running?/1)
  end
end
