defmodule GpuMat.Python.Jobs do
  @moduledoc false
  # A pool's calls, from their arrival to their answer. It runs in the pool's server.
  #
  # A *job* is what a worker is given: one call, one stream, or one batch of calls. A call waits in
  # the queue until it is part of a job. A batch then goes through these stages:
  #
  #     :preparing   its `GpuMat.Python.Batch` process joins the arguments
  #     :ready       it waits for a worker
  #     :running     a worker has it
  #     :answered    its reply is being opened
  #
  # Other jobs begin at `:running`. A job is forgotten only when its reply is known to have been
  # opened, or has been revoked.

  alias GpuMat.Error
  alias GpuMat.Memory.Buffer
  alias GpuMat.Message.Codec
  alias GpuMat.Python.{Batch, Queue, Roster, Session, Settings, Spans}
  alias GpuMat.Sharing.Share

  @type t :: %__MODULE__{}

  defstruct [
    :settings,
    :roster,
    # The length of the queue, for callers to read.
    :queued,
    queue: Queue.new(),
    # Each caller that has not left, by its alias. A call's `job` is nil while it is queued.
    calls: %{},
    # A batch's key is the pid of its process, and another job's is its caller's alias.
    jobs: %{},
    # The keys of the batches that are `:ready`, and how many are that or `:preparing`.
    ready: [],
    ahead: 0,
    # When a timer will next look for calls whose `wait:` has ended.
    alarm: nil
  ]

  @spec new(Settings.t(), Roster.t(), :atomics.atomics_ref()) :: t()
  def new(settings, roster, queued),
    do: %__MODULE__{settings: settings, roster: roster, queued: queued}

  ## Callers

  @spec submit(t(), reference(), pid(), tuple()) :: t()
  def submit(state, id, caller, request) do
    call = describe(request, state)
    span = Spans.start(:queue, %{pool: state.settings.name || self(), function: call.function})
    monitor = :erlang.monitor(:process, caller, tag: {:caller, id})
    number = System.unique_integer([:monotonic])
    call = Map.merge(call, %{id: id, number: number, job: nil, span: span, monitor: monitor})
    enter(%{state | calls: Map.put(state.calls, id, call)}, call)
  end

  # An idle pool spares a plain call its trip through the queue.
  defp enter(%{queue: %{count: 0}, roster: %{idle: [_ | _]}} = state, %{group: :single} = call),
    do: start_job(state, [call])

  defp enter(state, %{id: id} = call) do
    state = dispatch(%{state | queue: Queue.put(state.queue, call)})

    if state.queue.count > state.settings.max_queue and state.calls[id].job == nil do
      send(id, {id, {:error, Session.overloaded(state.settings.max_queue)}})
      leave(state, id, :overloaded)
    else
      state
    end
  end

  defp describe({:batch, function, args, rows, kind}, state) do
    %{size: size, wait: wait} = state.settings.batch[function]
    group = {function, kind}

    %{
      kind: :batch,
      function: function,
      args: args,
      group: group,
      rows: rows,
      size: size,
      due: now() + wait
    }
  end

  defp describe({kind, function, message}, _state),
    do: %{
      kind: kind,
      function: function,
      args: message,
      group: :single,
      rows: 1,
      size: 1,
      due: now()
    }

  @doc "A stream's caller has opened its last item, and wants the next."
  @spec next(t(), reference()) :: t()
  def next(state, id) do
    case state.jobs do
      %{^id => %{stage: :running} = job} ->
        :gen_tcp.send(job.socket, "n")
        put_job(state, id, %{job | reply: nil})

      _worker_has_died ->
        state
    end
  end

  @doc "A caller has left. `how` is `:ok` if it has opened its reply."
  @spec leave(t(), reference(), atom()) :: t()
  def leave(state, id, how) do
    case Map.pop(state.calls, id) do
      {nil, _} ->
        state

      {call, calls} ->
        Process.demonitor(call.monitor)
        left(%{state | calls: calls}, call, how)
    end
  end

  defp left(state, %{job: nil} = call, how) do
    Spans.stop(call.span, how)
    release([call])
    publish(%{state | queue: Queue.delete(state.queue, call)})
  end

  defp left(state, %{job: key}, how) do
    case state.jobs do
      %{^key => %{callers: 1} = job} -> abandon(state, key, %{job | callers: 0}, how)
      %{^key => job} -> put_job(state, key, %{job | callers: job.callers - 1})
      _ended -> state
    end
  end

  defp abandon(state, key, %{stage: :running} = job, _how) do
    revoke(job.reply)
    if job.kind == :stream, do: :gen_tcp.send(job.socket, "x")
    delay = state.settings.kill_after
    timer = if delay != :infinity, do: Process.send_after(self(), {:overdue, key}, delay)
    put_job(state, key, %{job | timer: timer, reply: nil})
  end

  defp abandon(state, key, job, how) do
    if how != :ok, do: revoke(job.reply)
    state |> forget(key) |> dispatch()
  end

  @doc "A job's callers have all left, and its worker has had its `kill_after`."
  @spec overdue(t(), term()) :: t()
  def overdue(state, key) do
    case state.jobs do
      %{^key => %{stage: :running} = job} ->
        dispatch(%{state | roster: Roster.lost(state.roster, job.worker, 0)})

      _ended ->
        state
    end
  end

  ## Batches

  @spec prepared(t(), pid(), binary()) :: t()
  def prepared(state, key, message) do
    case state.jobs do
      %{^key => job} ->
        # The batch's process has taken the arguments over.
        job = %{
          job
          | stage: :ready,
            message: message,
            members: Enum.map(job.members, &%{&1 | args: nil})
        }

        dispatch(%{put_job(state, key, job) | ready: state.ready ++ [key]})

      _abandoned ->
        state
    end
  end

  @spec batch_exited(t(), pid(), term()) :: t()
  def batch_exited(state, key, reason) do
    case {state.jobs[key], reason} do
      {nil, _} ->
        state

      {_job, :normal} ->
        forget(state, key)

      # One caller's bad input must not fail the others, so each is tried again by itself.
      {%{stage: :preparing, members: [_, _ | _] = members} = job, _} ->
        state = state |> put_job(key, %{job | members: []}) |> forget(key)
        {waiting, gone} = Enum.split_with(members, &is_map_key(state.calls, &1.id))
        release(gone)
        waiting |> Enum.reduce(state, &requeue/2) |> dispatch()

      {%{stage: :running} = job, _} ->
        answer(job, {:error, batch_error(reason)})
        state

      {job, _} ->
        state |> fail(key, job, batch_error(reason)) |> dispatch()
    end
  end

  defp batch_error({:shutdown, {_stage, %Error{} = error}}), do: Session.worker_down(error)

  defp batch_error(reason),
    do: %Error{
      reason: :prepare,
      message: "a batch's process exited: #{Exception.format_exit(reason)}"
    }

  defp requeue(call, state) do
    call = %{call | group: call.id, size: call.rows, due: now(), span: nil}
    %{state | calls: Map.put(state.calls, call.id, call), queue: Queue.put(state.queue, call)}
  end

  ## Workers

  @doc "Acts on a packet from a worker. `native/python/gpu_mat/_worker.py` lists them."
  @spec packet(t(), pid(), binary()) :: t()
  def packet(state, worker, packet) do
    key = state.roster.members[worker].job
    packet(state, key, state.jobs[key], packet)
  end

  defp packet(state, _key, %{callers: 0}, "y" <> item), do: tap(state, fn _ -> revoke(item) end)

  defp packet(state, key, job, "y" <> item) do
    answer(job, {:message, item})
    put_job(state, key, %{job | reply: item})
  end

  defp packet(state, key, %{callers: 0} = job, "r" <> reply) do
    revoke(reply)
    state |> stop_running(job, :abandoned) |> forget(key) |> dispatch()
  end

  defp packet(state, key, job, "r" <> reply) do
    if job.kind == :batch, do: send(key, {:reply, reply}), else: answer(job, {:message, reply})

    state
    |> stop_running(job, :ok)
    |> put_job(key, %{job | stage: :answered, reply: reply})
    |> dispatch()
  end

  defp packet(state, key, job, "d") do
    answer(job, :done)
    state |> stop_running(job, :ok) |> forget(key) |> dispatch()
  end

  defp packet(state, key, job, "e" <> text),
    do: state |> stop_running(job, :python) |> fail(key, job, raised(job, text)) |> dispatch()

  defp packet(state, key, job, "f" <> text) do
    :gen_tcp.send(job.socket, "q")
    state = %{state | roster: Roster.lost(state.roster, job.worker, 1_000)}
    packet(state, key, job, "e#{text}\nCUDA is broken in that worker, so it is being replaced.")
  end

  defp raised(job, text), do: %Error{reason: :python, message: "#{job.function} raised #{text}"}

  @doc "Tells a dying worker's callers, so that those with retries need not wait for its end."
  @spec warn_callers(t(), pid()) :: :ok
  def warn_callers(state, worker) do
    case state.jobs[state.roster.members[worker].job] do
      nil -> :ok
      job -> answer(job, :dying)
    end
  end

  @doc "A worker has ended while it had this job, if any."
  @spec worker_ended(t(), term(), Error.t()) :: t()
  def worker_ended(state, nil, _error), do: state

  def worker_ended(state, key, error) do
    job = state.jobs[key]
    Spans.stop(job.span, :worker_down)
    fail(state, key, job, error)
  end

  defp stop_running(state, job, result) do
    Spans.stop(job.span, result)
    if job.timer, do: Process.cancel_timer(job.timer, async: true, info: false)
    %{state | roster: Roster.finished(state.roster, job.worker)}
  end

  ## Choosing what runs

  @doc """
  Starts all that can start.

  A batch that is not full is formed only for an idle worker, so that it takes as many calls as it
  can and yet a lone call never waits. A full one is prepared ahead, one for each worker.
  """
  @spec dispatch(t()) :: t()
  def dispatch(%{roster: %{idle: idle}} = state) do
    next = if state.queue.count == 0, do: :empty, else: Queue.peek(state.queue, now())

    case {idle, state.ready, next} do
      {[_ | _], [key | _], _} ->
        if older_single?(next, state.jobs[key]),
          do: dispatch(start(state, elem(next, 1))),
          else: dispatch(run(%{state | ready: tl(state.ready), ahead: state.ahead - 1}, key))

      {[_ | _], _, {:ok, %{group: :single} = call}} ->
        dispatch(start(state, call))

      {_, _, {:ok, %{kind: :batch} = call}} ->
        room = length(idle) + if(state.queue.full == %{}, do: 0, else: state.settings.workers)
        if state.ahead < room, do: dispatch(start(state, call)), else: publish(state)

      {_, _, {:later, time}} when state.alarm == nil or time < state.alarm ->
        Process.send_after(self(), :due, time, abs: true)
        publish(%{state | alarm: time})

      _ ->
        publish(state)
    end
  end

  defp older_single?({:ok, %{group: :single} = call}, job),
    do: call.number < hd(job.members).number

  defp older_single?(_next, _job), do: false

  @spec due(t()) :: t()
  def due(state), do: dispatch(%{state | alarm: nil})

  defp start(state, first) do
    {members, queue} = Queue.take(state.queue, first)
    start_job(%{state | queue: queue}, members)
  end

  defp start_job(state, [%{kind: kind, function: function} = first | _] = members) do
    key =
      if kind == :batch, do: start_batch(members, state.settings.batch[function]), else: first.id

    calls =
      Enum.reduce(members, state.calls, fn call, calls ->
        Spans.stop(call.span, :ok)
        %{calls | call.id => %{job: key, monitor: call.monitor}}
      end)

    job = %{
      kind: kind,
      function: function,
      stage: :preparing,
      members: members,
      callers: length(members),
      message: if(kind != :batch, do: first.args),
      reply: nil,
      worker: nil,
      socket: nil,
      span: nil,
      timer: nil
    }

    state = put_job(%{state | calls: calls}, key, job)
    if kind == :batch, do: %{state | ahead: state.ahead + 1}, else: run(state, key)
  end

  defp start_batch([first | _] = members, %{prepare: prepare}),
    do:
      Batch.start_link(first.function, for(it <- members, do: {it.id, it.rows, it.args}), prepare)

  defp run(state, key) do
    job = state.jobs[key]
    {worker, socket, roster} = Roster.assign(state.roster, key)
    # If the send fails the worker is dead, and its exit will fail the job.
    :gen_tcp.send(socket, [
      if(job.kind == :stream, do: ?s, else: ?c),
      job.function,
      0,
      job.message
    ])

    span =
      Spans.start(:run, %{
        pool: state.settings.name || self(),
        function: job.function,
        batch_size: Enum.reduce(job.members, 0, &(&1.rows + &2)),
        calls: length(job.members)
      })

    job = %{job | stage: :running, message: nil, worker: worker, socket: socket, span: span}
    put_job(%{state | roster: roster}, key, job)
  end

  ## Endings

  defp fail(state, key, job, error) do
    answer(job, {:error, error})
    revoke(job.reply)
    forget(state, key)
  end

  defp answer(job, answer), do: Enum.each(job.members, &send(&1.id, {&1.id, answer}))

  # A batch's process takes its handles with it.
  defp forget(state, key) do
    {job, jobs} = Map.pop!(state.jobs, key)
    if job.kind == :batch, do: Process.exit(key, :kill)
    if job.stage == :preparing, do: release(job.members)

    if job.stage in [:preparing, :ready],
      do: %{state | jobs: jobs, ready: List.delete(state.ready, key), ahead: state.ahead - 1},
      else: %{state | jobs: jobs}
  end

  # These two may wait, for the GPU or for a stopped worker, so the server leaves them to others.

  defp release([%{kind: :batch} | _] = calls) do
    args = Enum.map(calls, & &1.args)
    spawn(fn -> Buffer.release_all(args, []) end)
  end

  defp release(_calls), do: nil

  defp revoke(nil), do: nil

  defp revoke(reply),
    do:
      spawn(fn ->
        with {:ok, handles} <- Codec.handles(reply), do: Share.revoke_all(handles, [])
      end)

  defp put_job(state, key, job), do: %{state | jobs: Map.put(state.jobs, key, job)}

  defp publish(state) do
    :atomics.put(state.queued, 1, state.queue.count)
    state
  end

  defp now, do: System.monotonic_time(:millisecond)
end
