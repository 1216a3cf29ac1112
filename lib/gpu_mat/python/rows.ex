defmodule GpuMat.Python.Rows do
  @moduledoc false
  # Joins terms along axis 0, and cuts them apart again.
  #
  # Mats and lists have rows. Maps, structs and tuples are looked into. Anything else is a plain
  # value, as is a mat without axes and `{:for_all, value}`. Plain values are never joined or cut.

  alias GpuMat.Memory.Join
  alias GpuMat.Runtime.Result

  @typedoc "The keys and indices that lead to a value, the last one first."
  @type path :: [term()]
  @typedoc "What must be equal in terms that are joined."
  @type form :: term()

  defguardp has_rows(mat) when is_struct(mat, GpuMat) and tuple_size(mat.shape) > 0

  defguardp is_container(term)
            when is_map(term) and not is_struct(term, GpuMat) and
                   not is_struct(term, GpuMat.Handle)

  @doc """
  A term's form, and its leaves in order, each with its path: `{:rows, count, mat_or_list}` or
  `{:plain, value}`.
  """
  @spec describe(term()) :: {form(), [{path(), tuple()}]}
  def describe(term) do
    {form, leaves} = describe(term, [], [])
    {form, :lists.reverse(leaves)}
  end

  defp describe(%GpuMat{shape: shape} = mat, path, leaves) when has_rows(mat) do
    form = {:mat, mat.type, Tuple.delete_at(shape, 0), mat.device}
    {form, [{path, {:rows, elem(shape, 0), mat}} | leaves]}
  end

  defp describe(list, path, leaves) when is_list(list),
    do: {:list, [{path, {:rows, length(list), list}} | leaves]}

  defp describe({tag, _} = value, path, leaves) when tag in [:for_all, :bytes],
    do: {{:plain, value}, [{path, {:plain, value}} | leaves]}

  defp describe(tuple, path, leaves) when is_tuple(tuple) do
    visit = fn {item, index}, leaves -> describe(item, [index | path], leaves) end
    Enum.map_reduce(Enum.with_index(Tuple.to_list(tuple)), leaves, visit)
  end

  defp describe(map, path, leaves) when is_container(map) do
    visit = fn {key, value}, leaves ->
      {form, leaves} = describe(value, [key | path], leaves)
      {{key, form}, leaves}
    end

    {pairs, leaves} = Enum.map_reduce(:maps.to_list(map), leaves, visit)
    {:maps.from_list(pairs), leaves}
  end

  defp describe(value, path, leaves), do: {{:plain, value}, [{path, {:plain, value}} | leaves]}

  @doc "The number of rows in a batched call's arguments, and their form. Raises if they have none."
  @spec count(list()) :: {:ok, non_neg_integer(), form()} | {:error, GpuMat.Error.t()}
  def count(args) do
    {form, leaves} = describe(List.to_tuple(args))

    case Enum.find(leaves, &keywords?/1) do
      nil ->
        {:ok, count!(Enum.uniq(for {_path, {:rows, count, _}} <- leaves, do: count)), form}

      {path, {:rows, _count, [{key, _} | _]}} ->
        Result.error(
          :not_rows,
          "args#{steps(path)} is a keyword list, which a batch would join with those of other " <>
            "calls. Pass options in the call's kwargs:, such as kwargs: [#{key}: value]"
        )
    end
  end

  defp keywords?({_path, {:rows, _count, [{_, _} | _] = list}}),
    do: Keyword.keyword?(list) and not Enum.all?(list, &match?({:bytes, <<_::binary>>}, &1))

  defp keywords?(_leaf), do: false

  defp count!([count]), do: count

  defp count!([]) do
    raise ArgumentError,
          "a batched function needs a mat or a list among its arguments, to join along axis 0"
  end

  defp count!(counts) do
    raise ArgumentError,
          "the mats and lists of a batched call must have one length along axis 0, got: " <>
            "#{Enum.join(counts, ", ")}. Pass a list that is not rows in the call's kwargs:"
  end

  @doc "A path as it is written in an error."
  @spec steps(path()) :: String.t()
  def steps(path),
    do: path |> Enum.reverse() |> Enum.map_join(&"[#{inspect(&1, printable_limit: 40)}]")

  @doc "Joins terms of one form. Mats are copied into new ones, and plain values come from the first."
  @spec join([term(), ...]) :: Result.t(term())
  def join([mat | _] = mats) when has_rows(mat), do: Join.concatenate(mats, [])
  def join([list | _] = lists) when is_list(list), do: {:ok, :lists.append(lists)}
  def join([{tag, _} = value | _]) when tag in [:for_all, :bytes], do: {:ok, value}

  def join([tuple | _] = tuples) when is_tuple(tuple) do
    column = fn index -> join(Enum.map(tuples, &elem(&1, index))) end
    indices = Enum.to_list(0..(tuple_size(tuple) - 1)//1)
    with {:ok, joined} <- Result.map(indices, column), do: {:ok, List.to_tuple(joined)}
  end

  def join([map | _] = maps) when is_container(map) do
    column = fn key ->
      with {:ok, it} <- join(Enum.map(maps, &Map.fetch!(&1, key))), do: {:ok, {key, it}}
    end

    with {:ok, pairs} <- Result.map(:maps.keys(map), column), do: {:ok, :maps.from_list(pairs)}
  end

  def join([value | _]), do: {:ok, value}

  @doc """
  Cuts a term into parts with these numbers of rows, which must add up to its own. Their mats are
  views. Each part gets what `plain` makes of each plain value.
  """
  @spec cut(term(), [non_neg_integer()], (term() -> term())) :: [term()]
  def cut(mat, counts, _plain) when has_rows(mat) do
    # A view without elements stays at the start, since its place could lie past the buffer's end.
    step = if 0 in Tuple.to_list(mat.shape), do: 0, else: elem(mat.strides, 0)

    view = fn count, first ->
      offset = if count == 0, do: mat.offset, else: mat.offset + first * step
      {%{mat | shape: put_elem(mat.shape, 0, count), offset: offset}, first + count}
    end

    elem(Enum.map_reduce(counts, 0, view), 0)
  end

  def cut(list, counts, _plain) when is_list(list),
    do: elem(Enum.map_reduce(counts, list, &:lists.split/2), 0)

  def cut({tag, _} = value, counts, plain) when tag in [:for_all, :bytes],
    do: List.duplicate(plain.(value), length(counts))

  def cut(tuple, counts, plain) when is_tuple(tuple) and tuple != {},
    do: tuple |> Tuple.to_list() |> cut_each(counts, plain, &List.to_tuple/1)

  def cut(map, counts, plain) when is_container(map) and map != %{} do
    keys = :maps.keys(map)
    cut_each(:maps.values(map), counts, plain, &:maps.from_list(Enum.zip(keys, &1)))
  end

  def cut(value, counts, plain), do: List.duplicate(plain.(value), length(counts))

  defp cut_each(items, counts, plain, build),
    do: items |> Enum.map(&cut(&1, counts, plain)) |> Enum.zip_with(build)
end
