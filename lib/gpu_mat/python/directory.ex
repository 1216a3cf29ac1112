defmodule GpuMat.Python.Directory do
  @moduledoc false
  # Where callers find pools: a registry of this node's, with what a caller must know of each, and
  # the `:pg` groups behind `{:distributed, name}`.

  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Address

  @typedoc """
  `batch` has each batched function's size, and whether it has a `prepare`. `queued` is the length of
  the queue. `failure` says why no worker could start lately.
  """
  @type entry :: %{
          batch: %{String.t() => {pos_integer(), boolean()}},
          queued: :atomics.atomics_ref(),
          max_queue: non_neg_integer(),
          failure: String.t() | nil
        }

  # Protocol: nodes find each other's pools by this name.
  @scope GpuMat.Python.Pools

  @spec children() :: [Supervisor.child_spec() | {module(), term()}]
  def children,
    do: [
      {Registry, keys: :unique, name: __MODULE__},
      %{id: @scope, start: {:pg, :start_link, [@scope]}}
    ]

  @doc "Lists the calling pool, until it exits."
  @spec register(term(), entry()) :: :ok
  def register(name, entry) do
    {:ok, _} = Registry.register(__MODULE__, self(), entry)

    case name do
      nil -> :ok
      {:distributed, name} -> :pg.join(@scope, name, self())
      name -> :pg.join(@scope, name, self())
    end
  end

  @spec note_failure(String.t() | nil) :: :ok
  def note_failure(message) do
    Registry.update_value(__MODULE__, self(), &%{&1 | failure: message})
    :ok
  end

  @doc "The entry of a pool on this node."
  @spec lookup(pid()) :: Call.result(entry())
  def lookup(pool) do
    # `Registry.lookup/2` asks whether the pool is alive, which costs a busy pool a signal.
    case Registry.values(__MODULE__, pool, pool) do
      [entry] -> {:ok, entry}
      [] -> Call.error(:unreachable, "#{inspect(pool)} is no pool, or is still starting")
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
