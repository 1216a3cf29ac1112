defmodule GpuMat.Python.Client do
  @moduledoc false
  # Chooses the pool for a call or a stream, and tries again where that is allowed.

  alias GpuMat.Native.Call
  alias GpuMat.Python.{Directory, Remote, Session}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.Distribution

  # After these errors the script has not seen the call, so another pool may.
  @refusals [:overloaded, :unreachable]

  @spec call(term(), Session.request(), Deadline.t(), non_neg_integer()) :: Call.result(term())
  def call(name, request, deadline, retries) do
    request = put_elem(request, 0, if(retries > 0, do: :attempt, else: :call))

    case first_with_room(name, deadline, &module(&1).call(&1, request, deadline)) do
      {:error, %{reason: :worker_down}} when retries > 0 ->
        call(name, request, deadline, retries - 1)

      result ->
        result
    end
  end

  @spec stream(term(), Session.request(), timeout()) :: Enumerable.t()
  def stream(name, request, timeout) do
    start = fn ->
      deadline = Deadline.new(timeout)
      Call.unwrap!(first_with_room(name, deadline, &open(&1, request, deadline)))
    end

    next = fn
      {session, :next} -> emit(session, module(session.pool).next(session, Deadline.new(timeout)))
      {session, first} -> emit(session, first)
    end

    Stream.resource(start, next, fn {session, _} -> module(session.pool).close(session, false) end)
  end

  # A refusal comes in place of the first item.
  defp open(pool, request, deadline) do
    with {:ok, session} <- module(pool).open(pool, request, deadline) do
      case module(pool).next(session, deadline) do
        {:error, _} = error -> tap(error, fn _ -> module(pool).close(session, false) end)
        first -> {:ok, {session, first}}
      end
    end
  end

  defp emit(session, :done), do: {:halt, {session, :done}}
  defp emit(session, result), do: {[Call.unwrap!(result)], {session, :next}}

  @doc "Sends a pool's server a request."
  @spec ask(term(), term(), Deadline.t()) :: term()
  def ask(name, request, deadline) do
    with {:ok, [pool | _]} <- Directory.find(name, deadline) do
      case Distribution.call(pool, request, deadline) do
        {:ok, reply} -> reply
        :timeout -> Session.timed_out(pool)
        :unreachable -> Call.error(:unreachable, "the pool #{inspect(name)} has stopped")
      end
    end
  end

  defp first_with_room(name, deadline, fun),
    do: with({:ok, pools} <- Directory.find(name, deadline), do: try_each(pools, fun))

  defp try_each([pool], fun), do: fun.(pool)

  defp try_each([pool | others], fun) do
    case fun.(pool) do
      {:error, %{reason: reason}} when reason in @refusals -> try_each(others, fun)
      result -> result
    end
  end

  defp module(pool) when node(pool) == node(), do: Session
  defp module(_pool), do: Remote
end
