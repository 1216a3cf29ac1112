defmodule GpuMat.Sharing.Distribution do
  @moduledoc false
  # Sends, calls and replies to other nodes without waiting past a deadline.
  #
  # Once a link's buffer is full, as behind a stopped node, the VM suspends every process that
  # sends, monitors, demonitors, spawns or replies over it. No timeout applies meanwhile, not even
  # that of `:erpc` or `GenServer.call`. So callers and shared servers either send with
  # `:nosuspend`, or leave the signal to a process that nothing else waits for.

  import Kernel, except: [send: 2]
  alias GpuMat.Runtime.Deadline

  # No process has this name, so a message to it is dropped. Sending one tests whether a link is
  # full.
  @nobody :"$gpu_mat_nobody"

  # The process returns its result as its exit reason, which Dialyzer takes for a fault.
  @dialyzer {:nowarn_function, within: 2}
  @doc "Runs `fun` in a process of its own, which is killed at the deadline."
  @spec within(Deadline.t(), (-> value)) :: {:ok, value} | :timeout when value: var
  def within(deadline, fun) do
    {pid, ref} = spawn_monitor(fn -> exit({:shutdown, capture(fun)}) end)

    receive do
      {:DOWN, ^ref, _, _, {:shutdown, {:ok, _} = ok}} ->
        ok

      {:DOWN, ^ref, _, _, {:shutdown, {kind, reason, stack}}} ->
        :erlang.raise(kind, reason, stack)

      {:DOWN, ^ref, _, _, reason} ->
        exit(reason)
    after
      Deadline.left(deadline) ->
        Process.demonitor(ref, [:flush])
        Process.exit(pid, :kill)
        :timeout
    end
  end

  defp capture(fun) do
    {:ok, fun.()}
  catch
    kind, reason -> {kind, reason, __STACKTRACE__}
  end

  @doc "Runs `fun` to its end in a process of its own, and waits for that until the deadline."
  @spec detach(Deadline.t(), (-> term())) :: :ok
  def detach(deadline, fun) do
    {_pid, ref} = spawn_monitor(fun)

    receive do
      {:DOWN, ^ref, _, _, _} -> :ok
    after
      Deadline.left(deadline) -> Process.demonitor(ref, [:flush])
    end

    :ok
  end

  @doc "Like `:erpc.call/5`. An exception on the other node is raised here."
  @spec rpc(node(), {module(), atom(), [term()]}, Deadline.t()) ::
          {:ok, term()} | :timeout | :unreachable
  def rpc(node, {module, function, args}, deadline) do
    within(deadline, fn -> :erpc.call(node, module, function, args, Deadline.left(deadline)) end)
  catch
    :error, {:erpc, :timeout} -> :timeout
    :error, {:erpc, _reason} -> :unreachable
  end

  # A reply goes to an alias if its tag is the improper list `[:alias | alias]`.
  @dialyzer {:no_improper_lists, call: 3}
  @doc "Like `GenServer.call/3`. The server sees the caller's pid, and a late reply is dropped."
  @spec call(pid(), term(), Deadline.t()) :: {:ok, term()} | :timeout | :unreachable
  def call(server, request, deadline) when node(server) == node() do
    {:ok, GenServer.call(server, request, Deadline.left(deadline))}
  catch
    :exit, {:timeout, {GenServer, :call, _}} -> :timeout
    :exit, {_reason, {GenServer, :call, _}} -> :unreachable
  end

  def call(server, request, deadline) do
    caller = self()

    ask = fn ->
      Process.monitor(caller)
      tag = [:alias | :erlang.monitor(:process, server, alias: :demonitor)]
      Kernel.send(server, {:"$gen_call", {caller, tag}, request})

      receive do
        {^tag, reply} -> {:ok, reply}
        {:DOWN, _, _, _, _} -> :unreachable
      end
    end

    with {:ok, outcome} <- within(deadline, ask), do: outcome
  end

  @doc "Like `GenServer.reply/2`, but never waits."
  @spec reply(GenServer.from(), term()) :: :ok
  def reply({pid, _tag} = from, reply) when node(pid) == node(), do: GenServer.reply(from, reply)

  def reply(from, reply) do
    spawn(GenServer, :reply, [from, reply])
    :ok
  end

  @doc """
  Sends without waiting, perhaps out of order. On a full link each message takes a process, so use
  it only for answers, whose number the peer's requests limit.
  """
  @spec post(pid(), term()) :: :ok
  def post(pid, message) do
    with :nosuspend <- :erlang.send(pid, message, [:nosuspend]),
         do: spawn(:erlang, :send, [pid, message])

    :ok
  end

  @doc "Sends once the link takes data. After `:timeout`, the message has not been sent."
  @spec send(pid(), term(), Deadline.t()) :: :ok | :timeout
  def send(pid, message, deadline) do
    with :nosuspend <- :erlang.send(pid, message, [:nosuspend]),
         :ok <- await_room(node(pid), deadline) do
      # A process that sends in bulk may have filled the link again already, and could do so after
      # every wait. So queue the message from a process that can be suspended.
      with :nosuspend <- :erlang.send(pid, message, [:nosuspend]),
           do: detach(Deadline.at_least(deadline), fn -> Kernel.send(pid, message) end)
    end
  end

  @doc "Waits until the link to `node` has had room."
  @spec await_room(node(), Deadline.t()) :: :ok | :timeout
  def await_room(node, deadline) do
    with :nosuspend <- :erlang.send({@nobody, node}, [], [:nosuspend]),
         true <- Deadline.left(deadline) > 0,
         {:ok, _} <- within(deadline, fn -> Kernel.send({@nobody, node}, []) end) do
      :ok
    else
      :ok -> :ok
      _late -> :timeout
    end
  end
end
