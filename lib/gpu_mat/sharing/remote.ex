defmodule GpuMat.Sharing.Remote do
  @moduledoc false
  # Copies or revokes a handle over Erlang distribution, for a node that cannot map the owner's
  # memory. This is the calling side of `GpuMat.Transfer`, which describes the messages.

  alias GpuMat.{Native, Transfer}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Distribution, Offer}

  @commit_timeout 2_500
  # The states of a copy. The receiver commits, or the caller gives up, whichever comes first.
  @copying 0
  @committed 1
  @abandoned 2

  # The receiver returns its result as its exit reason, which Dialyzer takes for a fault.
  @dialyzer {:nowarn_function, copy: 3}
  @doc "Copies the offered view into a new mat on `device`."
  @spec copy(Offer.t(), GpuMat.device(), Deadline.t()) :: Call.result(GpuMat.t())
  def copy(%{layout: {type, shape, _, _}} = offer, device, deadline) do
    with {:ok, node} <- owner_node(offer),
         {:ok, mat} <- Buffer.blank(type, shape, device, offer.access) do
      job = %{ref: mat.ref, caller: self(), state: :atomics.new(1, [])}

      # A separate process receives, so that the chunks stay out of the caller's mailbox and heap,
      # and a full link cannot suspend the caller past its deadline.
      receiver = spawn_monitor(fn -> exit({:shutdown, receive_into(job, offer.token, node)}) end)

      with :ok <- outcome(receiver, job, deadline) do
        {:ok, %{mat | origin: :copied}}
      else
        error ->
          Buffer.release(mat)
          error
      end
    end
  end

  defp owner_node(%{owner: name}) do
    if Node.alive?() and byte_size(name) <= 255 and name =~ "@" and
         name not in ["nonode@nohost", "#{node()}"],
       do: {:ok, String.to_atom(name)},
       else:
         Call.error(:unreachable, "distribution does not connect #{node()} to the owner, #{name}")
  end

  defp outcome({pid, ref}, job, deadline) do
    receive do
      {:DOWN, ^ref, _, _, {:shutdown, result}} ->
        result

      {:DOWN, ^ref, _, _, reason} ->
        Call.error(:system, "the copy failed: #{Exception.format_exit(reason)}")
    after
      Deadline.left(deadline) ->
        Process.demonitor(ref, [:flush])

        if decide(job, @abandoned) do
          Process.exit(pid, :kill)
          timed_out()
        else
          :ok
        end
    end
  end

  defp decide(job, state), do: :atomics.compare_exchange(job.state, 1, @copying, state) == :ok

  defp receive_into(job, token, node) do
    Process.monitor(job.caller)
    request = :erlang.spawn_request(node, Transfer, :serve, [1, token, self()], [:monitor])

    receive do
      {:spawn_reply, ^request, :ok, sender} -> receive_chunks(job, sender)
      {:spawn_reply, ^request, :error, reason} -> lost(node, reason)
      {:DOWN, _, _, _caller, reason} -> lost(node, reason)
    end
  end

  defp receive_chunks(job, sender) do
    receive do
      {:chunk, first, binary} ->
        with {:ok, nil} <- Call.run(&Native.initialize(&1, job.ref, first, binary)) do
          send(sender, :ack)
          :erlang.garbage_collect()
          receive_chunks(job, sender)
        end

      :end ->
        if decide(job, @committed), do: commit(sender), else: timed_out()

      {:error, reason, message} ->
        Call.error(reason, message)

      {:DOWN, _, _, _sender_or_caller, reason} ->
        lost(node(sender), reason)
    end
  end

  # The copy has succeeded whatever happens now. Waiting for the sender's exit means that the
  # owner has let go of the buffer when the caller goes on.
  defp commit(sender) do
    send(sender, :commit)
    receive(do: ({:DOWN, _, _, ^sender, _} -> :ok), after: (@commit_timeout -> :ok))
  end

  defp lost(node, reason),
    do:
      Call.error(:unreachable, "no copy could be had from #{node}: #{inspect(reason, limit: 4)}")

  defp timed_out,
    do:
      Call.error(:timeout, "the copy from the buffer's owner did not end in time: raise :timeout")

  @doc "Asks the owner's node to revoke. Returns nil if that node cannot be reached or lacks GpuMat."
  @spec revoke(Offer.t(), Deadline.t()) :: GpuMat.status() | nil
  def revoke(%{token: token} = offer, deadline) do
    with {:ok, node} <- owner_node(offer),
         {:ok, answer} <- Distribution.rpc(node, {Transfer, :revoke, [1, token]}, deadline) do
      with {reason, message} <- answer, do: Call.error(reason, message)
    else
      :timeout ->
        Call.error(:timeout, "the buffer's owner, #{offer.owner}, did not answer in time")

      _unreachable ->
        nil
    end
  catch
    :error, _no_gpu_mat -> nil
  end
end
