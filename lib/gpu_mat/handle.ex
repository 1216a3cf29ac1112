defmodule GpuMat.Handle do
  @moduledoc """
  The right to open a view of a buffer, made by `GpuMat.share/2`.

  A handle is a small plain term: send it, store it or pass it through a third node. Whoever has
  it can open it, so treat it as a secret. `type`, `shape` and `access` describe the mat that it
  opens as; `token` is private.

      iex> handle = GpuMat.share!(GpuMat.upload!(<<1, 2, 3>>, :u8, {3}))
      iex> {:ok, same} = handle |> GpuMat.Handle.to_binary() |> GpuMat.Handle.from_binary()
      iex> GpuMat.with_open(same, &GpuMat.download!/1)
      {:ok, <<1, 2, 3>>}
  """

  alias GpuMat.{Error, Native}
  alias GpuMat.Args.Options
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Result

  @type t :: %__MODULE__{
          type: GpuMat.type(),
          shape: GpuMat.shape(),
          access: GpuMat.access(),
          token: binary()
        }

  @derive {Inspect, only: [:type, :shape, :access]}
  @enforce_keys [:type, :shape, :access, :token]
  defstruct @enforce_keys

  @doc "The handle as bytes, for other languages. `docs/protocol.md` has the format."
  @spec to_binary(t()) :: binary()
  def to_binary(%__MODULE__{token: token}) when is_binary(token), do: token
  def to_binary(other), do: Options.malformed!("a %GpuMat.Handle{}", other)

  @doc """
  Reads the result of `to_binary/1`. Damage of any kind gives `:invalid_handle`.

      iex> {:error, error} = GpuMat.Handle.from_binary("not a handle")
      iex> error.reason
      :invalid_handle
  """
  @spec from_binary(binary()) :: {:ok, t()} | {:error, Error.t()}
  def from_binary(token) when is_binary(token) do
    with {:ok, %{layout: {type, shape, _, _}, access: access}} <-
           Call.wrap(Native.describe_handle(token)) do
      {:ok, %__MODULE__{type: type, shape: shape, access: access, token: token}}
    end
  end

  def from_binary(other), do: Options.malformed!("a binary", other)

  @doc "Like `from_binary/1`, but raises."
  @spec from_binary!(binary()) :: t()
  def from_binary!(token), do: Result.unwrap!(from_binary(token))
end
