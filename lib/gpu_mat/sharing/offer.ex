defmodule GpuMat.Sharing.Offer do
  @moduledoc false
  # What a handle offers: the layout, access and owner that are encoded in its bytes (its `token`).
  # Reading them does not contact the owner.

  alias GpuMat.{Handle, Native}
  alias GpuMat.Args.{Layout, Options}
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Result

  @type t :: %{
          token: binary(),
          layout: Native.layout(),
          bytes: non_neg_integer(),
          access: GpuMat.access(),
          moved?: boolean(),
          owner: String.t()
        }

  @doc "Reads a handle, and checks that its visible fields still agree with its token."
  @spec read(term()) :: Result.t(t())
  def read(%Handle{type: type, shape: shape, access: access, token: token}) do
    case is_binary(token) && read_token(token) do
      {:ok, %{layout: {^type, ^shape, _, _}, access: ^access}} = ok ->
        ok

      {:error, _} = error ->
        error

      _ ->
        Result.error(
          :invalid_handle,
          "the handle's fields were edited: open it as it came, and take a view of the mat"
        )
    end
  end

  def read(other), do: Options.malformed!("a %GpuMat.Handle{}", other)

  @spec read_token(binary()) :: Result.t(t())
  def read_token(token) do
    with {:ok, %{layout: {type, shape, _, _}} = said} <- Call.wrap(Native.describe_handle(token)),
         do: {:ok, Map.merge(said, %{token: token, bytes: Layout.bytes(type, shape)})}
  end
end
