defmodule GpuMat.Python.Scheduler.Patience do
  @moduledoc false
  # The scheduler's time limits: for a cancelled job that goes on, for a stream that is not read, and
  # for a worker that is being replaced.

  import GpuMat.Python.Scheduler.Book
  alias GpuMat.Python.{Errors, Job, Queue, Scheduler, Slots, Sorted}
  alias GpuMat.Python.Scheduler.{Objects, Outcomes}

  @type t :: Scheduler.t()

  @empty Sorted.new()

  @doc "Acts on each limit that has passed."
  @spec expire(t()) :: t()
  def expire(%{now: now} = state) do
    with {time, id} when time <= now <- Sorted.first(state.timers) do
      job = %{state.jobs[id] | timer: nil}
      expire(if(job.cancelled?, do: overdue(put(state, job), job), else: stall(state, job)))
    else
      _ ->
        for {worker, time} <- state.deadlines,
            time <= now,
            reduce: state,
            do: (it -> clear(it, worker))
    end
  end

  defp overdue(%{slots: %{each: 1}} = state, %{worker: worker}),
    do: act(%{state | slots: Slots.set_state(state.slots, worker, :dying)}, {:kill, worker})

  # The worker has other calls, which may end first.
  defp overdue(state, %{id: id, worker: worker}) do
    evicted = if state.evicted != id, do: state.evicted

    %{state | slots: Slots.overdue(state.slots, worker, id), evicted: evicted}
    |> act({:replace, worker, state.jobs[id].function})
    |> limit(worker)
    |> Outcomes.dismiss_if_done(worker)
  end

  defp stall(state, job), do: state |> put(%{job | stalled?: true}) |> free_object(job.object)

  @doc "Starts the time that a worker has for its objects and calls, once it takes no new ones."
  @spec limit(t(), Slots.worker()) :: t()
  def limit(state, worker) do
    deadline = later(state, state.retire_after) || :infinity
    %{state | deadlines: Map.put_new(state.deadlines, worker, deadline)}
  end

  defp clear(state, worker) do
    error = Errors.retired(state.retire_after)
    state = %{state | deadlines: %{state.deadlines | worker => :passed}}

    state =
      Enum.reduce(Slots.objects(state.slots, worker), state, fn id, state ->
        state |> Objects.refuse(id, [:call, :stream], error) |> Objects.close(id, error, 0)
      end)

    Enum.reduce(
      Slots.jobs(state.slots, worker),
      state,
      &Outcomes.cut_short(&2, &2.jobs[&1], {:error, error})
    )
  end

  @doc "Ends an object's stream if that is not being read, and other calls wait for the object."
  @spec free_object(t(), Job.id() | nil) :: t()
  def free_object(state, id) do
    with %{stalled?: true} = job <- Objects.job(state, id),
         true <- Objects.wanted?(state, id),
         do: Outcomes.cut_short(state, job, :stalled),
         else: (_ -> state)
  end

  @doc "Ends a stream that is not being read, if calls or a reload wait for its worker."
  @spec evict(t()) :: t()
  def evict(%{stalled: stalled, evicted: nil, queue: %{lanes: lanes}} = state)
      when stalled != %{} do
    any? =
      state.slots.free == 0 and
        (Enum.any?(lanes, &(not match?({{:worker, _}, _}, &1))) or
           Sorted.first(state.ready) != nil)

    wanted? = fn {worker, _ids} ->
      any? or is_map_key(lanes, {:worker, worker}) or Slots.state(state.slots, worker) == :closed
    end

    with {_worker, ids} <- Enum.find(stalled, wanted?) do
      {id} = Sorted.first(ids)
      Outcomes.cut_short(%{state | evicted: id}, state.jobs[id], :stalled)
    else
      nil -> state
    end
  end

  def evict(state), do: state

  @doc "Asks for a `:tick` at the next limit."
  @spec set_alarm(t()) :: t()
  def set_alarm(%{timers: @empty, queue: %{later: @empty}, deadlines: none} = state)
      when none == %{},
      do: state

  # Nil is greater than any number.
  def set_alarm(state) do
    job = with {time, _id} <- Sorted.first(state.timers), do: time
    workers = for {_, time} when is_integer(time) <- state.deadlines, do: time
    time = :lists.min([job, Queue.next_due(state.queue) | workers])
    if time < state.alarm, do: act(%{state | alarm: time}, {:alarm, time}), else: state
  end
end
