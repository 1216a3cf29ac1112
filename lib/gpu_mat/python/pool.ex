defmodule GpuMat.Python.Pool do
  @moduledoc false
  # The server behind `GpuMat.Python`. It turns each message into an event for the `Scheduler` or a
  # change of the `Roster`, and sees starts, reloads and the stop through. It never waits for a worker
  # or a caller.

  use GenServer
  alias GpuMat.Error
  alias GpuMat.Memory.Buffer

  alias GpuMat.Python.{
    Actions,
    Batch,
    Directory,
    Errors,
    Events,
    Generation,
    Queue,
    Restart,
    Roster,
    Scheduler,
    Settings,
    Slots,
    Wire
  }

  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  # `change` is what somebody waits for: `{:start, pid, alias}`, or `{:reload, from, the generation
  # before it, the options that it changes}`. `reloads` wait behind that.
  @enforce_keys [:scheduler, :roster, :entry, :restart, :actions]
  defstruct @enforce_keys ++ [change: nil, reloads: [], generations: 1]

  # How many ms a worker that has lost its socket or its GPU has to exit by itself.
  @last_words 1_000
  @calls_at_once 128
  @limits [:max_queue, :max_queue_bytes, :max_objects, :kill_after, :retire_after]

  @spec start_link(Settings.t(), Restart.t() | nil) :: GenServer.on_start()
  def start_link(%{name: name} = settings, restart) do
    opts = if name == nil or match?({:distributed, _}, name), do: [], else: [name: name]

    # An idle pool must not keep memory through its garbage. Under overload, the workers must not wait
    # for this process behind the callers that it refuses. A smaller heap is collected at every call.
    spawning = [priority: :high, message_queue_data: :off_heap, min_heap_size: 8_000]
    opts = [hibernate_after: 1_000, spawn_opt: spawning] ++ opts
    ref = make_ref()

    case GenServer.start_link(__MODULE__, {settings, restart, {:start, self(), ref}}, opts) do
      {:ok, pool} when settings.start == :sync -> await_start(pool, ref)
      {:error, {:shutdown, %Error{} = error}} -> {:error, error}
      other -> other
    end
  end

  defp await_start(pool, ref) do
    monitor = Process.monitor(pool)

    receive do
      {^ref, :ok} ->
        tap({:ok, pool}, fn _ -> Process.demonitor(monitor, [:flush]) end)

      {:DOWN, ^monitor, _, _, reason} ->
        receive(do: ({^ref, error} -> error), after: (0 -> {:error, reason}))
    end
  end

  @impl true
  def init({settings, restart, {:start, parent, _} = start}) do
    Process.flag(:trap_exit, true)
    {launch, settings} = Map.pop!(settings, :launch)

    case Restart.generation(restart, launch) do
      {:ok, generation} ->
        state = %__MODULE__{
          scheduler:
            struct!(
              %Scheduler{slots: %Slots{each: settings.concurrency}},
              Map.take(settings, @limits)
            ),
          roster: Roster.new(settings, generation),
          entry: Directory.register(settings),
          actions: %Actions{},
          restart: restart,
          change: if(settings.start == :sync, do: start)
        }

        {:ok, roster(state, & &1)}

      {:error, error} ->
        # The caller gets the error as a result, and not as an exit signal too.
        Process.unlink(parent)
        {:stop, {:shutdown, error}}
    end
  end

  # The log of a crash must not show the calls' arguments, which may hold passwords.
  if {:format_status, 1} in GenServer.behaviour_info(:callbacks), do: @impl(true)
  @spec format_status(map()) :: map()
  def format_status(status),
    do: status |> Map.replace(:state, :hidden) |> Map.replace(:message, :hidden)

  @impl true
  def handle_call(:info, from, %{scheduler: %{queue: queue}, roster: roster} = state) do
    Distribution.reply(from, %{
      workers: Roster.info(roster, busy(state)),
      queued: Queue.count(queue),
      queued_bytes: queue.bytes,
      restarts: roster.restarts
    })

    {:noreply, state}
  end

  def handle_call({:close, object, ms}, from, state),
    do: {:noreply, step(state, {:close, object, ms, from})}

  def handle_call({:reload, changes}, from, state),
    do: {:noreply, next_reload(%{state | reloads: state.reloads ++ [{from, changes}]})}

  @impl true
  def handle_info({:EXIT, pid, reason}, %{change: {:start, parent, ref}, roster: roster} = state)
      when :erlang.map_get(:state, :erlang.map_get(pid, roster.members)) == :starting do
    error = Errors.worker_ended(reason)
    Process.unlink(parent)
    send(parent, {ref, {:error, error}})
    {:stop, {:shutdown, error}, %{state | roster: elem(Roster.ended(roster, pid, error), 1)}}
  end

  def handle_info(message, state), do: {:noreply, route(message, state)}

  ## Callers

  defp route({:submit, call}, %{entry: entry} = state) do
    calls = [call | more_calls(@calls_at_once - 1)]
    calls = if Events.enabled?(), do: Enum.map(calls, &start_span(&1, entry)), else: calls
    state = step(%{state | actions: Actions.watch(state.actions, calls)}, {:submit, calls})
    tap(state, fn _ -> Directory.arrived(entry, length(calls)) end)
  end

  defp route({kind, _id, _} = event, state) when kind in [:next, :leave], do: step(state, event)

  defp route({:give_up, id, to}, state) do
    send(to, {to, {:progress, progress(state, id)}})
    state
  end

  defp route({{:caller, id}, _monitor, :process, _pid, _reason}, state),
    do: step(state, {:leave, id, :abandoned})

  defp route({:orphaned, object}, state), do: step(state, {:close, object, 0, nil})

  defp route(:age, state), do: %{state | actions: Actions.age(state.actions, state.scheduler)}
  defp route(:ask, state), do: %{state | actions: Actions.ask(state.actions, state.roster)}
  defp route(:tick, state), do: step(state, :tick)

  ## Workers

  defp route({:tcp, socket, packet}, %{roster: %{sockets: sockets}} = state)
       when is_map_key(sockets, socket) do
    case Wire.reply(packet) do
      {job, {:error, error}, :broken} ->
        :gen_tcp.send(socket, Wire.quit())
        state = roster(state, &Roster.lost(&1, sockets[socket], @last_words))
        raised(state, job, Errors.broken(error))

      {job, {:error, error}, :sound} ->
        raised(%{state | roster: Roster.succeeded(state.roster)}, job, error)

      {job, reply, :sound} ->
        step(%{state | roster: Roster.succeeded(state.roster)}, {:reply, job, reply})
    end
  end

  defp route({:started, pid, os_pid}, state), do: roster(state, &Roster.started(&1, pid, os_pid))

  defp route({:ready, pid, socket, sources}, state) do
    state = roster(state, &Roster.ready(&1, pid, socket, sources))
    if state.change == nil, do: Restart.save(state.restart, state.roster.goal, [])
    state
  end

  # Both come before the exit can be reported, so a spare takes over sooner.
  defp route({sign, socket}, %{roster: %{sockets: sockets}} = state)
       when sign in [:dying, :tcp_closed] and is_map_key(sockets, socket) do
    worker = sockets[socket]
    state |> step({:dying, worker}) |> roster(&Roster.lost(&1, worker, @last_words))
  end

  defp route({:EXIT, pid, reason}, %{roster: %{members: members}} = state)
       when is_map_key(members, pid) do
    error = Errors.worker_ended(reason)
    {failed_to_start?, roster} = Roster.ended(state.roster, pid, error)
    state = step(%{state | roster: roster}, {:ended, pid, error})

    case state.change do
      {:reload, from, previous, _changed} when failed_to_start? ->
        reverted = Roster.revert(state.roster, previous, busy(state))
        end_reload(%{state | roster: reverted}, from, {:error, error}, roster.goal, [])

      _ ->
        roster(state, & &1)
    end
  end

  defp route({:loaded, pid, result}, %{roster: %{loader: pid}} = state),
    do: roster(state, &Roster.loaded(&1, result))

  defp route({:EXIT, pid, reason}, %{roster: %{loader: pid}} = state),
    do: route({:loaded, pid, {:error, Generation.failed(Exception.format_exit(reason))}}, state)

  defp route(:resume, state), do: roster(state, &Roster.resume/1)

  defp route({:timeout, timer, :patience}, state),
    do: roster(state, &Roster.run_out_of_patience(&1, timer))

  ## Batches

  defp route({:prepared, pid, request}, %{actions: %{jobs: jobs}} = state)
       when is_map_key(jobs, pid),
       do: step(state, {:prepared, jobs[pid], request})

  defp route({:EXIT, pid, reason}, %{actions: %{jobs: jobs}} = state)
       when is_map_key(jobs, pid) do
    {job, actions} = Actions.batch_exited(state.actions, pid)
    step(%{state | actions: actions}, Batch.event(job, reason))
  end

  defp route(_other, state), do: state

  # Under load, one step takes many calls for little more than the cost of one.
  defp more_calls(0), do: []

  defp more_calls(count),
    do: receive(do: ({:submit, call} -> [call | more_calls(count - 1)]), after: (0 -> []))

  defp start_span(call, entry) do
    metadata = %{pool: entry.name, function: call.function, metadata: call.metadata}
    %{call | span: Events.start(:queue, metadata)}
  end

  defp raised(state, job, error) do
    function = with %{function: function} <- state.scheduler.jobs[job], do: function
    step(state, {:reply, job, {:error, Errors.raised(error, function)}})
  end

  defp progress(%{scheduler: scheduler} = state, id) do
    with {call, job} <- Scheduler.find(scheduler, id) do
      {now, began} = {System.monotonic_time(:millisecond), job && job.began}
      waited_until = if job && job.stage == :preparing, do: job.formed, else: began || now

      %{
        queued_ms:
          if(job && job.kind == :stream && job.listener != id,
            do: 0,
            else: waited_until - call.arrived
          ),
        running_ms: began && now - began,
        stage: job && job.stage,
        queue: Queue.count(scheduler.queue),
        workers: scheduler.slots.open,
        failure: state.roster.failure
      }
    end
  end

  ## The scheduler and the roster

  defp step(%{roster: roster} = state, event) do
    {actions, scheduler} =
      Scheduler.step(state.scheduler, event, :erlang.monotonic_time(:millisecond))

    Directory.publish(state.entry, scheduler)
    perform(actions, %{state | scheduler: scheduler}, state.actions, roster, [])
  end

  # The actions that lead to further steps come last.
  defp perform([:look_ahead | rest], state, done, roster, later),
    do: perform(rest, state, done, roster, [:look_ahead | later])

  defp perform([action | rest], state, done, roster, later)
       when elem(action, 0) in [:kill, :replace, :drained],
       do: perform(rest, state, done, roster, [action | later])

  defp perform([action | rest], state, done, roster, later),
    do: perform(rest, state, Actions.perform(action, done, roster), roster, later)

  defp perform([], state, done, _roster, later) do
    List.foldr(later, %{state | actions: done}, fn
      :look_ahead, state -> step(state, :look_ahead)
      {:kill, worker}, state -> roster(state, &Roster.lost(&1, worker, 0))
      {:replace, worker, function}, state -> roster(state, &Roster.replace(&1, worker, function))
      {:drained, worker}, state -> roster(state, &Roster.drained(&1, worker))
    end)
  end

  # Changes the roster, and then does whatever that has made possible.
  defp roster(state, change) do
    roster = Roster.balance(change.(state.roster), busy(state))
    state = step(%{state | roster: roster}, {:workers, Roster.serving(roster)})
    if state.change && Roster.settled?(state.roster), do: settled(state), else: state
  end

  defp busy(state), do: Slots.busy(state.scheduler.slots)

  ## Starts and reloads

  defp settled(%{change: {:start, parent, ref}} = state) do
    Restart.save(state.restart, state.roster.goal, [])
    send(parent, {ref, :ok})
    next_reload(%{state | change: nil})
  end

  defp settled(%{change: {:reload, from, previous, changed}} = state),
    do:
      end_reload(
        state,
        from,
        :ok,
        previous,
        Restart.save(state.restart, state.roster.goal, changed)
      )

  defp end_reload(state, from, reply, dropped, more_mats) do
    # The roster stops giving calls to the dropped generation before the caller hears of it.
    state = roster(%{state | change: nil}, & &1)

    spawn(fn ->
      Generation.release(dropped)
      Buffer.release_all(more_mats, [])
      GenServer.reply(from, reply)
    end)

    next_reload(state)
  end

  defp next_reload(%{change: nil, reloads: [{from, changes} | later], roster: roster} = state) do
    state = %{state | reloads: later, generations: state.generations + 1}

    case Generation.new(state.generations, Map.merge(roster.goal.launch, changes)) do
      {:ok, generation} ->
        change = {:reload, from, roster.goal, Map.keys(changes)}
        roster(%{state | change: change}, &Roster.switch(&1, generation))

      error ->
        Distribution.reply(from, error)
        next_reload(state)
    end
  end

  defp next_reload(state), do: state

  ## The stop

  @impl true
  def terminate(reason, %{roster: %{settings: settings}} = state) do
    planned? = reason in [:normal, :shutdown] or match?({:shutdown, _}, reason)
    Directory.withdraw(settings.name)
    state = step(%{state | reloads: []}, :close)
    drains? = planned? and not match?({:start, _, _}, state.change)
    state = if drains?, do: drain(state, Deadline.new(settings.shutdown)), else: state
    state = step(state, {:stop, Errors.pool_ended(Errors.label(state.entry.name), reason)})
    # After a crash, the state may be older than the calls that were taken.
    if planned?, do: Directory.answered_all(state.entry)
    for {batch, _job} <- state.actions.jobs, do: Process.exit(batch, :kill)
    Roster.stop(state.roster, busy(state))
    Generation.release(state.roster.goal)
    if planned?, do: Restart.stopped(state.restart)
  end

  # Goes on as a server until no caller or object is left. Calls that were sent before the stop are in the
  # mailbox ahead of it, and so have been taken.
  defp drain(state, deadline) do
    left = if Scheduler.idle?(state.scheduler), do: 0, else: Deadline.left(deadline)

    receive do
      {:"$gen_call", from, request}
      when left != 0 and (request == :info or elem(request, 0) == :close) ->
        drain(elem(handle_call(request, from, state), 1), deadline)

      message when left != 0 ->
        drain(route(message, state), deadline)
    after
      left -> state
    end
  end
end
