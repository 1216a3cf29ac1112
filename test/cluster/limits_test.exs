defmodule GpuMat.LimitsTest do
  # Limits and trust, with real nodes. native/core/tests/peers.rs has the peers that misbehave.
  use GpuMat.Test.Case
  alias GpuMat.Channel

  defp start_with_few_descriptors,
    do: Peer.start(wrapper: ["sh", "-c", ~S(ulimit -n 128 && exec "$@"), "sh"])

  defp until_error(fun, made \\ []) do
    case fun.() do
      {:ok, value} -> until_error(fun, [value | made])
      {:error, error} -> {error, made}
    end
  end

  test "under ulimit -n 128, an owner is told about descriptors and recovers" do
    a = start_with_few_descriptors()

    run(a, fn ->
      for _ <- 1..2 do
        {error, mats} = until_error(fn -> GpuMat.new(:u8, {100_000}, device: :host) end)
        assert error.reason == :limit
        assert error.message =~ "descriptors" and not (error.message =~ "memory")
        assert length(mats) > 16
        assert {:ok, _} = File.read("mix.exs")
        Enum.each(mats, &GpuMat.release/1)
      end

      assert Enum.all?(1..1_000, fn _ ->
               match?({:ok, _}, GpuMat.new(:u8, {16}, device: :host))
             end)
    end)
  end

  test "a holder or an owner with no descriptor left fails an open, which works later" do
    b = start_with_few_descriptors()
    hoard = fn -> keep(:files, elem(until_error(fn -> :file.open("mix.exs", [:raw]) end), 1)) end
    let_go = fn -> Enum.each(kept(:files), &:file.close/1) end
    # Code cannot be loaded without a descriptor.
    run(b, fn ->
      :code.ensure_modules_loaded(
        Application.spec(:gpu_mat, :modules) ++ Application.spec(:elixir, :modules)
      )
    end)

    # First there is none for the socket, then none for the buffer.
    for _ <- 1..2 do
      {mat, bytes} = noise_mat({16}, device: :host)
      handle = GpuMat.share!(mat)
      run(b, hoard)
      assert {:error, %{reason: :limit, message: message}} = run(b, fn -> GpuMat.open(handle) end)
      assert message =~ "descriptors"
      run(b, let_go)
      assert run(b, fn -> read!(handle) end) == bytes
      keep(make_ref(), mat)
    end

    handle = run(b, fn -> GpuMat.share!(GpuMat.upload!("own", :u8, {3}, device: :host)) end)
    run(b, hoard)
    assert {:error, %{reason: :limit, message: message}} = GpuMat.open(handle)
    assert message =~ "descriptors"
    run(b, let_go)
    assert read!(handle) == "own"
  end

  @tag needs(:descriptors)
  test "5,000 small buffers are open at once" do
    b = Peer.start()

    handles =
      for n <- 1..5_000, do: GpuMat.share!(GpuMat.upload!(<<n::32>>, :u8, {4}), move: true)

    run(b, fn -> keep(:mats, Enum.map(handles, &GpuMat.open!/1)) end)
    assert %{live_buffers: 5_000, leases: 5_000} = GpuMat.stats()

    assert run(b, fn -> Enum.map(kept(:mats), &GpuMat.download!/1) end) ==
             for(n <- 1..5_000, do: <<n::32>>)

    run(b, fn -> Enum.each(kept(:mats), &GpuMat.release/1) end)
    assert %{live_buffers: 0, leases: 0} = GpuMat.stats()
    GpuMat.trim()
    eventually(fn -> run(b, fn -> stat(:mapped_bytes) end) == 0 end)
  end

  test "262,144 handles are outstanding, and the next is refused until one is used" do
    channel = start_supervised!({Channel, type: :u8, shape: {1}})
    subscription = Channel.subscribe!(channel)
    mat = GpuMat.upload!("a", :u8, {1})
    on_exit(fn -> GpuMat.revoke!(mat) && GpuMat.release!(mat) end)
    first = GpuMat.share!(mat)
    assert Enum.all?(2..262_144, fn _ -> match?({:ok, _}, GpuMat.share(mat)) end)
    assert reason(GpuMat.share(mat)) == :limit

    # A channel's frame waits for room.
    Channel.publish!(channel, Channel.loan!(channel), :late)
    assert reason(Channel.recv(subscription, 50)) == :timeout
    assert read!(first) == "a"
    assert {:ok, _frame, :late} = Channel.recv(subscription)
    assert read!(GpuMat.share!(mat)) == "a"
  end

  @tag needs(:root)
  test "another user's node can neither open nor be opened in place" do
    stranger = Peer.start(Peer.as_stranger(GPU_MAT_DEVICE: "host"))
    handle = GpuMat.share!(GpuMat.upload!("ours", :u8, {4}))

    assert {:error, %{reason: :unreachable, message: message}} =
             run(stranger, fn -> GpuMat.open(handle, copy: :never) end)

    assert message =~ "another user"
    theirs = run(stranger, fn -> GpuMat.share!(GpuMat.new!(:u8, {1})) end)
    assert reason(GpuMat.open(theirs, copy: :never)) == :unreachable

    # The owner checks too: a client that skips the check, with the right secret, is cut off.
    assert {:error, _} = run(stranger, fn -> GpuMat.Test.RawPeer.open(handle) end)
    assert %{handles: 1, leases: 0} = GpuMat.stats()
    assert {:ok, _} = GpuMat.Test.RawPeer.open(handle)
    assert %{handles: 0, leases: 1} = GpuMat.stats()
  end

  @tag :tmp_dir
  test "kill -9 leaves no file behind", %{tmp_dir: dir} do
    places = [dir, "/dev/shm", "/run"]
    ours = fn -> Enum.flat_map(places, &Path.wildcard("#{&1}/*gpu_mat*", match_dot: true)) end
    before = ours.()
    a = Peer.start(env: [TMPDIR: dir, XDG_RUNTIME_DIR: dir], wrapper: ["env", "-C", dir])
    handle = run(a, fn -> GpuMat.share!(GpuMat.upload!("a", :u8, {1})) end)
    name = GpuMat.Test.RawPeer.socket_name(handle)
    assert read!(handle) == "a"
    assert File.read!("/proc/net/unix") =~ "@#{name}"

    Peer.kill(a)
    eventually(fn -> not (File.read!("/proc/net/unix") =~ name) end)
    assert {File.ls!(dir), ours.()} == {[], before}
  end
end
