defmodule GpuMat.Runtime.Application do
  @moduledoc false
  # Starts the node's servers. Buffers, handles and leases live in the native library, so
  # stopping these frees nothing.
  use Application

  @impl true
  @spec start(Application.start_type(), term()) :: Supervisor.on_start()
  def start(_type, _args) do
    Supervisor.start_link(
      [GpuMat.Memory.Collector, GpuMat.Diagnostics.Events, GpuMat.Sharing.Watcher] ++
        GpuMat.Python.Directory.children(),
      strategy: :one_for_one,
      name: GpuMat.Supervisor
    )
  end
end
