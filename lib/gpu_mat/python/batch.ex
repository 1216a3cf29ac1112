defmodule GpuMat.Python.Batch do
  @moduledoc false
  # The process that handles one batch, so that the pool's server never runs slow or foreign code.
  #
  # It joins the calls' arguments, runs `prepare`, and sends the pool `{:prepared, pid, request}`. When
  # the reply comes, it runs `finish` and gives each caller its rows. A call that is over the batch's
  # size or budget takes several such rounds. After a failure the process exits with
  # `{:shutdown, {error, suspects}}`, and the scheduler finds out whose fault that was.

  alias GpuMat.{Error, Message, Native}
  alias GpuMat.Image.Files
  alias GpuMat.Memory.Buffer
  alias GpuMat.Message.Codec
  alias GpuMat.Python.{Answers, Contents, Errors, Job, Rows, Scheduler, Settings, Weighing, Wire}
  alias GpuMat.Sharing.{Share, Tree}

  # The handles end with this process.
  @terms [ttl: :infinity, timeout: :infinity]

  # A heap of this size seldom has to grow.
  @words 2_048
  @words_per_call 128

  @enforce_keys [:pool, :function, :options]
  defstruct @enforce_keys ++ [calls: []]

  # The process always ends with an exit, which Dialyzer takes for a fault.
  @dialyzer {:nowarn_function, start_link: 2}
  @spec start_link(Job.t(), Settings.batch()) :: pid()
  def start_link(%Job{function: function, calls: calls}, options) do
    batch = %__MODULE__{pool: self(), function: function, options: options}
    # The pool copies each field to the process, so it leaves out what that does not need.
    calls =
      for it <- calls,
          do: %{
            id: it.id,
            caller: it.caller,
            args: it.args,
            rows: it.rows,
            cost: it.cost,
            frozen: it.frozen
          }

    :erlang.spawn_opt(fn -> run(batch, calls) end, [
      :link,
      min_heap_size: @words + @words_per_call * length(calls)
    ])
  end

  @doc """
  Passes on a worker's reply, with the generation of that worker and the one that the pool aims for.
  """
  @spec deliver(pid(), binary(), non_neg_integer(), non_neg_integer()) :: term()
  def deliver(batch, message, generation, goal),
    do: send(batch, {__MODULE__, message, generation, goal})

  @doc "What the exit of a batch's process means to the scheduler."
  @spec event(Job.id(), term()) :: Scheduler.event()
  def event(job, {:shutdown, :delivered}), do: {:delivered, job}
  def event(job, {:shutdown, {%Error{} = error, suspects}}), do: {:failed, job, error, suspects}

  def event(job, reason) do
    message = "a batch's process exited in :prepare or :finish: #{Exception.format_exit(reason)}"
    {:failed, job, %Error{reason: :prepare, message: message}, []}
  end

  @spec run(%__MODULE__{}, [map()]) :: no_return()
  defp run(batch, calls) do
    # The pool is late to hear that a batched call's caller has exited.
    batch = %{batch | calls: Enum.filter(calls, &Process.alive?(&1.caller))}
    Files.remember()
    {answers, opened} = answer_without_bad_files(batch)
    # Before the answers, so that a caller can write to its mats at once.
    release(opened ++ Enum.flat_map(calls, & &1.frozen))
    for {%{id: id}, answer} <- answers, do: send(id, {id, answer})
    exit({:shutdown, :delivered})
  end

  # Bad files are common, and halving the batch would decode the good ones again and again. So the
  # calls at the rows of bad files are prepared alone. If each fails, that is its answer.
  defp answer_without_bad_files(batch) do
    {answers, opened} = answer(batch)
    {Enum.zip(batch.calls, answers), opened}
  catch
    :exit, {:shutdown, {%Error{row: row} = error, []}}
    when row != nil and tl(batch.calls) != [] ->
      suspects = suspects(batch.calls, Files.failed_rows())
      {bad, others} = Enum.split_with(batch.calls, &is_map_key(suspects, &1.id))
      if bad == [], do: fail(error)
      refusals = for call <- bad, do: {call, {:error, error_alone(batch, call) || fail(error)}}
      {answers, opened} = answer_without_bad_files(%{batch | calls: others})
      {refusals ++ answers, opened}
  end

  defp error_alone(batch, call) do
    {args, kwargs} = Contents.unpack(call.args)
    prepare(batch, [List.to_tuple(args)], kwargs) && nil
  catch
    :exit, {:shutdown, {%Error{} = error, _suspects}} -> error
  end

  defp answer(%{calls: []}), do: {[], []}

  defp answer(%{calls: calls} = batch) do
    [{_, kwargs} | _] = unpacked = Enum.map(calls, &Contents.unpack(&1.args))
    args = for {args, _kwargs} <- unpacked, do: List.to_tuple(args)
    counts = Enum.map(calls, & &1.rows)

    round =
      if hd(counts) > batch.options.size or
           (hd(counts) > 1 and hd(calls).cost > batch.options.budget),
         do: in_parts(batch, hd(args), kwargs, hd(counts)),
         else: round(batch, args, kwargs, Enum.sum(counts))

    whole = Contents.of(round.result)
    {Enum.map(Answers.cut(round.result, counts), &share(&1, whole, round.failed?)), round.opened}
  end

  defp share(rows, whole, true = _any_failed?) do
    case Tree.leaves(rows, Error) do
      [] -> share(rows, whole, false)
      [error | _] -> {:error, error}
    end
  end

  defp share(rows, %{mats: [], values: values}, false),
    do: {:rows, Contents.pack(rows, values, [])}

  defp share(rows, _whole, false) do
    with {:ok, rows} <- Buffer.retain_all(rows) do
      %{mats: mats, values: values} = Contents.of(rows)
      {:rows, Contents.pack(rows, values, mats)}
    end
  end

  # One request, and its result once that has been finished and checked.
  defp round(batch, args, kwargs, rows) do
    context = send_request(batch, args, kwargs)
    # The handles keep what the worker needs. This ends the references that were made on the way.
    if batch.options.prepare, do: :erlang.garbage_collect()

    receive do
      {__MODULE__, message, generation, goal} ->
        reply = ok!(Errors.of_reply(Message.decode(message, timeout: :infinity)))
        {result, failures} = Answers.read(reply, batch.function)
        result = finish(batch, result, failures, context, rows)
        opened = Tree.leaves(reply, GpuMat)
        %{result: result, failed?: failures != [], opened: opened, by: generation, goal: goal}
    end
  end

  defp send_request(batch, args, kwargs) do
    {request, context} = prepare(batch, args, kwargs)
    send(batch.pool, {:prepared, self(), request})
    context
  end

  defp prepare(%{options: %{prepare: nil}}, [args], kwargs),
    do: {{:lone_batch, encode(Tuple.to_list(args), kwargs)}, nil}

  defp prepare(%{options: %{prepare: prepare}}, args, kwargs) do
    joined = Tuple.to_list(ok!(Rows.join(args)))

    guarded(:prepare, fn ->
      case if(prepare, do: prepare.(joined), else: joined) do
        {sent, context} when is_list(sent) -> {{:batch, encode(sent, kwargs)}, context}
        sent when is_list(sent) -> {{:batch, encode(sent, kwargs)}, nil}
        other -> raise "expected a list of arguments or {list, context}, got: #{brief(other)}"
      end
    end)
  end

  defp encode(args, kwargs) do
    term = Wire.arguments(args, kwargs)
    mats = Tree.leaves(term, GpuMat)
    sent = Tree.replace(term, GpuMat, Enum.map(mats, &sendable/1))

    case Codec.encode(sent, @terms, []) do
      {:ok, message, _handles} -> message
      {:error, error} -> fail(error)
    end
  end

  defp sendable(mat) do
    cond do
      # What was joined or prepared here belongs to this batch alone, so the script may write to it.
      Native.is_made_by_caller(mat.ref) and mat.access == :write ->
        with {:ok, handle} <- Share.share(mat, [access: :write] ++ @terms),
             do: handle,
             else: (_has_readers -> mat)

      # A worker would have to ask its owner, which may be stopped and hold up every call here.
      Native.has_remote_owner(mat.ref) ->
        ok!(Buffer.clone(mat, [], :read))

      true ->
        mat
    end
  end

  defp finish(%{calls: [_]}, _result, [{_row, error} | _], _context, _rows), do: fail(error)

  defp finish(%{options: %{finish: nil}} = batch, result, _failures, _context, rows),
    do: checked(result, rows, batch.function)

  defp finish(%{options: %{finish: finish}}, result, [], context, rows),
    do: checked(guarded(:finish, fn -> finish.(result, context) end), rows, :finish)

  # Only `finish` knows which caller a row belongs to. So unless it passes each error on, the calls
  # that seem to have failed run again alone, and the others together.
  defp finish(batch, result, [{_row, error} | _] = failures, context, rows) do
    finished = finish(batch, result, [], context, rows)
    if length(Tree.leaves(finished, Error)) == length(failures), do: finished, else: fail(error)
  catch
    :exit, {:shutdown, {_error, []}} ->
      exit(
        {:shutdown, {error, Map.keys(suspects(batch.calls, Enum.map(failures, &elem(&1, 0))))}}
      )
  end

  # The ids of the calls that have these rows, as the keys of a map.
  defp suspects(calls, rows) do
    ids = calls |> Enum.flat_map(&List.duplicate(&1.id, &1.rows)) |> List.to_tuple()
    for row <- rows, row < tuple_size(ids), into: %{}, do: {elem(ids, row), true}
  end

  defp checked(result, rows, maker) do
    with {:error, error} <- Answers.check(result, rows, maker), do: fail(error)
    result
  end

  defp in_parts(batch, args, kwargs, rows) do
    counts = ok!(Weighing.parts(batch.options, args, rows))
    parts = Enum.zip(Rows.cut(args, counts, & &1), counts)
    run = fn {args, rows} -> round(batch, [args], kwargs, rows) end
    rounds = Enum.map(parts, run)
    rounds = of_one_model(rounds, List.last(rounds).goal, parts, run)
    result = ok!(Answers.join(Enum.map(rounds, & &1.result), batch.function))
    %{result: result, failed?: false, opened: Enum.flat_map(rounds, & &1.opened)}
  end

  # After a reload in the middle of the call, the parts that the other model has answered run again.
  defp of_one_model([%{by: first} | _] = rounds, goal, parts, run) do
    again = fn
      {%{by: goal} = round, _part}, goal -> {round, goal}
      {_round, part}, _goal -> then(run.(part), &{&1, &1.goal})
    end

    if Enum.all?(rounds, &(&1.by == first)) do
      rounds
    else
      {rounds, goal} = Enum.map_reduce(Enum.zip(rounds, parts), goal, again)
      of_one_model(rounds, goal, parts, run)
    end
  end

  defp guarded(reason, fun) do
    fun.()
  catch
    :exit, {:shutdown, {%Error{}, _suspects}} = failure ->
      exit(failure)

    kind, why ->
      fail(Errors.callback(reason, reason, {kind, why, __STACKTRACE__}))
  end

  defp ok!({:ok, value}), do: value
  defp ok!({:error, error}), do: fail(error)

  @spec fail(Error.t()) :: no_return()
  defp fail(error), do: exit({:shutdown, {error, []}})

  defp release([]), do: :ok
  defp release(mats), do: Buffer.release_all(mats, [])

  defp brief(term), do: inspect(term, limit: 8)
end
