defmodule GpuMat.Memory.Debt do
  @moduledoc false
  # Makes garbage collection respond to the memory behind mats. The VM sees a mat as a few words,
  # however large its buffer, so it would not collect in time.
  #
  # A process's *debt* is the bytes that it has acquired and not released since it last collected.
  # `GpuMat.Native.Mat.from_native/2` adds each new mat to it. A call that may allocate collects first,
  # if the debt has passed a threshold.

  alias GpuMat.Native.Mark

  @threshold 128 * 1024 * 1024
  # The least that a mat adds to the debt, since even a small one takes a descriptor or a mapping.
  @least_cost 1024 * 1024
  # A collection costs in proportion to the heap, so a large heap may run up more debt first.
  @debt_per_heap_word 512

  @spec add(non_neg_integer()) :: :ok
  def add(bytes) do
    Process.put(__MODULE__, Process.get(__MODULE__, 0) + max(bytes, @least_cost))
    Mark.mark_self()
  end

  @doc "Subtracts a released mat's size, which is nil if it was released already."
  @spec subtract(non_neg_integer() | nil) :: :ok
  def subtract(nil), do: :ok

  def subtract(bytes) do
    if debt = Process.get(__MODULE__),
      do: Process.put(__MODULE__, max(debt - max(bytes, @least_cost), 0))

    :ok
  end

  @spec collect_if_due() :: :ok
  def collect_if_due, do: if(overdue?(Process.get(__MODULE__, 0)), do: collect(), else: :ok)

  @doc "Garbage collects the calling process."
  @spec collect() :: :ok
  def collect do
    :erlang.garbage_collect()
    Process.delete(__MODULE__)
    :ok
  end

  defp overdue?(debt) when debt < @threshold, do: false

  defp overdue?(debt) do
    {:total_heap_size, words} = Process.info(self(), :total_heap_size)
    debt >= words * @debt_per_heap_word
  end
end
