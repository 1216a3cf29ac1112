defmodule GpuMat.Transfer do
  @moduledoc false
  # Protocol: the functions that other nodes call on a buffer's owner. Other versions call them
  # by this module's name, so the name, the arguments and the messages must keep working. The first
  # argument is the protocol's version.
  #
  # To copy a handle's bytes, the receiver spawns `serve/3` on the owner's node as the sender:
  #
  #     sender -> receiver   {:chunk, first_byte, binary}   in order, within the sender's window
  #     receiver -> sender   :ack, or {:ack, count}         for each chunk, or for several small ones
  #     sender -> receiver   :end, or {:error, reason, message}
  #     receiver -> sender   :commit                        the open is now used up
  #     sender               exits normally
  #
  # If the receiver exits before `:commit`, the open is given back. If the link is lost after
  # `:end`, the sender cannot tell whether the receiver has succeeded, and counts the open as used.

  alias GpuMat.Sharing.{CopySender, InPlace}

  @spec serve(1, binary(), pid()) :: term()
  def serve(1, token, receiver), do: CopySender.serve(token, receiver)

  @spec revoke(1, binary()) :: :ok | {reason :: atom(), message :: String.t()}
  def revoke(1, token) do
    with {:error, error} <- InPlace.revoke(token), do: {error.reason, error.message}
  end
end
