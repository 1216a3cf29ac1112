defmodule GpuMat.Transfer do
  @moduledoc false
  # Copies a handle's bytes over Erlang distribution, for a node that cannot map them.
  #
  # The receiver spawns `serve/3` on the owner's node, which opens the handle provisionally.
  #
  #     sender -> receiver   {:chunk, first_byte, binary}   at most @window unacknowledged
  #     receiver -> sender   :ack                           for each chunk
  #     sender -> receiver   :end, or {:error, reason, message}
  #     receiver -> sender   :commit                        the open is now used up
  #     sender               exits normally
  #
  # If the receiver exits before `:commit`, the open is given back. If the link is lost after
  # `:end`, the sender cannot tell whether the receiver has succeeded, and counts the open as used.
  #
  # `serve/3`, `revoke/2` and these messages are called across versions: keep version 1 working.

  alias GpuMat.Native
  alias GpuMat.Diagnostics.Report
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Distribution, Open, Share}

  @chunk 2 * 1024 * 1024
  @window 8
  @commit_timeout 2_500
  @retry_patience 1_000
  # The states of a copy. The receiver commits, or the caller gives up, whichever comes first.
  @copying 0
  @committed 1
  @abandoned 2

  # Its process gives the result as its exit reason.
  @dialyzer {:nowarn_function, fetch: 3}
  @spec fetch(Open.offer(), GpuMat.device(), Deadline.t()) :: Call.result(GpuMat.t())
  def fetch(%{layout: {type, shape, _, _}} = offer, device, deadline) do
    with {:ok, node} <- owner_node(offer),
         {:ok, mat} <- Buffer.blank(type, shape, device, offer.access) do
      job = %{ref: mat.ref, caller: self(), state: :atomics.new(1, [])}

      # A process of its own keeps the chunks out of the caller's mailbox and heap, and is the one
      # that a full link suspends.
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
    request = :erlang.spawn_request(node, __MODULE__, :serve, [1, token, self()], [:monitor])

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

  # We have the bytes whatever happens now. The wait is so that the owner has let go.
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

  @spec serve(1, binary(), pid()) :: term()
  def serve(1, token, receiver) do
    Process.monitor(receiver)

    with {:ok, offer} <- Open.read_token(token),
         {:ok, mat} <- open(offer, Deadline.new(@retry_patience)),
         :ok <- send_and_release(mat, offer.bytes, receiver) do
      :ok
    else
      {:error, error} -> send(receiver, {:error, error.reason, error.message})
    end
  end

  # This may be a retry, whose failed first attempt has not given the open back yet.
  defp open(offer, deadline) do
    busy? = Report.stats().opening > 0

    with {:error, %{reason: :expired}} = error <-
           Open.in_place(offer, Open.default_timeout(), true) do
      if (busy? or Report.stats().opening > 0) and Deadline.left(deadline) > 0 do
        Process.sleep(5)
        open(offer, deadline)
      else
        error
      end
    end
  end

  defp send_and_release(mat, bytes, receiver) do
    {:ok, src} = Mat.to_native(mat)
    send_chunks(src, 0, bytes, @window, receiver)
  after
    Buffer.release(mat)
  end

  defp send_chunks({ref, _}, first, bytes, _credit, receiver) when first >= bytes do
    send(receiver, :end)

    receive do
      :commit -> Call.done(Call.wrap(Native.confirm(ref)))
      {:DOWN, _, _, _, :noconnection} -> Call.done(Call.wrap(Native.confirm(ref)))
      {:DOWN, _, _, _, _} -> :ok
    end
  end

  defp send_chunks(src, first, bytes, 0, receiver) do
    receive do
      :ack -> send_chunks(src, first, bytes, 1, receiver)
      {:DOWN, _, _, _, _} -> :ok
    end
  end

  defp send_chunks(src, first, bytes, credit, receiver) do
    with {:ok, binary} <- Call.run(&Native.download(&1, src, {first, @chunk}, nil)) do
      send(receiver, {:chunk, first, binary})
      :erlang.garbage_collect()
      send_chunks(src, first + @chunk, bytes, credit - 1, receiver)
    end
  end

  @doc "Revokes on the owner's node. Gives nil if distribution does not reach it."
  @spec revoke(Open.offer()) :: GpuMat.status() | nil
  def revoke(offer) do
    with {:error, %{reason: :timeout}} <- revoke(offer, Deadline.new(Open.default_timeout())),
         do: nil
  end

  @doc "Like `revoke/1`, but gives `:timeout` at the deadline. The owner's node runs the second clause."
  @spec revoke(Open.offer(), Deadline.t()) :: GpuMat.status() | nil
  @spec revoke(1, binary()) :: :ok | {atom(), String.t()}
  def revoke(%{token: token} = offer, deadline) do
    with {:ok, node} <- owner_node(offer),
         {:ok, answer} <- Distribution.rpc(node, {__MODULE__, :revoke, [1, token]}, deadline) do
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

  def revoke(1, token) do
    with {:error, error} <- Share.revoke_here(token), do: {error.reason, error.message}
  end
end
