defmodule GpuMat.Sharing.Tree do
  @moduledoc false
  # Finds and replaces the mats or the handles inside maps, structs, lists and tuples.
  #
  # `leaves/2` and `replace/3` visit a term in the same order, so a list that is made from the
  # first can be given to the second.

  @typedoc "The name of the struct that is looked for."
  @type kind :: module()

  @leaf_structs [GpuMat, GpuMat.Handle]

  @spec leaves(term(), kind()) :: [struct()]
  def leaves(term, kind), do: term |> collect(kind, []) |> :lists.reverse()

  defp collect(%{__struct__: kind} = leaf, kind, found), do: [leaf | found]
  defp collect(%{__struct__: other}, _kind, found) when other in @leaf_structs, do: found
  defp collect([head | tail], kind, found), do: collect(tail, kind, collect(head, kind, found))
  defp collect(map, kind, found) when is_map(map), do: collect(:maps.to_list(map), kind, found)

  defp collect(tuple, kind, found) when is_tuple(tuple),
    do: collect(Tuple.to_list(tuple), kind, found)

  defp collect(_other, _kind, found), do: found

  @doc "Puts the items of `new` in the places of the leaves."
  @spec replace(term(), kind(), [term()]) :: term()
  def replace(term, kind, new) do
    {term, []} = put(term, kind, new)
    term
  end

  defp put(term, _kind, []), do: {term, []}
  defp put(%{__struct__: kind}, kind, [next | new]), do: {next, new}
  defp put(%{__struct__: other} = leaf, _kind, new) when other in @leaf_structs, do: {leaf, new}

  defp put([head | tail], kind, new) do
    {head, new} = put(head, kind, new)
    {tail, new} = put(tail, kind, new)
    {[head | tail], new}
  end

  defp put(map, kind, new) when is_map(map) do
    {pairs, new} = put(:maps.to_list(map), kind, new)
    {:maps.from_list(pairs), new}
  end

  defp put(tuple, kind, new) when is_tuple(tuple) do
    {list, new} = put(Tuple.to_list(tuple), kind, new)
    {List.to_tuple(list), new}
  end

  defp put(other, _kind, new), do: {other, new}
end
