defmodule GpuMat.Sharing.Open do
  @moduledoc false
  # Opens a handle, by the first of three ways that works:
  #
  #   1. a claim in shared memory, which needs no answer from the owner;
  #   2. a request to the owner, after which the memory is mapped;
  #   3. a copy over distribution, if the memory cannot be mapped and the options allow it.
  #
  # It also monitors the owners of opened mats.

  alias GpuMat.{CudaStream, Error, Handle, Native}
  alias GpuMat.Args.{Device, Options, Placement}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Memory.{Buffer, Data}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.{Copying, InPlace, Offer}

  @doc "Checks `open`'s options, and gives the copy mode."
  @spec check!(keyword()) :: :auto | :never | :always
  def check!(opts) do
    Options.check!(opts, [:copy, :device, :timeout, :into, :stream])
    CudaStream.option!(opts)
    Options.get!(opts, :timeout, nil, :timeout)
    if Keyword.has_key?(opts, :device), do: Device.option!(opts)
    Options.get!(opts, :copy, :auto, {:in, [:auto, :never, :always]})
  end

  @spec open(term(), keyword()) :: Result.t(GpuMat.t())
  def open(handle, opts) do
    {mode, into?} = if opts == [], do: {:auto, false}, else: {check!(opts), opts[:into] != nil}

    claimed =
      with %Handle{type: type, shape: shape, access: access} when mode != :always and not into? <-
             handle,
           do: InPlace.claim(handle.token, {type, shape, access}),
           else: (_ -> nil)

    Events.opened(claimed || open_unclaimed(handle, mode, opts), into?)
  end

  @doc "Opens a handle's bytes, for a caller that has checked the options."
  @spec open_token(binary(), keyword()) :: Result.t(GpuMat.t())
  def open_token(token, opts) do
    unclaimed = fn ->
      with {:ok, offer} <- Offer.read_token(token),
           do: open(offer, opts[:copy], Copying.started(opts))
    end

    Events.opened(InPlace.claim(token, nil) || unclaimed.(), false)
  end

  defp open_unclaimed(handle, mode, opts) do
    with {:ok, %{layout: {type, shape, _, _}} = offer} <- Offer.read(handle) do
      opts = Copying.started(opts)

      if into = Placement.into!(opts, type, shape),
        do: open_into(offer, mode, into, opts),
        else: open(offer, mode, opts)
    end
  end

  defp open_into(_offer, :never, _into, _opts),
    do: raise(ArgumentError, ":into copies, so it cannot go with copy: :never")

  defp open_into(offer, _mode, into, opts) do
    with :ok <- Copying.check(offer, %Error{reason: :not_exportable, message: ":into was given"}),
         :ok <- Data.check_writable(into),
         {:error, why} <-
           clone(offer, Keyword.take(opts, [:into, :stream]), Copying.timeout(opts, 0)),
         {:ok, copy} <- fetch(offer, why, :auto, [device: :host] ++ opts) do
      Buffer.using(copy, &Buffer.clone(&1, Keyword.take(opts, [:into, :stream])))
    end
  end

  defp open(offer, :never, opts), do: InPlace.open(offer, Copying.timeout(opts, 0), false)

  defp open(offer, :auto, opts) do
    with {:error, why} <- open(offer, :never, opts), do: fetch(offer, why, :auto, opts)
  end

  defp open(offer, :always, opts) do
    # Distribution cannot copy from this node itself, nor from an owner that is not a node, such as a
    # Python process. Those are opened in place instead, and cloned.
    with {:error, %{reason: :unreachable}} <- fetch(offer, Copying.asked_for(), :always, opts),
         {:ok, device} <- Copying.device(offer, opts),
         placement = [device: device] ++ Keyword.take(opts, [:stream]),
         {:ok, copy} <- clone(offer, placement, Copying.timeout(opts, offer.bytes)),
         do: {:ok, %{copy | origin: :copied}}
  end

  defp fetch(offer, why, mode, opts) do
    with :ok <- Copying.check(offer, why),
         {:ok, [copy]} <- Copying.fetch([{offer, why}], mode, opts),
         do: {:ok, copy}
  end

  # The open is provisional, so that a clone that fails does not use it up.
  defp clone(offer, opts, timeout) do
    with {:ok, mat} <- InPlace.open(offer, timeout, true) do
      Buffer.using(mat, fn mat ->
        with {:ok, copy} <- Buffer.clone(mat, opts, offer.access),
             {:ok, nil} <- Call.wrap(Native.confirm(mat.ref)),
             do: {:ok, copy}
      end)
    end
  end

  @spec with_open(term(), keyword(), (GpuMat.t() -> result)) :: Result.t(result)
        when result: var
  def with_open(handle, opts, fun) do
    Options.function!(fun)

    with {:ok, mat} <- open(handle, opts) do
      try do
        {:ok, fun.(mat)}
      after
        # A mat given as :into stays the caller's.
        unless opts[:into], do: Buffer.release_anyway(mat, opts)
      end
    end
  end

  @spec monitor(term()) :: reference() | {:error, Error.t()}
  def monitor(mat) do
    with {:ok, ref} <- Mat.ref(mat), {:ok, monitor} <- Call.wrap(Native.monitor(ref)), do: monitor
  end

  @spec demonitor(term()) :: :ok
  def demonitor(monitor) when is_reference(monitor) do
    Native.demonitor(monitor)

    receive do
      {:gpu_mat_owner_down, ^monitor} -> :ok
    after
      0 -> :ok
    end
  end

  def demonitor(other), do: Options.malformed!("a reference from GpuMat.monitor/1", other)
end
