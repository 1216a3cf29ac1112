defmodule GpuMat.Test.Pools do
  @moduledoc false
  # Pools that run model.py.

  import ExUnit.Assertions
  import GpuMat.Test.Helpers
  alias GpuMat.Python

  def script, do: Path.expand("model.py", __DIR__)

  def start_pool(opts \\ []) do
    spec =
      Supervisor.child_spec({Python, opts ++ [script: script()]},
        id: make_ref(),
        restart: :temporary
      )

    ExUnit.Callbacks.start_supervised!(spec)
  end

  @doc "Starts a pool that runs many.py."
  def start_many(opts), do: start_pool([script: Path.expand("many.py", __DIR__)] ++ opts)

  @doc "A path in `dir` that does not exist yet."
  def new_path(dir), do: Path.join(dir, "path#{System.unique_integer([:positive])}")

  def await_path(path), do: eventually(fn -> File.exists?(path) end)

  @doc "Starts a pool whose script has this text."
  def start_script(dir, source, opts \\ []) do
    path = Path.join(dir, "script#{System.unique_integer([:positive])}.py")
    File.write!(path, source <> "\n" <> gate_source())
    start_pool([script: path] ++ opts)
  end

  defp gate_source do
    """
    def gate(path):
        import os, time
        while not os.path.exists(path): time.sleep(0.002)
    """
  end

  @doc "Runs the functions at once, so that their calls wait in the queue together."
  def together(pool, dir, calls) do
    open = occupy(pool, dir)
    tasks = enqueue(pool, calls)
    open.()
    Task.await_many(tasks, 60_000)
  end

  def os_pids(pool), do: for(%{os_pid: pid} <- Python.info(pool).workers, do: pid)
  def states(pool), do: for(%{state: state} <- Python.info(pool).workers, do: state)

  def running?(os_pid), do: match?({:ok, _}, File.read_link("/proc/#{os_pid}/exe"))
  def signal(os_pid, name), do: :os.cmd(~c"kill -#{name} #{os_pid}")

  @doc "Makes a worker busy until the result is called."
  def occupy(pool, dir) do
    path = Path.join(dir, "gate#{System.unique_integer([:positive])}")
    # The next call may kill the worker before this one's result has been opened.
    task = Task.async(fn -> Python.call(pool, :gate, [path], timeout: 60_000) && :ok end)
    eventually(fn -> :busy in states(pool) end)
    fn -> File.touch!(path) && Task.await(task) end
  end

  @doc "Starts the calls in order, and returns when all are in the queue."
  def enqueue(pool, calls) do
    before = Python.info(pool).queued

    for {call, index} <- Enum.with_index(calls, 1) do
      tap(Task.async(call), fn _ ->
        eventually(fn -> Python.info(pool).queued == before + index end)
      end)
    end
  end

  @doc "The only worker has no buffer, handle or lease left."
  def assert_worker_empty(pool) do
    eventually(fn ->
      assert {:ok, %{"live_bytes" => 0, "handles" => 0, "leases" => 0}} =
               Python.call(pool, :stats, [])
    end)
  end
end
