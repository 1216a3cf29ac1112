defmodule GpuMat.Sharing.Parcel do
  @moduledoc false
  # A term on its way to or from a store: its outline, and a handle for each of its mats. In the
  # outline a mat's `ref` is its number. So handles that the user has put in the term stay as they are.

  alias GpuMat.Args.Layout
  alias GpuMat.Native.Mat
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.{Share, Tree}

  @type t :: {outline :: term(), [GpuMat.Handle.t()]}

  @spec split(term()) :: {outline :: term(), [GpuMat.t()]}
  def split(term) do
    mats = Enum.map(Tree.leaves(term, GpuMat), &Mat.well_formed!/1)

    {Tree.replace(term, GpuMat, Enum.with_index(mats, &%{&1 | ref: &2, mark: nil, frame: nil})),
     mats}
  end

  @spec join(term(), [GpuMat.t()]) :: term()
  def join(outline, mats) do
    mats = List.to_tuple(mats)

    Tree.replace(
      outline,
      GpuMat,
      for(%{ref: number} <- Tree.leaves(outline, GpuMat), do: elem(mats, number))
    )
  end

  @doc "The handles last until the process `ticket` exits or cannot be reached."
  @spec share(term(), [GpuMat.t()], pid(), timeout()) :: Result.t(t())
  def share(outline, mats, ticket, timeout) do
    opts = [ttl: :infinity, watch: false, timeout: timeout]

    with {:ok, handles} <- Share.share_all(mats, opts, [{ticket, :down}]),
         do: {:ok, {outline, handles}}
  end

  @spec bytes([GpuMat.t()]) :: non_neg_integer()
  def bytes(mats), do: mats |> Enum.map(&Layout.bytes(&1.type, &1.shape)) |> Enum.sum()
end
