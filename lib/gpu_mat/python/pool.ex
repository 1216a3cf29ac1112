defmodule GpuMat.Python.Pool do
  @moduledoc false
  # The server behind `GpuMat.Python`. It passes each message to `Jobs` or to `Roster`, and sees
  # starts and reloads through. It never waits for a worker or a caller.

  use GenServer
  alias GpuMat.Error
  alias GpuMat.Memory.Buffer
  alias GpuMat.Python.{Directory, Jobs, Log, Roster, Rows, Settings, Worker}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  # How long workers have to exit by themselves when the pool stops, and then to be seen dead.
  @stop_grace 500
  @stop_timeout 3_500
  # How long it then waits for their last output to be logged.
  @flush_timeout 1_000

  @spec start_link(Settings.t()) :: GenServer.on_start()
  def start_link(%{name: name} = settings) do
    opts = if name == nil or match?({:distributed, _}, name), do: [], else: [name: name]
    # An idle pool must not keep mats through its garbage.
    opts = [hibernate_after: 1_000] ++ opts

    with {:error, {:shutdown, %Error{} = error}} <-
           GenServer.start_link(__MODULE__, {self(), settings}, opts),
         do: {:error, error}
  end

  @impl true
  def init({parent, settings}) do
    Process.flag(:trap_exit, true)

    # Under overload, the workers must not wait for this process behind the callers that it refuses.
    Process.flag(:priority, :high)
    queued = :atomics.new(1, [])
    batch = Map.new(settings.batch, fn {name, it} -> {name, {it.size, it.prepare != nil}} end)
    entry = %{batch: batch, queued: queued, max_queue: settings.max_queue, failure: nil}
    name = "Python worker of #{inspect(settings.name || self())}"
    {launch, settings} = Map.pop!(settings, :launch)

    with {:ok, generation} <- generation(launch),
         {:ok, roster} <- await_workers(Roster.new(settings, name, generation), parent) do
      Directory.register(settings.name, entry)
      {:ok, %{jobs: Jobs.new(settings, roster, queued), reload: nil, later_reloads: []}}
    else
      {:error, error} ->
        # The caller gets the error as a result, and not as an exit signal too.
        Process.unlink(parent)
        {:stop, {:shutdown, error}}
    end
  end

  defp generation(launch) do
    with {:ok, init} <- Rows.retain(launch.init), do: {:ok, {make_ref(), %{launch | init: init}}}
  end

  defp await_workers(%{members: members} = roster, parent) do
    if Roster.settled?(roster) do
      {:ok, roster}
    else
      receive do
        {:started, pid, os_pid} ->
          await_workers(Roster.started(roster, pid, os_pid), parent)

        {:ready, pid, socket} ->
          await_workers(Roster.ready(roster, pid, socket), parent)

        {:EXIT, pid, reason} when is_map_key(members, pid) ->
          stop_workers(%{roster | members: Map.delete(members, pid)})
          {:error, error(reason)}

        {:EXIT, ^parent, reason} ->
          stop_workers(roster)
          exit(reason)
      end
    end
  end

  defp error({:shutdown, %Error{} = error}), do: error

  defp error(reason),
    do: %Error{
      reason: :worker_down,
      message: "a worker was lost: #{Exception.format_exit(reason)}"
    }

  @impl true
  def handle_call(:info, from, %{jobs: %{roster: roster} = jobs} = state) do
    info = %{workers: Roster.info(roster), queued: jobs.queue.count, restarts: roster.restarts}
    Distribution.reply(from, info)
    {:noreply, state}
  end

  def handle_call({:reload, changes}, from, state),
    do:
      {:noreply, next_reload(%{state | later_reloads: state.later_reloads ++ [{from, changes}]})}

  @impl true
  def handle_info({:submit, id, caller, request}, state),
    do: {:noreply, %{state | jobs: Jobs.submit(state.jobs, id, caller, request)}}

  def handle_info({:tcp, socket, packet}, %{jobs: %{roster: %{sockets: sockets}}} = state)
      when is_map_key(sockets, socket),
      do: {:noreply, %{state | jobs: Jobs.packet(state.jobs, sockets[socket], packet)}}

  def handle_info({:leave, id, complete?}, state),
    do:
      {:noreply,
       %{state | jobs: Jobs.leave(state.jobs, id, if(complete?, do: :ok, else: :abandoned))}}

  def handle_info({{:caller, id}, _monitor, :process, _pid, _reason}, state),
    do: {:noreply, %{state | jobs: Jobs.leave(state.jobs, id, :abandoned)}}

  def handle_info({:next, id}, state), do: {:noreply, %{state | jobs: Jobs.next(state.jobs, id)}}
  def handle_info(:due, state), do: {:noreply, %{state | jobs: Jobs.due(state.jobs)}}

  def handle_info({:overdue, key}, state),
    do: {:noreply, %{state | jobs: Jobs.overdue(state.jobs, key)}}

  def handle_info({:prepared, batch, message}, state),
    do: {:noreply, %{state | jobs: Jobs.prepared(state.jobs, batch, message)}}

  def handle_info({:started, pid, os_pid}, state),
    do: {:noreply, roster(state, &Roster.started(&1, pid, os_pid))}

  def handle_info({:ready, pid, socket}, state) do
    Directory.note_failure(nil)
    {:noreply, roster(state, &Roster.ready(&1, pid, socket))}
  end

  def handle_info(:resume, state), do: {:noreply, roster(state, &Roster.resume/1)}

  # Both come before the exit can be reported, so a spare takes over sooner.
  def handle_info({sign, socket}, %{jobs: %{roster: %{sockets: sockets}}} = state)
      when sign in [:dying, :tcp_closed] and is_map_key(sockets, socket) do
    Jobs.warn_callers(state.jobs, sockets[socket])
    {:noreply, roster(state, &Roster.lost(&1, sockets[socket], 1_000))}
  end

  def handle_info({:EXIT, pid, reason}, %{jobs: %{roster: %{members: members}}} = state)
      when is_map_key(members, pid),
      do: {:noreply, worker_ended(state, pid, error(reason))}

  def handle_info({:EXIT, pid, reason}, state),
    do: {:noreply, %{state | jobs: Jobs.batch_exited(state.jobs, pid, reason)}}

  def handle_info(_other, state), do: {:noreply, state}

  defp worker_ended(state, pid, error) do
    {member, roster} = Roster.remove(state.jobs.roster, pid)
    state = %{state | jobs: Jobs.worker_ended(%{state.jobs | roster: roster}, member.job, error)}
    if not member.dismissed?, do: Log.write(roster.log, :pool, :error, error.message)

    cond do
      member.state != :starting ->
        roster(state, &Roster.balance/1)

      state.reload != nil and member.generation == elem(roster.generation, 0) ->
        {from, previous} = state.reload
        end_reload(state, from, {:error, error}, previous, roster.generation)

      true ->
        Directory.note_failure(error.message)
        roster(state, &Roster.balance/1)
    end
  end

  # Changes the roster, and then does whatever that has made possible.
  defp roster(%{jobs: jobs} = state, change) do
    %{roster: roster} = jobs = Jobs.dispatch(%{jobs | roster: change.(jobs.roster)})
    state = %{state | jobs: jobs}

    with {from, previous} <- state.reload, true <- Roster.settled?(roster) do
      end_reload(state, from, :ok, roster.generation, previous)
    else
      _ -> state
    end
  end

  defp next_reload(%{reload: nil, later_reloads: [{from, changes} | later]} = state) do
    {_id, launch} = previous = state.jobs.roster.generation
    state = %{state | later_reloads: later}

    case generation(Map.merge(launch, changes)) do
      {:ok, generation} ->
        roster(%{state | reload: {from, previous}}, &Roster.switch(&1, generation))

      error ->
        Distribution.reply(from, error)
        next_reload(state)
    end
  end

  defp next_reload(state), do: state

  defp end_reload(state, from, reply, kept, {_id, dropped}) do
    spawn(fn ->
      Buffer.release_all(dropped.init, [])
      GenServer.reply(from, reply)
    end)

    next_reload(roster(%{state | reload: nil}, &Roster.switch(&1, kept)))
  end

  @impl true
  def terminate(_reason, %{jobs: jobs}) do
    for {batch, _job} <- jobs.jobs, is_pid(batch), do: Process.exit(batch, :kill)
    stop_workers(jobs.roster)
  end

  defp stop_workers(%{members: members, log: log}) do
    deadline = Deadline.new(@stop_timeout)

    for {pid, member} <- members do
      if member.socket, do: Roster.close(member.socket)
      Worker.stop(pid, if(member.state in [:idle, :spare], do: @stop_grace, else: 0))
    end

    for {pid, _member} <- members do
      left = Deadline.left(deadline)
      receive(do: ({:EXIT, ^pid, _} -> :ok), after: (left -> Process.exit(pid, :kill)))
    end

    Log.flush(log, @flush_timeout)
  end
end
