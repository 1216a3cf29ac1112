defmodule GpuMat.Channel.Courier do
  @moduledoc false
  # Shares frames with one subscriber and sends them to its `GpuMat.Channel.Inlet`. A process for
  # each subscriber lets that run in parallel, and keeps a congested link from suspending the channel.
  #
  # A message between nodes costs more than a handle. So one message is under way at a time, and
  # the frames that come meanwhile go together in the next. A frame waits only if it follows
  # another within a round trip.
  #
  # Subscribers on other nodes may run other versions: keep the message working.

  import GpuMat.Terms, only: [terms: 1]
  alias GpuMat.{Call, Config, Events, Native, Watcher}

  @pause_at_limit 10

  @spec start_link(pid(), pid(), tuple()) :: pid()
  def start_link(subscriber, inlet, slots) do
    spawn_link(fn ->
      tag = 2 ** 62 + System.unique_integer([:positive])
      # Ends its frames if the subscriber is lost and the channel is not there to see it.
      watch = Watcher.watch({subscriber, :down})
      loop(%{inlet: inlet, slots: slots, tag: tag, watch: watch, place: Config.place()}, :idle)
    end)
  end

  @spec deliver(pid(), GpuMat.Channel.Ring.frame(), non_neg_integer(), Native.receipt()) :: term()
  def deliver(courier, frame, skipped, receipt),
    do: send(courier, {:deliver, frame, skipped, receipt})

  @doc "Has it revoke the frames that were not opened, call `done`, and exit."
  @spec cancel(pid(), (-> term())) :: term()
  def cancel(courier, done), do: send(courier, {:cancel, done})

  @doc "Waits until it has sent all that it was given."
  @spec finish(pid(), timeout()) :: :ok
  def finish(courier, timeout) do
    ref = Process.monitor(courier)
    send(courier, :finish)

    receive(
      do: ({:DOWN, ^ref, _, _, _} -> :ok),
      after: (timeout -> Process.exit(courier, :kill))
    )

    :ok
  end

  # `batch` is `:idle`, or the frames that wait for the last message's acknowledgement.
  defp loop(state, batch) do
    receive do
      {:deliver, frame, skipped, receipt} -> share(state, batch, {frame, skipped, receipt})
      :ack -> loop(state, flush(state, batch))
      {:cancel, done} -> revoke(state, done)
      :finish -> flush(state, batch)
    end
  end

  defp share(state, batch, {{seq, slot, meta}, skipped, receipt} = job) do
    mat = elem(state.slots, slot)
    terms = terms(tags: [state.tag, elem(state.watch, 1)], receipt: receipt)

    case Call.run(&Native.share(&1, mat, terms, state.place)) do
      {:ok, token} ->
        Watcher.tagged(state.watch)
        Events.shared(mat, terms)
        delivery = {token, seq, skipped, meta}
        loop(state, if(batch == :idle, do: flush(state, [delivery]), else: [delivery | batch]))

      {:error, %{reason: :limit}} ->
        receive do
          :ack -> share(state, flush(state, batch), job)
          {:cancel, done} -> revoke(state, done)
        after
          @pause_at_limit -> share(state, batch, job)
        end

      {:error, error} ->
        raise error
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
