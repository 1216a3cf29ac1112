defmodule GpuMat.Channel.Inlet do
  @moduledoc false
  # The process that receives a subscription's frames on the subscriber's node. It takes batches
  # from the courier and passes the frames to the subscriber one by one. When the channel ends, it
  # exits with the same reason, so the subscriber's `:DOWN` message follows the last frame.

  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  @prune_at {__MODULE__, :prune_at}

  @doc """
  Starts and monitors an inlet for the caller. The monitor's reference identifies the subscription,
  and tags its frames. `name` is the name by which the caller found the channel.
  """
  @spec start(pid(), GenServer.server()) :: {pid(), reference()}
  def start(channel, name) do
    subscriber = self()
    {inlet, ref} = spawn_monitor(fn -> init(subscriber, channel) end)
    send(inlet, {:ref, ref})
    remember(ref, {inlet, channel, name})
    {inlet, ref}
  end

  @doc """
  The inlets that the caller has started. With these it can unsubscribe without an answer from the
  channel.
  """
  @spec started() :: %{reference() => {inlet :: pid(), channel :: pid(), GenServer.server()}}
  def started, do: Process.get(__MODULE__, %{})

  # Inlets that have exited are forgotten whenever the map has doubled in size.
  defp remember(ref, inlet) do
    own = started()

    own =
      if map_size(own) >= Process.get(@prune_at, 16) do
        live = Map.filter(own, fn {_, {pid, _, _}} -> Process.alive?(pid) end)
        tap(live, &Process.put(@prune_at, max(2 * map_size(&1), 16)))
      else
        own
      end

    Process.put(__MODULE__, Map.put(own, ref, inlet))
  end

  @doc """
  Waits until the inlet has passed on its frames and exited. One that a full link has suspended is
  killed at the deadline.
  """
  @spec stop(pid(), reference(), Deadline.t()) :: :ok
  def stop(inlet, subscription, deadline) do
    Process.put(__MODULE__, Map.delete(started(), subscription))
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
      {:ref, ref} -> loop(subscriber, ref)
      {:DOWN, _, _, ^subscriber, _} -> :ok
    end
  end

  defp loop(subscriber, ref) do
    receive do
      {:frames, courier, deliveries} ->
        Distribution.post(courier, :ack)
        Enum.each(deliveries, &send(subscriber, {:gpu_mat_frame, ref, &1}))
        loop(subscriber, ref)

      :stop ->
        :ok

      {:DOWN, _, _, _, reason} ->
        exit(reason)
    end
  end
end
