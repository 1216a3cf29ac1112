defmodule GpuMat.Released.AdditionsTest do
  # The types and terms that the released version lacks: each works beside it, or is refused.
  use GpuMat.Test.Released.Case
  alias GpuMat.Handle

  @moduletag timeout: 180_000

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
