defmodule GpuMat.Channel.Meta do
  @moduledoc false
  # A frame's `meta` travels in the form that each subscriber reads: as the term itself on the
  # channel's node, in the external term format to other nodes, and as a message to and from Python.
  #
  # A value that a subscriber's language cannot have arrives as the error that says so. Raising would
  # let one subscriber crash the publisher, or end a loop that never looks at `meta`.

  alias GpuMat.Message.{Codec, Writer}

  @type t :: {:term, term()} | {:external, binary()} | {:message, binary()}

  # MessagePack never uses this marker. The text after it says why there is no message.
  @no_message 0xC1

  @doc "The term, with its external form and its message where those are wanted."
  @spec encode(term(), {boolean(), boolean()}) :: {term(), binary() | nil, binary() | nil}
  def encode(meta, {external?, message?}),
    do: {meta, if(external?, do: :erlang.term_to_binary(meta)), if(message?, do: message(meta))}

  defp message(meta) do
    case Writer.draft!(meta) do
      {:ok, message} -> IO.iodata_to_binary(message)
      _ -> <<@no_message, "a frame's meta cannot carry a mat or a tensor: send it as a list">>
    end
  rescue
    error in ArgumentError -> <<@no_message, error.message::binary>>
  end

  @spec decode(t()) :: term()
  def decode({:term, meta}), do: meta
  def decode({:external, bytes}), do: :erlang.binary_to_term(bytes)
  def decode({:message, bytes}), do: bytes |> Codec.decode([]) |> elem(1)
end
