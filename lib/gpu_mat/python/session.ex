defmodule GpuMat.Python.Session do
  @moduledoc false
  # One call or stream on a pool of this node, in the caller's process.
  #
  # The caller encodes its own arguments and decodes its own result, so that the pool's server only
  # passes binaries on. It gets its answers through an alias, which drops those that come too late.

  alias GpuMat.{Error, Message}
  alias GpuMat.Memory.{Buffer, Pressure}
  alias GpuMat.Args.Layout
  alias GpuMat.Message.Codec
  alias GpuMat.Native.Call
  alias GpuMat.Python.{Directory, Rows}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Share, Tree}

  @typedoc "An `:attempt` is a call that is tried again if its worker dies, and need not say how."
  @type kind :: :call | :attempt | :stream
  @type request :: {kind(), String.t(), list()}
  @typedoc "`handles` are those of the arguments."
  @type t :: %{pool: pid(), id: reference(), handles: [GpuMat.Handle.t()]}

  @mat :"Elixir.GpuMat"

  @spec call(pid(), request(), Deadline.t()) :: Call.result(term())
  def call(pool, {kind, function, args} = request, deadline) do
    with {:ok, entry} <- Directory.lookup(pool) do
      case entry.batch do
        %{^function => batch} ->
          call_batched(pool, entry, request, batch, deadline)

        _ ->
          with {:ok, session} <- open(pool, entry, {:call, function, args}, deadline),
               do: result(session, kind, deadline)
      end
    end
  end

  @doc "Starts a stream. Its items come from `next/2`, and `close/2` must follow."
  @spec open(pid(), request(), Deadline.t()) :: Call.result(t())
  def open(pool, request, deadline),
    do: with({:ok, entry} <- Directory.lookup(pool), do: open(pool, entry, request, deadline))

  defp open(pool, entry, {kind, function, args}, deadline) do
    # Without a time limit, the handles are revoked if this process exits.
    with :ok <- check_room(entry),
         {:ok, message, handles} <-
           Codec.encode(args, [ttl: :infinity, timeout: Deadline.left(deadline)], []),
         do: {:ok, submit(pool, {kind, function, message}, handles)}
  end

  defp call_batched(pool, entry, {kind, function, args}, {size, prepares?}, deadline) do
    unless prepares?, do: Codec.check!(args)

    with {:ok, args} <- tensors_as_mats(args) do
      {rows, form} = Rows.describe!(args)

      call = fn {args, rows} ->
        # References of the pool's own, so that this caller cannot fail the others of its batch.
        with :ok <- check_room(entry), {:ok, args} <- Rows.retain(args) do
          result = result(submit(pool, {:batch, function, args, rows, form}, []), kind, deadline)
          Enum.each(Tree.leaves(args, @mat), &Pressure.released(Layout.bytes(&1.type, &1.shape)))
          result
        end
      end

      if rows <= size, do: call.({args, rows}), else: call_in_parts(args, rows, size, call)
    end
  end

  defp tensors_as_mats(args) do
    case Tree.leaves(args, Nx.Tensor) do
      [] ->
        {:ok, args}

      tensors ->
        with {:ok, mats} <- Tree.map_ok(tensors, &GpuMat.Nx.from_tensor/1),
             do: {:ok, Tree.replace(args, Nx.Tensor, mats)}
    end
  end

  defp call_in_parts(args, rows, size, call) do
    counts = for first <- 0..(rows - 1)//size, do: min(size, rows - first)
    {:ok, parts} = Rows.split(List.to_tuple(args), counts)

    with {:ok, results} <- Tree.map_ok(Enum.zip(Enum.map(parts, &Tuple.to_list/1), counts), call) do
      joined = with {:ok, joined} <- join_results(results), do: Rows.retain(joined)
      Buffer.release_all(results, [])
      joined
    end
  end

  defp join_results(results) do
    Rows.join(results)
  rescue
    error ->
      Call.error(
        :python,
        "the results of a call's batches cannot be joined: #{Exception.message(error)}"
      )
  end

  # The pool checks too. This spares it, and the caller, the work of a call that it would refuse.
  defp check_room(%{queued: queued, max_queue: limit}),
    do: if(:atomics.get(queued, 1) < max(limit, 1), do: :ok, else: {:error, overloaded(limit)})

  @spec overloaded(non_neg_integer()) :: Error.t()
  def overloaded(limit),
    do: %Error{
      reason: :overloaded,
      message: "the pool has #{limit} calls waiting, which is its :max_queue"
    }

  defp submit(pool, job, handles) do
    id = :erlang.monitor(:process, pool, alias: :demonitor)
    send(pool, {:submit, id, self(), job})
    %{pool: pool, id: id, handles: handles}
  end

  defp result(session, kind, deadline) do
    result = await(session, kind, deadline)
    close(session, match?({:ok, _}, result))
    result
  end

  @doc "The next item of a stream. The worker begins on the one after it at once."
  @spec next(t(), Deadline.t()) :: Call.result(term()) | :done
  def next(session, deadline) do
    with {:ok, _} = item <- await(session, :stream, deadline) do
      send(session.pool, {:next, session.id})
      item
    end
  end

  defp await(%{id: id} = session, kind, deadline) do
    receive do
      {^id, :dying} when kind == :attempt ->
        Call.error(:worker_down, "the worker is dying")

      {^id, :dying} ->
        await(session, kind, deadline)

      {^id, {:message, message}} ->
        case Message.decode(message, timeout: Deadline.left_at_least(deadline)) do
          {:error, error} -> {:error, worker_down(error)}
          ok -> ok
        end

      {^id, {:result, result}} ->
        Enum.each(Tree.leaves(result, @mat), &Pressure.acquired(Layout.bytes(&1.type, &1.shape)))
        {:ok, result}

      {^id, other} ->
        other

      {:DOWN, ^id, _, _, :noproc} ->
        Call.error(:unreachable, "the pool has stopped")

      {:DOWN, ^id, _, _, reason} ->
        Call.error(:worker_down, "the pool has stopped: #{Exception.format_exit(reason)}")
    after
      Deadline.left(deadline) -> timed_out(session.pool)
    end
  end

  @doc "The error for a reply that could not be opened."
  @spec worker_down(Error.t()) :: Error.t()
  def worker_down(%{reason: :owner_down}),
    do: %Error{
      reason: :worker_down,
      message: "the worker ended before its result could be opened"
    }

  def worker_down(error), do: error

  @spec timed_out(pid()) :: {:error, Error.t()}
  def timed_out(pool) do
    cause =
      case node(pool) == node() and Directory.lookup(pool) do
        {:ok, %{failure: <<_::binary>> = failure}} ->
          ". Its workers are failing to start: #{failure}"

        _ ->
          ""
      end

    Call.error(:timeout, "the Python pool did not answer in time#{cause}")
  end

  @doc "Tells the pool that this caller has left, and whether it has opened all that it was sent."
  @spec close(t(), boolean()) :: :ok
  def close(%{id: id} = session, complete?) do
    Process.demonitor(id, [:flush])
    send(session.pool, {:leave, id, complete?})

    unless complete? do
      flush(id)
      # This does not wait: the owner of a forwarded argument may be stopped.
      Share.revoke_all(session.handles, timeout: 0)
    end

    :ok
  end

  # A stream can have both an item and an error waiting.
  defp flush(id) do
    receive do
      {^id, answer} ->
        with {:result, result} <- answer, do: Buffer.release_all(result, [])
        flush(id)
    after
      0 -> :ok
    end
  end
end
