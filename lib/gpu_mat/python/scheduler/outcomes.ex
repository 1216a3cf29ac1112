defmodule GpuMat.Python.Scheduler.Outcomes do
  @moduledoc false
  # What becomes of a job and its callers: after a reply, a failure or a caller's departure.

  import GpuMat.Python.Scheduler.Book
  alias GpuMat.Error
  alias GpuMat.Python.{Call, Errors, Job, Scheduler, Slots, Wire}
  alias GpuMat.Python.Scheduler.{Dispatch, Objects}

  @type t :: Scheduler.t()

  ## Replies

  @spec reply(t(), Job.t(), Wire.reply()) :: t()
  def reply(state, %{kind: :close} = job, reply) do
    outcome = with {:error, _} <- reply, do: reply, else: (_ -> :ok)
    {state, job} = vacate(Objects.remove(state, job.object, outcome), job, result(reply))
    delete(state, job)
  end

  def reply(state, %{cancelled?: true}, {:item, _} = item), do: revoke(state, item)

  def reply(state, %{cancelled?: true} = job, reply) do
    {state, job} = vacate(revoke(state, reply), job, :abandoned)
    if job.present == 0, do: delete(state, job), else: put(state, job)
  end

  def reply(state, job, {:item, _} = item), do: hand_over(state, %{job | pending: [item]})

  def reply(state, %{kind: :batch} = job, {:result, message}) do
    generation = Slots.generation(state.slots, job.worker)
    {state, job} = vacate(state, job, :ok)
    state |> put(%{job | unopened: message}) |> act({:deliver, job.id, message, generation})
  end

  # The owner of an argument is stopped or dead. Each queued call that needs another process goes
  # back to its caller too, which waits for that process there and not in a worker.
  def reply(state, job, {:unopened, error} = answer) do
    {state, job} = vacate(state, job, error.reason)

    state =
      if job.alone?,
        do: settle(state, job, job.calls, answer),
        else: fail(state, job, error, [])

    if error.reason == :timeout, do: expel(state, & &1.patience, {:unopened, nil}), else: state
  end

  def reply(state, %{kind: :batch} = job, {:error, error}) do
    {state, job} = vacate(state, job, error.reason)
    fail(state, job, error, [])
  end

  def reply(state, %{kind: :object, worker: worker} = job, {:result, _nothing}) do
    {state, job} = vacate(state, job, :ok)
    hand_over(state, %{job | pending: [{:object, {job.id, worker}}]})
  end

  def reply(state, job, last) do
    {state, job} = vacate(state, job, result(last))
    hand_over(state, %{job | pending: job.pending ++ [last]})
  end

  defp result({:error, error}), do: error.reason
  defp result(_other), do: :ok

  # The job's worker has finished with it. The caller stores the job.
  defp vacate(state, %{id: id, worker: worker} = job, result) do
    evicted = if state.evicted != id, do: state.evicted
    state = %{state | slots: Slots.give_back(state.slots, worker, id), evicted: evicted}
    state = state |> Objects.vacate(job) |> act({:ran, id, result}) |> dismiss_if_done(worker)
    {state, %{job | stage: :answered, worker: nil, timer: nil, stalled?: false}}
  end

  @doc "Lets a worker go that takes no new calls, once it has nothing left or only overdue jobs."
  @spec dismiss_if_done(t(), Slots.worker()) :: t()
  def dismiss_if_done(state, worker) do
    case Slots.remains(state.slots, worker) do
      :work ->
        state

      :nothing ->
        act(state, {:drained, worker})

      :overdue ->
        %{state | slots: Slots.set_state(state.slots, worker, :dying)}
        |> act({:drained, worker})
        |> Objects.lose_all(worker, Errors.object_lost())
    end
  end

  @doc "Gives a call's or a stream's caller its next answer, if there is one and it has asked for it."
  @spec hand_over(t(), Job.t()) :: t()
  def hand_over(state, %{listener: to, pending: [answer | pending]} = job) when to != nil do
    job = %{job | listener: nil, pending: pending}
    state = act(state, {:answer, to, answer})

    case answer do
      {:item, message} when job.stage == :running ->
        state
        |> act({:next, job.worker, job.id})
        |> put(%{job | unopened: message, timer: nil, stalled?: false})

      {kind, message} when kind in [:item, :result] ->
        put(state, %{job | unopened: message})

      {:object, _} ->
        put(state, job)

      _last ->
        state |> forget(job.calls) |> depart(job, :opened)
    end
  end

  def hand_over(state, %{pending: [{:item, _}], stage: :running, calls: [call]} = job),
    do: put(state, %{job | timer: later(state, call.timeout)})

  def hand_over(state, job), do: put(state, job)

  ## Failures

  @spec fail(t(), Job.t(), Error.t(), [Call.id()]) :: t()
  def fail(state, job, %Error{reason: :worker_down} = error, _suspects),
    do: lose(state, job, present(state, job), error)

  def fail(state, %{alone?: true} = job, error, _suspects),
    do: settle(state, job, present(state, job), {:error, error})

  # Another call may be to blame, so each runs again until it fails alone.
  def fail(state, job, _error, suspects) do
    calls = present(state, job)
    suspects = Map.from_keys(suspects, true)

    case Enum.split_with(calls, &is_map_key(suspects, &1.id)) do
      {[], _} -> repeat(state, job, halves(calls))
      {suspected, others} -> repeat(state, job, [others | Enum.chunk_every(suspected, 1)])
    end
  end

  @doc "These calls have lost their worker. A caller uses up a retry only if its call was alone."
  @spec lose(t(), Job.t(), [Call.t()], Error.t()) :: t()
  def lose(state, job, [], _error), do: put(state, job)

  def lose(state, %{alone?: true} = job, calls, error),
    do: settle(state, job, calls, {:error, error})

  def lose(state, job, calls, error) do
    {again, failed} = Enum.split_with(calls, & &1.retry?)
    state |> finish(failed, {:error, error}) |> repeat(job, halves(again), failed)
  end

  defp halves(calls), do: calls |> Enum.split(div(length(calls), 2)) |> Tuple.to_list()

  # Makes a batch of each list of calls. Those and the `finished` ones leave the job.
  defp repeat(state, job, batches, finished \\ []) do
    state = detach(state, job, Enum.concat([finished | batches]))
    for [_ | _] = calls <- batches, reduce: state, do: (state -> Dispatch.start(state, calls))
  end

  # Gives these calls of a job their last answer.
  defp settle(state, job, calls, answer), do: state |> finish(calls, answer) |> detach(job, calls)

  defp finish(state, calls, answer) do
    state = Enum.reduce(calls, state, &act(&2, {:answer, &1.id, answer}))
    state |> forget(calls) |> release(calls)
  end

  @doc "Sends back the calls that `which` picks, among those that wait for a worker."
  @spec expel(t(), (Call.t() -> as_boolean(term())), Scheduler.answer()) :: t()
  def expel(state, which, answer) do
    queued = Enum.filter(Map.values(state.queue.calls), &(&1.kind != :close and which.(&1)))
    state = Enum.reduce(queued, state, &(&2 |> dequeue(&1) |> send_back(&1, answer)))

    for {_, %{stage: :ready} = job} <- state.jobs, reduce: state do
      state -> settle(state, job, Enum.filter(present(state, job), which), answer)
    end
  end

  @doc "Cancels a running job. Its callers get this as their last answer."
  @spec cut_short(t(), Job.t(), {:error, Error.t()} | :stalled) :: t()
  def cut_short(state, %{cancelled?: true}, _answer), do: state

  def cut_short(state, %{kind: :batch} = job, answer),
    do: settle(state, job, present(state, job), answer)

  def cut_short(state, job, answer) do
    state = job.pending |> Enum.reduce(state, &revoke(&2, &1)) |> cancel(job)
    hand_over(state, %{state.jobs[job.id] | pending: [answer]})
  end

  @doc "Gives an error to each caller of a job that is waiting for an answer."
  @spec interrupt(t(), Job.t(), Error.t()) :: t()
  def interrupt(state, %{kind: :batch} = job, error),
    do: settle(state, job, present(state, job), {:error, error})

  def interrupt(state, %{listener: to} = job, error) when to != nil,
    do: hand_over(state, %{job | pending: [{:error, error}]})

  def interrupt(state, _none_is_asking, _error), do: state

  ## Endings

  defp detach(state, job, []), do: put(state, job)

  defp detach(state, job, calls) do
    gone = Map.new(calls, &{&1.id, true})
    calls = Enum.reject(job.calls, &is_map_key(gone, &1.id))
    keep_or_end(state, %{job | calls: calls, present: job.present - map_size(gone)})
  end

  @doc "One of a job's callers has left."
  @spec depart(t(), Job.t(), :opened | :abandoned) :: t()
  def depart(state, job, how) do
    unopened = if how != :opened or job.kind == :batch, do: job.unopened
    keep_or_end(state, %{job | present: job.present - 1, unopened: unopened})
  end

  defp keep_or_end(state, %{present: 0} = job) do
    state =
      case job.kind do
        :batch -> act(state, {:abort, job.id})
        # Its caller has not taken the object, which the worker may have made all the same.
        :object -> Objects.close(state, job.object, Errors.object_closed(), 0)
        _ -> state
      end

    state = state |> release(job.calls) |> revoke({:result, job.unopened})
    state = Enum.reduce(job.pending, state, &revoke(&2, &1))
    job = %{job | calls: [], pending: [], unopened: nil, listener: nil}
    if job.stage == :running, do: cancel(state, job), else: delete(state, job)
  end

  defp keep_or_end(state, job), do: put(state, job)

  defp cancel(state, %{cancelled?: true} = job), do: put(state, job)

  defp cancel(state, job) do
    state
    |> act({:cancel, job.worker, job.id})
    |> put(%{job | cancelled?: true, stalled?: false, timer: later(state, state.kill_after)})
  end
end
