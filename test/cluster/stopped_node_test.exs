defmodule GpuMat.StoppedNodeTest do
  # A node that is stopped, mostly behind a full link. A call that waits for it never returns, so
  # these tests need no clock.
  use GpuMat.Test.Case, peer: true
  alias GpuMat.{Channel, Cluster}
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Offer, Remote}

  @moduletag timeout: 30_000

  setup do: [stopped: Peer.start()]

  defp jam(peer) do
    Peer.pause(peer)
    ballast = :binary.copy("x", 60_000)

    # The kernel's buffers grow for a while.
    for _ <- 1..5 do
      Enum.find(Stream.cycle([nil]), fn _ ->
        :erlang.send({:nobody, peer.node}, ballast, [:nosuspend]) == :nosuspend
      end)

      Process.sleep(50)
    end
  end

  defp sleeper(peer), do: Node.spawn(peer.node, :timer, :sleep, [:infinity])

  defp channel_on(peer) do
    run(peer, fn -> elem(Channel.start_link(type: :u8, shape: {2}, name: Camera), 1) end)
  end

  defp publish(channel, value) do
    frame = tap(Channel.loan!(channel), &GpuMat.fill!(&1, value))
    Channel.publish!(channel, frame, value)
  end

  test "sends to it time out and leave nothing, while other sends and watches go on", context do
    %{b: b, stopped: stopped} = context
    [known, unknown, watched] = for _ <- 1..3, do: sleeper(stopped)
    {mat, bytes} = noise_mat({16})
    Cluster.send!(known, mat)
    GpuMat.revoke!(mat)
    jam(stopped)

    for dest <- [known, unknown, {:name, stopped.node}], timeout <- [0, 20] do
      assert reason(Cluster.send(dest, mat, timeout: timeout)) == :timeout
    end

    assert stat(:handles) == 0
    GpuMat.share!(mat, watch: watched)
    assert reason(Cluster.send(unknown, mat, timeout: 20)) == :timeout

    healthy = sleeper(b)
    for dest <- [self(), healthy], do: Cluster.send!(dest, mat)
    assert {:ok, opened, nil} = Cluster.recv()
    assert GpuMat.download!(opened) == bytes
    Process.exit(healthy, :kill)
    eventually(fn -> stat(:handles) == 1 end)

    Peer.resume(stopped)
    Process.exit(watched, :kill)
    eventually(fn -> stat(:handles) == 0 end)
    assert run(stopped, fn -> Process.info(unknown, :messages) end) == {:messages, []}
    refute_received _
  end

  test "a move that times out gives its handle back", %{stopped: stopped} do
    pid = sleeper(stopped)
    {mat, bytes} = noise_mat({16})
    Cluster.send!(pid, mat)
    GpuMat.revoke!(mat)
    jam(stopped)

    assert {:error, %{reason: :timeout, handle: handle, meta: 1}} =
             Cluster.send(pid, mat, move: true, meta: 1, timeout: 20)

    assert read!(handle) == bytes
  end

  test "sends that wait for the link arrive in order when it resumes", %{stopped: stopped} do
    test = self()
    echo = fn -> for _ <- 1..20, do: send(test, elem(Cluster.recv!(timeout: :infinity), 1)) end
    pid = run(stopped, fn -> spawn(echo) end)
    mat = GpuMat.new!(:u8, {16})
    jam(stopped)

    sender =
      Task.async(fn ->
        for n <- 1..20, do: Cluster.send!(pid, mat, meta: n, timeout: :infinity)
      end)

    assert Task.yield(sender, 50) == nil
    Peer.resume(stopped)
    Task.await(sender)
    assert for(_ <- 1..20, do: receive(do: (n -> n))) == Enum.to_list(1..20)
  end

  test "a copy and a revoke time out, and use up no open", %{stopped: stopped} do
    [copied, revoked] =
      run(stopped, fn -> for _ <- 1..2, do: GpuMat.share!(GpuMat.upload!("ab", :u8, {2})) end)

    jam(stopped)
    {:ok, offer} = Offer.read(revoked)
    assert reason(Remote.revoke(offer, Deadline.new(20))) == :timeout
    assert reason(GpuMat.open(copied, copy: :always, timeout: 20)) == :timeout
    Peer.resume(stopped)
    assert read!(copied, copy: :always) == "ab"
    refute_received _
  end

  test "a channel serves the others while that node's subscribers come and go", context do
    %{b: b, stopped: stopped} = context

    channel =
      start_supervised!({Channel, type: :u8, shape: {2}, capacity: 8}, restart: :temporary)

    run(stopped, fn ->
      keep(:leaving, Channel.subscribe!(channel, mode: :latest))
      Channel.subscribe!(channel, mode: :latest)
    end)

    run(b, fn -> keep(:subscription, Channel.subscribe!(channel)) end)

    # These requests are answered only after the link has filled.
    :sys.suspend(channel)

    run(stopped, fn ->
      leaving = kept(:leaving)
      spawn(fn -> Channel.unsubscribe(leaving, timeout: :infinity) end)
      spawn(fn -> Channel.info(channel, timeout: :infinity) end)
      spawn(fn -> Channel.subscribe(channel, mode: :latest, timeout: :infinity) end)
      spawn(fn -> Channel.subscribe(channel, mode: :latest, copy: :auto, timeout: :infinity) end)
    end)

    eventually(fn -> Process.info(channel, :message_queue_len) == {:message_queue_len, 4} end)
    jam(stopped)
    :sys.resume(channel)

    for value <- 1..20 do
      publish(channel, value)

      run(b, fn ->
        assert {:ok, frame, ^value} = Channel.recv(kept(:subscription))
        GpuMat.release!(frame)
      end)
    end

    stop_supervised!(Channel)
    assert reason(run(b, fn -> Channel.recv(kept(:subscription), 10_000) end)) == :closed
    Peer.kill(stopped)
  end

  test "calls to a channel there time out, and leave no subscription", %{stopped: stopped} do
    channel = channel_on(stopped)
    name = {Camera, stopped.node}
    subscription = Channel.subscribe!(channel, max_held: 2)
    Channel.subscribe!(name)
    for value <- 1..2, do: run(stopped, fn -> publish(channel, value) end)
    eventually(fn -> Process.info(self(), :message_queue_len) == {:message_queue_len, 3} end)
    jam(stopped)

    for channel <- [channel, name] do
      assert reason(Channel.info(channel, timeout: 20)) == :timeout

      for copy <- [:never, :auto] do
        assert reason(Channel.subscribe(channel, copy: copy, timeout: 20)) == :timeout
      end

      assert_raise GpuMat.Error, ~r/in time/, fn ->
        channel |> Channel.stream(timeout: 20) |> Enum.take(1)
      end
    end

    assert reason(Channel.loan(name, 20)) == :unreachable
    assert reason(Channel.recv(subscription, 20)) == :timeout
    for it <- [subscription, name], do: assert(Channel.unsubscribe(it, timeout: 20) == :ok)
    refute_received _

    Peer.resume(stopped)
    eventually(fn -> match?(%{subscribers: 0, free: 4}, Channel.info!(channel)) end)
    refute_received _
  end

  test "a frame that does not open in time comes with the next recv", %{stopped: stopped} do
    channel = channel_on(stopped)
    subscription = Channel.subscribe!(channel, max_held: 3)
    for value <- 1..3, do: run(stopped, fn -> publish(channel, value) end)
    eventually(fn -> Process.info(self(), :message_queue_len) == {:message_queue_len, 3} end)
    Peer.pause(stopped)
    for _ <- 1..3, do: assert(reason(Channel.recv(subscription, 20)) == :timeout)
    Peer.resume(stopped)

    for value <- 1..2 do
      assert {:ok, frame, ^value} = Channel.recv(subscription)
      assert GpuMat.download!(frame) == <<value, value>>
    end

    Peer.pause(stopped)
    assert_received {:gpu_mat_frame, _, delivery}

    assert {:error, %{reason: :timeout, meta: 3}} =
             Channel.open(subscription, delivery, timeout: 20)
  end

  test "a recv waits for a frame to open for longer than the default timeout", context do
    %{stopped: stopped} = context
    {test, channel} = {self(), channel_on(stopped)}

    receivers =
      for first_try <- [fn _ -> :timeout end, &reason(Channel.recv(&1, 20))] do
        Task.async(fn ->
          subscription = Channel.subscribe!(channel)
          send(test, :subscribed)
          assert_receive :paused
          assert first_try.(subscription) == :timeout
          {frame, meta} = Channel.recv!(subscription, :infinity)
          {GpuMat.download!(frame), meta}
        end)
      end

    for _ <- receivers, do: assert_receive(:subscribed)
    run(stopped, fn -> publish(channel, 1) end)

    for %{pid: pid} <- receivers,
        do: eventually(fn -> Process.info(pid, :message_queue_len) == {:message_queue_len, 1} end)

    Peer.pause(stopped)
    for %{pid: pid} <- receivers, do: send(pid, :paused)
    Process.sleep(Deadline.default_timeout() + 500)
    Peer.resume(stopped)
    assert Task.await_many(receivers, 10_000) == [{<<1, 1>>, 1}, {<<1, 1>>, 1}]
  end

  test "the doctor says that it does not answer", %{stopped: stopped} do
    jam(stopped)
    assert [{:fail, "Node", text}] = GpuMat.Doctor.HandOff.with_node(stopped.node)
    assert text =~ "stopped"
  end
end
