defmodule GpuMat.Error do
  @moduledoc """
  A failure at run time. Malformed arguments raise `ArgumentError` instead.

  Match on `reason`; `message` says what to do. `cuda_code` is the driver's `CUresult` when it
  was the driver that refused, and `exception` is the name of the class when Python has raised one.
  `row` is the place of a bad file in the list that `GpuMat.Image.preprocess/2` was given.
  `GpuMat.Cluster.recv/1` fills in `handle` and `meta`, and so does
  `GpuMat.Cluster.send/3` when a move has timed out.

  | Reason | Meaning |
  |---|---|
  | `:closed` | The channel has stopped, or the Python object was closed |
  | `:compile` | A kernel's source has errors; the message has the log |
  | `:cuda` | The driver failed |
  | `:expired` | The handle was used up, revoked or has timed out |
  | `:finish` | A batch's `finish` function failed |
  | `:foreign_frame` | The mat is not a loan from this channel |
  | `:init` | A pool's `init` function failed |
  | `:invalid_file` | The file is not a whole safetensors file, or has a type that GpuMat lacks |
  | `:invalid_handle` | The handle is damaged or edited |
  | `:invalid_image` | The bytes are not a whole picture, in a format that the call takes |
  | `:invalid_message` | The bytes are not a `GpuMat.Message`, or are past its limits |
  | `:invalid_pointer` | The address or IPC handle names no usable memory |
  | `:invalid_video` | The file is cut, damaged, or not a video |
  | `:limit` | Too many peers, handles, leases, descriptors, mappings or Python objects; a ring that is too small; a picture that is too large; a full queue |
  | `:no_cuda` | There is no driver, or no such GPU |
  | `:no_nx` | The application does not have Nx |
  | `:not_contiguous` | A bare pointer needs a dense mat |
  | `:not_exportable` | The memory cannot leave in the form asked for |
  | `:not_found` | There is no such file, shard, tensor or entry of a store |
  | `:not_rows` | A keyword list is among the arguments of a batched function |
  | `:out_of_bounds` | The layout overflows or leaves the buffer |
  | `:out_of_memory` | The device or the `:memory_limit` is full, even after collecting |
  | `:overloaded` | A Python pool's queue is full |
  | `:owner_down` | The OS process that allocated the buffer has ended, or its channel crashed |
  | `:prepare` | A batch's `prepare`, `group_by` or `cost` function failed |
  | `:python` | A Python script raised an exception, or its result cannot be used |
  | `:read_only` | The mat does not allow writing |
  | `:released` | The mat was released or moved |
  | `:shared` | Readers exclude this write, or writers this read handle |
  | `:system` | The operating system failed in some other way |
  | `:timeout` | The deadline passed |
  | `:unavailable` | Something that the call needs is missing: NVRTC, Evision, a usable Python, or a JPEG back end that was named |
  | `:unhealthy` | A check of `GpuMat.doctor/2` has failed |
  | `:unreachable` | The owner or receiver cannot be reached |
  | `:unsupported` | A peer runs an older GpuMat, which cannot do this |
  | `:worker_down` | A Python worker or its pool ended during the call, or before an object's call |
  | `:wrong_device` | The memory is on another device than the call needs |
  | `:wrong_node` | The mat, stream or channel belongs to another node |

  Later versions may add reasons.
  """

  @type t :: %__MODULE__{
          reason: atom(),
          message: String.t(),
          cuda_code: non_neg_integer() | nil,
          exception: String.t() | nil,
          row: non_neg_integer() | nil,
          handle: term(),
          meta: term()
        }

  defexception [:reason, :message, :cuda_code, :exception, :row, :handle, :meta]
end

defimpl Inspect, for: GpuMat.Error do
  import Inspect.Algebra

  # Leaves out the fields that are nil, as most are.
  @spec inspect(GpuMat.Error.t(), Inspect.Opts.t()) :: Inspect.Algebra.t()
  def inspect(error, opts) do
    fields =
      for %{field: field} <- GpuMat.Error.__info__(:struct),
          field != :__exception__ and Map.get(error, field) != nil,
          do: concat("#{field}: ", to_doc(Map.get(error, field), opts))

    container_doc("%GpuMat.Error{", fields, "}", opts, fn doc, _opts -> doc end, break: :strict)
  end
end
