defmodule GpuMat.Test.Previous.Shell do
  @moduledoc false
  # Evaluates a test's code on a node of either version. Like IEx, it runs everything in one
  # process and keeps the variables between calls.
  #
  # This is the only module of this tree that a previous node loads, so it must call no other.

  @aliases "alias GpuMat.{Channel, Cluster, Handle}, warn: false\n"

  @doc "Replaces the process. Its mats, its messages and the channels that it started end with it."
  def restart do
    if old = Process.whereis(__MODULE__) do
      ref = Process.monitor(old)
      Process.exit(old, :shutdown)
      receive(do: ({:DOWN, ^ref, _, _, _} -> :ok))
    end

    Process.register(spawn(fn -> loop([]) end), __MODULE__)
  end

  def eval(code, variables) do
    ref = Process.monitor(__MODULE__)
    send(__MODULE__, {__MODULE__, self(), ref, code, variables})

    receive do
      {^ref, result} -> result
      {:DOWN, ^ref, _, _, reason} -> {:error, Exception.format_exit(reason)}
    end
  end

  # Other messages stay in the mailbox, for the test's code.
  defp loop(binding) do
    receive do
      {__MODULE__, from, ref, code, variables} ->
        {result, binding} = attempt(code, Keyword.merge(binding, variables))
        send(from, {ref, result})
        loop(binding)
    end
  end

  defp attempt(code, binding) do
    {value, binding} = Code.eval_string(@aliases <> code, binding)
    {{:ok, value}, binding}
  catch
    kind, reason -> {{:error, Exception.format(kind, reason, __STACKTRACE__)}, binding}
  end
end
