defmodule GpuMat.Sharing.Remote do
  @moduledoc false
  # Copies or revokes a handle over Erlang distribution, for a node that cannot map the owner's
  # memory. This is the calling side of `GpuMat.Transfer`, which describes the messages.

  alias GpuMat.{Native, Transfer}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Chunks, Distribution, Offer}

  @commit_timeout 2_500
  # The states of a copy. The receiver commits, or the caller gives up, whichever comes first.
  @copying 0
  @committed 1
  @abandoned 2

  # Senders are started while fewer bytes than this may be on their way. Each counts for its size,
  # within two bounds: two large copies can run together, and at most 1,024 small ones.
  @in_flight 32 * 1024 * 1024
  @most_cost 16 * 1024 * 1024
  @least_cost div(@in_flight, 1024)

  # The receiver returns its result as its exit reason, which Dialyzer takes for a fault.
  @dialyzer {:nowarn_function, copy_all: 2}
  @doc "Copies each offered view into a new mat on its device. No open is used up unless all have been copied."
  @spec copy_all([{Offer.t(), GpuMat.device()}], Deadline.t()) :: Result.t([GpuMat.t()])
  def copy_all(placed, deadline) do
    with {:ok, copies} <- allocate(placed, []) do
      job = %{caller: self(), state: :atomics.new(1, [])}
      mats = Enum.map(copies, & &1.mat)

      # A separate process receives, so that the chunks stay out of the caller's mailbox and heap,
      # and a full link cannot suspend the caller past its deadline.
      receiver = spawn_monitor(fn -> exit({:shutdown, receive_all(job, copies)}) end)

      case outcome(receiver, job, deadline) do
        :ok -> {:ok, Enum.map(mats, &%{&1 | origin: :copied})}
        error -> tap(error, fn _ -> Buffer.release_all(mats, []) end)
      end
    end
  end

  defp allocate([], copies), do: {:ok, Enum.reverse(copies)}

  defp allocate([{%{layout: {type, shape, _, _}} = offer, device} | placed], copies) do
    with {:ok, node} <- owner_node(offer),
         {:ok, mat} <- Buffer.blank(type, shape, device, offer.access) do
      cost = offer.bytes |> min(@most_cost) |> max(@least_cost)
      allocate(placed, [%{node: node, token: offer.token, mat: mat, cost: cost} | copies])
    else
      error -> tap(error, fn _ -> Buffer.release_all(Enum.map(copies, & &1.mat), []) end)
    end
  end

  defp owner_node(%{owner: name}) do
    if Node.alive?() and byte_size(name) <= 255 and name =~ "@" and
         name not in ["nonode@nohost", "#{node()}"],
       do: {:ok, String.to_atom(name)},
       else:
         Result.error(
           :unreachable,
           "distribution does not connect #{node()} to the owner, #{name}"
         )
  end

  defp outcome({pid, ref}, job, deadline) do
    receive do
      {:DOWN, ^ref, _, _, {:shutdown, result}} ->
        result

      {:DOWN, ^ref, _, _, reason} ->
        Result.error(:system, "the copy failed: #{Exception.format_exit(reason)}")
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

  # A sender's messages do not say whom they are from, so each has a process of its own here. Those
  # are linked to this one, whose exit makes the senders give their opens back.
  defp receive_all(job, copies) do
    Process.monitor(job.caller)

    with {:ok, finished} <- run(copies, 0, []) do
      if decide(job, @committed), do: commit(finished), else: timed_out()
    end
  end

  defp run([], 0, finished), do: {:ok, finished}

  defp run([copy | copies], in_flight, finished) when in_flight < @in_flight do
    parent = self()
    spawn_link(fn -> receive_one(copy, parent) end)
    run(copies, in_flight + copy.cost, finished)
  end

  defp run(copies, in_flight, finished) do
    receive do
      {:copied, pid, cost} -> run(copies, in_flight - cost, [pid | finished])
      {:error, _} = error -> error
      {:DOWN, _, _, _caller, _reason} -> timed_out()
    end
  end

  # The copies have succeeded whatever happens now. Waiting for the senders' exits means that the
  # owners have let go of the buffers when the caller goes on.
  defp commit(finished) do
    deadline = Deadline.new(@commit_timeout)
    # Unlinked first, so that none is stopped before it has passed the commit on.
    for pid <- finished do
      Process.unlink(pid)
      send(pid, :commit)
    end

    for _ <- finished,
        do: receive(do: (:committed -> :ok), after: (Deadline.left(deadline) -> :ok))

    :ok
  end

  defp receive_one(%{node: node} = copy, parent) do
    request = :erlang.spawn_request(node, Transfer, :serve, [1, copy.token, self()], [:monitor])

    with {:ok, sender} <- await_sender(request, node),
         :ok <- Chunks.prepare_link(node, copy.cost),
         :ok <- receive_chunks(copy.mat.ref, sender) do
      send(parent, {:copied, self(), copy.cost})
      receive(do: (:commit -> :ok))
      send(sender, :commit)
      receive(do: ({:DOWN, _, _, ^sender, _} -> send(parent, :committed)))
    else
      error -> send(parent, error)
    end
  end

  defp await_sender(request, node) do
    receive do
      {:spawn_reply, ^request, :ok, sender} -> {:ok, sender}
      {:spawn_reply, ^request, :error, reason} -> lost(node, reason)
    end
  end

  defp receive_chunks(ref, sender) do
    receive do
      {:chunk, first, binary} ->
        {batch, ack} = Chunks.gather(first, binary)

        # No polling: a scheduler that polls does not read the next chunks from its sockets.
        with {:ok, nil} <- Call.wrap(Call.await(&Native.initialize(&1, ref, first, batch), 0)) do
          send(sender, ack)
          :erlang.garbage_collect()
          receive_chunks(ref, sender)
        end

      :end ->
        :ok

      {:error, reason, message} ->
        Result.error(reason, message)

      {:DOWN, _, _, _sender, reason} ->
        lost(node(sender), reason)
    end
  end

  defp lost(node, reason),
    do:
      Result.error(
        :unreachable,
        "no copy could be had from #{node}: #{inspect(reason, limit: 4)}"
      )

  defp timed_out,
    do:
      Result.error(
        :timeout,
        "the copy from the buffer's owner did not end in time: raise :timeout"
      )

  @doc "Asks the owner's node to revoke. Returns nil if that node cannot be reached or lacks GpuMat."
  @spec revoke(Offer.t(), Deadline.t()) :: GpuMat.status() | nil
  def revoke(%{token: token} = offer, deadline) do
    with {:ok, node} <- owner_node(offer),
         {:ok, answer} <- Distribution.rpc(node, {Transfer, :revoke, [1, token]}, deadline) do
      with {reason, message} <- answer, do: Result.error(reason, message)
    else
      :timeout ->
        Result.error(:timeout, "the buffer's owner, #{offer.owner}, did not answer in time")

      _unreachable ->
        nil
    end
  catch
    :error, _no_gpu_mat -> nil
  end
end
