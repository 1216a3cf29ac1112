defmodule GpuMat.Test.Chaos.Pool do
  @moduledoc false
  # A Python pool on the judge's node, which every node calls while the pool's workers are killed,
  # stopped and reloaded.

  import ExUnit.Assertions
  alias GpuMat.Python
  alias GpuMat.Test.{Helpers, Pools}

  @excusable [:timeout, :unreachable, :worker_down, :owner_down, :overloaded]

  def start do
    opts = [name: __MODULE__, script: Pools.script(), workers: 2, kill_after: 500]
    {:ok, _} = Python.start_link(opts ++ [batch: [doubled: [size: 8]]])
  end

  @doc "Makes one call and checks its answer. Returns whether there was one."
  def call(judge) do
    bytes = :rand.bytes(3 * :rand.uniform(4))
    mat = GpuMat.upload!(bytes, :u8, {div(byte_size(bytes), 3), 3})
    doubled = for <<byte <- bytes>>, into: "", do: <<2 * byte>>
    {function, expected} = Enum.random(doubled: doubled, echo: bytes)

    case Python.call({__MODULE__, node(judge)}, function, [mat], timeout: 200) do
      {:ok, result} ->
        [answer] = List.wrap(result)
        if GpuMat.download!(answer) != expected, do: raise("wrong bytes from #{function}")
        GpuMat.release_all!([mat, answer]) == :ok

      {:error, %{reason: reason}} when reason in @excusable ->
        GpuMat.release!(mat) != :ok
    end
  end

  def strike do
    case {Enum.random(~w(KILL KILL STOP reload)), Enum.filter(Pools.os_pids(__MODULE__), & &1)} do
      {"reload", _} -> spawn(fn -> Python.reload(__MODULE__) end)
      {_signal, []} -> :ok
      {"KILL", pids} -> Pools.signal(Enum.random(pids), "KILL")
      {"STOP", pids} -> pause(Enum.random(pids))
    end
  end

  defp pause(os_pid) do
    Pools.signal(os_pid, "STOP")
    Process.sleep(Enum.random([20, 300]))
    Pools.signal(os_pid, "CONT")
  end

  @doc "Checks that the workers hold nothing, and that none outlives the pool."
  def stop do
    Helpers.eventually(
      fn -> Pools.states(__MODULE__) == [:idle, :idle] end,
      System.monotonic_time(:second) + 60
    )

    processes = Pools.os_pids(__MODULE__)
    # The stream keeps one worker busy, so that the other is asked.
    Pools.assert_worker_empty(__MODULE__)

    Enum.each(Python.stream(__MODULE__, :echo, [1, 2]), fn _ ->
      Pools.assert_worker_empty(__MODULE__)
    end)

    GenServer.stop(__MODULE__)
    refute Enum.any?(processes, &Pools.running?/1)
  end
end
