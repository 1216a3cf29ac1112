defmodule GpuMat.Message.Format do
  @moduledoc false
  # The numbers that docs/protocol.md gives for messages. Python's are in message/format.rs.

  @piece 32_768

  @spec extension(:handle | :tuple) :: byte()
  def extension(:handle), do: 1
  def extension(:tuple), do: 2

  # The VM cannot pause while it builds a tuple, so tuples have a limit of their own.
  @spec limit(:bytes | :values | :depth | :tuple) :: pos_integer()
  def limit(:bytes), do: 1024 * 1024 * 1024
  def limit(:values), do: 10_000_000
  def limit(:depth), do: 100
  def limit(:tuple), do: 65_535

  @doc "What an error says about a message that is past a limit."
  @spec past(:bytes | :values | :depth | :tuple) :: String.t()
  def past(:bytes), do: "a message has at most #{limit(:bytes)} bytes: put bulk data in a mat"
  def past(:values), do: "a message has at most #{limit(:values)} values: put bulk data in a mat"
  def past(:depth), do: "a message has at most #{limit(:depth)} levels of nesting"
  def past(:tuple), do: "a tuple in a message has at most #{limit(:tuple)} items: use a list"

  @doc "Faster than `String.valid?/1`. The VM cannot pause in the check, so a long text goes in pieces."
  @spec utf8?(binary()) :: boolean()
  def utf8?(<<piece::binary-size(@piece), _::binary>> = text) do
    :erlang.bump_reductions(@piece)

    case :unicode.characters_to_binary(piece) do
      <<_::binary>> -> utf8_from?(text, @piece)
      {:incomplete, _, begun} -> utf8_from?(text, @piece - byte_size(begun))
      {:error, _, _} -> false
    end
  end

  def utf8?(text), do: is_binary(:unicode.characters_to_binary(text))

  defp utf8_from?(text, start), do: utf8?(binary_part(text, start, byte_size(text) - start))
end
