defmodule GpuMat.Python.Scheduler.Objects do
  @moduledoc false
  # The objects in a pool's workers. An object's id is that of the job that makes it.
  #
  # Its calls are one group of the queue, which is held while one of them runs. So they go one at a
  # time and in order. Its last job is a close, which waits in that group like a call.

  import GpuMat.Python.Scheduler.Book
  alias GpuMat.Error
  alias GpuMat.Python.{Call, Errors, Job, Queue, Scheduler, Slots}

  defmodule Entry do
    @moduledoc false
    # `job` is the one that runs on it. Once its close is asked for, new calls get the error in `ended`,
    # and `closers` wait for the outcome.
    @enforce_keys [:worker]
    defstruct [:worker, :job, :ended, closers: []]
  end

  @type t :: Scheduler.t()

  @spec full?(t()) :: boolean()
  def full?(state), do: map_size(state.objects) >= state.max_objects

  @doc "Why an object takes no call, if so."
  @spec refusal(t(), Call.t()) :: Error.t() | nil
  def refusal(state, %Call{object: id, worker: worker}) do
    cond do
      object = state.objects[id] -> object.ended
      Slots.state(state.slots, worker) == :open -> Errors.object_closed()
      Map.get(state.deadlines, worker, :passed) != :passed -> Errors.object_closed()
      true -> Errors.object_lost()
    end
  end

  @doc "Whether a call of the object can start now."
  @spec free?(t(), Call.t()) :: boolean()
  def free?(state, call),
    do: state.objects[call.object].job == nil and Slots.room?(state.slots, call.worker)

  @doc "The job that runs on an object."
  @spec job(t(), Job.id()) :: Job.t() | nil
  def job(state, id), do: with(%{job: job} <- state.objects[id], do: state.jobs[job])

  @doc "Whether anything waits for an object."
  @spec wanted?(t(), Job.id() | nil) :: boolean()
  def wanted?(state, id), do: is_map_key(state.queue.groups, Call.group_of(id))

  @doc "A job has got its worker."
  @spec occupy(t(), Job.t()) :: t()
  def occupy(state, %Job{object: nil}), do: state

  def occupy(state, %Job{kind: :object, id: id, worker: worker, calls: [call]}) do
    objects = Map.put(state.objects, id, %Entry{worker: worker})
    state = %{state | objects: objects, slots: Slots.house(state.slots, worker, id, true)}
    state = state |> act({:own, id, call.owner}) |> set_job(id, id)
    if state.closed?, do: close(state, id, Errors.object_closed(), 0), else: state
  end

  def occupy(state, job), do: set_job(state, job.object, job.id)

  @doc "A job's worker has finished with it."
  @spec vacate(t(), Job.t()) :: t()
  def vacate(state, %Job{object: id}),
    do: if(is_map_key(state.objects, id), do: set_job(state, id, nil), else: state)

  defp set_job(%{objects: objects} = state, id, job) do
    queue = Queue.hold(state.queue, Call.group_of(id), job != nil, state.now)
    %{state | objects: %{objects | id => %{objects[id] | job: job}}, queue: queue}
  end

  @doc "Closes an object after the calls that it has. Its `close` method gets at least `ms`."
  @spec close(t(), Job.id() | nil, Error.t(), timeout()) :: t()
  def close(%{numbered: number, now: now} = state, id, ended, ms) do
    with %{ended: nil} = object <- state.objects[id] do
      call = %Call{id: {:close, id}, kind: :close, function: "close", timeout: ms}
      call = %{Call.on(call, id, object.worker) | number: number, arrived: now}
      objects = %{state.objects | id => %{object | ended: ended}}
      %{state | objects: objects, queue: Queue.put(state.queue, call, now), numbered: number + 1}
    else
      _ -> state
    end
  end

  @doc "Has `closer` told when the object has gone."
  @spec await(t(), Job.id(), term()) :: t()
  def await(state, _id, nil), do: state

  def await(state, id, closer) do
    if is_map_key(state.objects, id),
      do: update_in(state.objects[id].closers, &[closer | &1]),
      else: act(state, {:closed, closer, :ok})
  end

  @doc "Gives this error to an object's waiting calls of these kinds."
  @spec refuse(t(), Job.id(), [atom()], Error.t()) :: t()
  def refuse(state, id, kinds, error) do
    for call <- Queue.members(state.queue, Call.group_of(id)),
        call.kind in kinds,
        reduce: state do
      state -> state |> dequeue(call) |> send_back(call, {:error, error})
    end
  end

  @doc "Ends the objects of a worker that is lost."
  @spec lose_all(t(), Slots.worker(), Error.t()) :: t()
  def lose_all(state, worker, error) do
    Enum.reduce(Slots.objects(state.slots, worker), state, fn id, state ->
      state = refuse(state, id, [:call, :stream], error)
      close = state.queue.calls[{:close, id}]
      remove(if(close, do: dequeue(state, close), else: state), id, :ok)
    end)
  end

  @doc "Forgets an object that has no calls, and tells its closers the outcome."
  @spec remove(t(), Job.id(), GpuMat.status()) :: t()
  def remove(%{objects: objects} = state, id, outcome) when is_map_key(objects, id) do
    {%{worker: worker, closers: closers}, objects} = Map.pop!(objects, id)
    state = act(set_job(state, id, nil), {:disown, id})
    state = %{state | objects: objects, slots: Slots.house(state.slots, worker, id, false)}
    Enum.reduce(closers, state, &act(&2, {:closed, &1, outcome}))
  end

  def remove(state, _lost, _outcome), do: state
end
