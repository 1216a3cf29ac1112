defmodule GpuMat.Sharing.Copying do
  @moduledoc false
  # Opens handles by copy: decides whether that is allowed, where the copy goes and how long it may
  # take, and tells the user.

  alias GpuMat.{Error, Native}
  alias GpuMat.Args.Device
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.{Config, Deadline, Result}
  alias GpuMat.Sharing.{Offer, Remote}

  # A copy's default deadline grows with its size, as if the link carried 10 MB a second.
  @copied_bytes_per_ms 10_000
  @unmappable [:unreachable, :wrong_device]

  @doc "Whether a copy might succeed where an open in place gave this error."
  @spec unmappable?(Error.t()) :: boolean()
  def unmappable?(%{reason: reason}), do: reason in @unmappable

  @doc "The reason for a copy that the caller has asked for."
  @spec asked_for() :: Error.t()
  def asked_for, do: %Error{reason: :not_exportable, message: "copy: :always was given"}

  @doc """
  Whether a handle may be copied. `why` is the error of opening it in place, or says that the caller
  wants a copy.
  """
  @spec check(Offer.t(), Error.t()) :: GpuMat.status()
  def check(_offer, %{reason: reason} = why) when reason not in [:not_exportable | @unmappable],
    do: {:error, why}

  def check(%{access: :write, moved?: false}, why) do
    advice =
      "a :write handle is never copied, since its writes would be lost: share with move: true or access: :read"

    {:error, %{why | message: "#{why.message}, and #{advice}"}}
  end

  def check(_offer, _why), do: :ok

  @spec device(Offer.t(), keyword()) :: Result.t(term())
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

  @doc """
  Copies over distribution all the offers or none. Each comes with the reason that `check/2` has
  accepted, which is logged unless the caller has asked for copies.
  """
  @spec fetch([{Offer.t(), Error.t()}], :auto | :always, keyword()) :: Result.t([GpuMat.t()])
  def fetch([], _mode, _opts), do: {:ok, []}

  def fetch([{_, first_why} | _] = wanted, mode, opts) do
    start = System.monotonic_time()
    bytes = Enum.sum(for {offer, _why} <- wanted, do: offer.bytes)

    place = fn {offer, _why} ->
      with {:ok, device} <- device(offer, opts), do: {:ok, {offer, device}}
    end

    with {:ok, placed} <- Result.map(wanted, place),
         {:ok, copies} <- Remote.copy_all(placed, Deadline.new(timeout(opts, bytes))) do
      if mode == :auto, do: for({offer, why} <- wanted, do: report(offer, why, start))
      {:ok, copies}
    else
      # The owner is out of reach by copy too, so the error gives both reasons.
      {:error, %{reason: :unreachable} = error} ->
        {:error, %{error | message: "#{first_why.message}, and #{error.message}"}}

      {:error, _} = error ->
        error
    end
  end

  defp report(offer, why, start) do
    message =
      "GpuMat is copying buffers from #{offer.owner} over distribution, because #{why.message}"

    Config.log_once({:copying, offer.owner}, :warning, message)
    Events.copied(offer, why, start)
  end
end
