defmodule GpuMat.TelemetryTest do
  # The peer `a` has :telemetry, and sends its events here.
  use GpuMat.Test.Case
  alias GpuMat.{Channel, JPEG}

  def forward([:gpu_mat, name], measurements, metadata, test),
    do: send(test, {name, measurements, metadata})

  defp observed(opts \\ []) do
    {a, test} = {Peer.start(opts), self()}

    run(a, fn ->
      Logger.configure(level: :error)
      GpuMat.Test.StandIns.telemetry()
      :ok = :telemetry.attach_many(:test, GpuMat.Telemetry.events(), &__MODULE__.forward/4, test)
    end)

    a
  end

  @compile {:no_warn_undefined, :telemetry}

  def span(event, measurements, metadata, test), do: send(test, {event, measurements, metadata})

  @tag needs(:python)
  test "a Python pool has spans for queueing and running" do
    {a, test} = {observed(), self()}

    run(a, fn ->
      :telemetry.attach_many(:spans, GpuMat.Telemetry.python_events(), &__MODULE__.span/4, test)
      {:ok, _} = GpuMat.Python.start_link(name: Spanned, module: "builtins", batch: [list: []])
      GpuMat.Python.call!(Spanned, :list, [[1, 2, 3]], metadata: %{trace: 7})
      GpuMat.Python.call(Spanned, :int, ["x"])
    end)

    for span <- [:queue, :run] do
      assert_receive {[:gpu_mat, :python, ^span, :start], %{system_time: _}, started}
      assert_receive {[:gpu_mat, :python, ^span, :stop], %{duration: _}, stopped}
      assert %{pool: Spanned, function: "list"} = started
      assert stopped == Map.put(started, :result, :ok)
      assert started[:batch_size] == if(span == :run, do: 3)
      assert List.wrap(started.metadata) == [%{trace: 7}]
    end

    assert_receive {[:gpu_mat, :python, :run, :stop], _, %{function: "int", result: :python}}
  end

  @tag needs(:python)
  test "a Python pool tells of refusals, and of its workers' starts and ends" do
    {a, test} = {observed(), self()}

    run(a, fn ->
      Logger.configure(level: :none)
      :telemetry.attach_many(:spans, GpuMat.Telemetry.python_events(), &__MODULE__.span/4, test)
      {:ok, pool} = GpuMat.Python.start_link(name: Told, module: "os", max_queue: 0)
      refused = fn _ -> GpuMat.Python.call(pool, :getpid, [], metadata: %{trace: 7}) end
      pool |> GpuMat.Python.stream(:listdir, ["/"]) |> Stream.map(refused) |> Enum.take(1)
      eventually(fn -> GpuMat.Test.Pools.states(pool) == [:idle] end)
      GpuMat.Python.call(pool, :_exit, [3])
      eventually(fn -> GpuMat.Test.Pools.states(pool) == [:idle] end)
      GpuMat.Python.reload!(pool)
      eventually(fn -> GpuMat.Test.Pools.states(pool) == [:idle] end)
    end)

    assert_receive {[:gpu_mat, :python, :refused], %{count: 1}, refusal}
    assert refusal == %{pool: Told, function: "getpid", reason: :max_queue, metadata: %{trace: 7}}

    for planned <- [false, true] do
      assert_receive {[:gpu_mat, :python, :worker, :start], %{count: 1}, %{pool: Told}}
      assert_receive {[:gpu_mat, :python, :worker, :ready], %{duration: _}, %{os_pid: os_pid}}
      assert_receive {[:gpu_mat, :python, :worker, :down], _, %{os_pid: ^os_pid} = down}
      assert down.planned == planned
      assert planned or down.error.message =~ "status 3"
    end
  end

  test "allocate, share and open say what, and hold neither mat nor secret", %{device: device} do
    a = observed()

    run(a, fn ->
      mat = GpuMat.new!(:f32, {4, 4}, pitch: 64, label: :depth)
      handle = GpuMat.share!(GpuMat.slice(mat, [0]), opens: 3, ttl: :infinity)

      for opts <- [[], [copy: :always], [into: GpuMat.new!(:f32, {4})]],
          do: GpuMat.open!(handle, opts)

      :expired = reason(GpuMat.open(handle))
    end)

    assert_receive {:allocate, %{bytes: 256}, metadata}

    assert metadata == %{type: {:f, 32}, shape: {4, 4}, device: device, label: :depth}

    assert_receive {:share, %{bytes: 16}, metadata}

    assert metadata == %{
             type: {:f, 32},
             shape: {4},
             access: :read,
             opens: 3,
             ttl: :infinity,
             move: false
           }

    assert_receive {:open, %{bytes: 16}, metadata}

    assert metadata == %{
             type: {:f, 32},
             shape: {4},
             device: device,
             access: :read,
             origin: :shared
           }

    for _ <- 1..2, do: assert_receive({:open, _, %{origin: :copied}})
    refute_receive {:open, _, _}
    refute_received {:copy_fallback, _, _}
  end

  test "a decoded JPEG and a channel's frame count too" do
    jpeg = JPEG.encode!(GpuMat.new!(:u8, {16, 24, 3}))

    run(observed(), fn ->
      JPEG.decode!(jpeg, label: :photo)
      {:ok, channel} = Channel.start_link(type: :u8, shape: {7})
      subscription = Channel.subscribe!(channel)
      Channel.publish!(channel, Channel.loan!(channel))
      Channel.recv!(subscription) && :ok
    end)

    assert_receive {:allocate, %{bytes: 1152}, %{shape: {16, 24, 3}, label: :photo}}
    assert_receive {:share, %{bytes: 7}, %{ttl: :infinity}}
    assert_receive {:open, %{bytes: 7}, %{origin: :shared}}
  end

  test "expire is for a handle whose time ends with opens left, and no other", %{device: device} do
    run(observed(), fn ->
      share = &GpuMat.share!(GpuMat.new!(:u8, {5}, label: &1), ttl: &2)
      keep(:mat, GpuMat.open!(share.(:opened, 500)))
      GpuMat.revoke!(share.(:revoked, 500))
      share.(:forgotten, 600)
    end)

    assert_receive {:expire, measurements, metadata}
    assert {measurements, metadata} == {%{bytes: 5}, %{device: device, label: :forgotten}}
    refute_receive {:expire, _, _}
  end

  test "a peer's death is told to its owner and to its holder, and a lost link is not" do
    {a, b} = {observed(), Peer.start()}
    ours = run(a, fn -> GpuMat.share!(GpuMat.new!(:u8, {1}), opens: 2) end)

    theirs =
      run(b, fn ->
        keep(:mats, [GpuMat.open!(ours), GpuMat.open!(ours)]) &&
          GpuMat.share!(GpuMat.new!(:u8, {1}))
      end)

    run(a, fn -> read!(theirs) && Node.connect(b.node) && Node.disconnect(b.node) end)
    refute_receive {:holder_down, _, _}
    refute_received {:owner_down, _, _}

    Peer.kill(b)
    assert_receive {:holder_down, %{leases: 2}, metadata}
    assert metadata == %{node: b.node, os_pid: b.os_pid}
    assert_receive {:owner_down, %{count: 1}, metadata}
    assert metadata == %{node: b.node}
  end

  @tag needs(:root)
  test "copy_fallback says from whom, and why" do
    handle = GpuMat.share!(GpuMat.new!(:u8, {9}))

    run(observed(Peer.as_stranger(GPU_MAT_DEVICE: "host")), fn -> read!(handle) end)

    assert_receive {:copy_fallback, %{bytes: 9, duration: duration},
                    %{node: node, reason: :unreachable, message: message}}

    assert duration > 0 and node == node() and message =~ "another user"
    assert_receive {:open, %{bytes: 9}, %{origin: :copied}}
  end
end
