defmodule GpuMat.Channel.Frames do
  @moduledoc false
  # The Enumerable of `GpuMat.Channel.stream/2`. Its state is the subscription and the frame that
  # the consumer is using. Either may be nil.

  alias GpuMat.Args.Options
  alias GpuMat.Channel.{Receiver, Subscriber}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Runtime.Deadline

  @pause 50
  @leave_timeout 5_000
  # A frame's handle expires when the channel has dropped a subscriber whose link was lost.
  @gone [:closed, :owner_down, :unreachable, :expired]

  @spec stream(GenServer.server(), keyword()) :: Enumerable.t()
  def stream(channel, opts) do
    Options.check!(opts, [:resubscribe, :timeout, :mode, :max_held, :copy, :device])
    {own, opts} = Keyword.split(opts, [:resubscribe, :timeout])
    Subscriber.options!(opts)

    config = %{
      subscribe: &Subscriber.subscribe(channel, [timeout: &1] ++ opts),
      resubscribe?: Options.get!(own, :resubscribe, false, :boolean),
      timeout: Options.get!(own, :timeout, :infinity, :timeout)
    }

    Stream.resource(fn -> {nil, nil} end, &next(&1, config), &close(&1, config))
  end

  defp next({subscription, frame}, config) do
    if frame, do: Buffer.release(frame)
    next(subscription, config, Deadline.new(config.timeout))
  end

  defp next(nil, config, deadline) do
    case config.subscribe.(Deadline.left(deadline)) do
      {:ok, subscription} -> next(subscription, config, deadline)
      {:error, error} -> retry(error, config, deadline)
    end
  end

  defp next(subscription, config, deadline) do
    case Receiver.recv(subscription, Deadline.left(deadline)) do
      {:ok, frame, meta} ->
        {[{frame, meta}], {subscription, frame}}

      {:error, error} ->
        Subscriber.unsubscribe(subscription,
          timeout: min(Deadline.left(deadline), @leave_timeout)
        )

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
    if frame, do: Buffer.release(frame)

    if subscription,
      do: Subscriber.unsubscribe(subscription, timeout: min(config.timeout, @leave_timeout))
  end
end
