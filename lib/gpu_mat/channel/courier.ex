defmodule GpuMat.Channel.Courier do
  @moduledoc false
  # The process that issues a handle for each of one subscriber's frames, and sends them to that
  # subscriber's `GpuMat.Channel.Inlet`. With one courier for each subscriber, that work runs in
  # parallel, and a full link suspends only the courier and not the channel. For the same reason it
  # is the courier that monitors the inlet.
  #
  # A message between nodes costs more than issuing a handle, so frames are batched. One message is
  # under way at a time, and the frames that come before its `:ack` go together in the next. A frame
  # thus waits only if it follows another within a round trip.
  #
  # Protocol: `{:frames, courier, deliveries}` and its `:ack` pass between nodes that may run
  # different versions, and must keep working.

  import GpuMat.Native.Terms, only: [terms: 1]
  alias GpuMat.Native
  alias GpuMat.Channel.Ring
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.{Config, Deadline}
  alias GpuMat.Sharing.Watcher

  @pause_at_limit 10

  @doc "The caller is sent `{:lost, id}` when the inlet has ended, and answers with `cancel/2`."
  @spec start_link(Ring.id(), pid(), pid()) :: pid()
  def start_link(id, subscriber, inlet) do
    lost = {self(), {:lost, id}}

    spawn_link(fn ->
      tag = 2 ** 62 + System.unique_integer([:positive])
      # The watch revokes the subscriber's unopened frames if it is lost after the channel has
      # ended.
      watch = Watcher.watch({subscriber, :down})
      Process.monitor(inlet)
      loop(%{inlet: inlet, lost: lost, tag: tag, watch: watch, place: Config.place()}, :idle)
    end)
  end

  @typedoc "The view that was published, and the rest of its delivery."
  @type frame ::
          {Native.mat(), seq :: pos_integer(), skipped :: non_neg_integer(), meta :: term()}

  @spec deliver(pid(), frame(), Native.receipt()) :: term()
  def deliver(courier, frame, receipt), do: send(courier, {:deliver, frame, receipt})

  @doc "Tells the courier to revoke the frames that were not opened, call `done`, and exit."
  @spec cancel(pid(), (-> term())) :: term()
  def cancel(courier, done), do: send(courier, {:cancel, done})

  @doc """
  Waits until each courier has sent its remaining frames and exited. If `patience` ms pass without
  an exit, it kills the rest. The caller must trap exits and be about to end, since this drops its
  other messages.
  """
  @spec finish([pid()], timeout()) :: :ok
  def finish(couriers, patience) do
    Enum.each(couriers, &send(&1, :finish))

    couriers
    |> Enum.filter(&Native.alive?/1)
    |> MapSet.new()
    |> await_exits(patience, Deadline.new(patience))
  end

  defp await_exits(couriers, patience, deadline) do
    if MapSet.size(couriers) == 0 do
      :ok
    else
      receive do
        {:EXIT, pid, _} ->
          await_exits(MapSet.delete(couriers, pid), patience, Deadline.new(patience))

        _other ->
          await_exits(couriers, patience, deadline)
      after
        Deadline.left(deadline) -> Enum.each(couriers, &Process.exit(&1, :kill))
      end
    end
  end

  # `batch` is `:idle`, or the frames that wait for the last message's acknowledgement.
  defp loop(state, batch) do
    receive do
      {:deliver, frame, receipt} ->
        # A share that fails drops its receipt, which would free the slot before the next try. So
        # keep a second reference to the receipt until the share has succeeded.
        Native.hold_receipt(receipt)
        share(state, batch, frame, receipt)

      :ack ->
        loop(state, flush(state, batch))

      {:DOWN, _, _, _, _} ->
        report_lost(state)
        loop(state, batch)

      {:cancel, done} ->
        revoke(state, done)

      :finish ->
        flush(state, batch)
    end
  end

  defp share(state, batch, {mat, seq, skipped, meta} = frame, receipt) do
    terms = terms(tags: [state.tag, elem(state.watch, 1)], receipt: receipt)

    case Call.run(&Native.share(&1, mat, terms, state.place)) do
      {:ok, token} ->
        Watcher.tagged(state.watch)
        Events.shared(mat, terms)
        delivery = {token, seq, skipped, meta}
        batch = if batch == :idle, do: flush(state, [delivery]), else: [delivery | batch]
        Native.drop_receipt(receipt)
        loop(state, batch)

      # The node has too many unopened handles. The frame waits until some have been opened.
      {:error, %{reason: :limit}} ->
        receive do
          :ack ->
            share(state, flush(state, batch), frame, receipt)

          {:DOWN, _, _, _, _} ->
            report_lost(state)
            share(state, batch, frame, receipt)

          {:cancel, done} ->
            give_up(receipt)
            revoke(state, done)
        after
          @pause_at_limit -> share(state, batch, frame, receipt)
        end

      {:error, error} ->
        raise error
    end
  end

  defp report_lost(%{lost: {channel, message}}), do: send(channel, message)

  # Drops the receipts of this frame and of those still in the mailbox, which frees their slots.
  defp give_up(receipt) do
    Native.drop_receipt(receipt)

    receive do
      {:deliver, _frame, next} ->
        Native.hold_receipt(next)
        give_up(next)
    after
      0 -> :ok
    end
  end

  defp revoke(state, done) do
    Call.run(&Native.revoke_tag(&1, state.tag))
    done.()
  end

  defp flush(_state, nothing) when nothing in [:idle, []], do: :idle

  defp flush(state, batch) do
    send(state.inlet, {:frames, self(), Enum.reverse(batch)})
    []
  end
end
