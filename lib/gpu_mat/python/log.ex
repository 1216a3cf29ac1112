defmodule GpuMat.Python.Log do
  @moduledoc false
  # The process that gives a pool's messages, and its workers' output, to `Logger`.
  #
  # `Logger` makes its callers wait when its handlers are slow. The pool and its workers' processes
  # must answer callers, kill workers and report deaths meanwhile, so they only queue their lines
  # here. A line that finds the queue full is dropped and counted. This process ends once the pool
  # has, and the queue is empty.

  require Logger

  @opaque t :: {pid(), :atomics.atomics_ref()}

  # The indices of the two counters.
  @queued_bytes 1
  @dropped_lines 2
  # The pool's own messages have more room, so that a flood of output cannot push them out.
  @room %{output: 8 * 1024 * 1024, pool: 12 * 1024 * 1024}
  # What a line takes of that room besides its text.
  @overhead 256

  @doc "Starts the log of the calling pool. `name` opens the lines that count what was dropped."
  @spec start(String.t()) :: t()
  def start(name) do
    {pool, counters} = {self(), :atomics.new(2, [])}
    {spawn(fn -> loop(Process.monitor(pool), counters, name) end), counters}
  end

  @doc "Queues a line, which need not be UTF-8. It never waits."
  @spec write(t(), :output | :pool, Logger.level(), binary()) :: :ok
  def write({pid, counters}, source, level, line) do
    cond do
      :atomics.get(counters, @queued_bytes) < Map.fetch!(@room, source) ->
        :atomics.add(counters, @queued_bytes, byte_size(line) + @overhead)
        send(pid, {:line, level, line})

      :atomics.add_get(counters, @dropped_lines, 1) == 1 ->
        send(pid, :dropped)

      true ->
        nil
    end

    :ok
  end

  @doc "Waits up to `timeout` ms for the queued lines to be logged."
  @spec flush(t(), non_neg_integer()) :: :ok
  def flush({pid, _counters}, timeout) do
    ref = make_ref()
    send(pid, {:flush, self(), ref})
    receive(do: (^ref -> :ok), after: (timeout -> :ok))
  end

  @doc "The text, with a `?` for each run of bytes that are not UTF-8."
  @spec printable(binary()) :: String.t()
  def printable(text) do
    for chunk <- String.chunk(text, :valid),
        into: "",
        do: if(String.valid?(chunk), do: chunk, else: "?")
  end

  defp loop(monitor, counters, name) do
    receive do
      {:DOWN, ^monitor, :process, _pool, _reason} ->
        :ok

      message ->
        handle(message, counters, name)
        loop(monitor, counters, name)
    end
  end

  defp handle({:line, level, line}, counters, _name) do
    Logger.log(level, fn -> printable(line) end)
    :atomics.sub(counters, @queued_bytes, byte_size(line) + @overhead)
  end

  defp handle(:dropped, counters, name) do
    count = :atomics.exchange(counters, @dropped_lines, 0)
    Logger.warning("#{name}: (#{count} lines were dropped: Logger is too slow for them)")
  end

  defp handle({:flush, pid, ref}, _counters, _name), do: send(pid, ref)
  defp handle(_other, _counters, _name), do: nil
end
