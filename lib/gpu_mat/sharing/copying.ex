defmodule GpuMat.Sharing.Copying do
  @moduledoc false
  # The rules for opening a handle by copy: when that is allowed, where the copy goes, how long it
  # may take, and what the user is told.

  alias GpuMat.{Error, Native}
  alias GpuMat.Args.Device
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.{Config, Deadline}
  alias GpuMat.Sharing.Offer

  # A copy's default deadline grows with its size, as if the link carried 10 MB a second.
  @copied_bytes_per_ms 10_000

  @doc "Whether a copy might succeed where an open in place gave this error."
  @spec unmappable?(Error.t()) :: boolean()
  def unmappable?(%{reason: reason}), do: reason in [:unreachable, :wrong_device]

  @doc "The reason for a copy that the caller has asked for."
  @spec asked_for() :: Error.t()
  def asked_for, do: %Error{reason: :not_exportable, message: "copy: :always was given"}

  @doc "Refuses to copy a handle whose writes would be lost. `why` is the reason for copying."
  @spec check(Offer.t(), Error.t()) :: :ok | {:error, Error.t()}
  def check(%{access: :write, moved?: false}, why) do
    advice =
      "a :write handle is never copied, since its writes would be lost: share with move: true or access: :read"

    {:error, %{why | message: "#{why.message}, and #{advice}"}}
  end

  def check(_offer, _why), do: :ok

  @spec device(Offer.t(), keyword()) :: Call.result(term())
  def device(offer, opts) do
    if Keyword.has_key?(opts, :device),
      do: {:ok, Device.option!(opts)},
      else: Call.run(&Native.nearest_device(&1, offer.token))
  end

  @doc "Notes the start of the call in its options, for `timeout/2`."
  @spec started(keyword()) :: keyword()
  def started(opts), do: [{:started, System.monotonic_time(:millisecond)} | opts]

  @doc "What is left of the call's timeout, after all the ways of opening that were tried."
  @spec timeout(keyword(), non_neg_integer()) :: timeout()
  def timeout(opts, copied_bytes) do
    default = Deadline.default_timeout() + div(copied_bytes, @copied_bytes_per_ms)

    case Keyword.get(opts, :timeout, default) do
      :infinity -> :infinity
      timeout -> Deadline.left(opts[:started] + timeout)
    end
  end

  @doc "Tells the user of a copy that they did not ask for. `start` is its monotonic time."
  @spec report(Offer.t(), Error.t(), integer()) :: :ok
  def report(offer, why, start) do
    message =
      "GpuMat is copying buffers from #{offer.owner} over distribution, because #{why.message}"

    Config.log_once({:copying, offer.owner}, :warning, message)
    Events.copied(offer, why, start)
  end

  @doc "If the owner is out of reach by copy too, the error gives both reasons."
  @spec explain(Error.t(), Error.t()) :: Error.t()
  def explain(%{reason: :unreachable} = error, why),
    do: %{error | message: "#{why.message}, and #{error.message}"}

  def explain(error, _why), do: error
end
