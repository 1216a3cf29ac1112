defmodule GpuMat.Python.Directory do
  @moduledoc false
  # Where callers find pools: a registry of this node's, with what a caller must know of each, and
  # the `:pg` groups behind `{:distributed, name}`.

  alias GpuMat.Python.{Errors, Queue, Scheduler, Settings}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.Address

  @typedoc """
  `batch` has each batched function's options, with only whether it has a `prepare`. `gauge` holds the
  bits below and the queue's length, which the pool keeps up to date, so that a call that it would
  refuse costs it nothing. `coming` counts the calls that are on their way to it.
  """
  @type entry :: %{
          name: term(),
          batch: %{String.t() => map()},
          refusals: %{Scheduler.refusal() => GpuMat.Error.t()},
          max_queue: non_neg_integer(),
          salt: binary(),
          gauge: :atomics.atomics_ref(),
          coming: :atomics.atomics_ref()
        }

  @ready 1
  @stopping 2
  @answered_all 4
  @queued 8
  # The calls that may be on their way beyond the queue's room, since some will not have to wait.
  @leeway 64

  # Protocol: nodes find each other's pools by this name.
  @scope GpuMat.Python.Pools

  @spec children() :: [Supervisor.child_spec() | {module(), term()}]
  def children,
    do: [
      {Registry, keys: :unique, name: __MODULE__},
      %{id: @scope, start: {:pg, :start_link, [@scope]}}
    ]

  @doc "Lists the calling pool, until it exits."
  @spec register(Settings.t()) :: entry()
  def register(%{name: name} = settings) do
    entry = %{
      name: name || self(),
      batch:
        Map.new(settings.batch, fn {f, it} ->
          {f, %{Map.delete(it, :finish) | prepare: it.prepare != nil}}
        end),
      refusals: Errors.refusals(Errors.label(name || self()), settings),
      max_queue: settings.max_queue,
      salt: :rand.bytes(16),
      gauge: :atomics.new(1, []),
      coming: :atomics.new(1, [])
    }

    {:ok, _} = Registry.register(__MODULE__, self(), entry)
    if name, do: :pg.join(@scope, group(name), self())
    entry
  end

  @doc "Takes the calling pool out of `{:distributed, name}`."
  @spec withdraw(term()) :: term()
  def withdraw(name), do: Process.whereis(@scope) && :pg.leave(@scope, group(name), self())

  defp group({:distributed, name}), do: name
  defp group(name), do: name

  @spec publish(entry(), Scheduler.t()) :: :ok
  def publish(%{gauge: gauge} = entry, %Scheduler{} = it) do
    bits = bit(it.slots.open > 0, @ready) + bit(it.closed?, @stopping)
    {old, new} = {:atomics.get(gauge, 1), bits + @queued * Queue.count(it.queue)}

    # A caller that was killed on its way is still counted, so the count begins anew with each queue.
    if old < @queued and new >= @queued, do: :atomics.put(entry.coming, 1, 0)
    # Every caller reads the gauge, and each write would take it out of their caches.
    if old == new, do: :ok, else: :atomics.put(gauge, 1, new)
  end

  @doc "Notes that a stopping pool has answered each call that it took, and will take no other."
  @spec answered_all(entry()) :: :ok
  def answered_all(entry), do: :atomics.put(entry.gauge, 1, @stopping + @answered_all)

  @spec answered_all?(entry()) :: boolean()
  def answered_all?(entry), do: set?(:atomics.get(entry.gauge, 1), @answered_all)

  defp bit(set?, bit), do: if(set?, do: bit, else: 0)
  defp set?(bits, bit), do: Bitwise.band(bits, bit) != 0

  @doc """
  Makes a call with `make`, unless it is known that the pool would refuse it. The call counts as being
  on its way until `arrived/2`, so that a flood of callers does not all go for the same free place.
  """
  @spec admit(entry(), boolean(), (-> result)) :: result | Scheduler.refusal()
        when result: tuple()
  def admit(entry, movable?, make) do
    with nil <- refusal(entry, movable?) do
      :atomics.add(entry.coming, 1, 1)

      try do
        with {:error, _} = error <- make.(), do: tap(error, fn _ -> arrived(entry, 1) end)
      rescue
        malformed ->
          arrived(entry, 1)
          reraise malformed, __STACKTRACE__
      end
    end
  end

  @spec arrived(entry(), pos_integer()) :: :ok
  def arrived(%{coming: coming}, count),
    do: if(:atomics.sub_get(coming, 1, count) < 0, do: :atomics.put(coming, 1, 0), else: :ok)

  defp refusal(%{max_queue: limit} = entry, movable?) do
    bits = :atomics.get(entry.gauge, 1)
    queued = div(bits, @queued)

    cond do
      set?(bits, @stopping) -> :stopping
      movable? and not set?(bits, @ready) -> :not_ready
      # Even with a limit of 0, an idle worker takes a call.
      queued == 0 -> nil
      queued >= limit or queued + :atomics.get(entry.coming, 1) >= limit + @leeway -> :max_queue
      true -> nil
    end
  end

  @doc "Whether a pool on this node has a worker, and takes calls. Protocol: other nodes call this."
  @spec ready?(pid()) :: boolean()
  def ready?(pool) do
    with {:ok, entry} <- lookup(pool),
         do: refusal(entry, true) in [nil, :max_queue] and Process.alive?(pool),
         else: (_ -> false)
  end

  @doc "The entry of a pool on this node."
  @spec lookup(pid()) :: Result.t(entry())
  def lookup(pool) do
    # `Registry.lookup/2` asks whether the pool is alive, which costs a busy pool a signal.
    case Registry.values(__MODULE__, pool, pool) do
      [entry] -> {:ok, entry}
      [] -> Result.error(:unreachable, "#{inspect(pool)} is no pool, or has stopped")
    end
  end

  @doc "The pools that a name stands for: those on this node, on this machine, and then the others."
  @spec find(term(), Deadline.t()) :: Result.t([pid(), ...])
  def find({:distributed, name}, _deadline) do
    case :pg.get_members(@scope, name) do
      [] -> Result.error(:unreachable, "no connected node has a pool named #{inspect(name)}")
      [pool] -> {:ok, [pool]}
      pools -> {:ok, Enum.sort_by(pools, &{distance(node(&1)), :rand.uniform()})}
    end
  end

  def find(name, deadline),
    do: with({:ok, pool} <- Address.whereis(name, deadline, :timeout), do: {:ok, [pool]})

  defp distance(node) when node == node(), do: 0
  defp distance(node), do: if(host(node) == host(node()), do: 1, else: 2)

  defp host(node), do: node |> Atom.to_string() |> String.split("@") |> List.last()
end
