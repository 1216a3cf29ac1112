defmodule GpuMat.SmallMatsTest do
  # Small host mats are packed into shared files once a process has many.
  use GpuMat.Test.Case

  defp start_with_usual_limit,
    do: Peer.start(wrapper: ["sh", "-c", ~S(ulimit -n 1024 && exec "$@"), "sh"])

  defp content(n), do: :binary.copy(<<n::32>>, 100)
  defp small(n), do: GpuMat.upload!(content(n), :u8, {400}, device: :host)

  @tag timeout: 180_000
  test "100,000 live under ulimit -n 1024, and 10,000 are open in another process" do
    [owner, holder] = [start_with_usual_limit(), start_with_usual_limit()]
    files = fn -> length(File.ls!("/proc/self/fd")) end
    before = run(owner, files)

    handles =
      run(owner, fn ->
        keep(:mats, Enum.map(1..100_000, &small/1))
        GpuMat.share_all!(Enum.take_every(kept(:mats), 10))
      end)

    assert run(holder, fn ->
             keep(:mats, GpuMat.open_all!(handles, timeout: 60_000))
             Enum.map(kept(:mats), &GpuMat.download!/1) == Enum.map(1..100_000//10, &content/1)
           end)

    run(holder, fn -> GpuMat.release_all!(kept(:mats)) end)
    run(owner, fn -> GpuMat.release_all!(kept(:mats)) && GpuMat.trim() end)
    eventually(fn -> run(owner, files) < before + 8 end)
  end

  test "neighbours in one file have their own readers, writers, bounds and zeroes" do
    b = Peer.start()
    [left, middle, right] = Enum.take(keep_all(Enum.map(1..400, &small/1)), -3)
    assert address(middle) - address(left) < 4096 and rem(address(middle), 64) == 0

    handles = GpuMat.share_all!([left, right], move: true)
    reader = GpuMat.open!(GpuMat.share!(middle))
    assert reason(GpuMat.fill(middle, 0)) == :shared
    assert GpuMat.download!(reader) == content(399)
    assert reason(GpuMat.download(%{reader | offset: reader.offset - 1})) == :out_of_bounds

    moved_on =
      run(b, fn ->
        [left, right] = GpuMat.open_all!(handles)
        GpuMat.fill!(left, 7)
        keep(:right, right)
        GpuMat.share!(GpuMat.slice(left, [398..399]), move: true)
      end)

    assert {read!(moved_on), GpuMat.download!(middle)} == {<<7, 7>>, content(399)}
    GpuMat.release_all!([reader, middle])
    GpuMat.trim()
    assert GpuMat.download!(GpuMat.new!(:u8, {400}, device: :host)) == <<0::3200>>
  end

  defp keep_all(mats), do: tap(mats, &keep(:mats, &1))
end
