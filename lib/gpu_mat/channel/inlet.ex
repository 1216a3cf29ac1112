defmodule GpuMat.Channel.Inlet do
  @moduledoc false
  # The process that serves one subscription on the subscriber's node. When the channel ends, it waits
  # for the last frame and exits with the same reason, which gives the subscriber its `:DOWN` message.
  #
  # On one machine the NIF puts frames straight into the subscriber's mailbox. Otherwise they come in
  # batches from the courier, and the inlet passes them on one by one.

  alias GpuMat.Native
  alias GpuMat.Channel.Subscription
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  @prune_at {__MODULE__, :prune_at}
  # How long the channel's exit may take to arrive once its hub has ended.
  @exit_patience 5_000

  @doc """
  Starts and monitors an inlet for the caller. The monitor's reference identifies the subscription,
  and tags its frames. `name` is the name by which the caller found the channel.
  """
  @spec start(pid(), GenServer.server(), keyword()) :: Subscription.t()
  def start(channel, name, open) do
    subscriber = self()
    {inlet, ref} = spawn_monitor(fn -> init(subscriber, channel) end)

    subscription = %Subscription{
      ref: ref,
      channel: channel,
      inlet: inlet,
      open: open,
      mailbox: Native.mailbox_new(subscriber, ref, inlet)
    }

    remember(ref, {subscription, name})
    subscription
  end

  @doc "Tells an inlet that the channel has accepted the subscription, and how its frames come."
  @spec run(Subscription.t(), :direct | :relayed) :: term()
  def run(subscription, way), do: send(subscription.inlet, {:run, subscription, way})

  @doc """
  The subscriptions that the caller has started. With these it can unsubscribe without an answer from
  the channel.
  """
  @spec started() :: %{reference() => {Subscription.t(), GenServer.server()}}
  def started, do: Process.get(__MODULE__, %{})

  # Inlets that have exited are forgotten whenever the map has doubled in size.
  defp remember(ref, entry) do
    own = started()

    own =
      if map_size(own) >= Process.get(@prune_at, 16) do
        live = Map.filter(own, fn {_, {it, _name}} -> Process.alive?(it.inlet) end)
        tap(live, &Process.put(@prune_at, max(2 * map_size(&1), 16)))
      else
        own
      end

    Process.put(__MODULE__, Map.put(own, ref, entry))
  end

  @doc """
  Waits until the inlet has passed on its frames and exited. One that a full link has suspended is
  killed at the deadline.
  """
  @spec stop(Subscription.t(), Deadline.t()) :: :ok
  def stop(%{inlet: inlet} = subscription, deadline) do
    Process.put(__MODULE__, Map.delete(started(), subscription.ref))
    close_mailbox(subscription)
    ref = Process.monitor(inlet)
    send(inlet, :stop)

    receive do
      {:DOWN, ^ref, _, _, _} -> :ok
    after
      Deadline.left(deadline) ->
        Process.exit(inlet, :kill)
        receive(do: ({:DOWN, ^ref, _, _, _} -> :ok))
    end
  end

  defp init(subscriber, channel) do
    Enum.each([subscriber, channel], &Process.monitor/1)

    receive do
      {:run, subscription, :direct} ->
        reason = await_end(subscriber)
        close_mailbox(subscription)
        exit(reason)

      {:run, subscription, :relayed} ->
        relay(subscription.ref, subscriber)

      {:DOWN, _, _, ^subscriber, _} ->
        :ok

      :stop ->
        :ok
    end
  end

  # The hub's `:ended` follows its last frame, and may come before or after the channel's exit.
  defp await_end(subscriber) do
    receive do
      :ended -> await_exit()
      {:DOWN, _, _, pid, reason} when pid == subscriber or reason == :noconnection -> reason
      {:DOWN, _, _, _channel, reason} -> await_last_frame(reason)
      :stop -> :normal
    end
  end

  defp await_exit do
    receive do
      {:DOWN, _, _, _, reason} -> reason
      :stop -> :normal
    after
      @exit_patience -> :noconnection
    end
  end

  defp await_last_frame(reason) do
    receive do
      message when message in [:ended, :stop] -> reason
      {:DOWN, _, _, _subscriber, _} -> reason
    end
  end

  defp close_mailbox(%{mailbox: mailbox}), do: Call.run(&Native.mailbox_close(&1, mailbox))

  defp relay(ref, subscriber) do
    receive do
      {:frames, courier, deliveries} ->
        Distribution.post(courier, :ack)

        for {token, seq, skipped, meta} <- deliveries,
            do: send(subscriber, {:gpu_mat_frame, ref, {token, seq, skipped, {:term, meta}}})

        relay(ref, subscriber)

      :stop ->
        :ok

      {:DOWN, _, _, _, reason} ->
        exit(reason)
    end
  end
end
