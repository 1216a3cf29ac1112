defmodule GpuMat.Channel.Frames do
  @moduledoc false
  # The Enumerable of `GpuMat.Channel.stream/2`. Its state is the subscription and the frame that
  # the consumer has, either of which may be nil.

  alias GpuMat.Channel
  alias GpuMat.Runtime.Deadline

  @type config :: %{
          subscribe: (timeout() -> GpuMat.result(Channel.Subscription.t())),
          resubscribe?: boolean(),
          timeout: timeout()
        }

  @pause 50
  @leave_timeout 5_000
  # A frame's handle expires when the channel has dropped a subscriber whose link was lost.
  @gone [:closed, :owner_down, :unreachable, :expired]

  @spec stream(config()) :: Enumerable.t()
  def stream(config) do
    Stream.resource(fn -> {nil, nil} end, &next(&1, config), &close(&1, config))
  end

  defp next({subscription, frame}, config) do
    if frame, do: GpuMat.release(frame)
    next(subscription, config, Deadline.new(config.timeout))
  end

  defp next(nil, config, deadline) do
    case config.subscribe.(Deadline.left(deadline)) do
      {:ok, subscription} -> next(subscription, config, deadline)
      {:error, error} -> retry(error, config, deadline)
    end
  end

  defp next(subscription, config, deadline) do
    case Channel.recv(subscription, Deadline.left(deadline)) do
      {:ok, frame, meta} ->
        {[{frame, meta}], {subscription, frame}}

      {:error, error} ->
        Channel.unsubscribe(subscription, timeout: min(Deadline.left(deadline), @leave_timeout))
        retry(error, config, deadline)
    end
  end

  defp retry(%{reason: :closed}, %{resubscribe?: false}, _deadline), do: {:halt, {nil, nil}}

  defp retry(error, config, deadline) do
    if not (config.resubscribe? and error.reason in @gone) or Deadline.left(deadline) == 0,
      do: raise(error)

    Process.sleep(@pause)
    next(nil, config, deadline)
  end

  defp close({subscription, frame}, config) do
    if frame, do: GpuMat.release(frame)

    if subscription,
      do: Channel.unsubscribe(subscription, timeout: min(config.timeout, @leave_timeout))
  end
end
