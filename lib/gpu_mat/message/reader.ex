defmodule GpuMat.Message.Reader do
  @moduledoc false
  # Reads MessagePack into a term that has a handle in the place of each mat. It opens nothing.
  #
  # A list or a map is counted against the limit when its header is read, so a false length is
  # refused before any memory is spent on it.

  alias GpuMat.Handle
  alias GpuMat.Message.Format
  alias GpuMat.Runtime.Result

  @handle Format.extension(:handle)
  @tuple Format.extension(:tuple)
  @max_bytes Format.limit(:bytes)
  @max_values Format.limit(:values)
  @max_depth Format.limit(:depth)
  @max_tuple Format.limit(:tuple)
  @most_kept 4_096

  @doc "The handles have only their `token`, which has not been checked."
  @spec read(binary()) :: Result.t(term())
  def read(binary) do
    if byte_size(binary) > @max_bytes, do: invalid!(Format.past(:bytes))

    case value(binary, 0, @max_values - 1) do
      {term, "", _left} -> {:ok, term}
      {_term, rest, _left} -> invalid!("#{byte_size(rest)} bytes follow its end")
    end
  catch
    {:invalid, why} -> Result.error(:invalid_message, "cannot read the message: #{why}")
  end

  # Gives the value, the bytes after it, and how many more values the message may have.
  defp value(<<0::1, n::7, rest::binary>>, _, left), do: {n, rest, left}
  defp value(<<0b111::3, n::5, rest::binary>>, _, left), do: {n - 32, rest, left}

  defp value(<<0b101::3, n::5, s::binary-size(n), rest::binary>>, _, left),
    do: text(s, rest, left)

  defp value(<<0x8::4, n::4, rest::binary>>, depth, left), do: map(n, rest, depth, left)
  defp value(<<0x9::4, n::4, rest::binary>>, depth, left), do: list(n, rest, depth, left)
  defp value(<<0xC0, rest::binary>>, _, left), do: {nil, rest, left}
  defp value(<<0xC2, rest::binary>>, _, left), do: {false, rest, left}
  defp value(<<0xC3, rest::binary>>, _, left), do: {true, rest, left}

  for {marker, bits, exponent} <- [{0xCA, 32, 8}, {0xCB, 64, 11}] do
    defp value(<<unquote(marker), x::float-size(unquote(bits)), rest::binary>>, _, left),
      do: {x, rest, left}

    defp value(
           <<unquote(marker), sign::1, _::size(unquote(exponent)),
             fraction::size(unquote(bits - exponent - 1)), rest::binary>>,
           _,
           left
         ),
         do: {not_finite(sign, fraction), rest, left}
  end

  for {bits, step} <- Enum.with_index([8, 16, 32, 64]) do
    defp value(<<unquote(0xCC + step), n::size(unquote(bits)), rest::binary>>, _, left),
      do: {n, rest, left}

    defp value(<<unquote(0xD0 + step), n::signed-size(unquote(bits)), rest::binary>>, _, left),
      do: {n, rest, left}
  end

  for {bits, step} <- Enum.with_index([8, 16, 32]) do
    defp value(
           <<unquote(0xC4 + step), n::size(unquote(bits)), s::binary-size(n), rest::binary>>,
           _,
           left
         ),
         do: {own(s), rest, left}

    defp value(
           <<unquote(0xD9 + step), n::size(unquote(bits)), s::binary-size(n), rest::binary>>,
           _,
           left
         ),
         do: text(s, rest, left)

    defp value(
           <<unquote(0xC7 + step), n::size(unquote(bits)), type, s::binary-size(n),
             rest::binary>>,
           depth,
           left
         ),
         do: extension(type, s, rest, depth, left)
  end

  for {size, step} <- Enum.with_index([1, 2, 4, 8, 16]) do
    defp value(
           <<unquote(0xD4 + step), type, s::binary-size(unquote(size)), rest::binary>>,
           depth,
           left
         ),
         do: extension(type, s, rest, depth, left)
  end

  defp value(<<0xDC, n::16, rest::binary>>, depth, left), do: list(n, rest, depth, left)
  defp value(<<0xDD, n::32, rest::binary>>, depth, left), do: list(n, rest, depth, left)
  defp value(<<0xDE, n::16, rest::binary>>, depth, left), do: map(n, rest, depth, left)
  defp value(<<0xDF, n::32, rest::binary>>, depth, left), do: map(n, rest, depth, left)
  defp value(<<0xC1, _::binary>>, _, _), do: invalid!("it is not MessagePack")
  defp value(_, _, _), do: cut_short!()

  defp not_finite(0, 0), do: :infinity
  defp not_finite(1, 0), do: :neg_infinity
  defp not_finite(_sign, _fraction), do: :nan

  defp text(text, rest, left),
    do:
      if(Format.utf8?(text), do: {own(text), rest, left}, else: invalid!("a string is not UTF-8"))

  # A part of a binary keeps all of it alive, so a small part of a large message is copied. The VM can
  # pause in this copy, unlike in that of `:binary.copy/1`.
  defp own(part) do
    whole = :binary.referenced_byte_size(part)

    if whole > @most_kept and byte_size(part) < whole / 2,
      do: IO.iodata_to_binary([part, ""]),
      else: part
  end

  defp extension(@handle, token, rest, _depth, left),
    do: {%Handle{type: nil, shape: nil, access: nil, token: token}, rest, left}

  defp extension(@tuple, payload, rest, depth, left) do
    {size, items} =
      case payload do
        <<0x9::4, size::4, items::binary>> -> {size, items}
        <<0xDC, size::16, items::binary>> -> {size, items}
        <<0xDD, size::32, items::binary>> -> {size, items}
        _other -> invalid!("a tuple does not hold one array")
      end

    if size > @max_tuple, do: invalid!(Format.past(:tuple))

    case list(size, items, depth, left) do
      {list, "", left} -> {List.to_tuple(list), rest, left}
      _more -> invalid!("a tuple does not hold one array")
    end
  end

  defp extension(type, _, _, _, _), do: invalid!("it has the unknown extension type #{type}")

  defp list(size, rest, depth, left),
    do: items(size, rest, depth + 1, enter(size, rest, depth, left), [])

  defp items(0, rest, _depth, left, done), do: {:lists.reverse(done), rest, left}

  defp items(size, rest, depth, left, done) do
    {item, rest, left} = value(rest, depth, left)
    items(size - 1, rest, depth, left, [item | done])
  end

  defp map(size, rest, depth, left),
    do: pairs(size, rest, depth + 1, enter(2 * size, rest, depth, left), %{})

  defp pairs(0, rest, _depth, left, map), do: {map, rest, left}

  defp pairs(size, rest, depth, left, map) do
    {key, rest, left} = value(rest, depth, left)
    if not key?(key), do: invalid!("a key is or holds a list, a map or a mat")
    if is_map_key(map, key), do: invalid!("a map has the same key twice")
    {value, rest, left} = value(rest, depth, left)
    pairs(size - 1, rest, depth, left, Map.put(map, key, value))
  end

  defp key?(key) when is_tuple(key), do: Enum.all?(Tuple.to_list(key), &key?/1)
  defp key?(key), do: not is_list(key) and not is_map(key)

  defp enter(_values, _rest, @max_depth, _left), do: invalid!(Format.past(:depth))
  defp enter(values, rest, _depth, _left) when values > byte_size(rest), do: cut_short!()
  defp enter(values, _rest, _depth, left) when values > left, do: invalid!(Format.past(:values))
  defp enter(values, _rest, _depth, left), do: left - values

  @spec cut_short!() :: no_return()
  defp cut_short!, do: invalid!("it ends in the middle of a value")

  @spec invalid!(String.t()) :: no_return()
  defp invalid!(why), do: throw({:invalid, why})
end
