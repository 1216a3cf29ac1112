defmodule GpuMat.ReleasedTest do
  # The current version beside the released one, in both directions. A feature that crosses
  # between processes adds a `both_ways` case here: see test/support/released/case.ex.
  use GpuMat.Test.Released.Case
  alias GpuMat.Handle
  alias GpuMat.Test.Released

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
      bytes = noise(19 * 1024 * 1024 + 5)
      Mat.new(owner, bytes)
      handle = Mat.share(owner)
      on(holder, mat = GpuMat.open!(Handle.from_binary!(handle), copy: :always, timeout: 30_000))

      assert on(holder, {mat.origin, :erlang.md5(GpuMat.download!(mat))}) ==
               {:copied, :erlang.md5(bytes)}

      assert reason(on(holder, GpuMat.open(Handle.from_binary!(handle), copy: :always))) ==
               :expired
    end

    # Another user cannot reach the owner's socket, like a node on another machine.
    both_ways "another user's node copies, revokes and subscribes",
      owner: :node,
      holder: :node,
      needs: :root do
      holder = Side.another(holder, Peer.as_stranger())
      Mat.new(owner, noise(4096))
      handle = on(owner, GpuMat.share!(mat, opens: 2))
      assert reason(on(holder, GpuMat.open(handle, copy: :never))) == :unreachable
      assert on(holder, mat = GpuMat.open!(handle)).origin == :copied
      assert Mat.download(holder) == noise(4096)
      on(holder, GpuMat.revoke!(handle))
      assert reason(on(owner, GpuMat.open(handle))) == :expired

      channel = start_channel(owner)
      assert reason(on(holder, Channel.subscribe(channel))) == :not_exportable
      on(holder, subscription = Channel.subscribe!(channel, copy: :auto))
      publish(owner, 1)
      assert next_frame(holder) == {frame(1), 1, %{seq: 1, skipped: 0}}
      Side.assert_empty([owner, holder])
    end

    both_ways "Cluster.send reaches a pid and a name", sender: :node, receiver: :node do
      pid = on(receiver, self())

      for {dest, seed} <- [{pid, 1}, {{Released.Shell, receiver.node}, 2}] do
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

  describe "channels:" do
    both_ways "every frame arrives, until the channel stops",
      publisher: :node,
      subscriber: :node do
      channel = start_channel(publisher)
      on(subscriber, subscription = Channel.subscribe!(channel, max_held: 3))

      for first <- 1..12//3 do
        for seq <- first..(first + 2), do: publish(publisher, seq)

        for seq <- first..(first + 2),
            do: assert(next_frame(subscriber) == {frame(seq), seq, %{seq: seq, skipped: 0}})
      end

      assert %{capacity: 4, subscribers: 1, seq: 12} = on(subscriber, Channel.info!(channel))
      publish(publisher, 13)
      on(publisher, GenServer.stop(Camera))
      assert next_frame(subscriber) == {frame(13), 13, %{seq: 13, skipped: 0}}
      assert reason(on(subscriber, Channel.recv(subscription))) == :closed
    end

    both_ways "a :latest subscriber skips to the newest", publisher: :node, subscriber: :node do
      channel = start_channel(publisher)
      on(subscriber, subscription = Channel.subscribe!(channel, mode: :latest))
      for seq <- 1..9, do: publish(publisher, seq)
      assert on(publisher, Channel.info!(Camera)).seq == 9
      assert next_frame(subscriber) == {frame(1), 1, %{seq: 1, skipped: 0}}
      assert next_frame(subscriber) == {frame(9), 9, %{seq: 9, skipped: 7}}
    end

    both_ways "a view of a loan is published", publisher: :node, subscriber: :node do
      channel = start_channel(publisher)
      on(subscriber, subscription = Channel.subscribe!(channel))
      bytes = frame(1)

      on publisher do
        loan = Channel.loan!(Camera)
        GpuMat.write!(loan, bytes)
        Channel.publish!(Camera, GpuMat.slice(loan, [2..3, 8..15]))
      end

      # The released version publishes the whole buffer, whatever the view.
      expected =
        if publisher.version == :released,
          do: {{64, 64}, bytes},
          else: {{2, 8}, binary_part(bytes, 2 * 64 + 8, 8) <> binary_part(bytes, 3 * 64 + 8, 8)}

      {%{shape: shape}, nil} = on(subscriber, {mat, _} = Channel.recv!(subscription))
      assert {shape, Mat.download(subscriber)} == expected
    end

    @tag needs([:released, :python])
    test "Python publishes to a released node, whose own channels have no address", %{
      sides: sides
    } do
      {current, released} = {sides[{:current, :node}], sides[{:released, :node}]}
      channel = start_channel(current)
      on(released, subscription = Channel.subscribe!(channel))

      python(sides[{:current, :python}], """
      with gpu_mat.Channel('#{GpuMat.Channel.address!(channel)}') as channel:
          channel.publish(channel.loan()[:2], {'pts': 40})
      """)

      assert {%{shape: {2, 64}}, %{"pts" => 40}} = on(released, Channel.recv!(subscription))
      old = start_channel(released)
      assert reason(GpuMat.Channel.address(old)) == :unsupported
      subscription = GpuMat.Channel.subscribe!(old)
      assert reason(GpuMat.Channel.recv(subscription, 10)) == :timeout
      assert GpuMat.Channel.info!(old).subscribers == 1
    end

    both_ways "unsubscribing returns the unopened frames", publisher: :node, subscriber: :node do
      channel = start_channel(publisher)
      assert reason(on(subscriber, Channel.subscribe(channel, max_held: 4))) == :limit

      for by_name? <- [false, true] do
        on(subscriber, subscription = Channel.subscribe!(channel, max_held: 2))
        for seq <- 1..3, do: publish(publisher, seq)
        on(subscriber, Channel.unsubscribe(if(by_name?, do: channel, else: subscription)))

        eventually(fn ->
          assert %{subscribers: 0, free: 4} = on(publisher, Channel.info!(Camera))
        end)

        assert on(subscriber, Process.info(self(), :messages)) == {:messages, []}
      end
    end
  end

  describe "later types and terms:" do
    for kind <- [:node, :python] do
      @tag needs(if(kind == :python, do: [:released, :python], else: :released))
      test "a released #{kind} is told to upgrade, and the handle is kept", %{sides: sides} do
        {current, released} = {sides[{:current, :node}], sides[{:released, unquote(kind)}]}

        for type <- [:bool, :f8, :f8_e4m3fn, :c64, :c128] do
          on(current, mat = GpuMat.from_list!([1], type))
          assert <<"GMAT", 2::16-little, _::binary>> = handle = Mat.share(current)

          refusal =
            if released.kind == :python,
              do: python(released, "gpu_mat.open(bytes.fromhex('#{Base.encode16(handle)}'))"),
              else: on(released, elem(Handle.from_binary(handle), 1).message)

          assert refusal =~ "upgrade this side"
          assert read!(Handle.from_binary!(handle)) == Mat.download(current)
        end
      end

      @tag needs(if(kind == :python, do: [:released, :python], else: :released))
      test "a later type is not forwarded to a released #{kind}", %{sides: sides} do
        {holder, owner} = {sides[{:current, :node}], sides[{:released, unquote(kind)}]}
        Mat.new(owner, noise(4))
        assert Mat.open(holder, Mat.share(owner, move: true)) == :ok

        for opts <- [[], [access: :write], [move: true]],
            do:
              assert(
                reason(on(holder, GpuMat.share(GpuMat.bitcast(mat, :bool), opts))) == :unsupported
              )

        # A suspended lease would have to ask the owner before this write.
        Peer.pause(owner)

        try do
          on(holder, GpuMat.fill!(mat, 7))
        after
          Peer.resume(owner)
        end

        assert reason(on(holder, GpuMat.share_all([mat, GpuMat.bitcast(mat, :f8)]))) ==
                 :unsupported

        eventually(fn -> on(holder, GpuMat.fill(mat, 8)) == :ok end)
        assert Mat.read(owner, Mat.share(holder)) == <<8, 8, 8, 8>>
      end

      @tag needs(if(kind == :python, do: [:released, :python], else: :released))
      test "a released #{kind}'s handles open all or not at all", %{sides: sides} do
        {holder, owner} = {sides[{:current, :node}], sides[{:released, unquote(kind)}]}

        Mat.new(owner, noise(4096))
        [a, b, used] = for _ <- 1..3, do: Handle.from_binary!(Mat.share(owner))
        GpuMat.revoke!(used)
        assert reason(on(holder, GpuMat.open_all([a, used, b]))) == :expired
        eventually(fn -> assert %{handles: 2, leases: 0} = Side.stats(owner) end)

        assert on(holder, Enum.map(GpuMat.open_all!([a, b]), &GpuMat.download!/1)) ==
                 [noise(4096), noise(4096)]
      end

      @tag needs(if(kind == :python, do: [:released, :python], else: :released))
      test "a released #{kind} opens, forwards and moves packed mats", %{sides: sides} do
        {owner, holder} = {sides[{:current, :node}], sides[{:released, unquote(kind)}]}
        content = &:binary.copy(<<&1::32>>, 100)

        on owner do
          mats =
            for n <- 1..400,
                do: GpuMat.upload!(:binary.copy(<<n::32>>, 100), :u8, {400}, device: :host)

          :ok
        end

        [left, right] =
          on(owner, for(it <- Enum.take(mats, -2), do: GpuMat.to_pointer!(it, pin: false)))

        address = &:binary.decode_unsigned(:binary.list_to_bin(&1), :little)
        assert abs(address.(right) - address.(left)) < 4096

        for n <- 398..400 do
          on(owner, mat = Enum.at(mats, n - 1))
          assert Mat.open(holder, Mat.share(owner)) == :ok
          assert Mat.download(holder) == content.(n)
          forwarded = Mat.share(holder, opens: 2)
          Mat.release(holder)
          assert Mat.read(holder, forwarded) == content.(n)
          assert read!(Handle.from_binary!(forwarded)) == content.(n)
          eventually(fn -> Side.stats(owner).leases == 0 end)

          for {from, to} <- [{owner, holder}, {holder, owner}] do
            assert Mat.open(to, Mat.share(from, move: true)) == :ok
            assert {Mat.access(to), Mat.download(to)} == {:write, content.(n)}
          end
        end
      end
    end

    @tag needs(:released)
    test "Cluster.send refuses what a released node cannot receive", %{sides: sides} do
      {sender, receiver} = {sides[{:current, :node}], sides[{:released, :node}]}
      pid = on(receiver, self())
      on(sender, mat = GpuMat.from_list!([true], :bool))
      assert reason(on(sender, Cluster.send(pid, mat, move: true))) == :unsupported
      assert reason(on(sender, Cluster.send(pid, [GpuMat.bitcast(mat, :u8)]))) == :unsupported
      assert Side.stats(sender).handles == 0
      assert on(receiver, Process.info(self(), :messages)) == {:messages, []}

      me = self()
      on(sender, Cluster.send!(me, mat))
      assert GpuMat.to_list!(elem(GpuMat.Cluster.recv!(), 0)) == [true]
    end

    @tag needs(:released)
    test "a channel of a later type refuses only released subscribers", %{sides: sides} do
      {publisher, released} = {sides[{:current, :node}], sides[{:released, :node}]}
      {:ok, _} = on(publisher, Channel.start_link(name: Masks, type: :bool, shape: {2}))
      channel = {Masks, publisher.node}

      for copy <- [:never, :auto] do
        assert {:error, %{reason: :unsupported, message: message}} =
                 on(released, Channel.subscribe(channel, copy: copy))

        assert message =~ "{:bool, 8}" and message =~ "upgrade"
      end

      subscription = GpuMat.Channel.subscribe!(channel)
      assert on(publisher, Channel.info!(Masks)).subscribers == 1
      on(publisher, Channel.publish!(Masks, tap(Channel.loan!(Masks), &GpuMat.fill!(&1, [1, 0]))))
      assert GpuMat.to_list!(elem(GpuMat.Channel.recv!(subscription), 0)) == [true, false]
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

    both_ways "a killed subscriber's frames return", publisher: :node, subscriber: :node do
      {channel, subscriber} = {start_channel(publisher), Side.another(subscriber)}
      on(subscriber, subscription = Channel.subscribe!(channel, max_held: 2))
      for seq <- 1..3, do: publish(publisher, seq)
      on(subscriber, held = Channel.recv!(subscription))
      assert %{subscribers: 1, free: 1} = on(publisher, Channel.info!(Camera))
      Side.kill(subscriber)

      eventually(fn ->
        assert %{subscribers: 0, free: 4} = on(publisher, Channel.info!(Camera))
      end)
    end

    both_ways "a frame outlives its killed publisher", publisher: :node, subscriber: :node do
      publisher = Side.another(publisher)
      channel = start_channel(publisher)
      on(subscriber, subscription = Channel.subscribe!(channel))
      publish(publisher, 1)
      on(subscriber, {mat, 1} = Channel.recv!(subscription))
      Side.kill(publisher)
      assert reason(on(subscriber, Channel.recv(subscription))) == :unreachable
      assert Mat.download(subscriber) == frame(1)
    end
  end

  @tag needs(:released)
  test "the released node has none of this tree's code but the shell", %{sides: sides} do
    side = sides[{:released, :node}]
    assert on(side, Application.app_dir(:gpu_mat, "ebin")) == Side.modules(:released)
    refute to_charlist(Side.modules(:current)) in on(side, :code.get_path())
    assert File.read!("/proc/#{side.spawned}/maps") =~ "/released/lib/gpu_mat/priv/gpu_mat_nif.so"
  end

  @tag needs([:released, :python])
  test "only the released Python process has the released package", %{sides: sides} do
    for {{version, :python}, side} <- sides do
      file = python(side, "reply = gpu_mat._native.__file__")
      assert String.starts_with?(file, Released.site()) == (version == :released)
    end
  end

  defp start_channel(side) do
    {:ok, _} = on(side, Channel.start_link(name: Camera, type: :u8, shape: {64, 64}, capacity: 4))
    {Camera, side.node}
  end

  defp frame(seq), do: noise(64 * 64, seq)

  defp publish(side, seq) do
    bytes = frame(seq)

    on side do
      loan = Channel.loan!(Camera)
      GpuMat.write!(loan, bytes)
      Channel.publish!(Camera, loan, seq)
    end
  end

  defp next_frame(side) do
    on side do
      {mat, meta} = Channel.recv!(subscription)
      tap({GpuMat.download!(mat), meta, mat.frame}, fn _ -> GpuMat.release!(mat) end)
    end
  end
end
