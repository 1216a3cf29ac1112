defmodule GpuMat.Channel.EndingTest do
  # What is left when a loan, a subscription, a stream or the channel ends.
  use GpuMat.Test.Case, peer: true
  import GpuMat.Test.Channels
  alias GpuMat.Channel

  test "a subscription that ends without an answer from the channel gets no more frames" do
    channel = start(capacity: 4)
    subscription = Channel.subscribe!(channel)
    :sys.suspend(channel)
    Channel.unsubscribe(subscription, timeout: 0)
    assert reason(Channel.subscribe(channel, timeout: 0)) == :timeout
    :ok = publish(channel, 1)
    :sys.resume(channel)
    :ok = publish(channel, 2)
    eventually(fn -> assert %{subscribers: 0, free: 4} = Channel.info!(channel) end)
    refute_received _
  end

  test "a subscriber that dies, or whose node is killed, is forgotten", %{b: b} do
    c = Peer.start()
    channel = start(capacity: 3)
    test = self()

    hoard = fn ->
      subscription = Channel.subscribe!(channel, max_held: 2)
      send(test, :subscribed)
      keep(:frame, Channel.recv!(subscription))
      send(test, :holding)
      Process.sleep(:infinity)
    end

    [on_b, _] = for peer <- [b, c], do: run(peer, fn -> spawn(hoard) end)
    for _ <- 1..2, do: assert_receive(:subscribed)
    for value <- 1..3, do: :ok = publish(channel, value)
    for _ <- 1..2, do: assert_receive(:holding)
    assert reason(Channel.loan(channel, 0)) == :timeout

    Process.exit(on_b, :kill)
    Peer.kill(c)
    assert [_, _, _] = for(_ <- 1..3, do: Channel.loan!(channel))
    await_subscribers(channel, 0)
  end

  test "a loan comes back when it is released, dropped, or its process dies" do
    channel = start(capacity: 2)
    released = Channel.loan!(channel)
    orphan = in_process(fn -> Channel.loan!(channel) end)
    GpuMat.release!(released)
    # Held for now, or a collection could return one before anybody has to wait.
    Process.put(:loans, for(_ <- 1..2, do: Channel.loan!(channel)))
    assert reason(Channel.publish(channel, orphan)) == :released

    impatient = spawn(fn -> Channel.loan(channel, :infinity) end)
    eventually(fn -> Process.info(impatient, :status) == {:status, :waiting} end)
    Process.exit(impatient, :kill)
    Process.delete(:loans)
    collect_everything()
    assert [_, _] = for(_ <- 1..2, do: Channel.loan!(channel))
  end

  test "unsubscribe empties the mailbox and frees the ring, but not an opened frame" do
    channel = start(capacity: 3)
    subscription = Channel.subscribe!(channel, max_held: 2)
    for value <- 1..3, do: :ok = publish(channel, value)
    {frame, 1} = Channel.recv!(subscription)
    assert Channel.unsubscribe(subscription) == :ok
    for value <- 4..20, do: :ok = publish(channel, value)
    assert whole?(frame, 1)
    stop_supervised!(Channel)
    refute_received _
  end

  test "a channel that stops loses nothing that was published, and ends its streams" do
    channel = start(capacity: 4)
    subscription = Channel.subscribe!(channel)

    reader =
      Task.async(fn ->
        for {frame, value} <- Channel.stream(channel), do: whole?(frame, value) && value
      end)

    await_subscribers(channel, 2)
    for value <- 1..4, do: :ok = publish(channel, value)
    stop_supervised!(Channel)

    assert for(_ <- 1..4, do: elem(take(subscription), 0)) == [1, 2, 3, 4]
    for _ <- 1..2, do: assert(reason(Channel.recv(subscription)) == :closed)
    assert Task.await(reader) == [1, 2, 3, 4]
    assert reason(Channel.loan(channel)) == :unreachable
    assert stat(:live_buffers) == 0
  end

  test "a channel that stops before it has heard of a subscriber's death leaves no handle" do
    channel = start(capacity: 4)
    subscriber = spawn(fn -> Channel.subscribe!(channel) && Process.sleep(:infinity) end)
    await_subscribers(channel, 1)
    for value <- 1..4, do: :ok = publish(channel, value)
    eventually(fn -> stat(:handles) > 0 end)

    :sys.suspend(channel)
    Process.exit(subscriber, :kill)
    eventually(fn -> stat(:handles) == 0 end)
    GenServer.stop(channel)
    eventually(fn -> stat(:live_buffers) == 0 end)
  end

  test "a stream releases each frame as the next is taken, and the last when it halts" do
    channel = start(capacity: 2)

    publisher =
      Task.async(fn ->
        await_subscribers(channel, 1) && for(value <- 1..5, do: publish(channel, value))
      end)

    frames = channel |> Channel.stream() |> Enum.take(5)
    Task.await(publisher)
    for {frame, _} <- frames, do: assert(reason(GpuMat.download(frame)) == :released)
    await_subscribers(channel, 0)

    assert_raise GpuMat.Error, ~r/no frame/, fn ->
      channel |> Channel.stream(timeout: 10) |> Enum.take(1)
    end
  end

  test "a stream raises when the publisher crashes, unless it resubscribes", %{b: b} do
    {test, name} = {self(), {Camera, node()}}

    for resubscribe <- [true, false] do
      follow = fn ->
        try do
          for {frame, value} <- Stream.take(Channel.stream(name, resubscribe: resubscribe), 2),
              do: send(test, {resubscribe, value, frame.frame.seq, whole?(frame, value)})
        rescue
          error in GpuMat.Error -> send(test, {resubscribe, error.reason})
        end
      end

      run(b, fn -> spawn(follow) end)
      if resubscribe, do: start_supervised!({Channel, name: Camera, type: :u32, shape: {count()}})
    end

    await_subscribers(Camera, 2)
    :ok = publish(Camera, 10)
    for resubscribe <- [true, false], do: assert_receive({^resubscribe, 10, 1, true})
    first = Process.whereis(Camera)
    Process.exit(first, :kill)
    assert_receive {false, :owner_down}

    eventually(fn -> Process.whereis(Camera) not in [nil, first] end)
    await_subscribers(Camera, 1)
    :ok = publish(Camera, 20)
    assert_receive {true, 20, 1, true}
  end
end
