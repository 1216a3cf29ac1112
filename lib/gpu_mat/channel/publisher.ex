defmodule GpuMat.Channel.Publisher do
  @moduledoc false
  # Loans and publishes. This runs in the caller, which goes straight to the channel's hub in the NIF.

  alias GpuMat.Native
  alias GpuMat.Channel.{Client, Meta}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Deadline, Result}

  # The hub enforces the timeout, and not the caller, so that no frame is loaned to a caller that has
  # stopped waiting.
  @spec loan(GenServer.server(), timeout()) :: Result.t(GpuMat.t())
  def loan(channel, timeout) do
    with {:ok, pid} <- Client.find_local(channel, timeout),
         {:ok, {made, layout}} <- borrow(pid, if(timeout != :infinity, do: timeout)) do
      {:ok, %{Mat.from_native(made, layout) | origin: :allocated}}
    else
      error -> failed(error, channel)
    end
  end

  # A channel has its name before it has allocated its ring, and answers calls once it has.
  defp borrow(pid, ms) do
    with {:error, %{reason: :closed}} <- Call.run(&Native.loan(&1, pid, ms)),
         deadline = Deadline.new(ms || :infinity),
         {:ok, _info} <- Client.call(pid, :info, deadline),
         do: Call.run(&Native.loan(&1, pid, Deadline.ms(deadline)))
  end

  @spec publish(GenServer.server(), GpuMat.t(), term(), Native.stream()) :: GpuMat.status()
  def publish(channel, frame, meta, stream) do
    with {:ok, pid} <- Client.find_local(channel, Deadline.default_timeout()),
         {:ok, view} <- Mat.to_native(frame),
         {:ok, {sealed, forms}} <- Call.run(&Native.end_loan(&1, view, pid, stream)),
         {:ok, subscribers} <- deliver(sealed, meta, forms) do
      Events.published(view, subscribers)
    else
      error -> failed(error, channel)
    end
  end

  # A subscriber that has just come may read another form of `meta`.
  defp deliver(sealed, meta, forms) do
    with {:ok, nil} <- Call.run(&Native.publish(&1, sealed, Meta.encode(meta, forms))),
         do: deliver(sealed, meta, {true, true})
  end

  defp failed({:error, %{reason: reason}}, channel) when reason in [:closed, :owner_down],
    do: Client.not_running(channel)

  defp failed(error, _channel), do: error
end
