defmodule GpuMat.Sharing.Chunks do
  @moduledoc false
  # The sizes in which a copy crosses distribution.
  #
  # A *chunk* is one message. The VM sends a message of over 64 KiB in fragments, and copies them
  # together again, so a chunk is just under that. A *batch* is the chunks that go to or from the
  # device at once. The VM maps new pages for a binary of over 512 KiB, so a batch is under that.

  @chunk 63 * 1024
  @batch 8 * @chunk
  # Other messages on the link wait behind at most so many chunks.
  @window 64
  @link_buffer 256 * 1024

  @spec batch() :: pos_integer()
  def batch, do: @batch

  @doc "The most chunks that may be unacknowledged when a batch is begun."
  @spec window() :: pos_integer()
  def window, do: @window

  @doc "The messages for a batch that starts at byte `first`."
  @spec split(binary(), non_neg_integer()) :: [{:chunk, non_neg_integer(), binary()}]
  def split(<<chunk::binary-size(@chunk), rest::binary>>, first) when rest != "",
    do: [{:chunk, first, chunk} | split(rest, first + @chunk)]

  def split(last, first), do: [{:chunk, first, last}]

  @doc "Joins a chunk with those after it that are in the mailbox, and gives their acknowledgement."
  @spec gather(non_neg_integer(), binary()) :: {binary(), :ack | {:ack, pos_integer()}}
  def gather(first, chunk) do
    case following(first + byte_size(chunk), first + @batch) do
      [] -> {chunk, :ack}
      more -> {IO.iodata_to_binary([chunk | more]), {:ack, 1 + length(more)}}
    end
  end

  defp following(next, limit) when next >= limit, do: []

  defp following(next, limit) do
    receive do
      {:chunk, ^next, chunk} -> [chunk | following(next + byte_size(chunk), limit)]
    after
      0 -> []
    end
  end

  @doc """
  Before a large copy from `node`, lets the VM read several chunks from that link at once. With its
  usual buffer of a few KiB, reading is the slowest step. The option lasts as long as the connection.
  """
  @spec prepare_link(node(), non_neg_integer()) :: :ok
  def prepare_link(_node, bytes) when bytes < @batch, do: :ok

  def prepare_link(node, _bytes) do
    with {:ok, [buffer: size]} when size < @link_buffer <- :net_kernel.getopts(node, [:buffer]),
         do: :net_kernel.setopts(node, buffer: @link_buffer)

    :ok
  end
end
