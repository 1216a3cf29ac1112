defmodule GpuMat.Sharing.Watcher.Relay do
  @moduledoc false
  # Sets monitors on one other node for `GpuMat.Sharing.Watcher`. If the link to that node is full,
  # this process is suspended and the watcher is not. Its mailbox has at most one request for each
  # watch.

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
