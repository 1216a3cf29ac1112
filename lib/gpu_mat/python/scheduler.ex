defmodule GpuMat.Python.Scheduler do
  @moduledoc false
  # A pool's calls, from their arrival to their answer. It is pure: `step/3` takes an event and the
  # time, and gives the actions that `GpuMat.Python.Actions` carries out.
  #
  # A call waits in the `Queue` until it is part of a `Job`, which then gets one of the `Slots`. This
  # module takes the events and admits the calls. Those in scheduler/ work on the same state.

  import GpuMat.Python.Scheduler.Book
  import GpuMat.Python.Scheduler.Outcomes
  alias GpuMat.Error
  alias GpuMat.Python.{Call, Errors, Job, Queue, Slots, Sorted, Wire}
  alias GpuMat.Python.Scheduler.{Dispatch, Objects, Patience}

  @type refusal :: :max_queue | :max_queue_bytes | :max_objects | :not_ready | :stopping

  @typedoc "After `:refused` and `:unopened`, the script has not seen the call."
  @type answer ::
          Wire.reply()
          | {:object, {Job.id(), Slots.worker()}}
          | {:refused, refusal()}
          | {:unopened, Error.t() | nil}
          | :stalled

  @typedoc """
  A caller leaves with `:opened` if it has opened all that it was sent. A batch that has `:failed`
  names the calls that it suspects. `:workers` lists those that may be given jobs.
  """
  @type event ::
          {:submit, [Call.t()]}
          | {:next, Call.id(), listener :: Call.id()}
          | {:leave, Call.id(), :opened | :abandoned}
          | {:prepared, Job.id(), Wire.request()}
          | {:delivered, Job.id()}
          | {:failed, Job.id(), Error.t(), [Call.id()]}
          | {:reply, Job.id(), Wire.reply()}
          | {:workers, %{Slots.worker() => generation :: non_neg_integer()}}
          | {:dying, Slots.worker()}
          | {:ended, Slots.worker(), Error.t()}
          | {:close, object :: Job.id(), timeout(), closer :: term()}
          | :tick
          | :look_ahead
          | :close
          | {:stop, Error.t()}

  @type action ::
          {:answer, Call.id(), answer()}
          | {:dequeued, [Call.t()], result :: atom()}
          | {:forget, [Call.t()]}
          | {:release, [Call.t()]}
          | {:revoke, message :: binary()}
          | {:prepare, Job.t()}
          | {:deliver, Job.id(), message :: binary(), generation :: non_neg_integer()}
          | {:abort, Job.id()}
          | {:run, Job.t()}
          | {:ran, Job.id(), result :: atom()}
          | {:next | :cancel, Slots.worker(), Job.id()}
          | {:kill | :drained, Slots.worker()}
          | {:replace, Slots.worker(), function :: String.t()}
          | {:own, object :: Job.id(), owner :: pid()}
          | {:disown, object :: Job.id()}
          | {:closed, closer :: term(), GpuMat.status()}
          | {:alarm, time :: integer()}
          | :look_ahead

  @type t :: %__MODULE__{}

  defstruct [
    :max_queue,
    :max_queue_bytes,
    :kill_after,
    # The time of this step, and that for which a `:tick` has been asked.
    :now,
    :alarm,
    # The stalled stream that is being ended to free a slot.
    :evicted,
    max_objects: :infinity,
    retire_after: :infinity,
    queue: %Queue{},
    slots: %Slots{},
    jobs: %{},
    # The job of each call that has left the queue, until its caller leaves. Nil once it has none.
    started: %{},
    # The jobs that are `:ready`, as `{number, id}`. `ahead` counts those and the `:preparing` ones
    # for each function, and `running` its batches that a caller waits for.
    ready: Sorted.new(),
    ahead: %{},
    running: %{},
    # The jobs that have a timer, as `{time, id}`. For each worker, the streams whose timer has run out.
    timers: Sorted.new(),
    stalled: %{},
    objects: %{},
    # When each worker that is being replaced must end its objects and calls, or `:passed`.
    deadlines: %{},
    closed?: false,
    numbered: 0,
    actions: []
  ]

  @dying %Error{reason: :worker_down, message: "the worker is dying"}

  @spec step(t(), event(), integer()) :: {[action()], t()}
  def step(%__MODULE__{} = state, event, now) do
    state = Dispatch.dispatch(handle(%{state | now: now}, event), match?({:reply, _, _}, event))
    state = state |> Patience.evict() |> Patience.set_alarm()
    {:lists.reverse(state.actions), %{state | actions: []}}
  end

  @spec has?(t(), Call.id()) :: boolean()
  def has?(state, id), do: is_map_key(state.queue.calls, id) or is_map_key(state.started, id)

  @doc "Whether no caller and no object is left."
  @spec idle?(t()) :: boolean()
  def idle?(state), do: state.started == %{} and state.queue.calls == %{} and state.objects == %{}

  @doc "A call, and its job if it has one."
  @spec find(t(), Call.id()) :: {Call.t(), Job.t() | nil} | nil
  def find(state, id) do
    cond do
      call = state.queue.calls[id] -> {call, nil}
      job = state.jobs[state.started[id]] -> {Enum.find(job.calls, &(&1.id == id)), job}
      true -> nil
    end
  end

  ## Events

  defp handle(state, {:submit, calls}), do: Enum.reduce(calls, state, &admit(&2, &1))

  defp handle(state, {:next, id, listener}) do
    case state.jobs[state.started[id]] do
      nil -> state
      job -> hand_over(state, %{job | listener: listener, unopened: nil})
    end
  end

  defp handle(state, {:leave, id, how}) do
    case {state.queue.calls, state.started} do
      {%{^id => call}, _} -> state |> dequeue(call) |> drop(call, :abandoned)
      {_, %{^id => nil}} -> forget(state, [%Call{id: id}])
      {_, %{^id => job}} -> state |> forget([%Call{id: id}]) |> leave(state.jobs[job], how)
      _answered -> state
    end
  end

  defp handle(%{jobs: jobs} = state, {:prepared, id, request}) when is_map_key(jobs, id) do
    # A later part goes behind the calls that have come meanwhile.
    job = jobs[id]
    number = if job.stage == :answered, do: state.numbered, else: job.number

    job = %{job | stage: :ready, request: request, number: number, unopened: nil}
    state |> put(job) |> move_if_no_workers()
  end

  defp handle(%{jobs: jobs} = state, {:delivered, id}) when is_map_key(jobs, id) do
    {lingering, done} = Enum.split_with(present(state, jobs[id]), & &1.linger?)
    started = Enum.reduce(lingering, state.started, &%{&2 | &1.id => nil})
    %{state | started: started} |> forget(done) |> delete(jobs[id])
  end

  defp handle(%{jobs: jobs} = state, {:failed, id, error, suspects}) when is_map_key(jobs, id),
    do: fail(state, jobs[id], error, suspects)

  defp handle(%{jobs: jobs} = state, {:reply, id, reply}) when is_map_key(jobs, id) do
    if jobs[id].stage == :running and Slots.state(state.slots, jobs[id].worker) != :dying,
      do: reply(state, jobs[id], reply),
      else: state
  end

  defp handle(state, {:workers, open}) do
    {closed, slots} = Slots.open_only(state.slots, open)
    deadlines = Map.reject(state.deadlines, &(Slots.state(slots, elem(&1, 0)) == :open))
    state = %{state | slots: slots, deadlines: deadlines}
    keeping = Enum.reject(closed, &(Slots.objects(slots, &1) == []))
    state = Enum.reduce(keeping, state, &Patience.limit(&2, &1))
    closed |> Enum.reduce(state, &dismiss_if_done(&2, &1)) |> move_if_no_workers()
  end

  # Calls with retries need not wait to hear how the worker has ended.
  defp handle(state, {:dying, worker}) do
    state = %{state | slots: Slots.set_state(state.slots, worker, :dying)}

    Enum.reduce(Slots.jobs(state.slots, worker), state, fn id, state ->
      job = state.jobs[id]
      lose(state, job, Enum.filter(present(state, job), & &1.retry?), @dying)
    end)
  end

  defp handle(state, {:ended, worker, error}) do
    state = %{state | slots: Slots.set_state(state.slots, worker, :dying)}
    jobs = Slots.jobs(state.slots, worker)
    state = Enum.reduce(jobs, state, &reply(&2, &2.jobs[&1], {:error, error}))
    state = Objects.lose_all(state, worker, error)
    deadlines = Map.delete(state.deadlines, worker)
    %{state | slots: Slots.delete(state.slots, worker), deadlines: deadlines}
  end

  # An object's calls end first. Its streams are cut short, since they may be endless.
  defp handle(state, {:close, id, ms, closer}) do
    error = Errors.object_closed()
    state = state |> Objects.refuse(id, [:stream], error) |> Objects.close(id, error, ms)

    case Objects.job(state, id) do
      %{kind: :stream} = job -> cut_short(state, job, {:error, error})
      _ -> state
    end
    |> Objects.await(id, closer)
  end

  defp handle(state, :tick),
    do: Patience.expire(%{state | alarm: nil, queue: Queue.tick(state.queue, state.now)})

  defp handle(state, :look_ahead), do: state

  defp handle(state, :close) do
    for {id, _} <- state.objects, reduce: %{state | closed?: true} do
      state -> state |> Objects.close(id, Errors.object_closed(), 0) |> Patience.free_object(id)
    end
  end

  # The time to stop is up. Each caller that has not been told of its call's end is told now.
  defp handle(state, {:stop, error}) do
    for {_, job} <- state.jobs, reduce: expel(state, fn _ -> true end, {:refused, :stopping}) do
      state -> interrupt(state, state.jobs[job.id], error)
    end
  end

  defp handle(state, _about_a_job_that_has_ended), do: state

  # The object is its owner's from here on, and no longer that of the job that made it.
  defp leave(state, %{kind: :object, stage: :answered} = job, :opened),
    do: depart(state, %{job | object: nil}, :opened)

  defp leave(state, job, how), do: depart(state, job, how)

  ## Admission

  defp admit(%{closed?: true} = state, call), do: refuse(state, call, :stopping)

  defp admit(%{slots: %{open: 0}} = state, %{movable?: true} = call),
    do: refuse(state, call, :not_ready)

  defp admit(state, %{kind: :object} = call),
    do: if(Objects.full?(state), do: refuse(state, call, :max_objects), else: accept(state, call))

  defp admit(state, %{object: nil} = call), do: accept(state, call)

  defp admit(state, call) do
    case Objects.refusal(state, call) do
      nil -> state |> accept(call) |> Patience.free_object(call.object)
      error -> send_back(state, call, {:error, error})
    end
  end

  defp accept(%{numbered: number, now: now} = state, call) do
    {state, call} = {%{state | numbered: number + 1}, %{call | number: number, arrived: now}}

    if at_once?(state, call) do
      Dispatch.begin(state, [call])
    else
      state = %{state | queue: Queue.put(state.queue, call, now)}
      if passed_limit(state), do: limit(Dispatch.dispatch(state, false), call), else: state
    end
  end

  # An unbatched call starts if a slot is free for it. Nothing older is waiting for that slot.
  defp at_once?(state, %{object: nil} = call), do: call.kind != :batch and state.slots.free > 0
  defp at_once?(state, call), do: Objects.free?(state, call)

  # Only a call that would have to wait is refused.
  defp limit(state, call) do
    case is_map_key(state.queue.calls, call.id) && passed_limit(state) do
      false -> state
      limit -> refuse(dequeue(state, call), call, limit)
    end
  end

  defp passed_limit(%{queue: queue} = state) do
    cond do
      Queue.count(queue) > state.max_queue -> :max_queue
      queue.bytes > state.max_queue_bytes -> :max_queue_bytes
      true -> false
    end
  end

  defp refuse(state, call, why), do: send_back(state, call, {:refused, why})

  defp move_if_no_workers(%{slots: %{open: 0}} = state),
    do: expel(state, & &1.movable?, {:refused, :not_ready})

  defp move_if_no_workers(state), do: state
end
