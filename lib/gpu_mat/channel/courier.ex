defmodule GpuMat.Channel.Courier do
  @moduledoc false
  # Shares frames with one subscriber and sends them to its `GpuMat.Channel.Inlet`. A process for
  # each subscriber lets that run in parallel, and keeps a congested link from suspending the channel.
  # For the same reason it is the courier that monitors the inlet.
  #
  # A message between nodes costs more than a handle. So one message is under way at a time, and
  # the frames that come meanwhile go together in the next. A frame waits only if it follows
  # another within a round trip.
  #
  # Subscribers on other nodes may run other versions: keep the message working.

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
      # Ends its frames if the subscriber is lost and the channel is not there to see it.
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

  @doc "Has it revoke the frames that were not opened, call `done`, and exit."
  @spec cancel(pid(), (-> term())) :: term()
  def cancel(courier, done), do: send(courier, {:cancel, done})

  @doc """
  Waits until each has sent all that it was given and exited. Kills the rest once none has for
  `patience`. For a caller that traps exits and is ending: its other messages are dropped.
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
        # A share that fails drops its receipt, which would free the slot before the next try.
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

  # Returns the slot of this frame, and of those that wait behind it.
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
