defmodule GpuMat.DeathTest do
  # Nodes that are killed, stopped and cut off.
  use GpuMat.Test.Case

  defp share_from(peer, shape, opts \\ [], share_opts \\ []) do
    run(peer, fn ->
      {mat, bytes} = noise_mat(shape, opts)
      keep(make_ref(), mat)
      {GpuMat.share!(mat, share_opts), bytes}
    end)
  end

  describe "a holder" do
    test "that is killed gives back its leases, and its block is not recycled" do
      b = Peer.start()
      mat = GpuMat.new!(:u8, {4096})
      handle = GpuMat.share!(mat, opens: 100)
      run(b, fn -> keep(:mats, for(_ <- 1..100, do: GpuMat.open!(handle))) end)
      assert stat(:leases) == 100

      Peer.kill(b)
      eventually(fn -> GpuMat.fill(mat, 1) == :ok end)
      GpuMat.release(mat)

      eventually(fn ->
        match?(%{leases: 0, live_bytes: 0, cached_bytes: 0, freeing_bytes: 0}, GpuMat.stats())
      end)
    end

    test "that is killed before it opens has its handles revoked by their time limit" do
      b = Peer.start()
      receiver = run(b, fn -> spawn(fn -> Process.sleep(:infinity) end) end)
      GpuMat.Cluster.send!(receiver, GpuMat.new!(:u8, {4096}), move: true, ttl: 1_000)
      Peer.kill(b)
      eventually(fn -> stat(:live_bytes) == 0 end)
    end

    test "is seen to die although a child process of its lives on" do
      b = Peer.start()
      handle = GpuMat.share!(GpuMat.new!(:u8, {1}))

      child =
        run(b, fn ->
          keep(:mat, GpuMat.open!(handle))
          List.to_integer(:os.cmd(~c"sleep 60 >/dev/null 2>&1 & printf $!"))
        end)

      on_exit(fn -> :os.cmd(~c"kill #{child}") end)
      Peer.kill(b)
      eventually(fn -> stat(:leases) == 0 end)
    end

    test "that is stopped delays the freeing of a block and hangs nothing" do
      b = Peer.start()
      mat = GpuMat.new!(:u8, {2_097_152})
      handle = GpuMat.share!(mat, move: true)
      run(b, fn -> GpuMat.with_open!(handle, & &1.shape) end)

      Peer.pause(b)
      assert GpuMat.trim() == :ok
      assert %{cached_bytes: 0, freeing_bytes: 2_097_152} = GpuMat.stats()
      assert read!(GpuMat.share!(GpuMat.new!(:u8, {1}))) == <<0>>

      Peer.resume(b)
      eventually(fn -> stat(:freeing_bytes) == 0 end)
    end

    @tag :alone
    test "that has released and sits idle does not keep trim from returning the memory", %{
      device: device
    } do
      b = Peer.start()
      size = 256 * 1024 * 1024
      hand_off = fn handle -> run(b, fn -> GpuMat.with_open!(handle, & &1.shape) end) end
      hand_off.(GpuMat.share!(GpuMat.new!(:u8, {1}), move: true))

      for memory <- [:default, :vmm] do
        hand_off.(GpuMat.share!(GpuMat.new!(:u8, {size}, memory: memory), move: true))
        before = system_free_bytes(device)
        GpuMat.trim()
        assert system_free_bytes(device) - before > 0.9 * size
        refute File.read!("/proc/#{b.os_pid}/maps") =~ "memfd:gpu_mat "
      end
    end
  end

  defp system_free_bytes(:host) do
    [_, kib] = Regex.run(~r/^Shmem:\s+(\d+)/m, File.read!("/proc/meminfo"))
    -1024 * String.to_integer(kib)
  end

  defp system_free_bytes(device),
    do: Enum.find(GpuMat.devices(), &(&1.device == device)).free_bytes

  describe "an owner" do
    for memory <- [:default, :vmm] do
      test "that is killed leaves opened #{memory} mats readable, and nothing else mapped" do
        a = Peer.start()
        opts = [memory: unquote(memory)]

        [{held, bytes}, {idle, _}, {unopened, _}] =
          for _ <- 1..3, do: share_from(a, {2_097_152}, opts)

        mat = GpuMat.open!(held)
        read!(idle)
        assert stat(:mapped_bytes) == 2 * 2_097_152
        [ref, cancelled] = [GpuMat.monitor(mat), GpuMat.monitor(mat)]
        GpuMat.demonitor(cancelled)

        Peer.kill(a)
        assert_receive {:gpu_mat_owner_down, ^ref}
        refute_received {:gpu_mat_owner_down, _}
        eventually(fn -> stat(:mapped_bytes) == 2_097_152 end)
        churn({2_097_152})
        assert GpuMat.download!(mat) == bytes
        assert reason(GpuMat.open(unopened)) == :owner_down
        assert reason(GpuMat.share(mat, copy: :never)) == :owner_down
        assert read!(GpuMat.share!(mat)) == GpuMat.download!(mat)
        assert GpuMat.revoke(unopened) == :ok

        late = GpuMat.monitor(mat)
        assert_receive {:gpu_mat_owner_down, ^late}
        assert GpuMat.release(mat) == :ok
        eventually(fn -> stat(:mapped_bytes) == 0 end)
      end
    end

    test "that was never contacted is seen to be down, even if its name has come back" do
      name = "reborn_#{System.pid()}"
      a = Peer.start(name: name)
      {handle, _} = share_from(a, {16})
      Peer.kill(a)

      eventually(fn ->
        not List.keymember?(elem(:erl_epmd.names({127, 0, 0, 1}), 1), ~c"#{name}", 0)
      end)

      share_from(Peer.start(name: name), {16})

      for copy <- [:auto, :never, :always],
          do: assert(reason(GpuMat.open(handle, copy: copy)) == :owner_down)
    end

    test "is monitored even after the mat has gone" do
      a = Peer.start()
      ref = a |> share_from({16}) |> elem(0) |> GpuMat.with_open!(&GpuMat.monitor/1)
      own = GpuMat.monitor(GpuMat.new!(:u8, {1}))
      assert is_reference(ref) and is_reference(own)
      collect_everything()
      Peer.kill(a)
      assert_receive {:gpu_mat_owner_down, ^ref}
      refute_received {:gpu_mat_owner_down, ^own}
    end

    test "that is stopped makes an open time out, which uses none up" do
      a = Peer.start()
      {handle, bytes} = share_from(a, {16})
      {other, _} = share_from(a, {16}, [], opens: 3_000)
      mats = for _ <- 1..3_000, do: GpuMat.open!(other)

      Peer.pause(a)
      assert reason(GpuMat.open(handle, timeout: 50)) == :timeout
      # More releases than its claim log and its socket have room for.
      assert Enum.uniq(Enum.map(mats, &GpuMat.release/1)) == [:ok]

      Peer.resume(a)
      assert read!(handle) == bytes
      eventually(fn -> run(a, fn -> stat(:leases) end) == 0 end)
    end

    test "that is stopped is not needed for a warm open, nor can its handle outlast its time" do
      a = Peer.start()

      [first, second, brief] =
        run(a, fn ->
          mat = GpuMat.upload!("warm", :u8, {4})
          for ttl <- [60_000, 60_000, 1_000], do: GpuMat.share!(mat, ttl: ttl)
        end)

      assert read!(first) == "warm"
      Peer.pause(a)
      assert read!(second) == "warm"
      assert reason(GpuMat.open(second, timeout: 10)) == :timeout
      Process.sleep(1_000)
      assert reason(GpuMat.open(brief, timeout: 10)) == :timeout

      Peer.resume(a)
      for handle <- [second, brief], do: assert(reason(GpuMat.open(handle)) == :expired)
      assert %{handles: 0, leases: 0} = run(a, &GpuMat.stats/0)
    end

    test "that dies while an open waits gives :owner_down" do
      a = Peer.start()
      {handle, _} = share_from(a, {16})
      Peer.pause(a)
      opening = Task.async(fn -> GpuMat.open(handle, timeout: :infinity) end)
      eventually(fn -> Process.info(opening.pid, :status) == {:status, :waiting} end)
      # The task's request has been sent by the time that a later one has timed out.
      assert reason(GpuMat.open(handle, timeout: 10)) == :timeout
      Peer.kill(a)
      assert reason(Task.await(opening)) == :owner_down
    end

    test "that drains before it stops loses no handle" do
      a = Peer.start()
      {handle, bytes} = share_from(a, {16}, memory: :vmm)
      assert reason(run(a, fn -> GpuMat.drain(20) end)) == :timeout

      draining = Task.async(fn -> run(a, fn -> GpuMat.drain(:infinity) end) end)
      mat = GpuMat.open!(handle)
      assert Task.await(draining) == :ok
      assert reason(run(a, fn -> GpuMat.drain(20, leases: true) end)) == :timeout
      Peer.kill(a)
      assert GpuMat.download!(mat) == bytes
    end

    test "frees nothing when its application stops, and watches again when it restarts" do
      a = Peer.start(args: ~w(-kernel logger_level error))
      watched = spawn(fn -> receive(do: (:stop -> :ok)) end)

      {handle, bytes} =
        share_from(a, {4096}, [], opens: :infinity, ttl: :infinity, watch: watched)

      mat = GpuMat.open!(handle)
      Peer.forget(a)

      run(a, fn ->
        Logger.configure(level: :error)
        :ok = Application.stop(:gpu_mat)
        GpuMat.trim()
        churn({4096})
      end)

      assert {GpuMat.download!(mat), read!(handle)} == {bytes, bytes}
      run(a, fn -> :ok = Application.start(:gpu_mat) end)
      assert read!(handle) == bytes

      send(watched, :stop)
      eventually(fn -> run(a, fn -> stat(:handles) end) == 0 end)
      assert GpuMat.download!(mat) == bytes
    end
  end

  describe "a partition" do
    test "changes no byte under a reader while the owner allocates hard" do
      b = Peer.start()
      {mat, bytes} = noise_mat({1_048_576})
      handle = GpuMat.share!(mat)
      GpuMat.release(mat)

      run(b, fn ->
        keep(:mat, GpuMat.open!(handle)) && keep(:monitor, GpuMat.monitor(kept(:mat)))
      end)

      Peer.partition(b)

      allocating =
        Task.async(fn ->
          for _ <- 1..40, do: {churn({1_048_576}), collect_everything(), GpuMat.trim()}
        end)

      assert run(b, fn -> Enum.all?(1..300, fn _ -> GpuMat.download!(kept(:mat)) == bytes end) end)

      Task.await(allocating, :infinity)
      assert run(b, fn -> GpuMat.download!(kept(:mat)) end) == bytes
      assert stat(:leases) == 1

      Peer.heal(b)
      run(b, fn -> GpuMat.release!(kept(:mat)) end)
      assert %{leases: 0, live_bytes: 0} = GpuMat.stats()
    end

    test "revokes nothing, and a watch goes on after it" do
      b = Peer.start()
      {mat, bytes} = noise_mat({16})
      pid = run(b, fn -> spawn(fn -> receive(do: (:stop -> :ok)) end) end)
      GpuMat.Cluster.send!(pid, mat)
      GpuMat.share!(mat, watch: pid)

      eventually(fn ->
        run(b, fn -> Process.info(pid, :message_queue_len) end) == {:message_queue_len, 1}
      end)

      Peer.partition(b)
      eventually(fn -> :sys.get_state(GpuMat.Watcher).monitors == %{} end)
      assert stat(:handles) == 2

      assert run(b, fn ->
               with {:messages, [{_, handle, _}]} <- Process.info(pid, :messages),
                    do: read!(handle)
             end) == bytes

      Peer.heal(b)
      send(pid, :stop)
      eventually(fn -> stat(:handles) == 0 end)
    end
  end
end
