defmodule GpuMat.Python.Slots do
  @moduledoc false
  # Which jobs and objects each worker has, and which worker gets the next. It is pure.
  #
  # That is the worker with the fewest jobs, then the one with the newest model, and then the one
  # that was used last, since its caches are warm. A new object goes where there are fewest.

  alias GpuMat.Python.{Job, Sorted}

  defmodule Worker do
    @moduledoc false
    # A worker is `:open` for new jobs, `:closed` to all but its objects', or `:dying`, when its
    # replies are ignored. `overdue` has the jobs that have ignored their cancellation.
    defstruct [:generation, state: :open, jobs: %{}, overdue: %{}, objects: %{}, used: 0]
  end

  @type worker :: term()
  @type t :: %__MODULE__{}

  @typedoc "How many jobs and objects each worker has, if it has any."
  @type busy :: %{worker() => %{jobs: non_neg_integer(), objects: non_neg_integer()}}

  # `each` is the number of jobs that one worker has at once. `open` counts the open workers, `free` their
  # free slots, and `order` ranks those that have a free one.
  defstruct each: 1, workers: %{}, order: Sorted.new(), open: 0, free: 0

  @doc "Opens these workers, each with its generation, and closes the others. Gives those it has closed."
  @spec open_only(t(), %{worker() => non_neg_integer()}) :: {[worker()], t()}
  def open_only(slots, open) do
    closing = for {id, %{state: :open}} <- slots.workers, not is_map_key(open, id), do: id
    slots = Enum.reduce(closing, slots, &set_state(&2, &1, :closed))

    {closing, Enum.reduce(open, slots, &open/2)}
  end

  defp open({id, generation}, slots) do
    case slots.workers[id] do
      nil -> put(slots, id, %Worker{generation: generation})
      %{state: :closed, overdue: none} when none == %{} -> set_state(slots, id, :open)
      _ -> slots
    end
  end

  @spec set_state(t(), worker(), :open | :closed | :dying) :: t()
  def set_state(slots, id, state),
    do: if(it = slots.workers[id], do: put(slots, id, %{it | state: state}), else: slots)

  @spec delete(t(), worker()) :: t()
  def delete(slots, id), do: put(slots, id, nil)

  @spec state(t(), worker()) :: :open | :closed | :dying | nil
  def state(slots, id), do: with(%{state: state} <- slots.workers[id], do: state)

  @spec generation(t(), worker()) :: non_neg_integer()
  def generation(slots, id), do: slots.workers[id].generation

  @spec jobs(t(), worker()) :: [Job.id()]
  def jobs(slots, id), do: if(it = slots.workers[id], do: Map.keys(it.jobs), else: [])

  @spec objects(t(), worker()) :: [Job.id()]
  def objects(slots, id), do: if(it = slots.workers[id], do: Map.keys(it.objects), else: [])

  @spec busy(t()) :: busy()
  def busy(slots) do
    for {id, it} <- slots.workers, it.jobs != %{} or it.objects != %{}, into: %{} do
      {id, %{jobs: map_size(it.jobs), objects: map_size(it.objects)}}
    end
  end

  @doc "What a worker is still there for. An open one always has `:work` to come."
  @spec remains(t(), worker()) :: :work | :overdue | :nothing
  def remains(slots, id) do
    case slots.workers[id] do
      %{state: :closed} = it when it.jobs == %{} and it.objects == %{} ->
        :nothing

      %{state: :closed} = it when it.jobs != %{} and map_size(it.jobs) == map_size(it.overdue) ->
        :overdue

      _ ->
        :work
    end
  end

  @doc "Whether a worker can take a job for one of its objects."
  @spec room?(t(), worker()) :: boolean()
  def room?(%{each: each} = slots, id),
    do:
      match?(
        %{state: it, jobs: jobs} when it != :dying and map_size(jobs) < each,
        slots.workers[id]
      )

  @doc "An open worker with a free slot, of which there must be one."
  @spec choose(t(), boolean()) :: worker()
  def choose(slots, false = _for_an_object?), do: elem(Sorted.first(slots.order), 3)

  def choose(slots, true) do
    rank = fn {jobs, age, _, id} -> {age, map_size(slots.workers[id].objects), jobs} end
    elem(Enum.min_by(:gb_sets.to_list(slots.order), rank), 3)
  end

  @spec take(t(), worker(), Job.id()) :: t()
  def take(slots, id, job) do
    worker = slots.workers[id]
    put(slots, id, %{worker | jobs: Map.put(worker.jobs, job, true), used: job})
  end

  @spec give_back(t(), worker(), Job.id()) :: t()
  def give_back(slots, id, job) do
    %{jobs: jobs, overdue: overdue} = worker = slots.workers[id]
    put(slots, id, %{worker | jobs: Map.delete(jobs, job), overdue: Map.delete(overdue, job)})
  end

  @doc "Notes that a job has ignored its cancellation, which closes its worker."
  @spec overdue(t(), worker(), Job.id()) :: t()
  def overdue(slots, id, job) do
    worker = slots.workers[id]
    state = with :open <- worker.state, do: :closed
    put(slots, id, %{worker | state: state, overdue: Map.put(worker.overdue, job, true)})
  end

  @doc "Adds an object to a worker, or removes it."
  @spec house(t(), worker(), Job.id(), boolean()) :: t()
  def house(slots, id, object, there?) do
    edit = if there?, do: &Map.put(&1, object, true), else: &Map.delete(&1, object)
    update_in(slots.workers[id].objects, edit)
  end

  defp put(%{workers: workers} = slots, id, worker) do
    slots = slots |> count(id, workers[id], -1) |> count(id, worker, 1)

    %{
      slots
      | workers: if(worker, do: Map.put(workers, id, worker), else: Map.delete(workers, id))
    }
  end

  defp count(%{each: each} = slots, id, %Worker{state: :open, jobs: jobs} = worker, sign) do
    rank = {map_size(jobs), -worker.generation, -worker.used, id}

    order = if map_size(jobs) < each, do: Sorted.edit(slots.order, rank, sign), else: slots.order
    free = slots.free + sign * (each - map_size(jobs))
    %{slots | order: order, open: slots.open + sign, free: free}
  end

  defp count(slots, _id, _not_open, _sign), do: slots
end
