defmodule GpuMat.Python.Scheduler do
  @moduledoc false
  # A pool's calls, from their arrival to their answer. It is pure: `step/3` takes an event and the
  # time, and gives the actions that `GpuMat.Python.Actions` carries out.
  #
  # A call waits in the `Queue` until it is part of a `Job`, which then gets one of the `Slots`. A batch
  # that is not full is formed only for a free slot, so that it takes as many calls as it can and yet
  # a lone call never waits. Full ones are prepared ahead. After a reply that is left
  # to a step of its own, `:look_ahead`, so that the worker's next job does not wait for it.

  alias GpuMat.Error
  alias GpuMat.Python.{Call, Job, Queue, Slots, Sorted, Wire}

  @type refusal :: :max_queue | :max_queue_bytes | :not_ready | :stopping

  @typedoc "After `:refused` and `:unopened`, the script has not seen the call."
  @type answer ::
          Wire.reply() | {:refused, refusal()} | {:unopened, Error.t() | nil} | :stalled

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
    queue: %Queue{},
    slots: %Slots{},
    jobs: %{},
    # The job of each call that has left the queue, until its caller leaves. Nil once it has none.
    started: %{},
    # The jobs that are `:ready`, as `{number, id}`. `ahead` counts those and the `:preparing` ones
    # for each function.
    ready: Sorted.new(),
    ahead: %{},
    # The jobs that have a timer, as `{time, id}`, and the streams whose timer has run out.
    timers: Sorted.new(),
    stalled: %{},
    closed?: false,
    numbered: 0,
    actions: []
  ]

  # The full batches that are prepared for each slot. On a busy node, one alone is often late. While
  # a slot is free, preparing is what holds the pool back, so each free slot gets one more.
  @ahead 2
  @empty Sorted.new()
  @dying %Error{reason: :worker_down, message: "the worker is dying"}

  @spec step(t(), event(), integer()) :: {[action()], t()}
  def step(%__MODULE__{} = state, event, now) do
    state = %{state | now: now} |> handle(event) |> dispatch(match?({:reply, _, _}, event))
    state = state |> evict() |> set_alarm()
    {:lists.reverse(state.actions), %{state | actions: []}}
  end

  @spec has?(t(), Call.id()) :: boolean()
  def has?(state, id), do: is_map_key(state.queue.calls, id) or is_map_key(state.started, id)

  @doc "Whether no caller is left."
  @spec idle?(t()) :: boolean()
  def idle?(state), do: state.started == %{} and Queue.count(state.queue) == 0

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
      {_, %{^id => job}} -> state |> forget([%Call{id: id}]) |> depart(state.jobs[job], how)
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
    closed |> Enum.reduce(%{state | slots: slots}, &drained/2) |> move_if_no_workers()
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
    %{state | slots: Slots.delete(state.slots, worker)}
  end

  defp handle(state, :tick),
    do: expire(%{state | alarm: nil, queue: Queue.tick(state.queue, state.now)})

  defp handle(state, :look_ahead), do: state
  defp handle(state, :close), do: %{state | closed?: true}

  # The time to stop is up. Each caller that has not been told of its call's end is told now.
  defp handle(state, {:stop, error}) do
    for {_, job} <- state.jobs, reduce: expel(state, fn _ -> true end, {:refused, :stopping}) do
      state -> interrupt(state, state.jobs[job.id], error)
    end
  end

  defp handle(state, _about_a_job_that_has_ended), do: state

  ## Admission

  defp admit(%{closed?: true} = state, call), do: refuse(state, call, :stopping)

  defp admit(%{slots: %{total: 0}} = state, %{movable?: true} = call),
    do: refuse(state, call, :not_ready)

  defp admit(%{numbered: number, now: now} = state, call) do
    call = %{call | number: number, arrived: now}

    # Starts an unbatched call at once if a slot is free. Nothing older is waiting for that slot.
    if call.kind != :batch and state.slots.free > 0 do
      %{state | numbered: number + 1} |> act({:dequeued, [call], :ok}) |> start([call])
    else
      state = %{state | numbered: number + 1, queue: Queue.put(state.queue, call, now)}
      if passed_limit(state), do: limit(dispatch(state, false), call), else: state
    end
  end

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

  defp send_back(state, call, {result, _} = answer),
    do: state |> act({:answer, call.id, answer}) |> drop(call, result)

  defp dequeue(state, call), do: %{state | queue: Queue.delete(state.queue, call, state.now)}

  defp drop(state, call, result),
    do: state |> act({:dequeued, [call], result}) |> act({:forget, [call]}) |> release([call])

  defp move_if_no_workers(%{slots: %{total: 0}} = state),
    do: expel(state, & &1.movable?, {:refused, :not_ready})

  defp move_if_no_workers(state), do: state

  # Sends back the calls that `which` picks, among those that wait for a worker.
  defp expel(state, which, answer) do
    queued = Enum.filter(Map.values(state.queue.calls), which)
    state = Enum.reduce(queued, state, &(&2 |> dequeue(&1) |> send_back(&1, answer)))

    for {_, %{stage: :ready} = job} <- state.jobs, reduce: state do
      state -> settle(state, job, Enum.filter(present(state, job), which), answer)
    end
  end

  ## Choosing what runs

  defp dispatch(%{slots: %{total: 0}} = state, _hurry?), do: state

  defp dispatch(%{queue: %{lanes: none}, ready: @empty} = state, _hurry?) when none == %{},
    do: state

  defp dispatch(%{slots: %{free: 0}} = state, true), do: act(state, :look_ahead)

  # The oldest thing that can go goes first.
  defp dispatch(%{slots: %{free: free, total: total}} = state, hurry?) do
    groups =
      for {number, key, lane, full?} <- Queue.candidates(state.queue),
          spare = if(full? and lane != :single, do: @ahead * total + free, else: 0),
          Map.get(state.ahead, lane, 0) < free + spare,
          do: {number, :group, key}

    jobs = for {number, id} <- [free > 0 && Sorted.first(state.ready)], do: {number, :job, id}

    case jobs ++ groups do
      [] -> state
      candidates -> state |> go(:lists.min(candidates)) |> dispatch(hurry?)
    end
  end

  defp go(state, {_, :job, id}), do: run(state, state.jobs[id])

  defp go(state, {_, :group, key}) do
    {calls, queue} = Queue.take(state.queue, key, state.now)
    %{state | queue: queue} |> act({:dequeued, calls, :ok}) |> start(calls)
  end

  defp start(%{numbered: id} = state, [%Call{kind: kind} = first | _] = calls) do
    started = Enum.reduce(calls, state.started, &Map.put(&2, &1.id, id))
    state = %{state | numbered: id + 1, started: started}

    job = %Job{
      id: id,
      kind: kind,
      function: first.function,
      calls: calls,
      present: length(calls),
      alone?: tl(calls) == [],
      number: first.number,
      formed: state.now
    }

    if kind == :batch,
      do: state |> put(job) |> act({:prepare, job}),
      else: run(state, %{job | request: {kind, first.args}, listener: first.id})
  end

  defp run(state, job) do
    {worker, slots} = Slots.take(state.slots, job.id)
    job = %{job | stage: :running, worker: worker, began: job.began || state.now}
    %{state | slots: slots} |> act({:run, job}) |> put(%{job | request: nil})
  end

  ## Replies

  defp reply(state, %{cancelled?: true}, {:item, _} = item), do: revoke(state, item)

  defp reply(state, %{cancelled?: true} = job, reply) do
    {state, job} = vacate(revoke(state, reply), job, :abandoned)
    if job.present == 0, do: delete(state, job), else: put(state, job)
  end

  defp reply(state, job, {:item, _} = item), do: hand_over(state, %{job | pending: [item]})

  defp reply(state, %{kind: :batch} = job, {:result, message}) do
    generation = Slots.generation(state.slots, job.worker)
    {state, job} = vacate(state, job, :ok)
    state |> put(%{job | unopened: message}) |> act({:deliver, job.id, message, generation})
  end

  # The owner of an argument is stopped or dead. Each queued call that needs another process goes
  # back to its caller too, which waits for that process there and not in a worker.
  defp reply(state, job, {:unopened, error} = answer) do
    {state, job} = vacate(state, job, error.reason)

    state =
      if job.alone?,
        do: settle(state, job, job.calls, answer),
        else: fail(state, job, error, [])

    if error.reason == :timeout, do: expel(state, & &1.patience, {:unopened, nil}), else: state
  end

  defp reply(state, %{kind: :batch} = job, {:error, error}) do
    {state, job} = vacate(state, job, error.reason)
    fail(state, job, error, [])
  end

  defp reply(state, job, last) do
    result = with {:error, error} <- last, do: error.reason, else: (_ -> :ok)
    {state, job} = vacate(state, job, result)
    hand_over(state, %{job | pending: job.pending ++ [last]})
  end

  # The job's worker has finished with it. The caller stores the job.
  defp vacate(state, %{id: id, worker: worker} = job, result) do
    evicted = if state.evicted != id, do: state.evicted
    state = %{state | slots: Slots.give_back(state.slots, worker, id), evicted: evicted}
    state = act(%{state | stalled: Map.delete(state.stalled, id)}, {:ran, id, result})
    {drained(worker, state), %{job | stage: :answered, worker: nil, timer: nil}}
  end

  defp drained(worker, state) do
    if Slots.state(state.slots, worker) == :closed and Slots.jobs(state.slots, worker) == [],
      do: act(state, {:drained, worker}),
      else: state
  end

  # Gives a call's or a stream's caller its next answer, if there is one and it has asked for it.
  defp hand_over(state, %{listener: to, pending: [answer | pending]} = job) when to != nil do
    job = %{job | listener: nil, pending: pending}
    state = act(state, {:answer, to, answer})

    case answer do
      {:item, message} when job.stage == :running ->
        %{state | stalled: Map.delete(state.stalled, job.id)}
        |> act({:next, job.worker, job.id})
        |> put(%{job | unopened: message, timer: nil})

      {kind, message} when kind in [:item, :result] ->
        put(state, %{job | unopened: message})

      _last ->
        state |> forget(job.calls) |> depart(job, :opened)
    end
  end

  defp hand_over(state, %{pending: [{:item, _}], stage: :running, calls: [call]} = job),
    do: put(state, %{job | timer: later(state, call.timeout)})

  defp hand_over(state, job), do: put(state, job)

  ## Failures

  defp fail(state, job, %Error{reason: :worker_down} = error, _suspects),
    do: lose(state, job, present(state, job), error)

  defp fail(state, %{alone?: true} = job, error, _suspects),
    do: settle(state, job, present(state, job), {:error, error})

  # Another call may be to blame, so each runs again until it fails alone.
  defp fail(state, job, _error, suspects) do
    calls = present(state, job)
    suspects = Map.from_keys(suspects, true)

    case Enum.split_with(calls, &is_map_key(suspects, &1.id)) do
      {[], _} -> repeat(state, job, halves(calls))
      {suspected, others} -> repeat(state, job, [others | Enum.chunk_every(suspected, 1)])
    end
  end

  # These calls have lost their worker. A caller uses up a retry only if its call was alone.
  defp lose(state, job, [], _error), do: put(state, job)

  defp lose(state, %{alone?: true} = job, calls, error),
    do: settle(state, job, calls, {:error, error})

  defp lose(state, job, calls, error) do
    {again, failed} = Enum.split_with(calls, & &1.retry?)
    state |> finish(failed, {:error, error}) |> repeat(job, halves(again), failed)
  end

  defp halves(calls), do: calls |> Enum.split(div(length(calls), 2)) |> Tuple.to_list()

  # Makes a batch of each list of calls. Those and the `finished` ones leave the job.
  defp repeat(state, job, batches, finished \\ []) do
    state = detach(state, job, Enum.concat([finished | batches]))
    for [_ | _] = calls <- batches, reduce: state, do: (state -> start(state, calls))
  end

  # Gives these calls of a job their last answer.
  defp settle(state, job, calls, answer), do: state |> finish(calls, answer) |> detach(job, calls)

  defp finish(state, calls, answer) do
    state = Enum.reduce(calls, state, &act(&2, {:answer, &1.id, answer}))
    state |> forget(calls) |> release(calls)
  end

  defp interrupt(state, %{kind: :batch} = job, error),
    do: settle(state, job, present(state, job), {:error, error})

  defp interrupt(state, %{listener: to} = job, error) when to != nil,
    do: hand_over(state, %{job | pending: [{:error, error}]})

  defp interrupt(state, _none_is_asking, _error), do: state

  ## Endings

  defp present(state, job), do: Enum.filter(job.calls, &(state.started[&1.id] == job.id))

  defp forget(state, calls) do
    started = Enum.reduce(calls, state.started, &Map.delete(&2, &1.id))
    act(%{state | started: started}, {:forget, calls})
  end

  defp detach(state, job, []), do: put(state, job)

  defp detach(state, job, calls) do
    gone = Map.new(calls, &{&1.id, true})
    calls = Enum.reject(job.calls, &is_map_key(gone, &1.id))
    keep_or_end(state, %{job | calls: calls, present: job.present - map_size(gone)})
  end

  defp depart(state, job, how) do
    unopened = if how != :opened or job.kind == :batch, do: job.unopened
    keep_or_end(state, %{job | present: job.present - 1, unopened: unopened})
  end

  defp keep_or_end(state, %{present: 0} = job) do
    state = if job.kind == :batch, do: act(state, {:abort, job.id}), else: state
    state = state |> release(job.calls) |> revoke({:result, job.unopened})
    state = Enum.reduce(job.pending, state, &revoke(&2, &1))
    job = %{job | calls: [], pending: [], unopened: nil, listener: nil}
    if job.stage == :running, do: cancel(state, job), else: delete(state, job)
  end

  defp keep_or_end(state, job), do: put(state, job)

  defp cancel(state, %{cancelled?: true} = job), do: put(state, job)

  defp cancel(state, job) do
    %{state | stalled: Map.delete(state.stalled, job.id)}
    |> act({:cancel, job.worker, job.id})
    |> put(%{job | cancelled?: true, timer: later(state, state.kill_after)})
  end

  defp release(state, calls) do
    case Enum.reject(calls, &(&1.frozen == [])) do
      [] -> state
      calls -> act(state, {:release, calls})
    end
  end

  defp revoke(state, {kind, <<_::binary>> = message}) when kind in [:result, :item],
    do: act(state, {:revoke, message})

  defp revoke(state, _no_message), do: state

  ## Time

  defp later(_state, :infinity), do: nil
  defp later(state, ms), do: state.now + ms

  defp expire(state) do
    with {time, id} when time <= state.now <- Sorted.first(state.timers) do
      job = state.jobs[id]
      state = put(state, %{job | timer: nil})

      if job.cancelled?,
        do: state |> act({:kill, job.worker}) |> handle({:dying, job.worker}) |> expire(),
        else: expire(%{state | stalled: Map.put(state.stalled, job.id, true)})
    else
      _ -> state
    end
  end

  # Ends a stream that is not being read, if calls or a reload wait for its worker.
  defp evict(%{stalled: stalled, evicted: nil} = state) when stalled != %{} do
    wanted? =
      state.slots.free == 0 and (state.queue.lanes != %{} or Sorted.first(state.ready) != nil)

    jobs = Stream.map(stalled, fn {id, _} -> state.jobs[id] end)

    case Enum.find(jobs, &(wanted? or Slots.state(state.slots, &1.worker) == :closed)) do
      nil ->
        state

      job ->
        cancel(revoke(%{state | evicted: job.id}, hd(job.pending)), %{job | pending: [:stalled]})
    end
  end

  defp evict(state), do: state

  defp set_alarm(%{timers: @empty, queue: %{later: @empty}} = state), do: state

  # Nil is greater than any number.
  defp set_alarm(state) do
    time =
      min(with({time, _id} <- Sorted.first(state.timers), do: time), Queue.next_due(state.queue))

    if time < state.alarm, do: act(%{state | alarm: time}, {:alarm, time}), else: state
  end

  ## The jobs and their indices

  defp put(%{jobs: jobs} = state, %Job{id: id} = job),
    do: %{state | jobs: Map.put(jobs, id, job)} |> index(jobs[id], -1) |> index(job, 1)

  defp delete(%{jobs: jobs} = state, %Job{id: id}),
    do: index(%{state | jobs: Map.delete(jobs, id)}, jobs[id], -1)

  defp index(state, nil, _sign), do: state

  defp index(state, %{stage: stage} = job, sign) when stage in [:preparing, :ready] do
    state = %{state | ahead: Map.update(state.ahead, job.function, sign, &(&1 + sign))}
    ready = if stage == :ready, do: Sorted.edit(state.ready, {job.number, job.id}, sign)
    %{state | ready: ready || state.ready}
  end

  defp index(state, %{timer: nil}, _sign), do: state

  defp index(state, job, sign),
    do: %{state | timers: Sorted.edit(state.timers, {job.timer, job.id}, sign)}

  defp act(state, action), do: %{state | actions: [action | state.actions]}
end
