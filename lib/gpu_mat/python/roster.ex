defmodule GpuMat.Python.Roster do
  @moduledoc false
  # The lives of a pool's workers: which must be started, which serve, and which must go. It runs in
  # the pool's server, and knows nothing of calls.
  #
  # `balance/2` moves the roster towards its `goal`: the right numbers of workers and spares, all of
  # that generation. So starting, replacing a dead worker, reloading and undoing a failed reload are
  # one mechanism. The pool calls it after each of the other changes.

  alias GpuMat.Error
  alias GpuMat.Python.{Events, Generation, Log, Settings, Slots, Wire, Worker}
  alias GpuMat.Runtime.Deadline

  defmodule Member do
    @moduledoc false
    # A worker is :starting, then :spare or :serving, then :retiring while it ends its jobs, and at
    # last :stopping. `dismissed?` says that its end was planned. One that `lingers?` may be retiring
    # for long, since it has objects or a stuck call. Nothing waits for it, and the scheduler limits its time.
    @type t :: %__MODULE__{}
    @enforce_keys [:generation, :number, :device, :since]
    defstruct @enforce_keys ++
                [:os_pid, :socket, state: :starting, dismissed?: false, lingers?: false]
  end

  @type t :: %__MODULE__{}

  @enforce_keys [:settings, :name, :log, :goal]
  defstruct @enforce_keys ++
              [
                # The process that runs the goal's `init` function.
                loader: nil,
                members: %{},
                sockets: %{},
                # Deaths since a call last succeeded, and whether they are delaying the next start.
                failures: 0,
                paused?: false,
                # Why the last start failed, until one succeeds.
                failure: nil,
                restarts: 0,
                started: 0,
                # The timer that limits how long a retiring worker can hold up a reload.
                patience: nil
              ]

  @first_pause 100
  @longest_pause 10_000
  # A worker that is told to exit waits up to 10 s for its replies to be opened.
  @retirement_grace 15_000
  @usable [:spare, :serving]

  @spec new(Settings.t(), Generation.t()) :: t()
  def new(settings, goal) do
    name = "Python worker of #{inspect(settings.name || self())}"
    %__MODULE__{settings: settings, name: name, log: Log.start(name), goal: goal}
  end

  ## What happens to workers

  @spec started(t(), pid(), pos_integer()) :: t()
  def started(roster, pid, os_pid), do: put(roster, pid, os_pid: os_pid)

  @doc "A worker has run `setup`, after reading these of the user's files."
  @spec ready(t(), pid(), port(), Generation.sources()) :: t()
  def ready(%{goal: goal} = roster, pid, socket, sources) do
    roster = put(%{roster | sockets: Map.put(roster.sockets, socket, pid)}, pid, socket: socket)

    case roster.members[pid] do
      %{state: :starting} = member ->
        emit(roster, :ready, member, %{})
        goal = %{goal | sources: Map.merge(sources, goal.sources)}
        put(%{roster | goal: goal, failure: nil}, pid, state: :spare)

      _cancelled ->
        roster
    end
  end

  @doc "The goal's `init` function has ended."
  @spec loaded(t(), {:ok, term()} | {:error, Error.t()}) :: t()
  def loaded(roster, result) do
    for {pid, _} <- select(roster, [:starting], :current), do: Worker.init(pid, result)
    goal = with {:ok, _} <- result, do: %{roster.goal | init: result}, else: (_ -> roster.goal)
    %{roster | goal: goal, loader: nil}
  end

  @doc "A call has succeeded."
  @spec succeeded(t()) :: t()
  def succeeded(roster), do: %{roster | failures: 0}

  @doc "A worker that gets no more jobs has ended its last."
  @spec drained(t(), pid()) :: t()
  def drained(roster, pid),
    do:
      if(match?(%{state: :retiring}, roster.members[pid]), do: dismiss(roster, pid), else: roster)

  @doc "A worker is dead or useless. It is killed within `grace` ms, and replaced at once."
  @spec lost(t(), pid(), non_neg_integer()) :: t()
  def lost(roster, pid, grace) do
    Worker.stop(pid, grace)

    case roster.members[pid] do
      %{state: :stopping} -> roster
      _ -> roster |> put(pid, state: :stopping) |> count_failure()
    end
  end

  @doc "A call has ignored its cancellation. Its worker retires, and another is started at once."
  @spec replace(t(), pid(), String.t()) :: t()
  def replace(roster, pid, function) do
    case roster.members[pid] do
      %{state: state, os_pid: os_pid} when state in @usable ->
        why = "#{function} has gone on for :kill_after since its caller left"

        Log.write(
          roster.log,
          :pool,
          :error,
          "#{roster.name} (OS pid #{os_pid}) is being replaced: #{why}"
        )

        roster |> put(pid, state: :retiring, lingers?: true) |> count_failure()

      _already_leaving ->
        roster
    end
  end

  @doc "A worker's process has exited. Also says whether that is a failure to start the goal."
  @spec ended(t(), pid(), Error.t()) :: {boolean(), t()}
  def ended(roster, pid, error) do
    {member, members} = Map.pop!(roster.members, pid)
    if member.socket, do: close(member.socket)
    roster = %{roster | members: members, sockets: Map.delete(roster.sockets, member.socket)}

    emit(roster, :down, member, %{
      planned: member.dismissed?,
      error: if(!member.dismissed?, do: error)
    })

    if not member.dismissed?, do: Log.write(roster.log, :pool, :error, error.message)

    case member.state do
      :stopping -> {false, roster}
      :starting -> {true, count_failure(stop_idle_loader(%{roster | failure: error.message}))}
      _ -> {false, count_failure(roster)}
    end
  end

  @doc "The pause after a failure has ended."
  @spec resume(t()) :: t()
  def resume(roster), do: %{roster | paused?: false}

  ## Reloading

  @doc """
  Aims for another generation from now on. It waits neither for the starts of others, which may be
  stuck, nor for the pause that their failures have caused.
  """
  @spec switch(t(), Generation.t()) :: t()
  def switch(roster, goal) do
    roster = %{roster | goal: goal, paused?: false}

    roster
    |> select([:starting], :old)
    |> Enum.reduce(roster, fn {pid, _}, roster ->
      Worker.stop(pid, 0)
      put(roster, pid, state: :stopping, dismissed?: true)
    end)
    |> stop_idle_loader()
  end

  @doc "Goes back after a failed reload. Its workers get no more jobs, unless they are the only ones."
  @spec revert(t(), Generation.t(), Slots.busy()) :: t()
  def revert(roster, goal, busy) do
    roster = switch(%{roster | failure: nil}, goal)

    failed =
      if select(roster, @usable, :current) == [], do: [], else: select(roster, @usable, :old)

    Enum.reduce(failed, roster, &retire(&2, elem(&1, 0), busy))
  end

  @doc "A reload has waited for as long as it may for the retiring workers."
  @spec run_out_of_patience(t(), reference()) :: t()
  def run_out_of_patience(%{patience: timer} = roster, timer) do
    why =
      "was ended by a reload, which had waited for its call or stream for the pool's :start_timeout"

    error = %Error{reason: :worker_down, message: "#{roster.name} #{why}"}

    for {pid, %{lingers?: false}} <- select(roster, [:retiring], :any),
        reduce: %{roster | patience: nil} do
      roster -> tap(put(roster, pid, state: :stopping), fn _ -> Worker.fail(pid, error) end)
    end
  end

  def run_out_of_patience(roster, _earlier_timer), do: roster

  defp stop_idle_loader(%{loader: loader} = roster) do
    if loader != nil and select(roster, [:starting], :current) == [] do
      Process.exit(loader, :kill)
      %{roster | loader: nil}
    else
      roster
    end
  end

  ## Questions

  @doc "Whether every worker and spare is ready, and of the goal's generation."
  @spec settled?(t()) :: boolean()
  def settled?(roster), do: length(select(roster, @usable, :current)) >= size(roster)

  @doc "The workers that may be given jobs, each with its generation."
  @spec serving(t()) :: %{pid() => non_neg_integer()}
  def serving(roster),
    do: Map.new(select(roster, [:serving], :any), fn {pid, it} -> {pid, it.generation} end)

  @spec info(t(), Slots.busy()) :: [map()]
  def info(roster, busy) do
    order = fn {_, it} ->
      {it.state not in [:serving, :retiring], it.state != :spare, it.number}
    end

    for {pid, %{state: state} = member} <- Enum.sort_by(roster.members, order) do
      state =
        if state in [:serving, :retiring],
          do: if(running?(busy, pid), do: :busy, else: :idle),
          else: state

      %{os_pid: member.os_pid, state: state, device: member.device}
    end
  end

  ## Balancing

  @spec balance(t(), Slots.busy()) :: t()
  def balance(roster, busy), do: roster |> retire_surplus(busy) |> promote() |> start()

  # A surplus means that a replacement is ready. Workers go before spares, so that the new
  # generation serves as early as it can, and idle ones first, so that the reload need not wait.
  defp retire_surplus(roster, busy) do
    with usable = select(roster, @usable, :any),
         true <- length(usable) > size(roster) and select(roster, @usable, :current) != [],
         [_ | _] = old <- select(roster, @usable, :old) do
      load = load(usable)
      rank = fn {pid, it} -> {-load[it.device], it.state == :spare, is_map_key(busy, pid)} end
      retire_surplus(retire(roster, elem(Enum.min_by(old, rank), 0), busy), busy)
    else
      _ -> roster
    end
  end

  defp retire(roster, pid, busy) do
    case busy[pid] do
      nil -> dismiss(roster, pid)
      %{objects: objects} -> put(roster, pid, state: :retiring, lingers?: objects > 0)
    end
  end

  defp running?(busy, pid), do: match?(%{jobs: jobs} when jobs > 0, busy[pid])

  defp dismiss(roster, pid) do
    :gen_tcp.send(roster.members[pid].socket, Wire.quit())
    Worker.stop(pid, @retirement_grace)
    put(roster, pid, state: :stopping, dismissed?: true)
  end

  defp promote(%{goal: %{launch: %{workers: workers}}} = roster) do
    {serving, spares} = {select(roster, [:serving], :any), select(roster, [:spare], :any)}
    load = load(serving)
    rank = fn {_, it} -> {old?(roster, it), Map.get(load, it.device, 0), it.number} end

    cond do
      length(serving) < workers and spares != [] ->
        promote(put(roster, elem(Enum.min_by(spares, rank), 0), state: :serving))

      # A reload that failed may have promoted more than this generation wants.
      length(serving) > workers and select(roster, @usable, :old) == [] ->
        promote(put(roster, elem(Enum.max_by(serving, rank), 0), state: :spare))

      true ->
        roster
    end
  end

  defp start(%{paused?: true} = roster), do: roster

  # A reload's replacement starts only when there is room for one more process than the pool should
  # have. Besides those, twice as many may linger.
  defp start(roster) do
    count = length(select(roster, [:starting | @usable], :any))
    replace? = select(roster, [:starting], :any) == [] and select(roster, @usable, :old) != []
    lingering = Enum.count(roster.members, &elem(&1, 1).lingers?)
    room = 2 * size(roster) - lingering

    cond do
      (count < size(roster) and room >= 0) or
          (replace? and map_size(roster.members) == count + lingering and room > 0) ->
        start(start_one(roster))

      replace? ->
        be_patient(roster)

      true ->
        if roster.patience, do: Process.cancel_timer(roster.patience)
        %{roster | patience: nil}
    end
  end

  defp be_patient(%{patience: nil, goal: %{launch: %{start_timeout: ms}}} = roster)
       when ms != :infinity,
       do: %{roster | patience: :erlang.start_timer(ms, self(), :patience)}

  defp be_patient(roster), do: roster

  defp start_one(%{settings: settings, goal: goal} = roster) do
    load = load(select(roster, [:starting | @usable], :current))
    device = Enum.min_by(settings.devices, &Map.get(load, &1, 0))
    loader = roster.loader || if(goal.init == :unloaded, do: Generation.load(goal))

    pid =
      Worker.start_link(%{
        generation: goal,
        device: device,
        functions: Map.keys(settings.batch),
        concurrency: settings.concurrency,
        name: roster.name,
        log: roster.log
      })

    since = System.monotonic_time()

    member = %Member{
      generation: goal.number,
      number: roster.started,
      device: device,
      since: since
    }

    emit(roster, :start, member, %{})
    members = Map.put(roster.members, pid, member)
    %{roster | members: members, started: roster.started + 1, loader: loader}
  end

  # Each worker may die once for free. After that the pause doubles, until a call succeeds.
  defp count_failure(roster) do
    roster = %{roster | failures: roster.failures + 1, restarts: roster.restarts + 1}
    excess = div(roster.failures - 1, size(roster))

    if excess > 0 and not roster.paused? do
      pause = min(@first_pause * 2 ** min(excess - 1, 16), @longest_pause)
      Process.send_after(self(), :resume, pause)
      %{roster | paused?: true}
    else
      roster
    end
  end

  ## The end

  # How long workers have to exit by themselves when the pool stops, and then to be seen dead.
  @stop_grace 500
  @stop_timeout 3_500
  # How long the pool then waits for their last output to be logged.
  @flush_timeout 1_000

  @doc "The most ms that `stop/2` takes."
  @spec stop_time() :: pos_integer()
  def stop_time, do: @stop_timeout + @flush_timeout

  @doc "Ends every worker, and waits for that."
  @spec stop(t(), Slots.busy()) :: :ok
  def stop(roster, busy) do
    deadline = Deadline.new(@stop_timeout)
    if roster.loader, do: Process.exit(roster.loader, :kill)

    for {pid, member} <- roster.members do
      if member.socket, do: close(member.socket)

      Worker.stop(
        pid,
        if(member.state in @usable and not running?(busy, pid), do: @stop_grace, else: 0)
      )
    end

    for {pid, member} <- roster.members do
      left = Deadline.left(deadline)
      receive(do: ({:EXIT, ^pid, _} -> :ok), after: (left -> Process.exit(pid, :kill)))
      emit(roster, :down, member, %{planned: true, error: nil})
    end

    Log.flush(roster.log, @flush_timeout)
  end

  # This does not wait for the worker to read what is left.
  defp close(socket) do
    Process.unlink(socket)
    Process.exit(socket, :kill)
  end

  defp emit(roster, event, member, more) do
    metadata = %{
      pool: roster.settings.name || self(),
      device: member.device,
      os_pid: member.os_pid
    }

    measurements = %{count: 1, duration: System.monotonic_time() - member.since}
    Events.emit([:worker, event], measurements, Map.merge(metadata, more))
  end

  defp select(roster, states, generation) do
    for {_, member} = entry <- roster.members,
        member.state in states,
        generation == :any or old?(roster, member) == (generation == :old),
        do: entry
  end

  defp old?(roster, member), do: member.generation != roster.goal.number
  defp load(members), do: Enum.frequencies_by(members, &elem(&1, 1).device)
  defp size(roster), do: Generation.size(roster.goal)

  defp put(roster, pid, fields),
    do: %{roster | members: Map.update!(roster.members, pid, &struct!(&1, fields))}
end
