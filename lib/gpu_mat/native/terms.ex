defmodule GpuMat.Native.Terms do
  @moduledoc false
  # How a mat is shared, as the NIF takes it. Nil means no limit.

  require Record
  alias GpuMat.Native

  Record.defrecord(:terms,
    access: :read,
    opens: 1,
    ttl: nil,
    move: false,
    tags: [],
    copy: false,
    stream: nil,
    receipt: nil,
    timeout: nil
  )

  @type t ::
          record(:terms,
            access: GpuMat.access(),
            opens: pos_integer() | nil,
            ttl: non_neg_integer() | nil,
            move: boolean(),
            tags: [integer()],
            copy: boolean(),
            stream: Native.stream(),
            receipt: Native.receipt() | nil,
            timeout: non_neg_integer() | nil
          )
end
