defmodule GpuMat.Sharing.Offer do
  @moduledoc false
  # What a handle offers: the layout, access and owner that are encoded in its bytes (its `token`).
  # Reading them does not contact the owner.

  alias GpuMat.{Handle, Native}
  alias GpuMat.Args.{Layout, Options}
  alias GpuMat.Native.Call

  @type t :: %{
          token: binary(),
          layout: Native.layout(),
          bytes: non_neg_integer(),
          access: GpuMat.access(),
          moved?: boolean(),
          owner: String.t()
        }

  @doc "Reads a handle, and checks that its visible fields still agree with its token."
  @spec read(term()) :: Call.result(t())
  def read(%Handle{type: type, shape: shape, access: access, token: token}) do
    case is_binary(token) && read_token(token) do
      {:ok, %{layout: {^type, ^shape, _, _}, access: ^access}} = ok ->
        ok

      {:error, _} = error ->
        error

      _ ->
        Call.error(
          :invalid_handle,
          "the handle's fields were edited: open it as it came, and take a view of the mat"
        )
    end
  end

  def read(other), do: Options.malformed!("a %GpuMat.Handle{}", other)

  @spec read_token(binary()) :: Call.result(t())
  def read_token(token) do
    with {:ok, {{type, shape, _, _} = layout, access, moved?, owner}} <-
           Call.wrap(Native.describe_handle(token)) do
      {:ok,
       %{
         token: token,
         layout: layout,
         bytes: Layout.bytes(type, shape),
         access: access,
         moved?: moved?,
         owner: owner
       }}
    end
  end
end
