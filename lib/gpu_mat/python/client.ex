defmodule GpuMat.Python.Client do
  @moduledoc false
  # Chooses the pool for a call or a stream, and tries again where that is allowed.

  alias GpuMat.Error
  alias GpuMat.Python.{Directory, Errors, Object, Remote, Request, Session}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.Distribution

  # How many ms pass between two looks at pools of which none has a worker.
  @pause 50
  # How long another node has to say whether its pool is ready.
  @probe 500

  @spec call(Request.t()) :: Result.t(term())
  def call(request), do: attempt(Request.start(request))

  defp attempt(%{retries: retries} = request) do
    {outcome, session} = open(request)
    close(session, match?({:ok, _}, outcome))

    if retries > 0 and
         (match?({:lost, _}, outcome) or match?({:error, %{reason: :worker_down}}, outcome)),
       do: attempt(%{request | retries: retries - 1, alone?: true}),
       else: result(outcome)
  end

  @spec stream(Request.t()) :: Enumerable.t()
  def stream(request) do
    next = fn
      {:next, %module{} = session} -> emit(module.next(session, Request.start(request)), session)
      {first, session} -> emit(first, session)
    end

    Stream.resource(fn -> open(Request.start(request)) end, next, &close(elem(&1, 1), false))
  end

  defp emit(:done, session), do: {:halt, {:done, session}}
  defp emit(outcome, session), do: {[Result.unwrap!(result(outcome))], {:next, session}}

  defp result({:refused, _why, error}), do: {:error, error}
  defp result({:lost, error}), do: {:error, error}
  defp result(result), do: result

  defp close(nil, _complete?), do: :ok
  defp close(%module{} = session, complete?), do: module.close(session, complete?)

  defp open(request) do
    case Directory.find(request.pool, request.deadline) do
      {:ok, [pool]} -> module(pool).open(pool, request)
      {:ok, pools} -> try_each(pools, request, [])
      error -> {error, nil}
    end
  end

  defp try_each([pool | others], request, refusals) do
    case module(pool).open(pool, %{request | movable?: true}) do
      {{:refused, _, _} = refusal, session} ->
        close(session, false)
        try_each(others, request, [refusal | refusals])

      taken ->
        taken
    end
  end

  # If no pool is full and one is starting, the call waits for whichever is ready first.
  defp try_each([], request, refusals) do
    full = Enum.find(refusals, &(elem(&1, 2).reason in [:overloaded, :limit]))

    cond do
      full || not List.keymember?(refusals, :not_ready, 1) ->
        {full || hd(refusals), nil}

      Deadline.left(request.deadline) == 0 ->
        {Request.timed_out(request, "no pool of that name had a worker that was ready"), nil}

      true ->
        Process.sleep(min(@pause, Deadline.left(request.deadline)))
        open(request)
    end
  end

  defp module(pool) when node(pool) == node(), do: Session
  defp module(_pool), do: Remote

  @spec ready?(term()) :: boolean()
  def ready?(name) do
    deadline = Deadline.new(@probe)
    pools = with {:ok, pools} <- Directory.find(name, deadline), do: pools, else: (_ -> [])
    {near, far} = Enum.split_with(pools, &(node(&1) == node()))

    Enum.any?(near, &Directory.ready?/1) or
      far
      |> Task.async_stream(&ready_elsewhere?(&1, deadline),
        ordered: false,
        max_concurrency: 1_024
      )
      |> Enum.member?({:ok, true})
  end

  defp ready_elsewhere?(pool, deadline) do
    Distribution.rpc(node(pool), {Directory, :ready?, [pool]}, deadline) == {:ok, true}
  catch
    :error, {:exception, :undef, _older_version} -> false
  end

  @spec close_object(Object.t(), timeout()) :: GpuMat.status()
  def close_object(%Object{pool: pool, id: id} = object, timeout) do
    case ask(pool, {:close, id, timeout}, Deadline.new(timeout)) do
      # The object has ended with its worker, or will with its owner's connection.
      {:error, %{reason: reason}} when reason in [:unreachable, :worker_down] ->
        :ok

      {:error, %{reason: :timeout}} ->
        {:error,
         Errors.timed_out("#{object.class}.close", timeout, "the object is still to be closed")}

      outcome ->
        outcome
    end
  end

  @doc "Sends a pool's server a request."
  @spec ask(term(), term(), Deadline.t()) :: term()
  def ask(name, request, deadline) do
    with {:ok, [pool | _]} <- Directory.find(name, deadline) do
      case Distribution.call(pool, request, deadline) do
        {:ok, reply} -> reply
        :timeout -> failed(:timeout, name, "did not answer in time")
        :unreachable -> failed(:unreachable, name, "has stopped")
      end
    end
  end

  defp failed(reason, name, how),
    do: {:error, %Error{reason: reason, message: "the pool #{Errors.label(name)} #{how}"}}
end
