defmodule GpuMat.Python.Job do
  @moduledoc false
  # What a worker is given: one call, one stream, one batch of calls, or an object to make or to
  # close. Its id is that of its requests on the wire.
  #
  #     :preparing   a batch's process joins the arguments
  #     :ready       the batch waits for a worker
  #     :running     a worker has it. Calls and streams begin here
  #     :answered    the reply is being opened. A batch that goes in parts is then :ready again
  #
  # A job lasts until no caller waits for it and no worker has it.

  alias GpuMat.Python.{Call, Wire}

  @type id :: non_neg_integer()
  @type kind :: :call | :stream | :batch | :object | :close
  @type stage :: :preparing | :ready | :running | :answered

  @type t :: %__MODULE__{
          id: id(),
          kind: kind(),
          function: String.t(),
          object: id() | nil,
          calls: [Call.t()],
          present: non_neg_integer(),
          alone?: boolean(),
          number: non_neg_integer(),
          stage: stage(),
          formed: integer(),
          began: integer() | nil,
          request: Wire.request() | nil,
          worker: term(),
          cancelled?: boolean(),
          stalled?: boolean(),
          listener: Call.id() | nil,
          pending: [term()],
          unopened: binary() | nil,
          timer: integer() | nil
        }

  @enforce_keys [:id, :kind, :function, :calls, :present, :alone?, :number, :formed]
  defstruct [
    :id,
    :kind,
    :function,
    # The object that it makes, uses or closes.
    :object,
    # Its calls, how many of their callers still wait, and whether it was formed of just one.
    :calls,
    :present,
    :alone?,
    # Its place among the calls.
    :number,
    # When it left the queue, and when a worker first got it.
    :formed,
    :began,
    :request,
    :worker,
    # Where the next answer goes, once a call's or a stream's caller has asked for one.
    :listener,
    # The last message that was passed on. It is revoked unless it is known to have been opened.
    :unopened,
    # When a cancelled job is overdue, or when a stream that is not read has stalled.
    :timer,
    stage: :preparing,
    cancelled?: false,
    stalled?: false,
    # The answers that the caller has not asked for yet.
    pending: []
  ]
end
