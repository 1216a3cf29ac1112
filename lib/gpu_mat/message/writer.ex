defmodule GpuMat.Message.Writer do
  @moduledoc false
  # Writes a term as MessagePack, once `GpuMat.Message.Check` has passed it.

  alias GpuMat.Handle
  alias GpuMat.Message.{Check, Format}

  @handle Format.extension(:handle)
  @tuple Format.extension(:tuple)

  @doc "`handles` has a handle for each mat and tensor in the term."
  @spec write(term(), [Handle.t()]) :: binary()
  def write(term, handles) do
    {iodata, []} = value(term, handles)
    IO.iodata_to_binary([iodata])
  end

  defp value(%Handle{token: token}, handles) when is_binary(token),
    do: {extension(@handle, token), handles}

  defp value(%{__struct__: kind}, [handle | handles]) when kind in [GpuMat, Nx.Tensor],
    do: value(handle, handles)

  defp value({:bytes, bytes}, handles) when is_binary(bytes),
    do: {[sized(byte_size(bytes), 0xC4), bytes], handles}

  defp value(list, handles) when is_list(list),
    do: items(list, counted(length(list), 0x90, 0xDC), handles)

  defp value(tuple, handles) when is_tuple(tuple) do
    {array, handles} = value(Tuple.to_list(tuple), handles)
    {extension(@tuple, [array]), handles}
  end

  defp value(map, handles) when is_map(map) do
    map = Check.fields(map)
    pair = fn key, value, {done, handles} -> items([key, value], done, handles) end
    :maps.fold(pair, {counted(map_size(map), 0x80, 0xDE), handles}, map)
  end

  defp value(other, handles), do: {scalar(other), handles}

  defp items([], done, handles), do: {done, handles}

  defp items([item | rest], done, handles) do
    {iodata, handles} = value(item, handles)
    items(rest, [done, iodata], handles)
  end

  defp scalar(nil), do: 0xC0
  defp scalar(false), do: 0xC2
  defp scalar(true), do: 0xC3
  defp scalar(:nan), do: <<0xCB, 0x7FF8::16, 0::48>>
  defp scalar(:infinity), do: <<0xCB, 0x7FF0::16, 0::48>>
  defp scalar(:neg_infinity), do: <<0xCB, 0xFFF0::16, 0::48>>
  defp scalar(atom) when is_atom(atom), do: scalar(Atom.to_string(atom))
  defp scalar(float) when is_float(float), do: <<0xCB, float::float>>
  defp scalar(text) when byte_size(text) < 32, do: [0xA0 + byte_size(text), text]
  defp scalar(text) when is_binary(text), do: [sized(byte_size(text), 0xD9), text]
  defp scalar(n) when n in 0..0x7F, do: n
  defp scalar(n) when n in 0x80..0xFFFF_FFFF, do: sized(n, 0xCC)
  defp scalar(n) when n > 0, do: <<0xCF, n::64>>
  defp scalar(n) when n >= -0x20, do: 0x100 + n
  defp scalar(n) when n >= -0x80, do: <<0xD0, n::8>>
  defp scalar(n) when n >= -0x8000, do: <<0xD1, n::16>>
  defp scalar(n) when n >= -0x8000_0000, do: <<0xD2, n::32>>
  defp scalar(n), do: <<0xD3, n::64>>

  defp extension(type, payload), do: [sized(IO.iodata_length(payload), 0xC7), type | payload]

  # The markers for 8, 16 and 32 bits follow one another.
  defp sized(n, marker) when n <= 0xFF, do: <<marker, n>>
  defp sized(n, marker) when n <= 0xFFFF, do: <<marker + 1, n::16>>
  defp sized(n, marker), do: <<marker + 2, n::32>>

  defp counted(n, short, _marker) when n < 16, do: short + n
  defp counted(n, _short, marker) when n <= 0xFFFF, do: <<marker, n::16>>
  defp counted(n, _short, marker), do: <<marker + 1, n::32>>
end
