defmodule GpuMat.Native.Call do
  @moduledoc false
  # Calls the NIF, and turns its errors into `GpuMat.Error`s and `ArgumentError`s.
  #
  # A NIF that may take long is given a fresh reference, its tag. It either returns its result, or
  # returns `:pending` and later sends `{tag, result}` to the caller. No scheduler is blocked
  # meanwhile.

  alias GpuMat.{Error, Native}
  alias GpuMat.Native.Mark
  alias GpuMat.Runtime.{Config, Result}

  @doc """
  Calls a function that takes a tag, and waits for its result. It may poll for `busy_wait` µs, or
  else for the configured time.
  """
  @spec await((reference() -> Native.answer(value)), non_neg_integer() | nil) ::
          Native.result(value)
        when value: var
  def await(nif, busy_wait \\ nil) do
    Mark.mark_self()
    tag = make_ref()

    case nif.(tag) do
      :pending ->
        poll(tag, :erlang.monotonic_time(:microsecond) + (busy_wait || Config.busy_wait()))

      result ->
        result
    end
  end

  # A scheduler with nothing to do falls asleep, and waking it can take longer than the call did. So
  # while the node is idle, the caller polls its mailbox for a short time before it blocks.
  defp poll(tag, until) do
    receive do
      {^tag, result} -> result
    after
      0 ->
        if :erlang.monotonic_time(:microsecond) < until and idle?(),
          do: poll(tag, until),
          else: receive(do: ({^tag, result} -> result))
    end
  end

  defp idle?, do: :erlang.statistics(:total_run_queue_lengths) == 0 and Native.quiet()

  @doc "A list as the NIF takes it. A long one is passed in pieces first, so that no call takes long."
  @spec list([term()]) :: Native.items()
  def list(items) do
    long = Native.long_list()

    if length(items) <= long,
      do: items,
      else: items |> Enum.chunk_every(long) |> Enum.reduce(nil, &Native.stage/2)
  end

  @spec run((reference() -> Native.answer(value))) :: Result.t(value) when value: var
  def run(nif), do: nif |> await() |> wrap()

  @spec wrap(Native.result(value)) :: Result.t(value) when value: var
  def wrap({:ok, _} = ok), do: ok
  def wrap({:error, {:argument, message, _}}), do: raise(ArgumentError, message)

  def wrap({:error, {reason, message, code}}),
    do: {:error, %Error{reason: public(reason), message: message, cuda_code: code}}

  # The reason of a shortage comes with what is lacking.
  defp public({reason, _lacking}), do: reason
  defp public(reason), do: reason
end
