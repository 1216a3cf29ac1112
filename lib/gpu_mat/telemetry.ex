defmodule GpuMat.Telemetry do
  @moduledoc """
  The events that GpuMat emits if your application has `:telemetry`. GpuMat does not depend on it.

  | Event | When | Measurements | Metadata |
  |---|---|---|---|
  | `[:gpu_mat, :allocate]` | A call has made a buffer, new or from the cache | `bytes` | `type`, `shape`, `device`, `label` |
  | `[:gpu_mat, :share]` | A handle was made, or `GpuMat.Channel.publish/4` has a frame for one subscriber | `bytes` | `type`, `shape`, `access`, `opens`, `ttl`, `move` |
  | `[:gpu_mat, :open]` | A handle or a frame was opened | `bytes` | `type`, `shape`, `device`, `access`, `origin` |
  | `[:gpu_mat, :copy_fallback]` | An open could not map the memory, and copied it | `bytes`, `duration` | `node`, `reason`, `message` |
  | `[:gpu_mat, :load]` | `GpuMat.Safetensors.load/2` begins to read, has read more (about five times a second), or has read all | `bytes`, `total`, `duration` | `path`, `device` |
  | `[:gpu_mat, :expire]` | The `:ttl` of a handle to this node's buffer ended, with opens left | `bytes` | `device`, `label` |
  | `[:gpu_mat, :holder_down]` | An OS process that had opened this node's buffers has ended | `leases` | `node`, `os_pid` |
  | `[:gpu_mat, :owner_down]` | An OS process whose buffers this node had opened has ended | `count` | `node` |

  `bytes` is the size of the buffer for `:allocate` and `:expire`, what has been read of `total` for
  `:load`, and otherwise the size of the view.
  `duration` is in native time units. `origin` is `:shared` or `:copied`. `leases` counts the mats
  that the holder still had open, and `count` is 1.

  The first five are emitted by the calling process, after a success. The others come from one
  process of the `:gpu_mat` application. No event holds a mat or a handle, so a handler can neither
  keep memory alive nor leak a secret.

  A `GpuMat.Python` pool emits two spans from its own process. Each is a `:start` event with
  `system_time`, and a `:stop` event with `duration`.

  | Span | Covers | Metadata |
  |---|---|---|
  | `[:gpu_mat, :python, :queue]` | One call's wait, until it is given to a worker or to a batch | `pool`, `function`, `metadata` |
  | `[:gpu_mat, :python, :run]` | A worker's time on one call, stream or batch | `pool`, `function`, `batch_size`, `calls`, `metadata` |

  `metadata` is the call's option of that name. For `:run` it is a list, with that of each call.
  `batch_size` counts rows, and is a measurement too. A `:stop` also has `result`: `:ok`, the reason of
  an error, `:refused`, or `:abandoned` if the callers had left.

  These events have the measurement `count`, which is 1, and the metadata `pool`:

  | Event | When | More metadata |
  |---|---|---|
  | `[:gpu_mat, :python, :refused]` | The pool has not taken a call | `function`, `metadata`, and `reason`: `:max_queue`, `:max_queue_bytes`, `:max_objects`, `:stopping`, or `:not_ready` if the call goes on to another pool |
  | `[:gpu_mat, :python, :worker, :start]` | A worker is being started | `device` |
  | `[:gpu_mat, :python, :worker, :ready]` | It has run `setup` | `device`, `os_pid` |
  | `[:gpu_mat, :python, :worker, :down]` | It has ended, or failed to start | `device`, `os_pid`, `planned`, and `error` unless it was planned |

  A worker's events also measure the `duration` since its start.

  Without `:telemetry` no event is built. With it, an event that has no handler costs one lookup.

  ## Metrics

  With `:telemetry_metrics` in your application, this list describes a pool and its node:

      import Telemetry.Metrics

      seconds = [unit: {:native, :second}, reporter_options: [buckets: [0.001, 0.01, 0.1, 1, 10]]]
      rows = [reporter_options: [buckets: [1, 4, 16, 64]]]

      [
        distribution("gpu_mat.python.queue.stop.duration", [tags: [:function, :result]] ++ seconds),
        distribution("gpu_mat.python.run.stop.duration", [tags: [:function, :result]] ++ seconds),
        distribution("gpu_mat.python.run.stop.batch_size", [tags: [:function]] ++ rows),
        counter("gpu_mat.python.refused.count", tags: [:reason]),
        counter("gpu_mat.python.worker.down.count", tags: [:planned]),
        sum("gpu_mat.allocate.bytes"),
        sum("gpu_mat.copy_fallback.bytes", tags: [:reason]),
        sum("gpu_mat.expire.bytes")
      ]

  For LiveDashboard, return it from the `metrics/0` of your telemetry module. For PromEx, give it to
  `Event.build/2` in a plugin's `event_metrics/1`. Add the tag `:pool` if you have several, and each has a name.

  The memory in use is not an event. Poll `GpuMat.stats/0` for it, as `examples/service` does.
  """

  @doc """
  The name of every event in the first table, for `:telemetry.attach_many/4`.

      iex> [:gpu_mat, :open] in GpuMat.Telemetry.events()
      true
  """
  @spec events() :: [[atom()]]
  def events do
    for name <- ~w(allocate share open copy_fallback load expire holder_down owner_down)a,
        do: [:gpu_mat, name]
  end

  @doc """
  The names of the events of `GpuMat.Python`.

      iex> [:gpu_mat, :python, :run, :stop] in GpuMat.Telemetry.python_events()
      true
  """
  @spec python_events() :: [[atom()]]
  def python_events do
    spans = for span <- [:queue, :run], edge <- [:start, :stop], do: [span, edge]
    workers = for event <- [:start, :ready, :down], do: [:worker, event]
    for name <- spans ++ [[:refused] | workers], do: [:gpu_mat, :python | name]
  end
end
