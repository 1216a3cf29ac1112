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
