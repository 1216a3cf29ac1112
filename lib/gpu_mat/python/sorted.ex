defmodule GpuMat.Python.Sorted do
  @moduledoc false
  # The sorted sets of tuples by which the scheduler finds what is next.

  @type t :: :gb_sets.set(tuple())

  @spec new() :: t()
  def new, do: :gb_sets.new()

  @doc "Adds an item, or with a `sign` of -1 removes it."
  @spec edit(t(), tuple(), 1 | -1) :: t()
  def edit(set, item, 1), do: :gb_sets.insert(item, set)
  def edit(set, item, -1), do: :gb_sets.delete(item, set)

  @spec first(t()) :: tuple() | nil
  def first(set), do: if(:gb_sets.is_empty(set), do: nil, else: :gb_sets.smallest(set))
end
