defmodule GpuMat.Test.Peer do
  @moduledoc false
  # A real second node that runs a test's closures. They all run in one process there, so its
  # dictionary can hold mats between calls: `keep/2` and `kept/1`.

  alias GpuMat.Runtime.LocalNode

  @doc "Takes the options of `GpuMat.Runtime.LocalNode.start!/1`. The node ends with the test."
  def start(opts \\ []) do
    peer = start_unsupervised(opts)
    ExUnit.Callbacks.on_exit(fn -> stop(peer) end)
    peer
  end

  @doc "The options for a node of another user."
  def as_stranger(env \\ []) do
    home = Path.join(System.tmp_dir!(), "gpu_mat_home_#{System.pid()}")
    File.mkdir_p!(home)
    File.chown!(home, 65_534)
    ExUnit.Callbacks.on_exit(fn -> File.rm_rf!(home) end)
    [wrapper: ~w(setpriv --reuid 65534), env: [HOME: home] ++ env]
  end

  def start_unsupervised(opts) do
    peer = LocalNode.start!(opts)
    Process.unlink(peer.control)
    :peer.call(peer.control, __MODULE__, :start_keeper, [])
    # In a PID namespace, a node does not know the pid that we must signal.
    {:os_pid, spawned} = peer.control |> port() |> Port.info(:os_pid)
    Map.put(peer, :spawned, spawned)
  end

  defp port(control), do: control |> Process.info(:links) |> elem(1) |> Enum.find(&is_port/1)

  def stop(peer) do
    if Process.alive?(peer.control), do: kill(peer)
    :ok
  end

  @doc "Runs `fun` on the peer. This goes over its standard input, so it works in a partition."
  def run(peer, fun) do
    {:module, module} = Function.info(fun, :module)

    with binary when is_binary(binary) <- :persistent_term.get({__MODULE__, module}, nil),
         false <- :peer.call(peer.control, :erlang, :module_loaded, [module]) do
      :peer.call(peer.control, :code, :load_binary, [module, ~c"test", binary])
    end

    case :peer.call(peer.control, __MODULE__, :in_keeper, [fun], :infinity) do
      {:ok, result} -> result
      {kind, reason, stacktrace} -> :erlang.raise(kind, reason, stacktrace)
    end
  end

  def start_keeper, do: Process.register(spawn(&keeper/0), __MODULE__)

  # Other messages stay in the mailbox, for the closures.
  defp keeper do
    receive(do: ({__MODULE__, from, fun} -> send(from, {__MODULE__, capture(fun)})))
    keeper()
  end

  def in_keeper(fun) do
    send(__MODULE__, {__MODULE__, self(), fun})
    receive(do: ({__MODULE__, result} -> result))
  end

  defp capture(fun) do
    {:ok, fun.()}
  catch
    kind, reason -> {kind, reason, __STACKTRACE__}
  end

  def keep(key, value) do
    Process.put({:kept, key}, value)
    :ok
  end

  def kept(key), do: Process.get({:kept, key})

  @doc "Drops all that the peer has kept."
  def forget(peer) do
    run(peer, fn ->
      for {{:kept, _} = key, _} <- Process.get(), do: Process.delete(key)
      :ok
    end)

    run(peer, fn -> Enum.each(Process.list(), &:erlang.garbage_collect/1) end)
  end

  @doc "Returns once the OS process has gone."
  def kill(peer) do
    ref = Process.monitor(peer.control)
    signal(peer, "KILL")
    receive(do: ({:DOWN, ^ref, _, _, _} -> :ok))
  end

  def signal(peer, signal), do: :os.cmd(~c"kill -#{signal} #{peer.spawned}")

  @doc "Returns once every thread has stopped."
  def pause(peer) do
    signal(peer, "STOP")
    stopped? = &(File.read(&1) |> elem(1) |> to_string() =~ ~r/\) T |enoent|esrch/)

    GpuMat.Test.Helpers.eventually(fn ->
      Enum.all?(Path.wildcard("/proc/#{peer.spawned}/task/*/stat"), stopped?)
    end)
  end

  def resume(peer), do: signal(peer, "CONT")

  @doc "Cuts distribution between the peer and this node until `heal/1`."
  def partition(peer) do
    Node.set_cookie(peer.node, :partitioned)
    Node.disconnect(peer.node)
    GpuMat.Test.Helpers.eventually(fn -> :peer.call(peer.control, Node, :list, []) == [] end)
  end

  def heal(peer) do
    Node.set_cookie(peer.node, Node.get_cookie())
    GpuMat.Test.Helpers.eventually(fn -> Node.connect(peer.node) end)
  end

  # Test modules exist only in memory, so their code is kept for the peers.
  def __after_compile__(env, binary), do: :persistent_term.put({__MODULE__, env.module}, binary)
end
