defmodule GpuMat.Python.Batch do
  @moduledoc false
  # The process that handles one batch, so that the pool's server never runs slow or foreign code.
  #
  # It joins the calls' arguments, runs `prepare`, and sends the pool `{:prepared, pid, message}`.
  # It is later sent `{:reply, message}`, and gives each caller its rows of that. It exits normally,
  # or with `{:shutdown, {stage, error}}`, and then the pool answers the callers.

  alias GpuMat.Error
  alias GpuMat.Memory.Buffer
  alias GpuMat.Message
  alias GpuMat.Message.Codec
  alias GpuMat.Native.Call
  alias GpuMat.Python.Rows
  alias GpuMat.Sharing.Tree

  @mat :"Elixir.GpuMat"

  @doc "Each call is `{alias, rows, args}`. The mats in `args` are the pool's own references."
  @spec start_link(String.t(), [{reference(), non_neg_integer(), list()}], fun() | nil) :: pid()
  def start_link(function, calls, prepare) do
    pool = self()
    spawn_link(fn -> run(pool, function, calls, prepare) end)
  end

  defp run(pool, function, calls, prepare) do
    {callers, args} =
      calls |> Enum.map(fn {to, rows, args} -> {{to, rows}, args} end) |> Enum.unzip()

    send(pool, {:prepared, self(), or_exit(encode(args, prepare), :prepare)})
    # The handles keep what the worker needs. The collection ends the mats that were made here.
    Buffer.release_all(args, [])
    :erlang.garbage_collect()
    message = receive(do: ({:reply, message} -> message))
    or_exit(deliver(message, callers, function), :reply)
  end

  defp or_exit({:ok, value}, _stage), do: value
  defp or_exit({:error, error}, stage), do: exit({:shutdown, {stage, error}})

  defp encode(args, prepare) do
    with {:ok, joined} <- Rows.join(Enum.map(args, &List.to_tuple/1)),
         {:ok, sent} <- prepared(Tuple.to_list(joined), prepare),
         {:ok, message, _handles} <- Codec.encode(sent, [ttl: :infinity, timeout: :infinity], []),
         do: {:ok, message}
  catch
    :error, %Error{} = error ->
      {:error, error}

    kind, reason ->
      Call.error(
        :prepare,
        "preparing a batch failed: " <> Exception.format(kind, reason, __STACKTRACE__)
      )
  end

  defp prepared(args, nil), do: {:ok, args}

  defp prepared(args, prepare) do
    case prepare.(args) do
      sent when is_list(sent) ->
        {:ok, sent}

      other ->
        Call.error(
          :prepare,
          ":prepare must return a list of arguments, got: #{inspect(other, limit: 8)}"
        )
    end
  end

  defp deliver(message, callers, function) do
    {aliases, counts} = Enum.unzip(callers)

    with {:ok, result} <- Message.decode(message, timeout: :infinity) do
      parts = with {:ok, views} <- split(result, counts, function), do: Rows.retain(views)
      Buffer.release_all(Tree.leaves(result, @mat), [])

      with {:ok, parts} <- parts,
           do: {:ok, Enum.zip_with(aliases, parts, &send(&1, {&1, {:result, &2}}))}
    end
  end

  defp split(result, counts, function) do
    with {:wrong, path, rows} <- Rows.split(result, counts) do
      Call.error(
        :python,
        "#{function} was given a batch of #{Enum.sum(counts)} row(s), but result" <>
          "#{Enum.map_join(path, &"[#{inspect(&1)}]")} has #{rows}. Each mat and list in a batch's " <>
          "result needs one row for each row given; return other sequences as tuples"
      )
    end
  end
end
