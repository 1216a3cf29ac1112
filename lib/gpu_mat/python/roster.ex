defmodule GpuMat.Python.Roster do
  @moduledoc false
  # A pool's workers: which are ready, and which must be started or stopped. It runs in the pool's
  # server, and knows nothing of calls.
  #
  # Each worker belongs to a generation, which is one set of launch options. `balance/1` moves the
  # roster towards its goal: the right numbers of workers and spares, all of the current generation.
  # So starting, replacing a dead worker, reloading and undoing a failed reload are one mechanism.

  alias GpuMat.Python.{Log, Settings, Worker}

  @type t :: %__MODULE__{}
  @typedoc "`job` is the pool's, and is nil unless the state is `:busy`."
  @type member :: map()

  defstruct [
    :settings,
    :name,
    :log,
    # `{id, launch}`
    :generation,
    members: %{},
    sockets: %{},
    # The idle workers, with the most recently used first: its caches are warm.
    idle: [],
    # Deaths since a call last succeeded, and whether they are delaying the next start.
    failures: 0,
    paused?: false,
    restarts: 0,
    started: 0
  ]

  @first_pause 100
  @longest_pause 10_000
  # A retiring worker waits up to 10 s for its replies to be opened.
  @retirement_grace 15_000
  @serving [:idle, :busy]
  @usable [:spare | @serving]

  @spec new(Settings.t(), String.t(), {reference(), Settings.launch()}) :: t()
  def new(settings, name, generation) do
    log = Log.start(name)
    balance(%__MODULE__{settings: settings, name: name, log: log, generation: generation})
  end

  @spec started(t(), pid(), pos_integer()) :: t()
  def started(roster, pid, os_pid), do: put(roster, pid, os_pid: os_pid)

  @spec ready(t(), pid(), port()) :: t()
  def ready(roster, pid, socket) do
    roster = %{roster | sockets: Map.put(roster.sockets, socket, pid)}

    case roster.members[pid] do
      %{state: :starting} -> roster |> put(pid, socket: socket, state: :spare) |> balance()
      _cancelled -> put(roster, pid, socket: socket)
    end
  end

  @doc "Gives a job to an idle worker, and returns that worker's socket."
  @spec assign(t(), term()) :: {pid(), port(), t()}
  def assign(%{idle: [pid | idle]} = roster, job) do
    member = %{roster.members[pid] | state: :busy, job: job}
    {pid, member.socket, %{roster | idle: idle, members: %{roster.members | pid => member}}}
  end

  @doc "A worker has answered."
  @spec finished(t(), pid()) :: t()
  def finished(roster, pid) do
    case roster.members[pid] do
      %{state: :busy, retiring?: false} = member ->
        members = %{roster.members | pid => %{member | state: :idle, job: nil}}
        %{roster | members: members, idle: [pid | roster.idle], failures: 0}

      %{state: :busy} ->
        roster |> put(pid, job: nil) |> dismiss(pid)

      _stopping ->
        put(roster, pid, job: nil)
    end
  end

  @doc "A worker is dead or useless. It is killed within `grace` ms, and replaced at once."
  @spec lost(t(), pid(), non_neg_integer()) :: t()
  def lost(roster, pid, grace) do
    Worker.stop(pid, grace)

    case roster.members[pid] do
      %{state: :stopping} -> roster
      _ -> roster |> stopping(pid) |> count_failure() |> balance()
    end
  end

  @doc "A worker's process has exited. The caller calls `balance/1` next."
  @spec remove(t(), pid()) :: {member(), t()}
  def remove(roster, pid) do
    {member, members} = Map.pop!(roster.members, pid)
    if member.socket, do: close(member.socket)
    sockets = Map.delete(roster.sockets, member.socket)
    roster = %{roster | members: members, sockets: sockets, idle: List.delete(roster.idle, pid)}
    {member, if(member.state == :stopping, do: roster, else: count_failure(roster))}
  end

  @doc "Closes a worker's socket, without waiting for it to read what is left."
  @spec close(port()) :: true
  def close(socket) do
    Process.unlink(socket)
    Process.exit(socket, :kill)
  end

  @doc "The pause after a failure has ended."
  @spec resume(t()) :: t()
  def resume(roster), do: balance(%{roster | paused?: false})

  @doc """
  Aims for another generation from now on. It waits neither for the starts of others, which may be
  stuck, nor for the pause that their failures have caused.
  """
  @spec switch(t(), {reference(), Settings.launch()}) :: t()
  def switch(roster, generation) do
    roster = %{roster | generation: generation, paused?: false}
    roster |> select([:starting], :old) |> Enum.reduce(roster, &cancel/2) |> balance()
  end

  defp cancel({pid, _member}, roster) do
    Worker.stop(pid, 0)
    roster |> stopping(pid) |> put(pid, dismissed?: true)
  end

  @doc "Whether every worker and spare is ready, and of the current generation."
  @spec settled?(t()) :: boolean()
  def settled?(roster), do: length(select(roster, @usable, :current)) >= size(roster)

  @spec info(t()) :: [map()]
  def info(roster) do
    for {_, member} <- Enum.sort_by(roster.members, &info_order/1),
        do: Map.take(member, [:os_pid, :state, :device])
  end

  defp info_order({_pid, member}),
    do: {member.state not in @serving, member.state != :spare, member.number}

  @spec balance(t()) :: t()
  def balance(roster), do: roster |> retire() |> promote() |> start()

  # A surplus means that a replacement is ready. Workers go before spares, so that the new
  # generation serves as early as it can.
  defp retire(roster) do
    with true <- length(select(roster, @usable, :any)) > size(roster),
         [_ | _] = old <- select(roster, @usable, :old) do
      load = load(select(roster, @usable, :any))
      {pid, member} = Enum.min_by(old, fn {_, it} -> {-load[it.device], it.state == :spare} end)

      retire(
        if member.state == :busy,
          do: put(roster, pid, retiring?: true),
          else: dismiss(roster, pid)
      )
    else
      _ -> roster
    end
  end

  defp promote(roster) do
    serving = select(roster, @serving, :any)

    with true <- length(serving) < roster.settings.workers,
         [_ | _] = spares <- select(roster, [:spare], :any) do
      load = load(serving)
      rank = fn {_, it} -> {old?(roster, it), Map.get(load, it.device, 0), it.number} end
      {pid, _} = Enum.min_by(spares, rank)
      promote(put(%{roster | idle: roster.idle ++ [pid]}, pid, state: :idle))
    else
      _ -> roster
    end
  end

  defp start(%{paused?: true} = roster), do: roster

  defp start(roster) do
    count = length(select(roster, [:starting | @usable], :any))
    replace? = select(roster, [:starting], :any) == [] and select(roster, @usable, :old) != []
    if count < size(roster) or replace?, do: start(start_one(roster)), else: roster
  end

  defp start_one(%{settings: settings, generation: {id, launch}} = roster) do
    load = load(select(roster, [:starting | @usable], :current))
    device = Enum.min_by(settings.devices, &Map.get(load, &1, 0))

    spec = %{
      launch: launch,
      device: device,
      functions: Map.keys(settings.batch),
      name: roster.name,
      log: roster.log
    }

    member = %{
      state: :starting,
      generation: id,
      number: roster.started,
      device: device,
      os_pid: nil,
      socket: nil,
      job: nil,
      retiring?: false,
      dismissed?: false
    }

    members = Map.put(roster.members, Worker.start_link(spec), member)
    %{roster | members: members, started: roster.started + 1}
  end

  defp dismiss(roster, pid) do
    :gen_tcp.send(roster.members[pid].socket, "q")
    Worker.stop(pid, @retirement_grace)
    roster |> stopping(pid) |> put(pid, dismissed?: true)
  end

  defp stopping(roster, pid),
    do: put(%{roster | idle: List.delete(roster.idle, pid)}, pid, state: :stopping)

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

  defp select(roster, states, generation) do
    for {_, %{retiring?: false} = member} = entry <- roster.members,
        member.state in states,
        generation == :any or old?(roster, member) == (generation == :old),
        do: entry
  end

  defp old?(%{generation: {id, _}}, member), do: member.generation != id
  defp load(members), do: Enum.frequencies_by(members, &elem(&1, 1).device)
  defp size(%{settings: settings}), do: settings.workers + settings.spares

  defp put(roster, pid, fields),
    do: %{roster | members: Map.update!(roster.members, pid, &Enum.into(fields, &1))}
end
