defmodule GpuMat.Channel.Client do
  @moduledoc false
  # Finds and calls a channel's process, for publishers and subscribers.

  alias GpuMat.Native
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Address, Distribution}

  @doc "The pid of a channel that must be running on this node."
  @spec find_local(GenServer.server(), Deadline.t()) :: Call.result(pid())
  def find_local(channel, deadline) do
    with {:ok, pid} <- Address.whereis(channel, deadline, :unreachable) do
      cond do
        node(pid) != node() ->
          Call.error(
            :wrong_node,
            "frames are loaned and published on the channel's own node, #{node(pid)}"
          )

        # Not Process.alive?/1, which would wait for the channel to work through its mailbox.
        Native.alive?(pid) ->
          {:ok, pid}

        true ->
          not_running(channel)
      end
    end
  end

  defp not_running(channel),
    do: Call.error(:unreachable, "the channel #{inspect(channel)} is not running")

  @doc "Returns the channel's reply, or an error if it is not running or does not answer in time."
  @spec call(pid(), term(), Deadline.t()) :: term()
  def call(pid, request, deadline) do
    case Distribution.call(pid, request, Deadline.at_least(deadline)) do
      {:ok, reply} -> reply
      :unreachable -> not_running(pid)
      :timeout -> Call.error(:timeout, "the channel on #{node(pid)} did not answer in time")
    end
  end
end
