defmodule GpuMat.Channel.Courier do
  @moduledoc false
  # The process that serves one subscription on the channel's node. It monitors the subscriber's
  # `GpuMat.Channel.Inlet`, so that a full link suspends only the courier and not the channel.
  #
  # It also relays the frames of a subscriber that cannot attach to the hub, such as one on another
  # machine. Messages between nodes are dear, so frames are batched. One message is under way at a
  # time, and the frames that come before its `:ack` go together in the next. A frame thus waits
  # only if it follows another within a round trip.
  #
  # Protocol: `{:frames, courier, deliveries}` and its `:ack` pass between nodes that may run
  # different versions, and must keep working.

  alias GpuMat.Native
  alias GpuMat.Channel.Meta
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{InPlace, Watcher}

  @doc """
  Gives the courier and, if it relays, the mailbox for the hub to send to. The caller is sent
  `{:lost, ref}` when the inlet has ended, and answers with `cancel/2`.
  """
  @spec start_link(reference(), Watcher.entry(), {pid(), reference()}, boolean()) ::
          {pid(), reference() | nil}
  def start_link(hub, watch, {inlet, ref}, relays?) do
    state = %{channel: self(), hub: hub, watch: watch, inlet: inlet, ref: ref, mailbox: nil}

    courier =
      spawn_link(fn ->
        Process.flag(:trap_exit, true)
        Process.monitor(inlet)
        loop(state, :idle)
      end)

    mailbox = if relays?, do: Native.mailbox_new(courier, nil, courier)
    send(courier, {:keep, mailbox})
    {courier, mailbox}
  end

  @doc "Tells the courier to call `done` and exit. The hub must have revoked its unopened frames."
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
      {:gpu_mat_frame, _, {token, seq, skipped, meta}} ->
        delivery = {token, seq, skipped, Meta.decode(meta)}
        loop(state, if(batch == :idle, do: flush(state, [delivery]), else: [delivery | batch]))

      :ack ->
        loop(state, flush(state, batch))

      {:keep, mailbox} ->
        loop(%{state | mailbox: mailbox}, batch)

      {:DOWN, _, _, _, _} ->
        send(state.channel, {:lost, state.ref})
        loop(state, batch)

      {:cancel, done} ->
        done.()

      :finish ->
        flush(state, batch)

      {:EXIT, _channel, _reason} ->
        # A channel that was killed may not have ended its hub yet.
        Call.run(&Native.channel_close(&1, state.hub, true))
        Watcher.tagged(state.watch)
        revoke(if(batch == :idle, do: [], else: batch))
    end
  end

  # Frames that would arrive after the news of the channel's end are of no use.
  defp revoke(unsent) do
    receive do
      {:gpu_mat_frame, _, delivery} -> revoke([delivery | unsent])
    after
      0 -> for {token, _, _, _} <- unsent, do: InPlace.revoke(token)
    end
  end

  defp flush(_state, nothing) when nothing in [:idle, []], do: :idle

  defp flush(state, batch) do
    send(state.inlet, {:frames, self(), Enum.reverse(batch)})
    []
  end
end
