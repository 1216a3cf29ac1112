defmodule GpuMat.Memory.BriefTest do
  use GpuMat.Test.Case
  alias GpuMat.Native
  alias GpuMat.Native.{Call, Mat}

  # Whether the scheduler answered, and the answer.
  defp fill(mat) do
    {:ok, native} = Mat.to_native(mat)
    answer = Call.run(&tap(Native.fill(&1, native, <<7>>, nil), fn it -> send(self(), it) end))
    receive(do: (:pending -> {:worker, answer}), after: (0 -> {:scheduler, answer}))
  end

  test "only small work on the host is done on the scheduler" do
    large = GpuMat.new!(:u8, {1_024, 1_024}, device: :host)
    corner = GpuMat.slice(large, [0..9, 0..9])
    assert fill(corner) == {:scheduler, {:ok, nil}}
    assert GpuMat.download!(corner) == :binary.copy(<<7>>, 100)

    # Many bytes, many pages, and many runs.
    for cuts <- [[], [0..-1//1, 0], [0..99, 0..-1//2]],
        do: assert(fill(GpuMat.slice(large, cuts)) == {:worker, {:ok, nil}})
  end

  test "a small write that must look for readers is left to a worker" do
    mat = GpuMat.new!(:u8, {4}, device: :host)
    handle = GpuMat.share!(mat)
    assert {:worker, {:error, %{reason: :shared}}} = fill(mat)
    GpuMat.revoke!(handle)
    assert GpuMat.download!(mat) == <<0, 0, 0, 0>>
  end
end
