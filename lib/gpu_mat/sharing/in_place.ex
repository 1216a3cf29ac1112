defmodule GpuMat.Sharing.InPlace do
  @moduledoc false
  # Opens or revokes a handle whose owner is on this machine. The NIF reaches the owner through its
  # socket and shared memory, so distribution plays no part. An owner on another machine gives
  # `:unreachable`; `GpuMat.Sharing.Remote` is for that case.

  alias GpuMat.Native
  alias GpuMat.Memory.{Debt, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline, Result}
  alias GpuMat.Sharing.Offer

  @doc """
  The fast way to open: takes one of the handle's opens in shared memory, without asking the owner.

  Returns nil if that is not possible, or if the token's type, shape and access are not those
  `expected`. The caller then uses `open/3`, which succeeds or says why it cannot.
  """
  @spec claim(term(), tuple() | nil) :: {:ok, GpuMat.t()} | nil
  def claim(token, expected) do
    Debt.collect_if_due()
    with {made, layout} <- Native.claim(token, expected), do: {:ok, Mat.from_native(made, layout)}
  end

  @doc """
  Opens by asking the owner.

  A provisional open is for making a copy. It is used up only by `GpuMat.Native.confirm/1`; if the
  mat is released before that, the handle can be opened again.
  """
  @spec open(Offer.t(), timeout(), boolean()) :: Result.t(GpuMat.t())
  def open(offer, timeout, provisional?) do
    deadline = Deadline.new(timeout)
    nif = &Native.open(&1, offer.token, {Deadline.ms(deadline), provisional?}, Config.place())

    with {:ok, made} <- Pressure.run(nif, deadline),
         do: {:ok, Mat.from_native(made, offer.layout)}
  end

  @spec revoke(binary(), Deadline.t()) :: GpuMat.status()
  def revoke(token, deadline \\ Deadline.new(Deadline.default_timeout())) do
    Result.done(Call.run(&Native.revoke_handle(&1, token, Deadline.ms(deadline), Config.place())))
  end
end
