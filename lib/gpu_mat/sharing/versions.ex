defmodule GpuMat.Sharing.Versions do
  @moduledoc false
  # Keeps `GpuMat.Cluster.send/3` from sending a node what its GpuMat is too old to receive.
  #
  # A node is asked once in each of its lives. The answer is a small integer in `:persistent_term`,
  # which can be replaced without a garbage collection of the node.

  alias GpuMat.Args.Type
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  @first_types Enum.filter(Type.all(), &Type.released?/1)

  @doc "Checks that the process can receive `term`, which is a mat or holds mats."
  @spec check(pid(), term(), Deadline.t()) :: :ok | :timeout | Call.result(none())
  def check(pid, _term, _deadline) when node(pid) == node(), do: :ok

  def check(_pid, %{__struct__: :"Elixir.GpuMat", type: type}, _deadline)
      when type in @first_types,
      do: :ok

  def check(pid, term, deadline) do
    with {:ok, true} <- first_version?(pid, deadline) do
      what = if is_struct(term, :"Elixir.GpuMat"), do: "this type", else: "several mats at once"

      Call.error(
        :unsupported,
        "#{node(pid)} runs a GpuMat that cannot receive #{what}: upgrade it there, or send " <>
          "single mats of the types that it has"
      )
    else
      {:ok, false} -> :ok
      :timeout -> :timeout
      # The message will be dropped, and its handles revoked, as for any dead receiver.
      :unreachable -> :ok
    end
  end

  defp first_version?(pid, deadline) do
    {key, life} = {{__MODULE__, node(pid)}, creation(pid)}

    case :persistent_term.get(key, -1) - 2 * life do
      known when known in 0..1 ->
        {:ok, known == 1}

      _unknown ->
        with {:ok, first?} <- ask(node(pid), deadline) do
          :persistent_term.put(key, 2 * life + if(first?, do: 1, else: 0))
          {:ok, first?}
        end
    end
  end

  # A pid's external form ends with the number that tells its node's lives apart.
  defp creation(pid) do
    bytes = :erlang.term_to_binary(pid)
    :binary.decode_unsigned(binary_part(bytes, byte_size(bytes), -4))
  end

  defp ask(node, deadline) do
    call = {:"Elixir.GpuMat", :module_info, [:exports]}

    with {:ok, exports} <- Distribution.rpc(node, call, Deadline.at_least(deadline)),
         do: {:ok, {:open_all, 2} not in exports}
  catch
    # A node without GpuMat can still pass handles on.
    :error, {:exception, :undef, _} -> {:ok, false}
  end
end
