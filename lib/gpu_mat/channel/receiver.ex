defmodule GpuMat.Channel.Receiver do
  @moduledoc false
  # Takes a subscription's frames from the subscriber's mailbox, and opens them.
  #
  # A frame that `recv/2` could not open by its deadline is not lost. A separate process, the
  # opener, goes on opening it. The subscriber notes the opener in its process dictionary, and its
  # next `recv/2` waits for the opener's result.
  #
  # Frames from another machine all get openers, several at a time, so that the link stays busy during
  # their round trips.

  require Logger
  alias GpuMat.{Error, Handle}
  alias GpuMat.Channel.{Client, Meta, Subscription}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Distribution, InPlace, Open, Share}

  # A wait of this many milliseconds makes the subscriber ask whether it is starving.
  @starving 2_000
  @most_openers 4

  @type received :: {:ok, GpuMat.t(), term()} | {:error, Error.t()}

  @spec recv(Subscription.t(), timeout()) :: received()
  def recv(%Subscription{ref: ref} = subscription, timeout) do
    case Process.get({__MODULE__, ref}, []) do
      [] -> await_frame(subscription, timeout, Deadline.new(timeout), min(timeout, @starving))
      openers -> await_opener(subscription, openers, timeout, Deadline.new(timeout))
    end
  end

  defp await_frame(%{ref: ref} = subscription, timeout, deadline, wait) do
    receive do
      {:gpu_mat_frame, ^ref, delivery} ->
        if subscription.copies_ahead?,
          do: open_ahead(subscription, delivery, [], timeout, Deadline.at_least(deadline)),
          else: open_by(subscription, delivery, timeout, deadline)

      {:DOWN, ^ref, _, _, reason} = down ->
        # Put the message back, so that the next call gives the same error.
        send(self(), down)
        ended(reason)
    after
      wait ->
        if wait == timeout or Deadline.left(deadline) == 0 do
          why = if timeout > 0, do: explain(subscription)
          Result.error(:timeout, "no frame arrived within #{timeout} ms#{why && ": " <> why}")
        else
          warn_if_starving(subscription)
          await_frame(subscription, timeout, deadline, Deadline.left(deadline))
        end
    end
  end

  # Once for each subscription.
  defp warn_if_starving(%{ref: ref} = subscription) do
    with nil <- Process.get({__MODULE__, :warned, ref}),
         why when is_binary(why) <- explain(subscription) do
      Process.put({__MODULE__, :warned, ref}, true)
      Logger.warning("a subscriber to a GpuMat.Channel is starving: #{why}")
    end
  end

  # Who holds the frames, if that is why none comes and the channel says so in time.
  defp explain(%{channel: channel, ref: ref}) do
    with {:ok, why} <- Client.call(channel, {:explain, ref}, Deadline.new(0)),
         do: why,
         else: (_silent -> nil)
  end

  defp open_by(subscription, delivery, :infinity, _deadline),
    do: open(delivery, [timeout: :infinity] ++ subscription.open)

  defp open_by(%{ref: ref, open: opts}, {token, _, _, _} = delivery, timeout, deadline) do
    case Open.open_token(token, [timeout: Deadline.left_at_least(deadline)] ++ opts) do
      {:error, %{reason: :timeout}} ->
        Process.put({__MODULE__, ref}, [start_opener(ref, delivery, opts)])
        unopened(timeout)

      result ->
        finish(result, delivery)
    end
  end

  # The opener returns its result as its exit reason, which Dialyzer takes for a fault.
  @dialyzer {:nowarn_function, start_opener: 3}
  # The tag keeps the message from looking like the `:DOWN` that ends a subscription.
  defp start_opener(ref, delivery, opts) do
    :erlang.spawn_opt(fn -> exit({:shutdown, open(delivery, [timeout: :infinity] ++ opts)}) end,
      monitor: [tag: {__MODULE__, ref}]
    )
  end

  defp open_ahead(%{ref: ref} = subscription, delivery, openers, timeout, deadline) do
    openers = openers ++ [start_opener(ref, delivery, subscription.open)]
    Process.put({__MODULE__, ref}, openers)
    await_opener(subscription, openers, timeout, deadline)
  end

  defp await_opener(
         %{ref: ref} = subscription,
         [{_pid, monitor} | later] = openers,
         timeout,
         deadline
       ) do
    room? = subscription.copies_ahead? and length(openers) < @most_openers

    receive do
      {:gpu_mat_frame, ^ref, delivery} when room? ->
        open_ahead(subscription, delivery, openers, timeout, deadline)

      {{__MODULE__, ^ref}, ^monitor, _, _, reason} ->
        if later == [],
          do: Process.delete({__MODULE__, ref}),
          else: Process.put({__MODULE__, ref}, later)

        with {:shutdown, received} <- reason, do: received, else: (crash -> exit(crash))
    after
      Deadline.left(deadline) -> unopened(timeout)
    end
  end

  defp unopened(timeout) do
    Result.error(
      :timeout,
      "a frame has arrived, but did not open within #{timeout} ms: the next recv goes on with it"
    )
  end

  defp ended(:noconnection),
    do: Result.error(:unreachable, "the link to the channel's node was lost")

  defp ended(reason) when reason in [:normal, :shutdown] or elem(reason, 0) == :shutdown,
    do: Result.error(:closed, "the channel has stopped")

  defp ended(reason),
    do: Result.error(:owner_down, "the channel crashed: #{inspect(reason, limit: 4)}")

  @doc "Takes the options of `GpuMat.Sharing.Open.open_token/2`. A frame that fails is given up."
  @spec open(tuple(), keyword()) :: received()
  def open({token, _, _, _} = delivery, opts), do: finish(Open.open_token(token, opts), delivery)

  defp finish({:ok, mat}, {_token, seq, skipped, meta}),
    do: {:ok, %{mat | frame: %{seq: seq, skipped: skipped}}, Meta.decode(meta)}

  defp finish({:error, error}, {token, _seq, _skipped, meta}) do
    # Revoke the frame's handle, or it would count against :max_held until the subscription ends.
    with {:ok, handle} <- Handle.from_binary(token), do: spawn(Share, :revoke, [handle])
    {:error, %{error | meta: Meta.decode(meta)}}
  end

  @doc "Empties the mailbox of a subscription that has ended."
  @spec flush(reference(), Deadline.t()) :: :ok
  def flush(ref, deadline) do
    Process.delete({__MODULE__, :warned, ref})

    for {pid, monitor} <- Process.delete({__MODULE__, ref}) || [] do
      Process.exit(pid, :kill)

      receive do
        {_, ^monitor, _, _, {:shutdown, {:ok, frame, _meta}}} -> Buffer.release(frame)
        {_, ^monitor, _, _, _} -> :ok
      end
    end

    case unopened_tokens(ref, []) do
      [] -> :ok
      # A running channel revokes these itself, but one that has ended cannot.
      tokens -> Distribution.detach(deadline, fn -> Enum.each(tokens, &InPlace.revoke/1) end)
    end
  end

  defp unopened_tokens(ref, tokens) do
    receive do
      {:gpu_mat_frame, ^ref, {token, _, _, _}} -> unopened_tokens(ref, [token | tokens])
      {:DOWN, ^ref, _, _, _} -> unopened_tokens(ref, tokens)
    after
      0 -> tokens
    end
  end
end
