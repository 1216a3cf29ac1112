defmodule GpuMat.Python.Call do
  @moduledoc false
  # One call or stream, as its caller hands it to a pool. The caller has done all the work that grows
  # with the arguments, so the pool's server never looks into `args`.

  @typedoc "An alias of the caller's, to which one answer is sent."
  @type id :: reference()

  @type t :: %__MODULE__{
          id: id() | nil,
          caller: pid() | nil,
          kind: :call | :stream | :batch,
          function: String.t(),
          args: binary() | GpuMat.Python.Contents.packed(),
          frozen: [GpuMat.t()],
          bytes: non_neg_integer(),
          group: term(),
          rows: non_neg_integer(),
          size: pos_integer(),
          wait: non_neg_integer(),
          timeout: timeout(),
          patience: pos_integer() | nil,
          retry?: boolean(),
          movable?: boolean(),
          linger?: boolean(),
          metadata: map(),
          number: non_neg_integer() | nil,
          arrived: integer() | nil,
          span: GpuMat.Python.Events.span()
        }

  defstruct id: nil,
            caller: nil,
            kind: :call,
            function: "",
            # A message. A batched call has its `{args, kwargs}` instead, which are encoded later.
            args: "",
            # The mats in a batched call's arguments. They are the pool's to release.
            frozen: [],
            # What the arguments hold, mats included.
            bytes: 0,
            # Calls of one group may be joined, up to `size` rows, and wait `wait` ms for each other.
            group: :single,
            rows: 1,
            size: 1,
            wait: 0,
            # How long a stream may keep its worker from others without reading.
            timeout: :infinity,
            # How long a worker waits for another process to open the arguments, if it must ask one.
            patience: nil,
            # Whether the call may run again after its worker has died.
            retry?: false,
            # Whether the caller would rather try another pool than wait for this one's workers.
            movable?: false,
            # Whether a stopping pool waits for the caller to leave, even after a batch's answer.
            linger?: false,
            metadata: %{},
            # The pool sets the rest. `number` orders the calls.
            number: nil,
            arrived: nil,
            span: nil
end
