defmodule GpuMat.Channel.Client do
  @moduledoc false
  # Finds and calls a channel's process, for publishers and subscribers.

  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Address, Distribution}

  @doc "The pid of a channel that must be on this node."
  @spec find_local(GenServer.server(), timeout()) :: Result.t(pid())
  def find_local(channel, timeout) do
    case find(channel, timeout) do
      {:ok, pid} when node(pid) != node() ->
        Result.error(
          :wrong_node,
          "frames are loaned and published on the channel's own node, #{node(pid)}"
        )

      found ->
        found
    end
  end

  defp find(pid, _timeout) when is_pid(pid), do: {:ok, pid}
  defp find(name, timeout), do: Address.whereis(name, Deadline.new(timeout), :unreachable)

  @spec not_running(GenServer.server()) :: {:error, GpuMat.Error.t()}
  def not_running(channel),
    do: Result.error(:unreachable, "the channel #{inspect(channel)} is not running")

  @doc "Returns the channel's reply, or an error if it is not running or does not answer in time."
  @spec call(pid(), term(), Deadline.t()) :: term()
  def call(pid, request, deadline) do
    case Distribution.call(pid, request, Deadline.at_least(deadline)) do
      {:ok, reply} -> reply
      :unreachable -> not_running(pid)
      :timeout -> Result.error(:timeout, "the channel on #{node(pid)} did not answer in time")
    end
  end
end
