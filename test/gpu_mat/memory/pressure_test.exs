defmodule GpuMat.Memory.PressureTest do
  use GpuMat.Test.Case, peer: true

  @mib 1024 * 1024

  test "one process allocates and drops 10,000 buffers of 64 MiB under a limit of 1 GiB" do
    configure(:memory_limit, 1024 * @mib)

    assert Enum.all?(1..10_000, fn _ ->
             match?({:ok, _}, GpuMat.new(:u8, {64 * @mib}, zero: false))
           end)

    stats = GpuMat.stats()
    assert stats.live_bytes + stats.cached_bytes <= 1024 * @mib
  end

  # An owner waits only 255 ms for a consumer, and other tests can stall the GPU for longer.
  @tag :alone
  test "its owner never fails when a consumer opens and drops as many", %{b: b} do
    configure(:memory_limit, 1024 * @mib)
    test = self()

    consume = fn ->
      for(_ <- 1..10_000, do: GpuMat.Cluster.recv!() && :ok) && send(test, :done)
    end

    consumer = run(b, fn -> spawn(consume) end)

    for _ <- 1..10_000 do
      GpuMat.Cluster.send!(consumer, GpuMat.new!(:u8, {64 * @mib}, zero: false), move: true)
    end

    assert_receive :done
  end

  test "an owner at its limit waits for an open that is slow" do
    configure(:memory_limit, 8 * @mib)
    handle = GpuMat.share!(GpuMat.new!(:u8, {6 * @mib}), move: true)
    {:ok, offer} = GpuMat.Sharing.Offer.read(handle)
    {:ok, under_way} = GpuMat.Sharing.InPlace.open(offer, 5_000, true)

    spawn_link(fn ->
      Process.sleep(1_000)
      GpuMat.revoke!(handle)
      GpuMat.release!(under_way)
    end)

    assert {:ok, _} = GpuMat.new(:u8, {6 * @mib})
  end

  test "a process that drops mats collects them with no limit set" do
    for _ <- 1..200, do: GpuMat.new!(:u8, {64 * @mib}, zero: false) && :ok
    stats = GpuMat.stats()
    assert stats.live_bytes + stats.cached_bytes < 2048 * @mib
  end

  test "memory is reclaimed from the cache, an idle process and an idle holder", %{b: b} do
    configure(:memory_limit, 12 * @mib)
    test = self()
    GpuMat.release(GpuMat.new!(:u8, {4 * @mib}))

    spawn_link(fn ->
      send(test, GpuMat.new!(:u8, {3 * @mib}).shape)
      Process.sleep(:infinity)
    end)

    assert_receive {_}
    handle = GpuMat.share!(GpuMat.new!(:u8, {5 * @mib}), move: true)

    run(b, fn ->
      spawn(fn ->
        send(test, GpuMat.open!(handle).shape)
        Process.sleep(:infinity)
      end)
    end)

    assert_receive {_}
    assert %{live_buffers: 2, leases: 1} = GpuMat.stats()
    assert {:ok, _} = GpuMat.new(:u8, {12 * @mib})
  end

  test "a shortage collects a process that was only sent a mat, and none that never had one" do
    configure(:memory_limit, 8 * @mib)
    test = self()

    [relay, bystander] =
      for _ <- 1..2 do
        spawn_link(fn ->
          receive(do: (_ -> send(test, :received)))
          Process.sleep(:infinity)
        end)
      end

    in_process(fn -> send(relay, GpuMat.new!(:u8, {6 * @mib})) && :ok end)
    send(bystander, :binary.copy("x", 1_000))
    for _ <- 1..2, do: assert_receive(:received)
    :erlang.trace(bystander, true, [:garbage_collection])

    assert {:ok, _} = GpuMat.new(:u8, {6 * @mib})
    delivered = :erlang.trace_delivered(bystander)
    assert_receive {:trace_delivered, _, ^delivered}
    refute_received {:trace, ^bystander, _, _}
  end

  @tag :tmp_dir
  test "a shortage does not wait for a process that is in a dirty NIF", %{tmp_dir: dir} do
    configure(:memory_limit, 8 * @mib)
    {"", 0} = System.cmd("mkfifo", [fifo = Path.join(dir, "fifo")])
    kept = GpuMat.new!(:u8, {6 * @mib})
    stuck = Task.async(fn -> {:file.open(fifo, [:read, :raw]), kept} && :ok end)
    in_open? = &match?({_, {:prim_file, :open_nif, _}}, Process.info(&1, :current_function))
    eventually(fn -> in_open?.(stuck.pid) end)

    assert reason(GpuMat.new(:u8, {6 * @mib})) == :out_of_memory
    {:ok, _} = :file.open(fifo, [:write, :raw])
    Task.await(stuck)
    GpuMat.release(kept)
  end

  test ":out_of_memory and :shared name who holds the memory", %{b: b} do
    configure(:memory_limit, 8 * @mib)
    Process.register(self(), :camera)
    mat = GpuMat.new!(:u8, {6 * @mib}, label: {:frame, 7})
    GpuMat.to_pointer!(mat, :local)
    handle = GpuMat.share!(mat, opens: 3)
    run(b, fn -> keep(:mats, [GpuMat.open!(handle), GpuMat.open!(handle)]) end)

    assert [info] = GpuMat.buffers(label: {:frame, 7})
    assert %{bytes: 6_291_456, references: 1, handles: 1} = info

    assert {info.pins, info.holders} ==
             {[self()], [%{node: b.node, os_pid: b.os_pid, access: :read, leases: 2}]}

    assert GpuMat.buffers(label: :other) == []

    for {result, expected} <- [
          {GpuMat.new(:u8, {4 * @mib}), :out_of_memory},
          {GpuMat.fill(mat, 0), :shared}
        ] do
      assert {:error, %{reason: ^expected, message: message}} = result

      for part <- ["{:frame, 7}", "pinned by :camera", "#{b.node} (OS pid #{b.os_pid})"],
          do: assert(message =~ part)
    end

    GpuMat.revoke!(handle)
    assert {:ok, _} = GpuMat.new(:u8, {@mib})
  end

  test "the whole of the limit can be used, and no more" do
    configure(:memory_limit, 10_240_000)
    assert {:error, %{reason: :out_of_memory, message: message}} = GpuMat.new(:u8, {10_240_001})
    assert message =~ ":memory_limit"
    assert {:ok, _} = GpuMat.new(:u8, {10_240_000})
  end
end
