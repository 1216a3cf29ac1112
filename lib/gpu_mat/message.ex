defmodule GpuMat.Message do
  @moduledoc """
  Turns a term with any number of mats into one binary, which Python reads with `gpu_mat.loads`
  and writes with `gpu_mat.dumps`. The binary has a handle for each mat, and none of their data.

      iex> ids = GpuMat.upload!(<<1, 2, 3>>, :u8, {3})
      iex> {:ok, binary} = GpuMat.Message.encode(%{ids: ids, size: {640, 480}})
      iex> {:ok, %{"ids" => opened, "size" => {640, 480}}} = GpuMat.Message.decode(binary)
      iex> GpuMat.download!(opened)
      <<1, 2, 3>>

  Both directions are all or nothing. A failed `encode/2` leaves no handle and moves no mat, and a
  failed `decode/2` uses none of the handles' opens. Between Elixir nodes, `GpuMat.share_all/2`
  keeps atoms and structs as they are.

  | Elixir sends | Python gets |
  |---|---|
  | `nil`, a boolean, a float, an integer of up to 64 bits | the same |
  | `:nan`, `:infinity`, `:neg_infinity` | `float` |
  | any other atom, a UTF-8 binary | `str` |
  | `{:bytes, binary}` | `bytes` |
  | a list, a tuple | `list`, `tuple` |
  | a map, a struct | `dict`, without the struct's name |
  | a mat, a `GpuMat.Handle`, an `Nx.Tensor` | `gpu_mat.Mat` |

  | Python sends | Elixir gets |
  |---|---|
  | `None`, `bool`, `int`, `float`, NumPy's scalars | the same, or `:nan`, `:infinity`, `:neg_infinity` |
  | `str`, `bytes`, `bytearray` | a binary |
  | `list`, `tuple` | a list, a tuple |
  | any mapping, a dataclass | a map |
  | an array or tensor of any library | a mat |

  A map's keys are values from the first rows, or tuples of them: not lists, maps or mats.

  The format is MessagePack, and `docs/protocol.md` has its bytes. Decoding runs no code and makes
  no atoms. A message has at most 1 GiB, 10 million values, 100 levels of nesting, and 65,535 items
  in a tuple.
  """

  alias GpuMat.Message.Codec
  alias GpuMat.Runtime.Result

  @doc """
  Shares each mat in the term, and returns the message. The options are those of `GpuMat.share/2`,
  and apply to every mat. A handle in the term is sent as it is.

  A value that cannot be sent, or a term past the limits, raises an error that says where it is:

      iex> GpuMat.Message.encode(%{files: ["a.jpg", <<255>>]})
      ** (ArgumentError) cannot send term[:files][1]: <<255>> is not UTF-8, so wrap it as {:bytes, binary}
  """
  @spec encode(term(), keyword()) :: GpuMat.result(binary())
  def encode(term, opts \\ []) do
    with {:ok, binary, _handles} <- Codec.encode(term, opts, []), do: {:ok, binary}
  end

  @doc """
  Reads a message, and opens its mats. The options are those of `GpuMat.open_all/2`.

  Bytes that are not a message, or are past the limits, give `:invalid_message`. Damage inside a
  handle gives `:invalid_handle`.

      iex> {:error, error} = GpuMat.Message.decode(<<0x93, 1, 2>>)
      iex> error.reason
      :invalid_message
  """
  @spec decode(binary(), keyword()) :: GpuMat.result(term())
  def decode(binary, opts \\ []), do: Codec.decode(binary, opts)

  @doc "Like `encode/2`, but raises."
  @spec encode!(term(), keyword()) :: binary()
  def encode!(term, opts \\ []), do: Result.unwrap!(encode(term, opts))

  @doc "Like `decode/2`, but raises."
  @spec decode!(binary(), keyword()) :: term()
  def decode!(binary, opts \\ []), do: Result.unwrap!(decode(binary, opts))
end
