defmodule GpuMat.Channel.Probe do
  @moduledoc false
  # Finds out whether a subscriber on another node can map the ring, so that `subscribe` can fail
  # before any frame is sent.
  #
  # The subscriber calls `:probe`, and tries to open the handle in the answer. That handle is to the
  # same kind of memory as the ring. The channel gives the first of these that it can:
  #
  #   1. a new buffer of one byte, so that a subscriber that stalls here keeps no slot from use;
  #   2. if there is no memory for that, an empty view of a slot that nobody is writing;
  #   3. if all slots are on loan too, an error that carries a revoked handle. Opening that gives
  #      `:expired` only if the subscriber reaches the owner and sees the device.

  alias GpuMat.{Error, Handle, Native}
  alias GpuMat.Args.Placement
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline, Result}
  alias GpuMat.Sharing.{Distribution, Open, Share}

  @ttl 5_000

  @doc """
  Shares a new buffer. A shortage is not retried, since the channel can share a slot instead and
  need not make the subscriber wait for garbage collections.
  """
  @spec share_new(keyword()) :: Result.t(binary())
  def share_new(placement) do
    {layout, _, _, _, _, _, _} = wanted = Placement.wanted!(:u8, {1}, placement, :write, true)
    Config.apply_memory_limit()

    with {:ok, made} <- Call.run(&Native.allocate(&1, wanted, nil)),
         mat = Mat.from_native(made, layout),
         {:ok, handle} <- Buffer.using(mat, &Share.share(&1, ttl: @ttl)),
         do: {:ok, handle.token}
  end

  @doc "Shares an empty view of a slot, or gives nil if all are on loan."
  @spec share_slot(reference()) :: Result.t(binary() | nil)
  def share_slot(hub), do: Call.wrap(Native.channel_probe(hub, @ttl))

  @doc "Runs in the subscriber, on the channel's answer to `:probe`."
  @spec check(Result.t(binary()), Deadline.t()) :: GpuMat.status()
  def check({:ok, token}, deadline) do
    with {:error, _} = error <- open(token, deadline) do
      Distribution.detach(deadline, fn -> Share.revoke(Handle.from_binary!(token)) end)
      error
    end
  end

  def check({:error, %Error{handle: %Handle{token: revoked}}}, deadline) do
    with {:error, %{reason: :expired}} <- open(revoked, deadline), do: :ok
  end

  def check({:error, _} = error, _deadline), do: error

  defp open(token, deadline) do
    case Open.open_token(token, copy: :never, timeout: Deadline.left_at_least(deadline)) do
      {:ok, mat} -> Buffer.release(mat)
      {:error, %{reason: :timeout}} = error -> error
      {:error, %{reason: :unreachable} = error} -> advise(%{error | reason: :not_exportable})
      {:error, error} -> advise(error)
    end
  end

  defp advise(error),
    do: {:error, %{error | message: "#{error.message}; subscribe with copy: :auto to get copies"}}
end
