defmodule GpuMat.Python.LogTest do
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python
  alias GpuMat.Python.Log

  # The lines about `Talker` come to the test instead of `Logger`'s handlers. With `:stuck`, the
  # process that logs one then waits until `resume/0`, as it would for a handler that cannot write.
  defp divert(speed \\ :fast) do
    gate = if speed == :stuck, do: spawn_link(fn -> receive(do: (:resume -> :ok)) end)
    Process.put(:gate, gate)
    :ok = :logger.add_primary_filter(__MODULE__, {&__MODULE__.filter/2, {self(), gate}})
    on_exit(fn -> :logger.remove_primary_filter(__MODULE__) end)
  end

  defp resume, do: send(Process.get(:gate), :resume)

  def filter(%{level: level, msg: {:string, "Python worker of Talker" <> text}}, {test, gate}) do
    send(test, {:logged, level, text})

    if gate do
      monitor = Process.monitor(gate)
      receive(do: ({:DOWN, ^monitor, _, _, _} -> :ok))
    end

    :stop
  end

  def filter(_event, _arguments), do: :ignore

  # Takes lines until `total` are accounted for. Returns how many were logged.
  defp account(total, logged \\ 0)
  defp account(0, logged), do: logged

  defp account(total, logged) when total > 0 do
    assert_receive {:logged, _level, text}

    case Regex.run(~r/\((\d+) lines were dropped/, text) do
      [_, count] -> account(total - String.to_integer(count), logged)
      nil -> account(total - 1, logged + 1)
    end
  end

  @tag needs(:python)
  test "output and logging reach Logger with the worker's name" do
    divert()
    pool = start_pool(name: Talker)
    [os_pid] = os_pids(pool)
    Python.call!(Talker, :talk, [])

    for {level, text} <- [info: "to stdout", warning: "from C ?", error: "model: two\nlines"] do
      line = " (OS pid #{os_pid}): #{text}"
      assert_receive {:logged, ^level, ^line}
    end
  end

  @tag needs(:python)
  test "a flood is cut short, and each of its lines is logged or counted" do
    divert()
    Python.call!(start_pool(name: Talker), :flood, [1_000_000], timeout: 50_000)
    assert account(1_000_000) in 8_000..60_000
  end

  @tag needs(:python)
  test "while Logger is stuck, deaths are reported, and workers are killed and replaced" do
    divert(:stuck)
    pool = start_pool(name: Talker, kill_after: 0)
    Python.call!(pool, :flood, [5_000])
    assert_receive {:logged, :info, _}

    assert {:error, %{reason: :worker_down, message: death}} = Python.call(pool, :fail, ["kill"])
    assert death =~ "SIGKILL"

    eventually(fn -> states(pool) == [:idle] end)
    [looping] = os_pids(pool)
    caller = spawn(fn -> Python.call(pool, :fail, ["loop"], timeout: :infinity) end)
    eventually(fn -> states(pool) == [:busy] end)
    Process.exit(caller, :kill)
    eventually(fn -> not running?(looping) end)

    assert Python.call(pool, :echo, [1], timeout: 30_000) == {:ok, [1]}
    [last] = os_pids(pool)
    GenServer.stop(pool)
    refute running?(last)

    resume()
    "Python worker of Talker" <> death = death
    assert_receive {:logged, :error, ^death}
  end

  test "the queue has a bound, and keeps room for the pool's own messages" do
    divert(:stuck)
    log = Log.start("Python worker of Talker")
    line = String.pad_trailing("Python worker of Talker", 1024 - 256)
    for _ <- 1..20_000, do: Log.write(log, :output, :info, line)
    Log.write(log, :pool, :error, "Python worker of Talker died")
    resume()
    assert account(20_000) == 8 * 1024
    assert_receive {:logged, :error, " died"}
  end

  test "a log ends after its pool, with every line logged" do
    divert(:stuck)

    {pid, _counters} =
      in_process(fn ->
        log = Log.start("Python worker of Talker")
        for _ <- 1..100, do: Log.write(log, :output, :info, "Python worker of Talker")
        log
      end)

    monitor = Process.monitor(pid)
    resume()
    assert_receive {:DOWN, ^monitor, _, _, :normal}
    assert account(100) == 100
  end
end
