defmodule GpuMat.Native.Mark do
  @moduledoc false
  # Tells which processes may have a mat on their heap, so that a shortage collects only those.
  #
  # The VM cannot list a process's resources, but it can list its large binaries. So each mat
  # carries a binary of an unusual size, which travels with it in messages. A process that calls
  # the NIF keeps one too, since it may drop the struct and keep the resource inside.

  # Over 64 bytes, so that the VM counts references to it and does not copy it.
  @bytes 83
  @zeroes :binary.copy(<<0>>, @bytes)

  @opaque t :: binary()

  @spec new() :: t()
  def new, do: :binary.copy(@zeroes)

  @doc "A mark of another size, for `spread?/1`."
  @spec tracer() :: t()
  def tracer, do: :binary.copy(<<0>>, @bytes + 6)

  @doc "Whether another process may have a copy of the caller's tracer."
  @spec spread?(t()) :: boolean()
  def spread?(tracer) do
    {:binary, binaries} = Process.info(self(), :binary)

    Enum.any?(binaries, fn {_id, bytes, holders} -> bytes == byte_size(tracer) and holders > 1 end)
  end

  @spec mark_self() :: :ok
  def mark_self do
    Process.get(__MODULE__) || Process.put(__MODULE__, new())
    :ok
  end

  @doc "Whether the process may have a mat. A false positive costs it one needless collection."
  @spec carried_by?(pid()) :: boolean()
  def carried_by?(pid) do
    case Process.info(pid, :binary) do
      {:binary, binaries} -> List.keymember?(binaries, @bytes, 1)
      nil -> false
    end
  end
end
