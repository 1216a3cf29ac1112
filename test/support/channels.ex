defmodule GpuMat.Test.Channels do
  @moduledoc false
  # Channels whose frames are filled with one number, which is also their metadata.

  import ExUnit.Assertions
  import ExUnit.Callbacks, only: [start_supervised!: 2]
  import GpuMat.Test.Helpers, only: [eventually: 1]
  alias GpuMat.Channel

  @count 65_536

  def count, do: @count

  def start(opts),
    do: start_supervised!({Channel, opts ++ [type: :u32, shape: {@count}]}, restart: :temporary)

  def publish(channel, value, timeout \\ 10_000) do
    with {:ok, frame} <- Channel.loan(channel, timeout),
         :ok <- GpuMat.fill(frame, value),
         do: Channel.publish(channel, frame, value)
  end

  def whole?(frame, value),
    do: GpuMat.download!(frame) == :binary.copy(<<value::32-native>>, @count)

  def take(subscription) do
    {frame, value} = Channel.recv!(subscription)
    assert whole?(frame, value)
    GpuMat.release!(frame)
    {value, frame.frame}
  end

  def await_subscribers(channel, count),
    do: eventually(fn -> Channel.info!(channel).subscribers == count end)
end
