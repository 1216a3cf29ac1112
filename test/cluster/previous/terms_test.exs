defmodule GpuMat.Previous.TermsTest do
  # Terms, stores and pools between the current version and the previous one.
  use GpuMat.Test.Previous.Case
  alias GpuMat.Handle

  @moduletag timeout: 180_000

  both_ways "a term with mats of both handle formats is sent", sender: :node, receiver: :node do
    pid = on(receiver, self())

    on sender do
      term = %{mask: GpuMat.from_list!([true], :bool), sum: GpuMat.from_list!([2.5], :f32)}
      Cluster.send!(pid, term)
    end

    on(receiver, {%{mask: mask, sum: sum}, nil} = Cluster.recv!())
    assert on(receiver, Enum.map([mask, sum], &GpuMat.to_list!/1)) == [[true], [2.5]]
  end

  both_ways "a store is used from the other node", keeper: :node, user: :node do
    {:ok, store} = on(keeper, GpuMat.Store.start_link([]))
    on(user, GpuMat.Store.put!(store, :bias, %{b: GpuMat.from_list!([1, 2], :u8)}))

    for side <- [keeper, user],
        do: assert(on(side, GpuMat.to_list!(GpuMat.Store.fetch!(store, :bias).b)) == [1, 2])

    assert on(user, GpuMat.Store.delete(store, :bias)) == :ok
    assert reason(on(keeper, GpuMat.Store.fetch(store, :bias))) == :not_found
    on(keeper, GenServer.stop(store))
  end

  both_ways "a pool refuses a call, and names the node to upgrade",
    server: :node,
    caller: :node,
    needs: :python do
    script = Path.expand("test/support/previous/model.py")
    site = if server.version == :previous, do: GpuMat.Test.Previous.site(), else: ""
    {:ok, pool} = on(server, GpuMat.Python.start_link(script: script, env: [PYTHONPATH: site]))
    older = if server.version == :previous, do: server.node, else: caller.node

    assert {:error, %{reason: :unsupported, message: message}} =
             on(caller, GpuMat.Python.call(pool, :answer, []))

    assert message =~ "#{older} runs an older GpuMat"
    assert on(server, GpuMat.Python.call(pool, :answer, [])) == {:ok, 42}
    on(server, GenServer.stop(pool))
  end

  for kind <- [:node, :python] do
    @tag needs(if(kind == :python, do: [:previous, :python], else: :previous))
    test "a previous #{kind}'s handles open all or not at all", %{sides: sides} do
      {holder, owner} = {sides[{:current, :node}], sides[{:previous, unquote(kind)}]}

      Mat.new(owner, noise(4096))
      [a, b, used] = for _ <- 1..3, do: Handle.from_binary!(Mat.share(owner))
      GpuMat.revoke!(used)
      assert reason(on(holder, GpuMat.open_all([a, used, b]))) == :expired
      eventually(fn -> assert %{handles: 2, leases: 0} = Side.stats(owner) end)

      assert on(holder, Enum.map(GpuMat.open_all!([a, b]), &GpuMat.download!/1)) ==
               [noise(4096), noise(4096)]
    end

    @tag needs(if(kind == :python, do: [:previous, :python], else: :previous))
    test "a previous #{kind} opens, forwards and moves packed mats", %{sides: sides} do
      {owner, holder} = {sides[{:current, :node}], sides[{:previous, unquote(kind)}]}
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
end
