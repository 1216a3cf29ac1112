defmodule GpuMat.Sharing.CopySender do
  @moduledoc false
  # The owner's side of a copy over distribution: opens the handle provisionally, and sends its
  # bytes in chunks. `GpuMat.Transfer` describes the messages.

  alias GpuMat.Native
  alias GpuMat.Diagnostics.Report
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Chunks, InPlace, Offer}

  @retry_patience 1_000

  @spec serve(binary(), pid()) :: term()
  def serve(token, receiver) do
    Process.monitor(receiver)

    with {:ok, offer} <- Offer.read_token(token),
         {:ok, mat} <- open(offer, Deadline.new(@retry_patience)),
         :ok <- send_and_release(mat, offer.bytes, receiver) do
      :ok
    else
      {:error, error} -> send(receiver, {:error, error.reason, error.message})
    end
  end

  # The receiver may be retrying a failed copy whose sender has not yet given the open back. So
  # `:expired` is not final while this node has opens under way.
  defp open(offer, deadline) do
    busy? = Report.stats().opening > 0

    with {:error, %{reason: :expired}} = error <-
           InPlace.open(offer, Deadline.default_timeout(), true) do
      if (busy? or Report.stats().opening > 0) and Deadline.left(deadline) > 0 do
        Process.sleep(5)
        open(offer, deadline)
      else
        error
      end
    end
  end

  defp send_and_release(mat, bytes, receiver) do
    {:ok, src} = Mat.to_native(mat)
    send_chunks(src, 0, bytes, Chunks.window(), receiver)
  after
    Buffer.release(mat)
  end

  defp send_chunks({ref, _}, first, bytes, _credit, receiver) when first >= bytes do
    send(receiver, :end)

    receive do
      :commit -> Result.done(Call.wrap(Native.confirm(ref)))
      {:DOWN, _, _, _, :noconnection} -> Result.done(Call.wrap(Native.confirm(ref)))
      {:DOWN, _, _, _, _} -> :ok
    end
  end

  defp send_chunks(src, first, bytes, credit, receiver) when credit <= 0 do
    receive do
      :ack -> send_chunks(src, first, bytes, credit + 1, receiver)
      {:ack, count} -> send_chunks(src, first, bytes, credit + count, receiver)
      {:DOWN, _, _, _, _} -> :ok
    end
  end

  defp send_chunks(src, first, bytes, credit, receiver) do
    with {:ok, binary} <- Call.run(&Native.download(&1, src, {first, Chunks.batch()}, nil)) do
      next = first + byte_size(binary)
      sent = binary |> Chunks.split(first) |> Enum.map(&send(receiver, &1)) |> length()
      :erlang.garbage_collect()
      send_chunks(src, next, bytes, credit - sent, receiver)
    end
  end
end
