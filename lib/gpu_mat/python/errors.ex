defmodule GpuMat.Python.Errors do
  @moduledoc false
  # The words of the errors that a pool's callers get.

  alias GpuMat.Error
  alias GpuMat.Python.{Job, Settings}

  @typedoc """
  Where a call was when its caller gave up: the ms that it had been in the queue and in a worker, and
  its job's stage if it had one. `failure` says why the last worker could not start.
  """
  @type progress :: %{
          queued_ms: non_neg_integer(),
          running_ms: non_neg_integer() | nil,
          stage: Job.stage() | nil,
          queue: non_neg_integer(),
          workers: non_neg_integer(),
          failure: String.t() | nil
        }

  @doc "How an error names a pool."
  @spec label(term()) :: String.t()
  def label({:distributed, name}), do: inspect(name)

  def label({name, node}) when is_atom(name) and name != :global and is_atom(node),
    do: label(name)

  def label(name), do: inspect(name)

  @doc "Names the function in an exception's error."
  @spec raised(Error.t(), String.t()) :: Error.t()
  def raised(error, function), do: %{error | message: "#{function} raised #{error.message}"}

  @spec broken(Error.t()) :: Error.t()
  def broken(error),
    do: %{
      error
      | message: "#{error.message}\nCUDA is broken in that worker, so it is being replaced."
    }

  @doc "A reply's mats cannot be opened if their owner, the worker, has ended."
  @spec of_reply(result) :: result when result: term()
  def of_reply({:error, %{reason: :owner_down}}),
    do: {:error, down("the worker ended before its result could be opened")}

  def of_reply(result), do: result

  @doc "The error in the exit reason of a worker's process."
  @spec worker_ended(term()) :: Error.t()
  def worker_ended({:shutdown, %Error{} = error}), do: error
  def worker_ended(reason), do: down("a worker was lost: #{Exception.format_exit(reason)}")

  @spec pool_ended(String.t(), term()) :: Error.t()
  def pool_ended(pool, reason) when reason in [:normal, :shutdown],
    do:
      down(
        "the pool #{pool} stopped before the call had ended. Its :shutdown is the time for that"
      )

  def pool_ended(pool, :noproc), do: down("the pool #{pool} has stopped")
  def pool_ended(_pool, {:shutdown, %Error{} = failed_start}), do: down(failed_start.message)

  def pool_ended(pool, reason),
    do: down("the pool #{pool} has stopped: #{Exception.format_exit(reason)}")

  @doc "The error for each way in which a pool can refuse a call."
  @spec refusals(String.t(), Settings.t()) :: %{atom() => Error.t()}
  def refusals(pool, settings) do
    full = &%Error{reason: :overloaded, message: "the queue of #{pool} is full: its #{&1}"}
    closed = &%Error{reason: :unreachable, message: "the pool #{pool} #{&1}"}

    %{
      max_queue: full.(":max_queue is #{number(settings.max_queue)} calls"),
      max_queue_bytes: full.(":max_queue_bytes is #{number(settings.max_queue_bytes)}"),
      max_objects: %Error{
        reason: :limit,
        message: "#{pool} has its :max_objects of #{number(settings.max_objects)}: close some"
      },
      not_ready: closed.("has no worker that is ready"),
      stopping: closed.("is stopping")
    }
  end

  @doc "`what` is the pool and the function. `progress` is nil if the pool does not know the call."
  @spec timed_out(String.t(), timeout(), progress() | String.t() | nil) :: Error.t()
  def timed_out(what, timeout, progress),
    do: %Error{
      reason: :timeout,
      message: "#{what} timed out after #{number(timeout)} ms#{where(progress)}"
    }

  defp where(nil), do: ""
  defp where(<<_::binary>> = cause), do: ": #{cause}"

  defp where(%{workers: 0, running_ms: nil, failure: nil}),
    do:
      ", while no worker was ready. The pool is starting: GpuMat.Python.ready?/1 says when it has"

  defp where(%{workers: 0, running_ms: nil, failure: failure}),
    do: ", while no worker was ready. Its workers are failing to start: #{failure}"

  defp where(%{stage: :preparing, queued_ms: queued}),
    do: ", while its batch was in :prepare, after #{number(queued)} ms in the queue"

  defp where(%{running_ms: running, queued_ms: queued} = progress)
       when running == nil or running < queued,
       do:
         ", #{number(queued)} of them in a queue of #{number(progress.queue)} call(s). " <>
           "Add workers, or lower :max_queue"

  defp where(%{running_ms: running, stage: stage}) do
    place = if stage == :answered, do: "in a worker and in :finish", else: "in a worker"
    ", #{number(running)} of them #{place}. Raise :timeout, or make the function faster"
  end

  @spec stalled(String.t(), timeout()) :: Error.t()
  def stalled(what, timeout),
    do: %Error{
      reason: :timeout,
      message:
        "the stream of #{what} was ended, because it was not read for #{number(timeout)} ms while " <>
          "others waited for its worker or object. Read it faster, or raise its :timeout"
    }

  @spec object_closed() :: Error.t()
  def object_closed,
    do: %Error{
      reason: :closed,
      message: "the object was closed, or the process that made it has exited"
    }

  @spec object_lost() :: Error.t()
  def object_lost, do: down("the object has ended with its worker: make a new one")

  @spec retired(timeout()) :: Error.t()
  def retired(ms),
    do:
      down("the worker was replaced, and has had its :retire_after of #{number(ms)} ms to finish")

  @doc "The error for what one of a batch's functions has raised, thrown or exited with."
  @spec callback(atom(), atom(), {Exception.kind(), term(), Exception.stacktrace()}) :: Error.t()
  def callback(_reason, _option, {:error, %Error{} = error, _stack}), do: error

  def callback(reason, option, {kind, why, stack}),
    do: %Error{
      reason: reason,
      message: "#{inspect(option)} failed: " <> Exception.format(kind, why, stack)
    }

  defp down(message), do: %Error{reason: :worker_down, message: message}
  defp number(count), do: String.replace("#{count}", ~r/\B(?=(\d{3})+$)/, ",")
end
