defmodule GpuMat.Channel.Inlet do
  @moduledoc false
  # The subscriber's end of a subscription. It takes batches from the courier, hands the frames on
  # one by one, and exits with the channel's reason after the last.

  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  @prune_at {__MODULE__, :prune_at}

  @doc """
  Starts one for the caller, which monitors it. Its messages carry that monitor's reference. `name`
  is how the caller has named the channel.
  """
  @spec start(pid(), GenServer.server()) :: {pid(), reference()}
  def start(channel, name) do
    subscriber = self()
    {inlet, ref} = spawn_monitor(fn -> init(subscriber, channel) end)
    send(inlet, {:ref, ref})
    remember(ref, {inlet, channel, name})
    {inlet, ref}
  end

  @doc "The caller's inlets, so that it can leave a channel that does not answer."
  @spec started() :: %{reference() => {inlet :: pid(), channel :: pid(), GenServer.server()}}
  def started, do: Process.get(__MODULE__, %{})

  # Those whose channel has ended are dropped whenever the number has doubled.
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

  @doc "Returns once it has handed on what it had and exited, or was killed on a full link."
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
