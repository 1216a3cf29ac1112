defmodule GpuMat.Python.Scheduler.Dispatch do
  @moduledoc false
  # Chooses what runs next.
  #
  # A batch that is not full is formed only for a free slot, so that it takes as many calls as it can
  # and yet a lone call never waits. Full ones are prepared ahead. After a reply that is left to a step
  # of its own, `:look_ahead`, so that the worker's next job does not wait for it.

  import GpuMat.Python.Scheduler.Book
  alias GpuMat.Python.{Call, Job, Queue, Scheduler, Slots, Sorted}
  alias GpuMat.Python.Scheduler.Objects

  # The full batches that are prepared for each worker. On a busy node, one alone is often late. While
  # a worker has a free slot, preparing is what holds the pool back, so it gets one more.
  @ahead 2
  # The batches of one function that a worker has before the next must be full. Without this limit, a
  # worker with many slots would get each call as a batch of its own.
  @overlap 2
  @empty Sorted.new()

  @doc "Starts all that can go, the oldest first."
  @spec dispatch(Scheduler.t(), boolean()) :: Scheduler.t()
  def dispatch(%{queue: %{lanes: none}, ready: @empty} = state, _hurry?) when none == %{},
    do: state

  def dispatch(%{slots: %{free: 0}} = state, true), do: act(state, :look_ahead)

  def dispatch(%{slots: %{free: free}} = state, hurry?) do
    groups =
      for {number, key, lane, full?} <- Queue.candidates(state.queue),
          room?(state, lane, full?),
          do: {number, :group, key}

    jobs = for {number, id} <- [free > 0 && Sorted.first(state.ready)], do: {number, :job, id}

    case jobs ++ groups do
      [] -> state
      candidates -> state |> go(:lists.min(candidates)) |> dispatch(hurry?)
    end
  end

  defp room?(state, :single, _full?), do: state.slots.free > 0
  defp room?(state, {:worker, worker}, _full?), do: Slots.room?(state.slots, worker)

  defp room?(%{slots: %{free: free, open: workers}} = state, function, full?) do
    room =
      if full?,
        do: free + @ahead * workers + min(free, workers),
        else: min(free, @overlap * workers - Map.get(state.running, function, 0))

    Map.get(state.ahead, function, 0) < room
  end

  defp go(state, {_, :job, id}), do: run(state, state.jobs[id])

  defp go(state, {_, :group, key}) do
    {calls, queue} = Queue.take(state.queue, key, state.now)
    begin(%{state | queue: queue}, calls)
  end

  @doc "Starts calls that have not been in a job yet."
  @spec begin(Scheduler.t(), [Call.t(), ...]) :: Scheduler.t()
  def begin(state, [first | _] = calls) do
    if first.kind == :object and Objects.full?(state),
      do: send_back(state, first, {:refused, :max_objects}),
      else: state |> act({:dequeued, calls, :ok}) |> start(calls)
  end

  @doc "Makes a job of calls. Unless they are a batch, a slot must be free for it."
  @spec start(Scheduler.t(), [Call.t(), ...]) :: Scheduler.t()
  def start(%{numbered: id} = state, [%Call{kind: kind} = first | _] = calls) do
    job = %Job{
      id: id,
      kind: kind,
      function: first.function,
      object: if(kind == :object, do: id, else: first.object),
      calls: calls,
      present: length(calls),
      alone?: tl(calls) == [],
      number: first.number,
      formed: state.now
    }

    state = %{state | numbered: id + 1}

    case kind do
      :batch ->
        state |> enter(job) |> put(job) |> act({:prepare, job})

      # A close has no caller, so it is overdue in time, like a job whose callers have left.
      :close ->
        timer = later(state, max(first.timeout, state.kill_after))
        run(state, %{job | request: {kind, ""}, present: 0, cancelled?: true, timer: timer})

      _ ->
        run(enter(state, job), %{job | request: {kind, first.args}, listener: first.id})
    end
  end

  defp enter(state, job),
    do: %{state | started: Enum.reduce(job.calls, state.started, &Map.put(&2, &1.id, job.id))}

  defp run(%{slots: slots} = state, %Job{calls: [first | _]} = job) do
    worker = first.worker || Slots.choose(slots, job.kind == :object)
    job = %{job | stage: :running, worker: worker, began: job.began || state.now}

    %{state | slots: Slots.take(slots, worker, job.id)}
    |> act({:run, job})
    |> put(%{job | request: nil})
    |> Objects.occupy(job)
  end
end
