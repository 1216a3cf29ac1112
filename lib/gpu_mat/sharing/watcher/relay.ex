defmodule GpuMat.Sharing.Watcher.Relay do
  @moduledoc false
  # Sets `GpuMat.Sharing.Watcher`'s monitors on one other node, and is suspended in its place when that
  # link is full. Its mailbox has at most one request for each watch.

  @spec start_link() :: pid()
  def start_link do
    watcher = self()
    spawn_link(fn -> loop(watcher) end)
  end

  @doc "The caller is sent `{:monitoring, id}`, and later a `:DOWN` message whose reference is `id`."
  @spec monitor(pid(), pid()) :: reference()
  def monitor(relay, pid), do: tap(make_ref(), &send(relay, {:monitor, &1, pid}))

  @spec stop(pid()) :: term()
  def stop(relay), do: send(relay, :stop)

  defp loop(watcher) do
    receive do
      {:monitor, id, pid} ->
        :erlang.monitor(:process, pid, tag: {:down, id})
        send(watcher, {:monitoring, id})
        loop(watcher)

      {{:down, id}, _ref, :process, pid, reason} ->
        send(watcher, {:DOWN, id, :process, pid, reason})
        loop(watcher)

      :stop ->
        :ok
    end
  end
end
