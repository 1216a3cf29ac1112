defmodule GpuMat.Previous.SharingTest do
  # Mats between the current version and the previous one, in both directions.
  use GpuMat.Test.Previous.Case
  alias GpuMat.Test.Previous

  @moduletag timeout: 180_000

  describe "handles:" do
    both_ways "each open shows the latest bytes, until none is left", owner: :any, holder: :any do
      for memory <- [:default, :vmm], round <- 1..2 do
        bytes = noise(70_000, round)
        Mat.new(owner, bytes, memory)
        # The first open maps the block, and the others take the fast path.
        handle = Mat.share(owner, opens: 3)
        Mat.release(owner)
        for _ <- 1..3, do: assert(Mat.read(holder, handle) == bytes)
        assert Mat.open(holder, handle) == :expired
      end
    end

    both_ways "a mapped block opens while its owner is stopped", owner: :any, holder: :any do
      Mat.new(owner, noise(4096))
      assert Mat.read(holder, Mat.share(owner)) == noise(4096)
      handle = Mat.share(owner)
      Peer.pause(owner)

      try do
        assert Mat.read(holder, handle) == noise(4096)
      after
        Peer.resume(owner)
      end
    end

    both_ways "a strided view of every type keeps its layout", owner: :node, holder: :any do
      for {_, bits} = type <- types() do
        bytes = noise(9 * 7 * 3 * div(bits, 8), bits)

        on owner do
          whole = GpuMat.upload!(bytes, type, {9, 7, 3}, pitch: :aligned)
          mat = whole |> GpuMat.slice([1..8//3, 2..5]) |> GpuMat.permute([2, 0, 1])
        end

        assert Mat.read(holder, Mat.share(owner)) == Mat.download(owner)

        if holder.kind == :node,
          do: assert(on(holder, {mat.type, mat.shape}) == {type, {3, 3, 4}})
      end
    end

    both_ways "the owner sees a holder's writes", owner: :any, holder: :node do
      Mat.new(owner, noise(4096, 1))
      assert Mat.open(holder, Mat.share(owner, access: :write)) == :ok
      bytes = noise(4096, 2)
      on(holder, GpuMat.write!(mat, bytes))
      Mat.release(holder)
      assert Mat.download(owner) == bytes
    end

    both_ways "a reader excludes the owner's writes", owner: :node, holder: :any do
      Mat.new(owner, noise(4096))
      assert Mat.open(holder, Mat.share(owner)) == :ok
      assert reason(on(owner, GpuMat.fill(mat, 0))) == :shared
      Mat.release(holder)
      eventually(fn -> on(owner, GpuMat.fill(mat, 0)) == :ok end)
    end

    both_ways "a forwarded handle opens on both sides", owner: :any, holder: :any do
      Mat.new(owner, noise(4096))
      assert Mat.open(holder, Mat.share(owner)) == :ok
      forwarded = Mat.share(holder, opens: 2)
      Enum.each([owner, holder], &Mat.release/1)
      for side <- [owner, holder], do: assert(Mat.read(side, forwarded) == noise(4096))
    end

    both_ways "a forwarder revokes its handles, and then writes again",
      owner: :any,
      holder: :node do
      Mat.new(owner, noise(4))
      assert Mat.open(holder, Mat.share(owner, move: true)) == :ok
      forwarded = Mat.share(holder)
      assert reason(on(holder, GpuMat.fill(mat, 7))) == :shared
      on(holder, GpuMat.revoke!(mat))
      assert Mat.open(owner, forwarded) == :expired
      on(holder, GpuMat.fill!(mat, 7))
      assert Mat.read(owner, Mat.share(holder)) == <<7, 7, 7, 7>>
    end

    both_ways "a mat is moved there and back", owner: :any, holder: :any do
      Mat.new(owner, noise(4096))

      for {from, to} <- [{owner, holder}, {holder, owner}] do
        assert Mat.open(to, Mat.share(from, move: true)) == :ok
        assert {Mat.access(to), Mat.download(to)} == {:write, noise(4096)}
      end
    end

    both_ways "either side revokes, and an opened mat goes on", owner: :any, holder: :any do
      Mat.new(owner, noise(4096))

      for revoker <- [owner, holder] do
        handle = Mat.share(owner, opens: :infinity)
        assert Mat.open(holder, handle) == :ok
        Mat.revoke(revoker, handle)
        assert Mat.open(holder, handle) == :expired
        assert Mat.download(holder) == noise(4096)
        Mat.release(holder)
      end
    end
  end

  describe "distribution:" do
    both_ways "a copy of more chunks than the window", owner: :node, holder: :node do
      # The owner repeats the block itself, since `on` is slow with megabytes.
      block = noise(65_521)
      bytes = :binary.copy(block, 305)
      on(owner, mat = GpuMat.upload!(:binary.copy(block, 305), :u8, {305 * 65_521}))
      handle = Mat.share(owner)
      on(holder, mat = GpuMat.open!(Handle.from_binary!(handle), copy: :always, timeout: 30_000))

      assert on(holder, {mat.origin, :erlang.md5(GpuMat.download!(mat))}) ==
               {:copied, :erlang.md5(bytes)}

      assert reason(on(holder, GpuMat.open(Handle.from_binary!(handle), copy: :always))) ==
               :expired
    end

    both_ways "Cluster.send reaches a pid and a name", sender: :node, receiver: :node do
      pid = on(receiver, self())

      for {dest, seed} <- [{pid, 1}, {{Previous.Shell, receiver.node}, 2}] do
        Mat.new(sender, noise(4096, seed))
        on(sender, Cluster.send!(dest, mat, meta: %{seed: seed}))
        assert {%{origin: :shared}, %{seed: ^seed}} = on(receiver, {mat, _} = Cluster.recv!())
        assert Mat.download(receiver) == noise(4096, seed)
      end
    end

    both_ways "a receiver's crash revokes what it was sent", sender: :node, receiver: :node do
      pid = on(receiver, spawn(Process, :sleep, [:infinity]))
      Mat.new(sender, noise(4096))
      on(sender, Cluster.send!(pid, mat))
      assert Side.stats(sender).handles == 1
      on(receiver, Process.exit(pid, :kill))
      eventually(fn -> Side.stats(sender).handles == 0 end)
    end

    both_ways "the doctor hands off in both directions", doctor: :node, other: :node do
      {here, there} = {doctor.node, other.node}

      {result, {_input, output}} =
        on doctor do
          {:ok, device} = StringIO.open("")
          Process.group_leader(self(), device)
          {GpuMat.doctor(there), StringIO.contents(device)}
        end

      assert result == :ok
      assert output =~ ~r/^ok +Node .* from #{here} to #{there}: in place/m
      assert output =~ ~r/^ok +Node .* from #{there} to #{here}: in place/m
    end
  end

  describe "kills:" do
    both_ways "a killed holder leaves nothing", owner: :any, holder: :any do
      holder = Side.another(holder)
      Mat.new(owner, noise(4096))
      assert Mat.open(holder, Mat.share(owner)) == :ok
      Mat.share(holder, ttl: :infinity)
      Mat.release(owner)
      assert %{leases: 1, handles: 1, live_buffers: 1} = Side.stats(owner)
      Side.kill(holder)
      eventually(fn -> assert %{leases: 0, handles: 0, live_buffers: 0} = Side.stats(owner) end)
    end

    both_ways "a mat outlives its killed owner", owner: :any, holder: :any do
      owner = Side.another(owner)
      Mat.new(owner, noise(4096), :vmm)
      assert Mat.open(holder, Mat.share(owner)) == :ok
      unopened = Mat.share(owner)
      if holder.kind == :node, do: on(holder, monitor = GpuMat.monitor!(mat))
      Side.kill(owner)

      if holder.kind == :node,
        do: assert(on(holder, receive(do: ({:gpu_mat_owner_down, ^monitor} -> true))))

      assert Mat.download(holder) == noise(4096)
      Mat.release(holder)
      # The mapping goes once the holder has seen the socket close.
      eventually(fn -> Side.stats(holder).mapped_bytes == 0 end)
      assert Mat.open(holder, unopened) == :owner_down
    end
  end

  @tag needs(:previous)
  test "the previous node has none of this tree's code but the shell", %{sides: sides} do
    side = sides[{:previous, :node}]
    assert on(side, Application.app_dir(:gpu_mat, "ebin")) == Side.modules(:previous)
    refute to_charlist(Side.modules(:current)) in on(side, :code.get_path())
    assert File.read!("/proc/#{side.spawned}/maps") =~ "/previous/lib/gpu_mat/priv/gpu_mat_nif.so"
  end

  @tag needs([:previous, :python])
  test "only the previous Python process has the previous package", %{sides: sides} do
    for {{version, :python}, side} <- sides do
      file = python(side, "reply = gpu_mat._native.__file__")
      assert String.starts_with?(file, Previous.site()) == (version == :previous)
    end
  end
end
