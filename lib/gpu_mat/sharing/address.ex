defmodule GpuMat.Sharing.Address do
  @moduledoc false
  # Finds the process behind any name that `GenServer` accepts, within a deadline.

  alias GpuMat.Args.Options
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.Distribution

  @doc "The deadline that the option `:timeout` sets for a call to another process."
  @spec deadline!(keyword()) :: Deadline.t()
  def deadline!(opts),
    do: opts |> Options.get!(:timeout, Deadline.default_timeout(), :timeout) |> Deadline.new()

  @doc """
  The error reason for a node that does not answer a lookup: `:timeout` if the caller gave a
  `:timeout`, and otherwise `:unreachable`.
  """
  @spec silence(keyword()) :: :timeout | :unreachable
  def silence(opts), do: if(Keyword.has_key?(opts, :timeout), do: :timeout, else: :unreachable)

  @doc """
  The pid of a name. If the name's node does not answer in time, the error's reason is `silence`.
  """
  @spec whereis(term(), Deadline.t(), atom()) :: Result.t(pid())
  def whereis(pid, _deadline, _silence) when is_pid(pid), do: {:ok, pid}

  def whereis(dest, deadline, silence) do
    case lookup(dest, deadline) do
      pid when is_pid(pid) -> {:ok, pid}
      :timeout -> Result.error(silence, "the node of #{inspect(dest)} did not answer in time")
      _ -> Result.error(:unreachable, "no process can be reached as #{inspect(dest)}")
    end
  end

  defp lookup({:global, _name} = dest, _deadline), do: GenServer.whereis(dest)

  defp lookup({:via, module, _name} = dest, _deadline) when is_atom(module),
    do: GenServer.whereis(dest)

  defp lookup(name, _deadline) when is_atom(name), do: Process.whereis(name)

  defp lookup({name, node}, _deadline) when is_atom(name) and node == node(),
    do: Process.whereis(name)

  defp lookup({name, node}, deadline) when is_atom(name) and is_atom(node) do
    with {:ok, found} <-
           Distribution.rpc(node, {:erlang, :whereis, [name]}, Deadline.at_least(deadline)),
         do: found
  end

  defp lookup(other, _deadline), do: Options.malformed!("a pid or a name as for GenServer", other)
end
