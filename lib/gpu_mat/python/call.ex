defmodule GpuMat.Python.Call do
  @moduledoc false
  # One call or stream, as its caller hands it to a pool. The caller has done all the work that grows
  # with the arguments, so the pool's server never looks into `args`.

  alias GpuMat.Python.{Job, Slots}

  @typedoc "An alias of the caller's, to which one answer is sent. An object's close has no caller."
  @type id :: reference() | {:close, Job.id()}

  @type t :: %__MODULE__{
          id: id() | nil,
          caller: pid() | nil,
          kind: Job.kind(),
          function: String.t(),
          object: Job.id() | nil,
          worker: Slots.worker() | nil,
          owner: pid() | nil,
          args: binary() | GpuMat.Python.Contents.packed(),
          frozen: [GpuMat.t()],
          bytes: non_neg_integer(),
          group: term(),
          rows: non_neg_integer(),
          size: pos_integer(),
          cost: non_neg_integer(),
          budget: pos_integer() | :infinity,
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
            # The object whose method is called, and its worker.
            object: nil,
            worker: nil,
            # The process with which the object that this call makes will end.
            owner: nil,
            # A message. A batched call has its `{args, kwargs}` instead, which are encoded later.
            args: "",
            # The mats in a batched call's arguments. They are the pool's to release.
            frozen: [],
            # What the arguments hold, mats included.
            bytes: 0,
            # Calls of one group may be joined, up to `size` rows and a cost of `budget`. They wait
            # `wait` ms for each other.
            group: :single,
            rows: 1,
            size: 1,
            cost: 0,
            budget: :infinity,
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

  @doc "Makes it a call of an object's method."
  @spec on(t(), Job.id(), Slots.worker()) :: t()
  def on(call, object, worker),
    do: %{call | object: object, worker: worker, group: group_of(object)}

  @spec group_of(Job.id() | nil) :: term()
  def group_of(object), do: {:object, object}
end
