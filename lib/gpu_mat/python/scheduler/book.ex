defmodule GpuMat.Python.Scheduler.Book do
  @moduledoc false
  # The scheduler's bookkeeping: its jobs with their indices, its callers, and the actions of a step.

  alias GpuMat.Python.{Call, Job, Queue, Scheduler, Sorted}

  @type t :: Scheduler.t()

  @spec act(t(), Scheduler.action()) :: t()
  def act(state, action), do: %{state | actions: [action | state.actions]}

  @spec later(t(), timeout()) :: integer() | nil
  def later(_state, :infinity), do: nil
  def later(state, ms), do: state.now + ms

  ## Calls

  @spec dequeue(t(), Call.t()) :: t()
  def dequeue(state, call), do: %{state | queue: Queue.delete(state.queue, call, state.now)}

  @doc "Answers a call that is neither in the queue nor in a job."
  @spec send_back(t(), Call.t(), Scheduler.answer()) :: t()
  def send_back(state, call, answer) do
    result = with {:error, error} <- answer, do: error.reason, else: ({kind, _} -> kind)
    state |> act({:answer, call.id, answer}) |> drop(call, result)
  end

  @spec drop(t(), Call.t(), atom()) :: t()
  def drop(state, call, result),
    do: state |> act({:dequeued, [call], result}) |> act({:forget, [call]}) |> release([call])

  @doc "The calls of a job whose callers still wait."
  @spec present(t(), Job.t()) :: [Call.t()]
  def present(state, job), do: Enum.filter(job.calls, &(state.started[&1.id] == job.id))

  @spec forget(t(), [Call.t()]) :: t()
  def forget(state, calls) do
    started = Enum.reduce(calls, state.started, &Map.delete(&2, &1.id))
    act(%{state | started: started}, {:forget, calls})
  end

  @spec release(t(), [Call.t()]) :: t()
  def release(state, calls) do
    case Enum.reject(calls, &(&1.frozen == [])) do
      [] -> state
      calls -> act(state, {:release, calls})
    end
  end

  @doc "Revokes the handles of an answer that nobody will open."
  @spec revoke(t(), term()) :: t()
  def revoke(state, {kind, <<_::binary>> = message}) when kind in [:result, :item],
    do: act(state, {:revoke, message})

  def revoke(state, _no_message), do: state

  ## Jobs

  @spec put(t(), Job.t()) :: t()
  def put(%{jobs: jobs} = state, %Job{id: id} = job),
    do: %{state | jobs: Map.put(jobs, id, job)} |> index(jobs[id], -1) |> index(job, 1)

  @spec delete(t(), Job.t()) :: t()
  def delete(%{jobs: jobs} = state, %Job{id: id}),
    do: index(%{state | jobs: Map.delete(jobs, id)}, jobs[id], -1)

  defp index(state, nil, _sign), do: state

  defp index(state, %{stage: stage} = job, sign) when stage in [:preparing, :ready] do
    state = %{state | ahead: Map.update(state.ahead, job.function, sign, &(&1 + sign))}
    ready = if stage == :ready, do: Sorted.edit(state.ready, {job.number, job.id}, sign)
    %{state | ready: ready || state.ready}
  end

  defp index(state, %{kind: :batch, stage: :running, cancelled?: false} = job, sign),
    do: %{state | running: Map.update(state.running, job.function, sign, &(&1 + sign))}

  defp index(state, %{stalled?: true, worker: worker, id: id}, sign) do
    ids = Sorted.edit(Map.get(state.stalled, worker, Sorted.new()), {id}, sign)

    if Sorted.first(ids) == nil,
      do: %{state | stalled: Map.delete(state.stalled, worker)},
      else: %{state | stalled: Map.put(state.stalled, worker, ids)}
  end

  defp index(state, %{timer: nil}, _sign), do: state

  defp index(state, job, sign),
    do: %{state | timers: Sorted.edit(state.timers, {job.timer, job.id}, sign)}
end
