defmodule GpuMat.Message.Writer do
  @moduledoc false
  # Writes a term as a message. native/nif/src/message/write.rs does that in short steps, and leaves
  # the checks that are rare or long to this module.

  alias GpuMat.{Handle, Native}
  alias GpuMat.Args.{Layout, Type}
  alias GpuMat.Native.{Call, Mat}

  @steps_in_errors 12

  @doc """
  The message, or else the mats and tensors in the term, which need handles. Raises `ArgumentError`
  if the term cannot be sent.
  """
  @spec draft!(term()) :: {:ok, iodata()} | {:arrays, [struct(), ...]}
  def draft!(term) do
    {parts, found} = run(Native.write_message(term, []))

    case for {path, it} <- :lists.reverse(found), array?(it, path), do: it do
      [] -> {:ok, parts}
      arrays -> {:arrays, arrays}
    end
  end

  @doc "For a term that `draft!/1` has passed, with a handle for each of its arrays."
  @spec write(term(), [Handle.t()]) :: binary()
  def write(term, handles) do
    {parts, _found} = run(Native.write_message(term, Enum.map(handles, & &1.token)))
    IO.iodata_to_binary(parts)
  end

  defp run({:done, [only], found}), do: {only, found}
  defp run({:done, parts, found}), do: {:lists.reverse(parts), found}
  defp run({:more, paused}), do: run(Native.write_more(paused, nil))
  defp run({:error, path, why}), do: refuse!(path, explain(why))

  defp run({:pairs, paused, map}),
    do: run(Native.write_more(paused, :maps.fold(&[&1, &2 | &3], [], fields(map))))

  defp explain(:integer), do: "the integer has more than 64 bits"
  defp explain(:improper), do: "the list is improper"
  defp explain({:value, value}), do: "a message has no value like #{brief(value)}"
  defp explain({:limit, words}), do: words

  defp fields(%_{} = struct), do: Map.delete(struct, :__struct__)
  defp fields(map), do: map

  # Checks what the writer has found. `path` has the keys and indices that lead to it, the last first.
  defp array?(%{__struct__: kind} = array, path) when kind in [GpuMat, Nx.Tensor] do
    case array do
      %GpuMat{} -> Mat.to_native(array)
      %{type: type, shape: shape} -> {Type.normalize!(type), Layout.shape!(shape)}
    end

    true
  rescue
    error in ArgumentError -> refuse!(path, error.message)
  end

  defp array?(text, path) when is_binary(text) do
    {:ok, valid?} = Call.run(&Native.is_utf8(&1, text))
    valid? || refuse!(path, "#{brief(text)} is not UTF-8, so wrap it as {:bytes, binary}")
    false
  end

  defp array?(map, path) do
    map = fields(map)
    :maps.fold(fn key, _value, keys -> add_key!(keys, key, map, path) end, %{}, map)
    false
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
