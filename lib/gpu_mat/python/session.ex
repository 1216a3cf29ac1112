defmodule GpuMat.Python.Session do
  @moduledoc false
  # One call or stream on a pool of this node, in the caller's process.
  #
  # The caller does the work that grows with its arguments and its result, so that the pool's server
  # only passes them on. Each wait has a new alias: that drops an answer that comes too late, and lets
  # the VM skip whatever else is in the caller's mailbox.

  alias GpuMat.{Error, Message}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Python.{Call, Directory, Errors, Events, Object, Request, Scheduler, Submission}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Share

  @typedoc "`handles` are those of the arguments."
  @type t :: %__MODULE__{pool: pid(), id: Call.id(), handles: [GpuMat.Handle.t()]}

  @typedoc "After `:refused`, the script has not seen the call, so another pool may."
  @type outcome ::
          {:ok, term()}
          | :done
          | {:error, Error.t()}
          | {:refused, Scheduler.refusal() | :gone, Error.t()}

  defstruct [:pool, :id, handles: []]

  # How many ms a worker first waits for the owner of an argument. That doubles four times.
  @patience 100
  # How often a call is sent again because the owner of an argument has died.
  @orphanings 3
  # How long a caller that has timed out waits to hear where the time went.
  @explanation 100
  # How many ms it waits for any answer before it monitors the pool.
  @unwatched 100

  @doc """
  Sends a call or starts a stream, and waits for the first outcome. `close/2` must follow, unless the
  session is nil.
  """
  @spec open(pid(), Request.t()) :: {outcome(), t() | nil}
  def open(pool, request) do
    case Directory.lookup(pool) do
      {:ok, entry} -> open(pool, entry, request, 0)
      {:error, _} when request.object != nil -> {{:error, Errors.object_lost()}, nil}
      {:error, error} -> {{:refused, :gone, error}, nil}
    end
  end

  defp open(pool, entry, request, attempt) do
    patience = @patience * 2 ** min(attempt, 4)

    make = fn -> Submission.new(request, entry, patience) end

    with {:ok, call, handles} <- Directory.admit(entry, request.movable?, make) do
      {answer, id} = ask(pool, &{:submit, %{call | id: &1}}, Deadline.left(request.deadline))
      session = %__MODULE__{pool: pool, id: id, handles: handles}

      case answer do
        {:rows, rows} ->
          {{:ok, Submission.receive_rows(rows)}, if(call.linger?, do: session)}

        {:object, {id, worker}} ->
          {{:ok, %Object{class: request.function, pool: pool, id: id, worker: worker}}, session}

        answer when answer in [:timeout, :done] or elem(answer, 0) in [:result, :item] ->
          {outcome(answer, session, request), session}

        # The pool lets go of the arguments too, but the caller may want to write to them at once.
        last ->
          close(session, false)
          Buffer.release_all(call.frozen, [])
          ended(last, {pool, entry, request, attempt}, patience)
      end
    else
      {:error, %{reason: :timeout} = error} -> {Request.timed_out(request, error.message), nil}
      {:error, _} = error -> {error, nil}
      why -> ended({:refused, why}, {pool, entry, request, attempt}, patience)
    end
  end

  defp ended({:refused, why}, {_pool, entry, request, _attempt}, _patience) do
    metadata = %{pool: entry.name, function: request.function, metadata: request.metadata}
    Events.emit([:refused], %{count: 1}, Map.put(metadata, :reason, why))
    {{:refused, why, entry.refusals[why]}, nil}
  end

  defp ended({:down, _} = down, {_pool, entry, request, _attempt} = try, patience) do
    if Directory.answered_all?(entry),
      do: ended({:refused, :stopping}, try, patience),
      else: {outcome(down, nil, request), nil}
  end

  defp ended({:unopened, %{reason: :owner_down} = error}, {_, _, _, attempt}, _patience)
       when attempt >= @orphanings,
       do: {{:error, error}, nil}

  # Sharing the arguments again waits for an owner that is stopped, and copies those of a dead one.
  # A handle needs no sharing, so the pause keeps its call from taking all of a worker's time.
  defp ended({:unopened, error}, {pool, entry, request, attempt}, patience) do
    if match?(%{reason: :timeout}, error),
      do: Process.sleep(min(2 * patience, Deadline.left(request.deadline)))

    if Deadline.left(request.deadline) == 0,
      do: {Request.timed_out(request, error && error.message), nil},
      else: open(pool, entry, request, if(error, do: attempt + 1, else: attempt))
  end

  defp ended(last, {_pool, _entry, request, _attempt}, _patience),
    do: {outcome(last, nil, request), nil}

  @doc "The next item of a stream. The worker begins on the one after it at once."
  @spec next(t(), Request.t()) :: outcome()
  def next(session, request) do
    {answer, _} = ask(session.pool, &{:next, session.id, &1}, Deadline.left(request.deadline))
    outcome(answer, session, request)
  end

  defp outcome({kind, message}, _session, request) when kind in [:result, :item],
    do:
      Errors.of_reply(Message.decode(message, timeout: Deadline.left_at_least(request.deadline)))

  defp outcome(:timeout, session, request) do
    case ask(session.pool, &{:give_up, session.id, &1}, @explanation) do
      {{:progress, progress}, _} -> Request.timed_out(request, progress)
      _ -> Request.timed_out(request, "the pool's process did not answer")
    end
  end

  defp outcome(:stalled, _session, request),
    do: {:error, Errors.stalled(Request.label(request), request.timeout)}

  defp outcome({:down, reason}, _session, request),
    do: {:error, Errors.pool_ended(Errors.label(request.pool), reason)}

  defp outcome(last, _session, _request), do: last

  # Sends the pool a message with a new alias, and waits for the answer to that. A monitor costs a
  # busy pool as much as the call, so it is set only if the answer is slow.
  defp ask(pool, message, timeout) do
    id = :erlang.alias([:reply])
    send(pool, message.(id))

    receive do
      {^id, answer} -> {answer, id}
    after
      min(timeout, @unwatched) ->
        monitor = :erlang.monitor(:process, pool, tag: id)
        left = if timeout == :infinity, do: timeout, else: max(timeout - @unwatched, 0)
        answer = await(id, left, :timeout)
        :erlang.unalias(id)
        Process.demonitor(monitor)
        # Both the answer and the monitor's message may have come by now.
        {await(id, 0, await(id, 0, answer)), id}
    end
  end

  defp await(id, timeout, so_far) do
    receive do
      {^id, answer} -> answer
      {^id, _monitor, :process, _pool, reason} when so_far == :timeout -> {:down, reason}
      {^id, _monitor, :process, _pool, _reason} -> so_far
    after
      timeout -> so_far
    end
  end

  @doc "Tells the pool that this caller has left, and whether it has opened all that it was sent."
  @spec close(t(), boolean()) :: :ok
  def close(session, complete?) do
    send(session.pool, {:leave, session.id, if(complete?, do: :opened, else: :abandoned)})

    # This does not wait: the owner of a forwarded argument may be stopped.
    unless complete? or session.handles == [], do: Share.revoke_all(session.handles, timeout: 0)
    :ok
  end
end
