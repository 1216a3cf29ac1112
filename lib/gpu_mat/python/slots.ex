defmodule GpuMat.Python.Slots do
  @moduledoc false
  # Which jobs each worker has, and which worker gets the next. It is pure.
  #
  # That is the worker with the fewest jobs, then the one with the newest model, and then the one
  # that was used last, since its caches are warm.

  alias GpuMat.Python.{Job, Sorted}

  defmodule Worker do
    @moduledoc false
    # A worker is `:open` for new jobs, `:closed` to them, or `:dying`, when its replies are ignored.
    defstruct [:generation, state: :open, jobs: %{}, used: 0]
  end

  @type worker :: term()
  @type t :: %__MODULE__{}

  # `each` is the number of jobs that one worker has at once. `total` and `free` count the slots of
  # the open workers, and `order` ranks those that have a free one.
  defstruct each: 1, workers: %{}, order: Sorted.new(), total: 0, free: 0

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
      %{state: :closed} -> set_state(slots, id, :open)
      _open_or_dying -> slots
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

  @doc "The workers that have jobs."
  @spec busy(t()) :: MapSet.t(worker())
  def busy(slots), do: MapSet.new(for {id, it} <- slots.workers, it.jobs != %{}, do: id)

  @doc "Gives a job a free slot, of which there must be one."
  @spec take(t(), Job.id()) :: {worker(), t()}
  def take(slots, job) do
    {_, _, _, id} = Sorted.first(slots.order)
    worker = slots.workers[id]
    {id, put(slots, id, %{worker | jobs: Map.put(worker.jobs, job, true), used: job})}
  end

  @spec give_back(t(), worker(), Job.id()) :: t()
  def give_back(slots, id, job) do
    worker = slots.workers[id]
    put(slots, id, %{worker | jobs: Map.delete(worker.jobs, job)})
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
    %{slots | order: order, total: slots.total + sign * each, free: free}
  end

  defp count(slots, _id, _not_open, _sign), do: slots
end
