defmodule GpuMat.Channel.Ring do
  @moduledoc false
  # Decides which slot of a channel's ring is free, and which subscriber gets which frame. This is a
  # pure data structure: a slot is just the index of a buffer.
  #
  # A slot is free when it has no uses. Each of these is one use: a loan; a frame in a subscriber's
  # backlog, where it waits for that subscriber to have room; and a frame that a subscriber has been
  # sent and has not released.
  #
  # No operation visits a subscriber that it does not change, so the cost of a frame is linear in
  # the number of subscribers.

  @type slot :: non_neg_integer()
  @type id :: pos_integer()
  @type frame :: {seq :: pos_integer(), slot(), content :: term()}
  @type mode :: :every | :latest
  @typep set(member) :: %{optional(member) => true}
  @typep subscriber :: %{
           mode: mode(),
           max_held: pos_integer(),
           held: non_neg_integer(),
           next: pos_integer(),
           backlog: :queue.queue(frame())
         }
  @type t :: %__MODULE__{
          capacity: pos_integer(),
          free: :queue.queue(slot()),
          uses: %{slot() => pos_integer()},
          subscribers: %{id() => subscriber()},
          seq: non_neg_integer(),
          newest: slot() | nil,
          loans: set(slot()),
          latest_held: non_neg_integer(),
          every_held: %{pos_integer() => pos_integer()},
          waiting: %{mode() => set(id())},
          due: set(id())
        }

  @enforce_keys [:capacity, :free]
  defstruct @enforce_keys ++
              [
                uses: %{},
                subscribers: %{},
                seq: 0,
                newest: nil,
                loans: %{},
                # The sum of the :latest subscribers' max_held.
                latest_held: 0,
                # How many :every subscribers have each max_held.
                every_held: %{},
                # The subscribers with a backlog, and those of them that have room.
                waiting: %{every: %{}, latest: %{}},
                due: %{}
              ]

  @doc "The id under which a loan is returned."
  @spec loan_id() :: 0
  def loan_id, do: 0

  @spec new(pos_integer()) :: t()
  def new(capacity),
    do: %__MODULE__{capacity: capacity, free: :queue.from_list(Enum.to_list(0..(capacity - 1)))}

  @doc "Adds a subscriber. If the ring is too small, the error has the capacity that it would need."
  @spec subscribe(t(), id(), mode(), pos_integer()) :: {:ok, t()} | {:error, pos_integer()}
  def subscribe(ring, id, mode, max_held) do
    subscriber = %{
      mode: mode,
      max_held: max_held,
      held: 0,
      next: ring.seq + 1,
      backlog: :queue.new()
    }

    ring = reserve(ring, subscriber, 1)

    # Each :latest subscriber may hold frames of its own. The :every subscribers see the same
    # frames, and may stall the writer. The writer needs one slot.
    needed = ring.latest_held + Enum.max([0 | Map.keys(ring.every_held)]) + 1

    if needed <= ring.capacity, do: {:ok, put(ring, id, subscriber)}, else: {:error, needed}
  end

  defp reserve(ring, %{mode: :latest, max_held: max_held}, change),
    do: %{ring | latest_held: ring.latest_held + change * max_held}

  defp reserve(%{every_held: counts} = ring, %{mode: :every, max_held: max_held}, change) do
    case Map.get(counts, max_held, 0) + change do
      0 -> %{ring | every_held: Map.delete(counts, max_held)}
      count -> %{ring | every_held: Map.put(counts, max_held, count)}
    end
  end

  @doc "Removes a subscriber. The frames that it was sent keep their slots until `returned/3`."
  @spec unsubscribe(t(), id()) :: t()
  def unsubscribe(ring, id) do
    ring = set_backlog(ring, id, [])
    {subscriber, subscribers} = Map.pop!(ring.subscribers, id)
    reserve(%{ring | subscribers: subscribers}, subscriber, -1)
  end

  @spec loan(t()) :: {slot(), t()} | :full
  def loan(ring) do
    case :queue.out(ring.free) do
      {{:value, slot}, free} ->
        {slot, add_uses(%{ring | free: free, loans: Map.put(ring.loans, slot, true)}, slot, 1)}

      {:empty, _} ->
        steal(ring)
    end
  end

  # With no slot free, the writer may take the newest frame's, if that frame's only uses are in the
  # backlogs of :latest subscribers. They skip it.
  defp steal(%{newest: slot, waiting: %{latest: waiting}} = ring) do
    if ring.uses[slot] == map_size(waiting),
      do: waiting |> Map.keys() |> Enum.reduce(ring, &set_backlog(&2, &1, [])) |> loan(),
      else: :full
  end

  @doc """
  Adds a use to a slot that is not on loan, for a probe. End the use by calling `returned/3` with an
  id that belongs to no subscriber.
  """
  @spec take_readable(t()) :: {slot(), t()} | nil
  def take_readable(ring) do
    published = ring.uses |> Map.keys() |> Enum.find(&(not is_map_key(ring.loans, &1)))

    case {published, :queue.out_r(ring.free)} do
      {nil, {{:value, slot}, free}} -> {slot, add_uses(%{ring | free: free}, slot, 1)}
      {nil, {:empty, _}} -> nil
      {slot, _} -> {slot, add_uses(ring, slot, 1)}
    end
  end

  @doc "Adds a frame to each subscriber's backlog. The slot's loan goes on until `returned/3`."
  @spec publish(t(), slot(), term()) :: t()
  def publish(ring, slot, content) do
    frame = {ring.seq + 1, slot, content}
    ring = add_uses(%{ring | seq: ring.seq + 1, newest: slot}, slot, map_size(ring.subscribers))

    Enum.reduce(ring.subscribers, ring, fn
      {id, %{mode: :latest}}, ring ->
        set_backlog(ring, id, [frame])

      {id, subscriber}, ring ->
        put(ring, id, %{subscriber | backlog: :queue.in(frame, subscriber.backlog)})
    end)
  end

  @doc """
  Takes the frames to send now, each with the number that its subscriber skipped just before it.
  `:all` ignores `max_held`.
  """
  @spec deliveries(t(), :due | :all) :: {[{id(), frame(), non_neg_integer()}], t()}
  def deliveries(ring, which \\ :due) do
    ids = if which == :all, do: Map.keys(ring.subscribers), else: Map.keys(ring.due)

    Enum.flat_map_reduce(ids, ring, fn id, ring ->
      {sent, subscriber} = take(id, Map.fetch!(ring.subscribers, id), which, [])
      {Enum.reverse(sent), put(ring, id, subscriber)}
    end)
  end

  defp take(id, subscriber, which, sent) do
    case (which == :all or subscriber.held < subscriber.max_held) and
           :queue.out(subscriber.backlog) do
      {{:value, {seq, _, _} = frame}, backlog} ->
        sent = [{id, frame, seq - subscriber.next} | sent]

        take(
          id,
          %{subscriber | held: subscriber.held + 1, next: seq + 1, backlog: backlog},
          which,
          sent
        )

      _ ->
        {sent, subscriber}
    end
  end

  @doc "A loan or a frame has ended. Its subscriber may have left."
  @spec returned(t(), non_neg_integer(), slot()) :: t()
  def returned(ring, 0, slot), do: end_use(%{ring | loans: Map.delete(ring.loans, slot)}, slot)

  def returned(ring, id, slot) do
    case ring.subscribers do
      %{^id => subscriber} ->
        ring |> put(id, %{subscriber | held: subscriber.held - 1}) |> end_use(slot)

      %{} ->
        end_use(ring, slot)
    end
  end

  @spec info(t()) :: %{atom() => non_neg_integer()}
  def info(ring),
    do: %{
      capacity: ring.capacity,
      free: :queue.len(ring.free),
      subscribers: map_size(ring.subscribers),
      seq: ring.seq
    }

  @spec backlog?(t()) :: boolean()
  def backlog?(%{waiting: waiting}),
    do: map_size(waiting.every) + map_size(waiting.latest) > 0

  defp set_backlog(ring, id, frames) do
    subscriber = Map.fetch!(ring.subscribers, id)
    ring |> drop_backlog(subscriber) |> put(id, %{subscriber | backlog: :queue.from_list(frames)})
  end

  defp drop_backlog(ring, subscriber),
    do: :queue.fold(fn {_, slot, _}, ring -> end_use(ring, slot) end, ring, subscriber.backlog)

  defp put(ring, id, %{mode: mode} = subscriber) do
    waiting? = not :queue.is_empty(subscriber.backlog)
    %{subscribers: subscribers, waiting: %{^mode => same_mode} = waiting, due: due} = ring

    %{
      ring
      | subscribers: Map.put(subscribers, id, subscriber),
        waiting: %{waiting | mode => member(same_mode, id, waiting?)},
        due: member(due, id, waiting? and subscriber.held < subscriber.max_held)
    }
  end

  defp member(set, id, true), do: Map.put(set, id, true)
  defp member(set, id, false), do: Map.delete(set, id)

  defp add_uses(ring, slot, count),
    do: %{ring | uses: Map.update(ring.uses, slot, count, &(&1 + count))}

  defp end_use(%{uses: uses} = ring, slot) do
    case uses do
      %{^slot => 1} -> %{ring | uses: Map.delete(uses, slot), free: :queue.in(slot, ring.free)}
      %{^slot => count} -> %{ring | uses: %{uses | slot => count - 1}}
    end
  end
end
