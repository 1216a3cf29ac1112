defmodule GpuMat.Python.Contents do
  @moduledoc false
  # What a term holds, from one walk through it, and a way to send a large one between processes.

  alias GpuMat.Args.Layout
  alias GpuMat.Native.Mat

  @type t :: %__MODULE__{
          mats: [GpuMat.t()],
          handles?: boolean(),
          tensors?: boolean(),
          values: non_neg_integer(),
          bytes: non_neg_integer()
        }
  @type packed :: {:term, term()} | {:external, binary(), [GpuMat.t()]}

  # `mats` are in the order of `GpuMat.Sharing.Tree.leaves/2`, and `bytes` includes them.
  defstruct mats: [], handles?: false, tensors?: false, values: 0, bytes: 0

  @bytes_per_value 16
  # The VM cannot pause while it copies a message, and this many values take it about 0.1 ms.
  @most_copied 20_000

  @spec of(term()) :: t()
  def of(term) do
    {values, bytes, found} = walk(term, [], 0, 0, %__MODULE__{})
    bytes = bytes + values * @bytes_per_value
    %{found | mats: :lists.reverse(found.mats), values: values, bytes: bytes}
  end

  # `later` has the terms that are still to be visited.
  defp walk([head | tail], later, values, bytes, found) when is_number(head) or is_atom(head),
    do: walk(tail, later, values + 1, bytes, found)

  defp walk([head | tail], later, values, bytes, found),
    do: walk(head, [tail | later], values + 1, bytes, found)

  defp walk(%GpuMat{} = mat, later, values, bytes, found) do
    %{type: type, shape: shape} = Mat.well_formed!(mat)
    next(later, values, bytes + Layout.bytes(type, shape), %{found | mats: [mat | found.mats]})
  end

  defp walk(%GpuMat.Handle{}, later, values, bytes, found),
    do: next(later, values, bytes, %{found | handles?: true})

  defp walk(%{__struct__: Nx.Tensor}, later, values, bytes, found),
    do: next(later, values, bytes, %{found | tensors?: true})

  defp walk(map, later, values, bytes, found) when is_map(map),
    do: walk(:maps.to_list(map), later, values, bytes, found)

  defp walk(tuple, later, values, bytes, found) when is_tuple(tuple),
    do: walk(Tuple.to_list(tuple), later, values, bytes, found)

  defp walk(binary, later, values, bytes, found) when is_binary(binary),
    do: next(later, values, bytes + byte_size(binary), found)

  defp walk(_other, later, values, bytes, found), do: next(later, values, bytes, found)

  defp next([], values, bytes, found), do: {values, bytes, found}
  defp next([term | later], values, bytes, found), do: walk(term, later, values, bytes, found)

  @doc "A form of the term that is quick to send. It keeps the term's `mats`, which a binary cannot."
  @spec pack(term(), non_neg_integer(), [GpuMat.t()]) :: packed()
  def pack(term, values, _mats) when values <= @most_copied, do: {:term, term}
  def pack(term, _values, mats), do: {:external, :erlang.term_to_binary(term), mats}

  @spec unpack(packed()) :: term()
  def unpack({:term, term}), do: term

  def unpack({:external, binary, mats}) do
    term = :erlang.binary_to_term(binary)
    GpuMat.Sharing.Tree.replace(term, GpuMat, mats)
  end
end
