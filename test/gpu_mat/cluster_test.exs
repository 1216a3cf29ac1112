defmodule GpuMat.ClusterTest do
  use GpuMat.Test.Case, peer: true
  alias GpuMat.Cluster

  defp receiver(b, fun), do: run(b, fn -> spawn(fun) end)

  test "send reaches a pid and every kind of name", %{b: b} do
    test = self()
    {mat, bytes} = noise_mat({16})

    echo =
      receiver(b, fn ->
        for _ <- 1..2,
            {mat, meta} = Cluster.recv!(),
            do: send(test, {meta, GpuMat.download!(mat)})
      end)

    run(b, fn -> Process.register(echo, :echo) end)

    for dest <- [echo, {:echo, b.node}] do
      assert Cluster.send(dest, mat, meta: dest) == :ok
      assert_receive {^dest, ^bytes}
    end

    Process.register(test, :me)
    :global.register_name(:me, test)
    start_supervised!({Registry, keys: :unique, name: __MODULE__})
    Registry.register(__MODULE__, :me, nil)

    for dest <- [:me, {:me, node()}, {:global, :me}, {:via, Registry, {__MODULE__, :me}}] do
      Cluster.send!(dest, mat)
      assert_receive {:gpu_mat, handle, nil}
      assert read!(handle) == bytes
    end
  end

  test "an unknown name is unreachable, and a move to it changes nothing", %{b: b} do
    {mat, bytes} = noise_mat({16})

    for dest <- [:nobody, {:nobody, b.node}, {:global, :nobody}, {:nobody, :"nowhere@127.0.0.1"}] do
      assert reason(Cluster.send(dest, mat, move: true)) == :unreachable
    end

    assert {stat(:handles), GpuMat.download!(mat)} == {0, bytes}
    assert_raise ArgumentError, fn -> Cluster.send("name", mat) end
  end

  test "a receiver that is killed before it opens, or is dead already, has its handles revoked",
       %{b: b} do
    mat = GpuMat.new!(:u8, {16})
    pid = receiver(b, fn -> Process.sleep(:infinity) end)
    for _ <- 1..3, do: Cluster.send!(pid, mat)
    assert stat(:handles) == 3
    Process.exit(pid, :kill)
    eventually(fn -> stat(:handles) == 0 end)

    Cluster.send!(pid, mat)
    eventually(fn -> stat(:handles) == 0 end)
  end

  test "a receiver may pass the handle on and exit normally", %{b: b} do
    test = self()
    {mat, bytes} = noise_mat({16})
    pid = receiver(b, fn -> receive(do: (message -> send(test, message))) end)
    ref = Process.monitor(pid)
    Cluster.send!(pid, mat)
    assert_receive {:DOWN, ^ref, _, _, :normal}
    eventually(fn -> :sys.get_state(GpuMat.Watcher).monitors == %{} end)

    # This one finds it dead. That must not take the first with it.
    Cluster.send!(pid, mat)
    eventually(fn -> stat(:handles) == 1 end)
    assert {:ok, opened, nil} = Cluster.recv()
    assert GpuMat.download!(opened) == bytes
  end

  test "recv times out, and a failed open carries the handle and meta" do
    assert reason(Cluster.recv(timeout: 0)) == :timeout

    mat = GpuMat.new!(:u8, {16})
    Cluster.send!(self(), mat, meta: :frame)
    GpuMat.revoke!(mat)
    assert_raise ArgumentError, fn -> Cluster.recv(copy: :sometimes) end

    assert {:error, %{reason: :expired, handle: %GpuMat.Handle{}, meta: :frame}} =
             Cluster.recv(timeout: 0)
  end
end
