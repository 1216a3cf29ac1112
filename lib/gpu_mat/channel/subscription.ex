defmodule GpuMat.Channel.Subscription do
  @moduledoc """
  What `GpuMat.Channel.subscribe/2` returns. It belongs to the process that subscribed.

  `ref` tags that process's `{:gpu_mat_frame, ref, delivery}` messages. When the channel
  ends, `{:DOWN, ref, :process, _, reason}` follows the last frame, with the channel's reason. The
  other fields are private.
  """

  @type t :: %__MODULE__{
          ref: reference(),
          channel: pid(),
          inlet: pid(),
          open: keyword(),
          mailbox: reference(),
          copies_ahead?: boolean()
        }

  @enforce_keys [:ref, :channel, :inlet, :open, :mailbox]
  defstruct @enforce_keys ++ [copies_ahead?: false]
end
