defmodule GpuMat.Channel.Client do
  @moduledoc false
  # Finds and calls a channel's process, for publishers and subscribers.

  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Address, Distribution}

  @doc "The pid of a channel that must be on this node."
  @spec find_local(GenServer.server(), timeout()) :: Call.result(pid())
  def find_local(channel, timeout) do
    case find(channel, timeout) do
      {:ok, pid} when node(pid) != node() ->
        Call.error(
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
    do: Call.error(:unreachable, "the channel #{inspect(channel)} is not running")

  @doc """
  Whether a channel answers `:address`, `:join` and `:explain`. One of the first release would crash
  on them.
  """
  @spec native?(pid(), Deadline.t()) :: Call.result(boolean())
  def native?(pid, _deadline) when node(pid) == node(), do: {:ok, true}

  def native?(pid, deadline) do
    question = {:erlang, :function_exported, [:"Elixir.GpuMat.Channel", :address, 2]}

    with failure when is_atom(failure) <-
           Distribution.rpc(node(pid), question, Deadline.at_least(deadline)),
         do: failed(failure, pid)
  end

  @doc "Returns the channel's reply, or an error if it is not running or does not answer in time."
  @spec call(pid(), term(), Deadline.t()) :: term()
  def call(pid, request, deadline) do
    case Distribution.call(pid, request, Deadline.at_least(deadline)) do
      {:ok, reply} -> reply
      failure -> failed(failure, pid)
    end
  end

  defp failed(:unreachable, pid), do: not_running(pid)

  defp failed(:timeout, pid),
    do: Call.error(:timeout, "the channel on #{node(pid)} did not answer in time")
end
