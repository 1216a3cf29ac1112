defmodule GpuMat.Python.Rows do
  @moduledoc false
  # Joins the arguments of several calls along axis 0, and cuts a result back into theirs.
  #
  # Mats and lists have rows. Maps, structs and tuples are looked into. Anything else, a mat without
  # axes included, is a plain value: it must be equal in all the calls, and each caller gets it.

  import GpuMat.Native.MatStruct
  alias GpuMat.Memory.{Buffer, Join}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Sharing.Tree

  @mat :"Elixir.GpuMat"

  defguardp has_rows(mat) when is_struct(mat, @mat) and tuple_size(mat.shape) > 0

  defguardp is_container(term)
            when is_map(term) and not is_struct(term, @mat) and not is_struct(term, GpuMat.Handle)

  @doc "The number of rows in a call, and a term that is equal for the calls that it can join."
  @spec describe!(list()) :: {non_neg_integer(), term()}
  def describe!(args) do
    {kind, counts} = describe(List.to_tuple(args), [])

    case Enum.uniq(counts) do
      [rows] ->
        {rows, kind}

      [] ->
        raise ArgumentError,
              "a batched function needs a mat or a list among its arguments, to join along axis 0"

      counts ->
        raise ArgumentError,
              "the mats and lists of a batched call must have one length along axis 0, got: " <>
                "#{Enum.join(Enum.reverse(counts), ", ")}. Pass a list that is not rows as a tuple"
    end
  end

  defp describe(mat, counts) when has_rows(mat) do
    mat_struct(type: type, shape: shape, device: device) = Mat.well_formed!(mat)
    {{:mat, type, Tuple.delete_at(shape, 0), device}, [elem(shape, 0) | counts]}
  end

  defp describe(list, counts) when is_list(list), do: {:list, [length(list) | counts]}

  defp describe(tuple, counts) when is_tuple(tuple),
    do: Enum.map_reduce(Tuple.to_list(tuple), counts, &describe/2)

  defp describe(map, counts) when is_container(map) do
    {kinds, counts} = Enum.map_reduce(:maps.values(map), counts, &describe/2)
    {Map.new(Enum.zip(:maps.keys(map), kinds)), counts}
  end

  defp describe(value, counts), do: {{:value, value}, counts}

  @doc """
  Joins terms of one structure. Plain values come from the first. Mats are copied into new ones,
  unless there is only one term.
  """
  @spec join([term(), ...]) :: Call.result(term())
  def join([only]), do: {:ok, only}
  def join([mat | _] = mats) when has_rows(mat), do: Join.concatenate(mats, [])
  def join([list | _] = lists) when is_list(list), do: {:ok, Enum.concat(lists)}

  def join([tuple | _] = tuples) when is_tuple(tuple) do
    columns = Enum.zip_with(Enum.map(tuples, &Tuple.to_list/1), & &1)
    with {:ok, joined} <- Tree.map_ok(columns, &join/1), do: {:ok, List.to_tuple(joined)}
  end

  def join([map | _] = maps) when is_container(map) do
    column = fn key ->
      with {:ok, it} <- join(Enum.map(maps, &Map.fetch!(&1, key))), do: {:ok, {key, it}}
    end

    with {:ok, pairs} <- Tree.map_ok(:maps.keys(map), column), do: {:ok, :maps.from_list(pairs)}
  end

  def join([value | _]), do: {:ok, value}

  @doc """
  Cuts a term into parts with these numbers of rows. Their mats are views. Gives the path and the
  length of a mat or list that has another number of rows in all.
  """
  @spec split(term(), [non_neg_integer()]) :: {:ok, [term()]} | {:wrong, [term()], integer()}
  def split(mat, counts) when has_rows(mat) do
    with :ok <- check(elem(mat.shape, 0), counts) do
      cut = fn count, first ->
        offset = if count == 0, do: mat.offset, else: mat.offset + first * elem(mat.strides, 0)
        {%{mat | shape: put_elem(mat.shape, 0, count), offset: offset}, first + count}
      end

      {:ok, elem(Enum.map_reduce(counts, 0, cut), 0)}
    end
  end

  def split(list, counts) when is_list(list) do
    with :ok <- check(length(list), counts),
         do: {:ok, elem(Enum.map_reduce(counts, list, &Enum.split(&2, &1)), 0)}
  end

  def split(tuple, counts) when is_tuple(tuple) and tuple != {} do
    pairs = Enum.with_index(Tuple.to_list(tuple), &{&2, &1})
    with {:ok, parts} <- split_each(pairs, counts), do: {:ok, Enum.map(parts, &List.to_tuple/1)}
  end

  def split(map, counts) when is_container(map) and map != %{} do
    with {:ok, parts} <- split_each(:maps.to_list(map), counts),
         do: {:ok, Enum.map(parts, &:maps.from_list(Enum.zip(:maps.keys(map), &1)))}
  end

  def split(value, counts), do: {:ok, Enum.map(counts, fn _ -> value end)}

  defp split_each(pairs, counts) do
    split = fn {key, value} ->
      with {:wrong, path, rows} <- split(value, counts), do: {:wrong, [key | path], rows}
    end

    with {:ok, columns} <- Tree.map_ok(pairs, split), do: {:ok, Enum.zip_with(columns, & &1)}
  end

  defp check(rows, counts), do: if(rows == Enum.sum(counts), do: :ok, else: {:wrong, [], rows})

  @doc "The same term, in which each mat has a reference of its own."
  @spec retain(term()) :: Call.result(term())
  def retain(term) do
    with {:ok, mats} <- Tree.map_ok(Tree.leaves(term, @mat), &Buffer.retain/1),
         do: {:ok, Tree.replace(term, @mat, mats)}
  end
end
