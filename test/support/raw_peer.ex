defmodule GpuMat.Test.RawPeer do
  @moduledoc false
  # A holder written from docs/protocol.md alone. Its lease lasts as long as the calling process.

  def socket_name(%{token: <<"GMAT", 1::16-little, owner::128-little, _::binary>>}) do
    "gpu_mat-" <> Base.encode16(<<owner::128>>, case: :lower)
  end

  def open(%{token: <<_::binary-32, id_and_secret::binary-24, _::binary>> = token} = handle) do
    hello = <<0::32, 3::16-little, 0::32, 3::64-little, "raw">>

    open =
      <<1::32-little, 1::64-little, id_and_secret::binary,
        binary_part(token, byte_size(token), -8)::binary, 1>>

    with {:ok, socket} <- :socket.open(:local, :seqpacket),
         :ok <- :socket.connect(socket, %{family: :local, path: <<0>> <> socket_name(handle)}),
         :ok <- :socket.send(socket, hello),
         :ok <- :socket.send(socket, open),
         {:ok, <<1::32-little, 1::64-little, 0::32, _::binary>>} <-
           reply(socket) do
      {:ok, socket}
    else
      refusal -> {:error, refusal}
    end
  end

  # Skips the packets that bring the open table and the claim log.
  defp reply(socket),
    do: with({:ok, <<_::32>>} <- :socket.recv(socket, 0, 10_000), do: reply(socket))
end
