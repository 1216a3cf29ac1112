defmodule GpuMat.Message.Check do
  @moduledoc false
  # Checks that a term can be sent, and finds its mats and tensors, before anything is shared.
  # `GpuMat.Message.Writer` visits a term in the same order.

  alias GpuMat.Args.{Layout, Type}
  alias GpuMat.Handle
  alias GpuMat.Message.Format
  alias GpuMat.Native.Mat

  @max_bytes Format.limit(:bytes)
  @max_values Format.limit(:values)
  @max_depth Format.limit(:depth)
  @max_tuple Format.limit(:tuple)
  # The most bytes that a value takes beside its contents, and that a handle takes.
  @header_bytes 9
  @handle_bytes 2_048
  @steps_in_errors 12

  @doc "The mats and tensors in a term. Raises `ArgumentError` if the term cannot be sent."
  @spec arrays!(term()) :: [struct()]
  def arrays!(term) do
    {arrays, _values, _bytes} = visit(term, [], 0, {[], 0, 0})
    :lists.reverse(arrays)
  end

  # `path` has the keys and indices that lead to the value, the last one first.
  defp visit(value, path, _depth, seen) when is_float(value), do: count(seen, 0, path)

  defp visit(value, path, _depth, seen) when is_atom(value),
    do: count(seen, byte_size(Atom.to_string(value)), path)

  defp visit(value, path, _depth, seen) when is_integer(value) do
    if value < -0x8000_0000_0000_0000 or value > 0xFFFF_FFFF_FFFF_FFFF,
      do: refuse!(path, "the integer has more than 64 bits")

    count(seen, 0, path)
  end

  defp visit(value, path, _depth, seen) when is_binary(value) do
    seen = count(seen, byte_size(value), path)

    if Format.utf8?(value),
      do: seen,
      else: refuse!(path, "#{brief(value)} is not UTF-8, so wrap it as {:bytes, binary}")
  end

  defp visit({:bytes, value}, path, _depth, seen) when is_binary(value),
    do: count(seen, byte_size(value), path)

  defp visit(%Handle{token: token}, path, _depth, seen) when is_binary(token),
    do: count(seen, byte_size(token), path)

  defp visit(%{__struct__: kind} = array, path, _depth, {arrays, values, bytes})
       when kind in [GpuMat, Nx.Tensor] do
    check_array!(array, path)
    count({[array | arrays], values, bytes}, @handle_bytes, path)
  end

  defp visit(value, path, @max_depth, _seen)
       when is_list(value) or is_tuple(value) or is_map(value),
       do: refuse!(path, Format.past(:depth))

  defp visit(list, path, depth, seen) when is_list(list),
    do: items(list, 0, path, depth + 1, count(seen, 0, path))

  defp visit(tuple, path, _depth, _seen) when tuple_size(tuple) > @max_tuple,
    do: refuse!(path, Format.past(:tuple))

  defp visit(tuple, path, depth, seen) when is_tuple(tuple),
    do: visit(Tuple.to_list(tuple), path, depth, seen)

  defp visit(map, path, depth, seen) when is_map(map) do
    map = fields(map)

    pair = fn key, value, {seen, keys} ->
      seen = visit(key, path, depth + 1, seen)
      {visit(value, [key | path], depth + 1, seen), add_key!(keys, key, map, path)}
    end

    elem(:maps.fold(pair, {count(seen, 0, path), %{}}, map), 0)
  end

  defp visit(other, path, _depth, _seen),
    do: refuse!(path, "a message has no value like #{brief(other)}")

  defp items([], _index, _path, _depth, seen), do: seen

  defp items([item | rest], index, path, depth, seen),
    do: items(rest, index + 1, path, depth, visit(item, [index | path], depth, seen))

  defp items(_tail, _index, path, _depth, _seen), do: refuse!(path, "the list is improper")

  @doc "What is sent of a map or a struct."
  @spec fields(map()) :: map()
  def fields(%_{} = struct), do: Map.delete(struct, :__struct__)
  def fields(map), do: map

  defp count({_, @max_values, _}, _size, path), do: refuse!(path, Format.past(:values))

  defp count({_, _, bytes}, size, path) when bytes + @header_bytes + size > @max_bytes,
    do: refuse!(path, Format.past(:bytes))

  defp count({arrays, values, bytes}, size, _path),
    do: {arrays, values + 1, bytes + @header_bytes + size}

  defp check_array!(array, path) do
    case array do
      %GpuMat{} -> Mat.to_native(array)
      %{type: type, shape: shape} -> {Type.normalize!(type), Layout.shape!(shape)}
    end
  rescue
    error in ArgumentError -> refuse!(path, error.message)
  end

  # A receiver would lose one of two values whose keys it cannot tell apart. `keys` has the keys so
  # far that change on the way, under what they change to.
  defp add_key!(keys, key, map, path) do
    case received(key, path) do
      ^key ->
        keys

      same when is_map_key(keys, same) or is_map_key(map, same) ->
        both = "#{brief(key)} and #{brief(Map.get(keys, same, same))}"
        refuse!(path, "the keys #{both} would arrive as one")

      new ->
        Map.put(keys, new, key)
    end
  end

  # Python takes `true`, 1 and 1.0 for one key, and Elixir does so with a string and its bytes.
  defp received(key, _path) when is_binary(key) or is_integer(key), do: key
  defp received(key, _path) when key in [nil, :nan, :infinity, :neg_infinity], do: key
  defp received(key, _path) when is_boolean(key), do: if(key, do: 1, else: 0)
  defp received(key, _path) when is_atom(key), do: Atom.to_string(key)

  defp received(key, _path) when is_float(key),
    do: if(trunc(key) == key, do: trunc(key), else: key)

  defp received({:bytes, key}, _path) when is_binary(key), do: key

  defp received(key, path) when is_tuple(key),
    do: key |> Tuple.to_list() |> Enum.map(&received(&1, path)) |> List.to_tuple()

  defp received(key, path),
    do: refuse!(path, "a key cannot be or hold a list, a map or a mat, got: #{brief(key)}")

  @spec refuse!([term()], String.t()) :: no_return()
  defp refuse!(path, why) do
    {shown, hidden} = path |> Enum.reverse() |> Enum.split(@steps_in_errors)
    steps = Enum.map_join(shown, &"[#{brief(&1)}]") <> if(hidden == [], do: "", else: "...")
    raise ArgumentError, "cannot send term#{steps}: #{why}"
  end

  defp brief(term), do: inspect(term, limit: 8, printable_limit: 40)
end
