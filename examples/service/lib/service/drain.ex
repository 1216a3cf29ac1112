defmodule Service.Drain do
  @moduledoc """
  Delays a stop, so that a load balancer sees the readiness check fail before the port closes.
  Requests are served meanwhile.
  """
  use GenServer

  @spec child_spec(non_neg_integer()) :: Supervisor.child_spec()
  def child_spec(ms) do
    start = {GenServer, :start_link, [__MODULE__, ms, [name: __MODULE__]]}
    %{id: __MODULE__, start: start, shutdown: ms + 1_000}
  end

  @doc "Whether the service is stopping. This process gives up its name to say so."
  @spec draining?() :: boolean()
  def draining?, do: Process.whereis(__MODULE__) == nil

  @impl true
  @spec init(non_neg_integer()) :: {:ok, non_neg_integer()}
  def init(ms) do
    Process.flag(:trap_exit, true)
    {:ok, ms}
  end

  @impl true
  @spec terminate(term(), non_neg_integer()) :: :ok
  def terminate(_reason, ms) do
    Process.unregister(__MODULE__)
    Process.sleep(ms)
  end
end
