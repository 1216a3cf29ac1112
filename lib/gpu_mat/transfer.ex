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

  alias GpuMat.{Buffer, Call, Deadline, Mat, Native, Open, Report, Share}

  @chunk 2 * 1024 * 1024
  @window 8
  @commit_timeout 5_000
  @retry_patience 1_000

  @spec fetch(Open.offer(), GpuMat.device(), Deadline.t()) :: Call.result(GpuMat.t())
  def fetch(%{layout: {type, shape, _, _}} = offer, device, deadline) do
    with {:ok, node} <- owner_node(offer),
         {:ok, mat} <- Buffer.blank(type, shape, device, offer.access) do
      caller = self()
      # A process of its own keeps the chunks out of the caller's mailbox and heap.
      {pid, ref} =
        spawn_monitor(fn ->
          send(caller, {self(), receive_into(mat.ref, offer.token, node, caller, deadline)})
        end)

      with :ok <- outcome(pid, ref, deadline) do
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

  # The receiving process keeps the deadline, unless a congested link has suspended it.
  defp outcome(pid, ref, deadline) do
    patience =
      with ms when is_integer(ms) <- Deadline.left(deadline),
           do: min(ms + @commit_timeout, 0xFFFF_FFFF)

    receive do
      {^pid, result} ->
        Process.demonitor(ref, [:flush])
        result

      {:DOWN, ^ref, _, _, reason} ->
        Call.error(:system, "the copy failed: #{Exception.format_exit(reason)}")
    after
      patience ->
        Process.exit(pid, :kill)
        receive(do: ({:DOWN, ^ref, _, _, _} -> :ok))
        receive(do: ({^pid, result} -> result), after: (0 -> timed_out()))
    end
  end

  defp receive_into(ref, token, node, caller, deadline) do
    Process.monitor(caller)
    request = :erlang.spawn_request(node, __MODULE__, :serve, [1, token, self()], [:monitor])

    receive do
      {:spawn_reply, ^request, :ok, sender} -> receive_chunks(ref, sender, deadline)
      {:spawn_reply, ^request, :error, reason} -> lost(node, reason)
    after
      Deadline.left(deadline) -> timed_out()
    end
  end

  defp receive_chunks(ref, sender, deadline) do
    receive do
      {:chunk, first, binary} ->
        with {:ok, nil} <- Call.run(&Native.initialize(&1, ref, first, binary)) do
          send(sender, :ack)
          :erlang.garbage_collect()

          if Deadline.left(deadline) == 0,
            do: timed_out(),
            else: receive_chunks(ref, sender, deadline)
        end

      :end ->
        send(sender, :commit)
        # We have the bytes whatever happens now. The wait is so that the owner has let go.
        receive(do: ({:DOWN, _, _, ^sender, _} -> :ok), after: (div(@commit_timeout, 2) -> :ok))

      {:error, reason, message} ->
        Call.error(reason, message)

      {:DOWN, _, _, _sender_or_caller, reason} ->
        lost(node(sender), reason)
    after
      Deadline.left(deadline) -> timed_out()
    end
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
    case owner_node(offer) do
      {:ok, node} ->
        with {reason, message} <-
               :erpc.call(node, __MODULE__, :revoke, [1, offer.token], Open.default_timeout()),
             do: Call.error(reason, message)

      {:error, _} ->
        nil
    end
  catch
    :error, _no_connection_or_no_gpu_mat -> nil
  end

  @spec revoke(1, binary()) :: :ok | {atom(), String.t()}
  def revoke(1, token) do
    with {:error, error} <- Share.revoke_here(token), do: {error.reason, error.message}
  end
end
