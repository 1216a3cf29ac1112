defmodule GpuMat.Python.Actions do
  @moduledoc false
  # Carries out the scheduler's actions in the pool's server, and keeps what that takes: the batches'
  # processes, the monitors of callers and of objects' owners, and the open spans. Nothing here waits.

  alias GpuMat.Memory.Buffer
  alias GpuMat.Message.Codec
  alias GpuMat.Python.{Batch, Call, Events, Job, Roster, Scheduler, Wire}
  alias GpuMat.Sharing.{Distribution, Share}

  @type t :: %__MODULE__{}

  # `batches` has each job's process, and `jobs` each such process's job. A batched call is `young`,
  # then `older`, and only then gets a monitor: most have ended by then, and a monitor costs as much
  # as the rest of the call. `asking` has the worker of each stream whose next item is yet to be ordered.
  defstruct batches: %{},
            jobs: %{},
            spans: %{},
            monitors: %{},
            watchers: %{},
            asking: %{},
            young: [],
            older: [],
            aging?: false

  @age 50
  @most_asked 31

  @doc "Has the pool sent `{{:caller, id}, _, _, _, _}` if the caller of one of these calls exits."
  @spec watch(t(), [Call.t()]) :: t()
  def watch(state, calls) do
    {batched, plain} = Enum.split_with(calls, &(&1.kind == :batch))
    state = Enum.reduce(plain, state, &monitor({&1.id, &1.caller}, &2))
    young = Enum.reduce(batched, state.young, &[{&1.id, &1.caller} | &2])
    if batched == [], do: state, else: keep_aging(%{state | young: young})
  end

  @doc "The pool calls this when it is sent `:age`."
  @spec age(t(), Scheduler.t()) :: t()
  def age(state, scheduler) do
    waiting = for {id, _} = it <- state.older, Scheduler.has?(scheduler, id), do: it

    state =
      Enum.reduce(waiting, %{state | young: [], older: state.young, aging?: false}, &monitor/2)

    if state.older == [], do: state, else: keep_aging(state)
  end

  defp keep_aging(%{aging?: true} = state), do: state

  defp keep_aging(state) do
    Process.send_after(self(), :age, @age)
    %{state | aging?: true}
  end

  defp monitor({id, caller}, state) do
    monitor = :erlang.monitor(:process, caller, tag: {:caller, id})
    %{state | monitors: Map.put(state.monitors, id, monitor)}
  end

  @doc "The pool calls this when it is sent `:ask`."
  @spec ask(t(), Roster.t()) :: t()
  def ask(state, roster) do
    for {worker, jobs} <- Enum.group_by(state.asking, &elem(&1, 1), &elem(&1, 0)),
        do: tell(roster, worker, Wire.next(jobs))

    %{state | asking: %{}}
  end

  defp tell(roster, worker, packet),
    do: with(%{socket: socket} <- roster.members[worker], do: :gen_tcp.send(socket, packet))

  @doc "A batch's process has exited. Gives its job, unless that was aborted."
  @spec batch_exited(t(), pid()) :: {Job.id() | nil, t()}
  def batch_exited(state, pid) do
    {job, jobs} = Map.pop(state.jobs, pid)
    {job, %{state | jobs: jobs, batches: Map.delete(state.batches, job)}}
  end

  @doc "Any action but `:kill`, `:replace`, `:drained` and `:look_ahead`, which are the pool's."
  @spec perform(Scheduler.action(), t(), Roster.t()) :: t()
  def perform({:prepare, job}, state, roster) do
    pid = Batch.start_link(job, roster.settings.batch[job.function])

    %{
      state
      | batches: Map.put(state.batches, job.id, pid),
        jobs: Map.put(state.jobs, pid, job.id)
    }
  end

  # A batch's process takes its handles with it.
  def perform({:abort, job}, state, _roster) do
    {pid, batches} = Map.pop(state.batches, job)
    if pid, do: Process.exit(pid, :kill)
    %{state | batches: batches, jobs: Map.delete(state.jobs, pid)}
  end

  def perform({:run, job}, state, roster) do
    # If the send fails the worker is dead, and its exit will fail the job.
    :gen_tcp.send(roster.members[job.worker].socket, Wire.request(job))

    if Events.enabled?(),
      do: %{state | spans: Map.put(state.spans, job.id, start_span(job, roster))},
      else: state
  end

  # A write costs more than the rest of an item, so one serves all that the mailbox has led to. A long
  # mailbox gets several, or the worker would be idle meanwhile.
  def perform({:next, worker, job}, %{asking: asking} = state, roster) do
    if asking == %{}, do: send(self(), :ask)
    state = %{state | asking: Map.put(asking, job, worker)}
    if map_size(asking) < @most_asked, do: state, else: ask(state, roster)
  end

  def perform({:ran, job, result}, state, _roster) do
    {span, spans} = Map.pop(state.spans, job)
    Events.stop(span, result)
    %{state | spans: spans}
  end

  def perform({:forget, _calls}, %{monitors: none} = state, _roster) when none == %{}, do: state

  def perform({:forget, calls}, state, _roster) do
    Enum.reduce(calls, state, fn call, state ->
      {monitor, monitors} = Map.pop(state.monitors, call.id)
      if monitor, do: Process.demonitor(monitor)
      %{state | monitors: monitors}
    end)
  end

  # A process watches the owner, because to monitor one on a stopped node can suspend the server.
  def perform({:own, object, owner}, state, _roster) do
    pool = self()
    watcher = spawn(fn -> watch_owner(pool, object, owner) end)
    %{state | watchers: Map.put(state.watchers, object, watcher)}
  end

  def perform({:disown, object}, state, _roster) do
    {watcher, watchers} = Map.pop!(state.watchers, object)
    Process.exit(watcher, :kill)
    %{state | watchers: watchers}
  end

  def perform(action, state, roster) do
    effect(action, state, roster)
    state
  end

  defp effect({:answer, to, answer}, _state, _roster), do: send(to, {to, answer})

  defp effect({:closed, closer, outcome}, _state, _roster),
    do: Distribution.reply(closer, outcome)

  defp effect({:dequeued, calls, result}, _state, _roster),
    do: for(%{span: span} when span != nil <- calls, do: Events.stop(span, result))

  defp effect({:deliver, job, message, generation}, state, roster),
    do: Batch.deliver(state.batches[job], message, generation, roster.goal.number)

  defp effect({:cancel, worker, job}, _state, roster), do: tell(roster, worker, Wire.cancel(job))

  defp effect({:alarm, time}, _state, _roster),
    do: Process.send_after(self(), :tick, time, abs: true)

  # These two may wait, for the GPU or for a stopped worker, so the server leaves them to others.

  defp effect({:release, calls}, _state, _roster) do
    frozen = Enum.map(calls, & &1.frozen)
    spawn(fn -> Buffer.release_all(frozen, []) end)
  end

  defp effect({:revoke, message}, _state, _roster) do
    spawn(fn ->
      with {:ok, [_ | _] = handles} <- Codec.handles(message), do: Share.revoke_all(handles, [])
    end)
  end

  defp watch_owner(pool, object, owner) do
    Enum.each([pool, owner], &Process.monitor/1)
    receive(do: (_either_is_down -> send(pool, {:orphaned, object})))
  end

  defp start_span(%Job{calls: calls} = job, roster) do
    rows = Enum.reduce(calls, 0, &(&1.rows + &2))

    Events.start(:run, %{
      pool: roster.settings.name || self(),
      function: job.function,
      batch_size: min(rows, hd(calls).size),
      calls: length(calls),
      metadata: Enum.map(calls, & &1.metadata)
    })
  end
end
