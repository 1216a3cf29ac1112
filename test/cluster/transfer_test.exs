defmodule GpuMat.TransferTest do
  # Opening by copy. The shared peer is the owner.
  use GpuMat.Test.Case, peer: true
  import ExUnit.CaptureLog

  defp share_from(peer, shape, opts \\ []) do
    run(peer, fn ->
      {mat, bytes} = noise_mat(shape, pitch: :aligned)
      handle = GpuMat.share!(mat, opts)
      GpuMat.release(mat)
      {handle, :erlang.crc32(bytes)}
    end)
  end

  defp describe_opened(handle, opts \\ []) do
    GpuMat.with_open!(handle, opts, &{&1.origin, &1.device, :erlang.crc32(GpuMat.download!(&1))})
  end

  describe "copy: :always" do
    test "copies many chunks of a strided mat, and leaves the owner empty", %{
      b: a,
      device: device
    } do
      {handle, checksum} = share_from(a, {5_003, 7_001})
      mat = GpuMat.open!(handle, copy: :always)
      assert %{origin: :copied, device: ^device, access: :read, strides: {7_001, 1}} = mat
      assert :erlang.crc32(GpuMat.download!(mat)) == checksum
      assert %{live_bytes: 0, handles: 0, opening: 0} = run(a, &GpuMat.stats/0)
      assert reason(GpuMat.open(handle, copy: :always)) == :expired
      refute_received _
    end

    test "enlarges the link's buffer for a large copy only, and never shrinks it" do
      a = Peer.start()
      buffer = fn -> elem(:net_kernel.getopts(a.node, [:buffer]), 1)[:buffer] end
      copy = &describe_opened(elem(share_from(a, &1), 0), copy: :always)
      usual = buffer.()
      assert copy.({10, 10}) && buffer.() == usual
      assert copy.({1_000, 1_000}) && buffer.() == 262_144
      :ok = :net_kernel.setopts(a.node, buffer: 1_000_000)
      assert copy.({1_000, 1_000}) && buffer.() == 1_000_000
    end

    test "copies to another device, an empty mat, and on the owner's own node", %{b: a} do
      for shape <- [{3, 5}, {0, 5}] do
        {handle, checksum} = share_from(a, shape, opens: 2)
        opts = [copy: :always, device: :host]
        assert describe_opened(handle, opts) == {:copied, :host, checksum}
        assert run(a, fn -> describe_opened(handle, opts) end) == {:copied, :host, checksum}
        assert reason(GpuMat.open(handle)) == :expired
      end
    end

    test "copies a :write handle only if it was moved", %{b: a} do
      {handle, _} = share_from(a, {2, 2}, access: :write)

      assert {:error, %{reason: :not_exportable, message: message}} =
               GpuMat.open(handle, copy: :always)

      assert message =~ "writes would be lost"
      GpuMat.revoke!(handle)

      {handle, _} = share_from(a, {2, 2}, move: true)
      assert GpuMat.with_open!(handle, [copy: :always], &GpuMat.fill(&1, 1)) == :ok
    end

    test "uses up no open when it times out, has no memory, or its caller is killed", %{b: a} do
      {handle, checksum} = share_from(a, {8_192, 8_192})

      given_back = fn ->
        eventually(fn -> match?(%{handles: 1, opening: 0}, run(a, &GpuMat.stats/0)) end)
      end

      assert reason(GpuMat.open(handle, copy: :always, timeout: 1)) == :timeout
      given_back.()

      on_exit(fn -> Peer.resume(a) end)
      Peer.pause(a)
      caller = spawn(fn -> GpuMat.open(handle, copy: :always) end)
      eventually(fn -> stat(:live_buffers) == 1 end)
      Process.exit(caller, :kill)
      Peer.resume(a)
      eventually(fn -> stat(:live_buffers) == 0 end)
      given_back.()

      configure(:memory_limit, 1024)
      assert reason(GpuMat.open(handle, copy: :always)) == :out_of_memory
      configure(:memory_limit, :infinity)
      assert {:copied, _, ^checksum} = describe_opened(handle, copy: :always)
    end
  end

  @tag needs(:gpu)
  test "a node that cannot see the GPU gets a host copy", %{b: a} do
    blind = Peer.start(env: [CUDA_VISIBLE_DEVICES: "-1"])
    {handle, checksum} = share_from(a, {100, 100})

    run(blind, fn ->
      Logger.configure(level: :error)
      assert reason(GpuMat.open(handle, copy: :never)) == :wrong_device
      assert describe_opened(handle) == {:copied, :host, checksum}
    end)
  end

  describe "in namespaces of their own," do
    # Two nodes with their own PID and network namespaces, joined by one virtual cable.
    defp two_machines(config) do
      wrapper =
        ~w(unshare --net --pid --fork --kill-child --mount-proc sh -c) ++
          [~S(ip link set lo up && "$@"), "sh"]

      opts = [wrapper: wrapper, address: {0, 0, 0, 0}, connect: false, config: config]
      [a, b] = peers = for n <- 1..2, do: Peer.start([host: "192.0.2.#{n}"] ++ opts)

      {_, 0} =
        System.shell(
          "ip link add cable netns #{a.spawned} type veth peer name cable netns #{b.spawned}"
        )

      for {peer, n} <- Enum.with_index(peers, 1) do
        {_, 0} =
          run(peer, fn ->
            System.shell("ip address add 192.0.2.#{n}/24 dev cable && ip link set cable up")
          end)
      end

      {a, b}
    end

    @tag needs(:namespaces)
    test "nodes copy over distribution, and say why once", %{device: device} do
      {a, b} = two_machines([])
      {handle, checksum} = share_from(a, {3_000, 3_000}, opens: 3)
      {writable, _} = share_from(a, {2, 2}, access: :write)

      run(b, fn ->
        Application.ensure_all_started(:ex_unit)
        assert reason(GpuMat.open(handle, copy: :never)) == :unreachable
        assert reason(GpuMat.open(writable)) == :unreachable

        log =
          capture_log(fn ->
            for _ <- 1..2, do: assert(describe_opened(handle) == {:copied, device, checksum})
          end)

        assert [_] =
                 Regex.scan(~r/copying buffers from .* because .* another network namespace/, log)

        Enum.each([handle, writable], &GpuMat.revoke!/1)
        assert reason(GpuMat.open(handle)) == :expired
      end)

      assert run(a, fn -> stat(:live_bytes) end) == 0
      {handle, _} = share_from(a, {2, 2})
      Peer.kill(a)

      assert reason(run(b, fn -> GpuMat.open(handle, timeout: 500) end)) in [
               :unreachable,
               :timeout
             ]
    end

    @tag needs(:namespaces)
    test "a channel's subscriber gets copies only if it asks" do
      {a, b} = two_machines([])
      channel = run(a, fn -> elem(GpuMat.Channel.start_link(type: :u8, shape: {4}), 1) end)

      run(b, fn ->
        Logger.configure(level: :error)

        assert {:error, %{reason: :not_exportable, message: message}} =
                 GpuMat.Channel.subscribe(channel)

        assert message =~ "copy: :auto"
        keep(:subscription, GpuMat.Channel.subscribe!(channel, copy: :auto))
      end)

      for value <- 1..10 do
        run(a, fn ->
          GpuMat.Channel.publish!(
            channel,
            tap(GpuMat.Channel.loan!(channel), &GpuMat.fill!(&1, value))
          )
        end)

        run(b, fn ->
          {frame, nil} = GpuMat.Channel.recv!(kept(:subscription))
          assert {frame.origin, GpuMat.download!(frame)} == {:copied, :binary.copy(<<value>>, 4)}
        end)
      end

      # With several frames under way, they keep their order, and leaving gives them all back.
      run(b, fn ->
        GpuMat.Channel.unsubscribe(kept(:subscription))
        keep(:subscription, GpuMat.Channel.subscribe!(channel, copy: :auto, max_held: 3))
      end)

      publish = fn value ->
        frame = tap(GpuMat.Channel.loan!(channel), &GpuMat.fill!(&1, value))
        GpuMat.Channel.publish!(channel, frame, value)
      end

      publisher = Task.async(fn -> run(a, fn -> Enum.each(1..43, publish) end) end)

      run(b, fn ->
        for value <- 1..40 do
          {frame, meta} = GpuMat.Channel.recv!(kept(:subscription))
          assert {meta, GpuMat.download!(frame)} == {value, :binary.copy(<<value>>, 4)}
        end

        GpuMat.Channel.unsubscribe(kept(:subscription))
      end)

      Task.await(publisher)
      eventually(fn -> run(a, fn -> GpuMat.Channel.info!(channel).free end) == 4 end)

      into = fn -> GpuMat.new!(:u8, {2, 2}, pitch: 8) end
      {handle, checksum} = share_from(a, {2, 2})

      assert run(b, fn -> :erlang.crc32(GpuMat.download!(GpuMat.open!(handle, into: into.()))) end) ==
               checksum
    end

    @tag needs(:namespaces)
    @tag :tmp_dir
    test "nodes with a common :socket_dir share in place", %{device: device, tmp_dir: dir} do
      {a, b} = two_machines(socket_dir: dir)
      {handle, checksum} = share_from(a, {3_000, 3_000}, opens: 2)

      assert run(b, fn -> describe_opened(handle, copy: :never) end) ==
               {:shared, device, checksum}

      [stale] = File.ls!(dir)
      Peer.kill(a)
      eventually(fn -> run(b, fn -> stat(:mapped_bytes) end) == 0 end)
      assert reason(run(b, fn -> GpuMat.open(handle) end)) == :owner_down
      share_from(b, {2, 2})
      assert [fresh] = File.ls!(dir)
      assert fresh != stale
    end
  end
end
