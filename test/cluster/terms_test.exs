defmodule GpuMat.TermsTest do
  # The `_all` functions, `retain` and `Cluster.send` of a term, between real nodes.
  use GpuMat.Test.Case, peer: true
  alias GpuMat.Cluster

  defmodule Output, do: defstruct([:logits, :layers])

  defp bytes(term) do
    mats = GpuMat.Sharing.Tree.leaves(term, GpuMat)
    GpuMat.Sharing.Tree.replace(term, GpuMat, Enum.map(mats, &{&1.shape, GpuMat.download!(&1)}))
  end

  defp read_all(handles, opts) do
    with {:ok, opened} <- GpuMat.open_all(handles, opts),
         do: tap(bytes(opened), fn _ -> GpuMat.release_all!(opened) end)
  end

  defp mat(size), do: elem(noise_mat({size}), 0)

  # Longer than a list that is handled on the scheduler.
  defp sample(count \\ 3) do
    cache = mat(count * 8)
    layers = for n <- 0..(count - 1), do: {n, GpuMat.slice(cache, [(n * 8)..(n * 8 + 7)])}
    %{"out" => %Output{logits: mat(100), layers: layers}, 7 => [mat(0), :atom | mat(1)], none: {}}
  end

  for count <- [3, 300], copy <- [:auto, :always] do
    test "a term with #{count} views opens with copy: #{copy}, here and elsewhere", %{b: b} do
      term = sample(unquote(count))
      handles = GpuMat.share_all!(term, opens: 3)
      assert read_all(handles, copy: unquote(copy)) == bytes(term)

      for _cold_then_warm <- 1..2,
          do: assert(run(b, fn -> read_all(handles, copy: unquote(copy)) end) == bytes(term))

      assert %{handles: 0, opening: 0, leases: 0} = GpuMat.stats()
    end
  end

  test "a term without mats stays as it is" do
    assert GpuMat.share_all(%{a: [1]}) == {:ok, %{a: [1]}}
    assert GpuMat.open_all("text") == {:ok, "text"}
    assert {GpuMat.release_all([]), GpuMat.revoke_all(nil)} == {:ok, :ok}
  end

  test "views of one buffer need one mapping" do
    b = Peer.start()
    whole = GpuMat.new!(:u8, {256, 4096})
    handles = GpuMat.share_all!(for row <- 0..255, do: GpuMat.slice(whole, [row]))
    run(b, fn -> keep(:rows, GpuMat.open_all!(handles)) end)
    assert run(b, fn -> stat(:mapped_bytes) end) == 256 * 4096
  end

  for count <- [2, 200] do
    test "a share of #{count} that fails leaves no handle and moves no mat", %{b: b} do
      forwarded = GpuMat.open!(run(b, fn -> GpuMat.share!(mat(4), move: true) end))
      busy = mat(4)
      reader = GpuMat.open!(GpuMat.share!(busy))
      good = [forwarded | for(_ <- 1..unquote(count), do: mat(4))]

      assert reason(GpuMat.share_all(good ++ [busy], access: :write)) == :shared
      assert reason(GpuMat.share_all(good ++ [busy], move: true)) == :shared
      assert reason(GpuMat.share_all(good ++ [reader], move: true)) == :read_only
      assert Enum.all?(good, &(GpuMat.fill(&1, 1) == :ok))
      assert stat(:handles) == 0
      eventually(fn -> run(b, fn -> stat(:handles) end) == 0 end)
    end

    test "an open of #{count} that fails gives every open back, claimed or not", %{b: b} do
      mats = for _ <- 1..unquote(count), do: mat(4)

      for _cold_then_warm <- 1..2, copy <- [:auto, :always] do
        [bad | good] = GpuMat.share_all!([mat(4) | mats])
        GpuMat.revoke!(bad)
        assert reason(run(b, fn -> GpuMat.open_all([good, bad], copy: copy) end)) == :expired
        assert %{leases: 0, opening: 0, handles: unquote(count)} = GpuMat.stats()
        assert run(b, fn -> read_all(good, []) end) == bytes(mats)
      end
    end
  end

  test "an owner that is stopped fails the whole open, and loses no moved mat", %{b: b} do
    stopped = Peer.start()
    handles = for peer <- [b, stopped], do: run(peer, fn -> GpuMat.share!(mat(9), move: true) end)
    Peer.pause(stopped)
    assert reason(GpuMat.open_all(handles, timeout: 200)) == :timeout
    Peer.resume(stopped)
    assert [{{9}, _}, {{9}, _}] = read_all(handles, [])
  end

  test "a caller that is killed at any moment has moved all of its mats or none" do
    for pause <- [0, 1, 2, 4, 8, 16] do
      mats = for _ <- 1..1_000, do: GpuMat.new!(:u8, {4}, zero: false)
      sharer = spawn(fn -> GpuMat.share_all(mats, move: true, ttl: 2_000) end)
      Process.sleep(pause)
      Process.exit(sharer, :kill)

      eventually(fn ->
        usable = Enum.count(mats, &match?({:ok, _}, GpuMat.download(&1)))
        {usable, stat(:handles)} in [{1_000, 0}, {0, 1_000}, {0, 0}]
      end)

      GpuMat.release_all!(mats)
      GpuMat.drain!()
    end
  end

  test "a caller that is killed while an owner is stopped gives its opens back", %{b: b} do
    stopped = Peer.start()
    handles = for peer <- [b, stopped], do: run(peer, fn -> GpuMat.share!(mat(9), move: true) end)
    Peer.pause(stopped)
    opener = spawn(fn -> GpuMat.open_all(handles, timeout: :infinity) end)
    eventually(fn -> run(b, fn -> stat(:leases) end) == 1 end)
    Process.exit(opener, :kill)
    Peer.resume(stopped)
    eventually(fn -> match?([_, _], read_all(handles, [])) end)
  end

  test "views and retained parts of one buffer move together, and on again", %{b: b} do
    whole = mat(8)
    term = [GpuMat.slice(whole, [0..3]), GpuMat.retain!(GpuMat.slice(whole, [4..7]))]
    expected = bytes(term)
    assert reason(GpuMat.share_all(tl(term), move: true)) == :shared

    handles = GpuMat.share_all!(term, move: true)
    assert reason(GpuMat.download(whole)) == :released
    back = run(b, fn -> GpuMat.share_all!(GpuMat.open_all!(handles), move: true) end)
    assert read_all(back, []) == expected
  end

  test "each retained row of an opened batch is released by itself", %{b: b} do
    batch = GpuMat.open!(run(b, fn -> GpuMat.share!(GpuMat.upload!("abcd", :u8, {2, 2})) end))
    [first, second] = for row <- 0..1, do: GpuMat.retain!(GpuMat.slice(batch, [row]))
    GpuMat.release_all!([batch, first])
    assert {second.origin, second.access, GpuMat.download!(second)} == {:shared, :read, "cd"}
    assert reason(GpuMat.download(%{second | offset: 0})) == :out_of_bounds
    assert reason(GpuMat.retain(first)) == :released
    assert run(b, fn -> stat(:leases) end) == 1
    GpuMat.release!(second)
    assert run(b, fn -> stat(:leases) end) == 0
  end

  test "Cluster.send carries a term, and a mat in meta says how to send it", %{b: b} do
    term = sample()
    :ok = Cluster.send(run(b, &self/0), term, meta: mat(1))

    assert {received, {:error, %{reason: :wrong_node, message: message}}} =
             run(b, fn ->
               {opened, meta} = Cluster.recv!()
               {bytes(opened), GpuMat.download(meta)}
             end)

    assert received == bytes(term)
    assert message =~ "meta:" and message =~ "GpuMat.Cluster.send/3"
  end

  test "an open that comes too late is told why", %{b: b} do
    why = fn handle -> elem(run(b, fn -> GpuMat.open(handle) end), 1).message end
    mat = mat(4)
    assert why.(tap(GpuMat.share!(mat), &read!/1)) =~ "used up"
    assert why.(tap(GpuMat.share!(mat), &GpuMat.revoke!/1)) =~ "it was revoked"
    assert why.(GpuMat.share!(mat, ttl: 0)) =~ "timed out"

    opened = GpuMat.open!(GpuMat.share!(mat))
    assert why.(tap(GpuMat.share!(opened), fn _ -> GpuMat.revoke!(opened) end)) =~ "was revoked"

    watched = in_process(fn -> GpuMat.share!(mat, ttl: :infinity) end)
    GpuMat.drain!()
    assert why.(watched) =~ "`watch:`"
  end

  describe "with an owner that cannot be mapped" do
    @describetag needs(:root)

    test "its mats are copied and the others mapped, all or nothing" do
      stranger = Peer.start(Peer.as_stranger(GPU_MAT_DEVICE: "host"))
      share = fn -> tap(sample(1_500), &keep(:term, &1)) |> GpuMat.share_all!() end
      {theirs, expected} = run(stranger, fn -> {share.(), bytes(kept(:term))} end)
      revoked = run(stranger, fn -> tap(GpuMat.share!(mat(4)), &GpuMat.revoke!/1) end)
      ours = GpuMat.share!(GpuMat.upload!("ours", :u8, {4}))

      ExUnit.CaptureLog.capture_log(fn ->
        assert reason(GpuMat.open_all([ours, theirs], copy: :never)) == :unreachable
        assert reason(GpuMat.open_all([ours, theirs, revoked], timeout: 60_000)) == :expired
        assert {:ok, [mapped, copied]} = GpuMat.open_all([ours, theirs], timeout: 60_000)
        assert {mapped.origin, copied["out"].logits.origin} == {:shared, :copied}
        assert bytes(copied) == expected
      end)

      assert %{handles: 0, opening: 0} = run(stranger, &GpuMat.stats/0)
      assert GpuMat.revoke_all(run(stranger, share)) == :ok
      assert run(stranger, fn -> stat(:handles) end) == 0
    end
  end
end
