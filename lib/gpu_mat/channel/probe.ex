defmodule GpuMat.Channel.Probe do
  @moduledoc false
  # Shows whether a subscriber on another node can map the ring, before any frame depends on it.
  #
  # The channel answers `:probe` with a handle to memory of the ring's kind:
  #
  #   1. a new buffer of one byte, so that a subscriber that stops here keeps no slot;
  #   2. if there is no room for that, an empty view of a slot that nobody is writing;
  #   3. if all are on loan too, an error that carries a revoked handle. Trying to open that still
  #      shows whether the subscriber reaches the owner and sees the device.

  import GpuMat.Native.Terms, only: [terms: 1]

  alias GpuMat.{Error, Handle, Native}
  alias GpuMat.Args.Placement
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline}
  alias GpuMat.Sharing.{Distribution, Open, Share}

  @ttl 5_000

  @doc "Allocates without collecting garbage, which cannot shrink a ring."
  @spec share_new(keyword()) :: Call.result(binary())
  def share_new(placement) do
    {layout, _, _, _, _, _, _} = wanted = Placement.wanted!(:u8, {1}, placement, :write, true)
    Config.apply_memory_limit()

    with {:ok, made} <- Call.run(&Native.allocate(&1, wanted, nil)),
         mat = Mat.from_native(made, layout),
         {:ok, handle} <- Buffer.using(mat, &Share.share(&1, ttl: @ttl)),
         do: {:ok, handle.token}
  end

  @doc "The receipt comes back however this ends."
  @spec share_slot(Native.mat(), Native.receipt()) :: Call.result(binary())
  def share_slot({ref, _layout}, receipt) do
    empty = {ref, {{:u, 8}, {0}, {1}, 0}}
    Call.run(&Native.share(&1, empty, terms(ttl: @ttl, receipt: receipt), Config.place()))
  end

  @doc "The subscriber's side: takes the channel's answer."
  @spec check(Call.result(binary()), Deadline.t()) :: GpuMat.status()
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
