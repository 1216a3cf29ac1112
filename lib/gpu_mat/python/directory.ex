defmodule GpuMat.Python.Directory do
  @moduledoc false
  # Where callers find pools: a registry of this node's, with what a caller must know of each, and
  # the `:pg` groups behind `{:distributed, name}`.

  alias GpuMat.Native.Call
  alias GpuMat.Python.{Errors, Scheduler, Settings}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Address

  @typedoc """
  `batch` has each batched function's size and wait, and whether it has a `prepare`. `gauge` holds the
  bits below, which the pool keeps up to date, so that a call that it would refuse costs it nothing.
  """
  @type entry :: %{
          name: term(),
          batch: %{String.t() => {pos_integer(), non_neg_integer(), boolean()}},
          refusals: %{Scheduler.refusal() => GpuMat.Error.t()},
          gauge: :atomics.atomics_ref()
        }

  @ready 1
  @full 2
  @stopping 4
  @answered_all 8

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
        Map.new(settings.batch, fn {f, it} -> {f, {it.size, it.wait, it.prepare != nil}} end),
      refusals: Errors.refusals(Errors.label(name || self()), settings),
      gauge: :atomics.new(1, [])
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
  def publish(%{gauge: gauge}, %Scheduler{} = it) do
    # With a limit of 0, an idle worker still takes a call.
    full? = map_size(it.queue.calls) >= max(it.max_queue, 1)
    bits = bit(it.slots.total > 0, @ready) + bit(full?, @full) + bit(it.closed?, @stopping)
    # Every caller reads the gauge, and each write would take it out of their caches.
    if :atomics.get(gauge, 1) == bits, do: :ok, else: :atomics.put(gauge, 1, bits)
  end

  @doc "Notes that a stopping pool has answered each call that it took, and will take no other."
  @spec answered_all(entry()) :: :ok
  def answered_all(entry), do: :atomics.put(entry.gauge, 1, @stopping + @answered_all)

  @spec answered_all?(entry()) :: boolean()
  def answered_all?(entry), do: :atomics.get(entry.gauge, 1) >= @answered_all

  defp bit(set?, bit), do: if(set?, do: bit, else: 0)

  @doc "Why the pool would refuse a call now, if that is known without asking it."
  @spec refusal(entry(), boolean()) :: Scheduler.refusal() | nil
  def refusal(%{gauge: gauge}, movable?) do
    case :atomics.get(gauge, 1) do
      bits when bits >= @stopping -> :stopping
      bits when movable? and Bitwise.band(bits, @ready) == 0 -> :not_ready
      bits when bits >= @full -> :max_queue
      _ -> nil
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
  @spec lookup(pid()) :: Call.result(entry())
  def lookup(pool) do
    # `Registry.lookup/2` asks whether the pool is alive, which costs a busy pool a signal.
    case Registry.values(__MODULE__, pool, pool) do
      [entry] -> {:ok, entry}
      [] -> Call.error(:unreachable, "#{inspect(pool)} is no pool, or has stopped")
    end
  end

  @doc "The pools that a name stands for: those on this node, on this machine, and then the others."
  @spec find(term(), Deadline.t()) :: Call.result([pid(), ...])
  def find({:distributed, name}, _deadline) do
    case :pg.get_members(@scope, name) do
      [] -> Call.error(:unreachable, "no connected node has a pool named #{inspect(name)}")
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
