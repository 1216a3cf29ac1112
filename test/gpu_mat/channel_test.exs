defmodule GpuMat.ChannelTest do
  # Which frames each subscriber gets, and when.
  use GpuMat.Test.Case, peer: true
  import GpuMat.Test.Channels
  alias GpuMat.Channel

  defp assert_mailbox(count) do
    eventually(fn -> Process.info(self(), :message_queue_len) >= {:message_queue_len, count} end)
    Process.sleep(20)
    assert Process.info(self(), :message_queue_len) == {:message_queue_len, count}
  end

  test "publish ends the writer's access, and a subscriber reads in place", %{
    b: b,
    device: device
  } do
    channel = start(capacity: 2, name: Camera)

    assert Enum.map(GpuMat.buffers(label: Camera), & &1.memory) ==
             List.duplicate(if(device == :host, do: :default, else: :vmm), 2)

    here = node()
    run(b, fn -> keep(:subscription, Channel.subscribe!({Camera, here})) end)

    frame = Channel.loan!(Camera)
    GpuMat.fill!(frame, 7)
    assert Channel.publish(Camera, frame, :meta) == :ok
    assert reason(GpuMat.fill(frame, 8)) == :released
    assert reason(Channel.publish(Camera, frame, :again)) == :released

    run(b, fn ->
      assert {:ok, frame, :meta} = Channel.recv(kept(:subscription))
      assert %{origin: :shared, access: :read, frame: %{seq: 1, skipped: 0}} = frame
      assert whole?(frame, 7)
      assert reason(Channel.loan(channel)) == :wrong_node
      assert reason(Channel.recv(kept(:subscription), 0)) == :timeout
      Channel.unsubscribe({Camera, here})
    end)
  end

  test "subscribers get the view that was published, here, in place and by copy", %{b: b} do
    channel = start(type: :u8, shape: {4, 6}, pitch: 8, capacity: 2)
    here = Channel.subscribe!(channel)
    run(b, fn -> keep(:subscriptions, for(_ <- 1..2, do: Channel.subscribe!(channel))) end)
    describe = &{&1.type, &1.shape, GpuMat.download!(&1)}

    views = [
      & &1,
      &GpuMat.slice(&1, [0..1, 0..1]),
      &GpuMat.slice(&1, [1..3//2, 2..5//2]),
      &GpuMat.slice(&1, [3, 5]),
      &GpuMat.slice(&1, [0..-5//1]),
      &GpuMat.permute(&1, [1, 0]),
      &GpuMat.bitcast(&1, :u16),
      & &1
    ]

    for {view, seed} <- Enum.with_index(views) do
      frame = view.(tap(Channel.loan!(channel), &GpuMat.write!(&1, noise(24, seed))))
      expected = describe.(frame)
      Channel.publish!(channel, frame)
      assert GpuMat.Memory.Buffer.using(elem(Channel.recv!(here), 0), describe) == expected

      run(b, fn ->
        [in_place, by_copy] = kept(:subscriptions)

        assert GpuMat.Memory.Buffer.using(elem(Channel.recv!(in_place), 0), describe) == expected
        # What a subscriber on another machine does with its delivery.
        %{ref: ref} = by_copy
        assert_receive {:gpu_mat_frame, ^ref, {token, _, _, _}}, 10_000
        handle = GpuMat.Handle.from_binary!(token)
        assert GpuMat.with_open!(handle, [copy: :always], describe) == expected
      end)
    end

    frame = Channel.loan!(channel)
    assert reason(Channel.publish(channel, %{frame | offset: 4096})) == :out_of_bounds
    assert Channel.publish(channel, frame) == :ok
    run(b, fn -> Channel.unsubscribe(channel) end)
  end

  test "a fast and a slow :every reader on a ring of two see every frame whole", %{b: b} do
    channel = start(capacity: 2)
    test = self()

    read = fn pause ->
      seen =
        for {frame, value} <- Stream.take(Channel.stream(channel), 150) do
          Process.sleep(pause)
          {value, frame.frame.seq, whole?(frame, value)}
        end

      send(test, {pause, seen})
    end

    for pause <- [0, 3], do: run(b, fn -> spawn(fn -> read.(pause) end) end)
    await_subscribers(channel, 2)
    for value <- 1..150, do: :ok = publish(channel, value)

    for pause <- [0, 3] do
      assert_receive {^pause, seen}
      assert seen == for(value <- 1..150, do: {value, value, true})
    end

    assert stat(:live_buffers) == 2
  end

  test "many subscribers, here and on another node, get a burst whole and in order", %{b: b} do
    channel = start(type: :u32, shape: {1}, capacity: 8)
    test = self()

    read = fn opts ->
      seen =
        for {frame, value} <- Channel.stream(channel, opts), do: {GpuMat.to_list!(frame), value}

      send(test, {opts[:mode], seen})
    end

    for opts <- [[mode: :every], [mode: :every, max_held: 5], [mode: :latest]] do
      spawn_link(fn -> read.(opts) end)
      run(b, fn -> spawn(fn -> read.(opts) end) end)
    end

    await_subscribers(channel, 6)
    for value <- 1..2_000, do: :ok = publish(channel, value)
    stop_supervised!(Channel)
    all = for value <- 1..2_000, do: {[value], value}

    for mode <- [:every, :every, :every, :every, :latest, :latest] do
      assert_receive {^mode, seen}, 30_000
      assert seen == if(mode == :every, do: all, else: all -- (all -- seen))
      assert List.last(seen) == List.last(all)
    end
  end

  test ":every holds the publisher back and keeps to max_held" do
    channel = start(capacity: 4)
    subscription = Channel.subscribe!(channel, max_held: 2)
    for value <- 1..4, do: :ok = publish(channel, value)
    assert reason(Channel.loan(channel, 20)) == :timeout
    assert_mailbox(2)

    waiting = Task.async(fn -> publish(channel, 5) end)

    assert for(_ <- 1..5, do: take(subscription)) ==
             for(seq <- 1..5, do: {seq, %{seq: seq, skipped: 0}})

    assert Task.await(waiting) == :ok
  end

  test ":latest never stalls the publisher or grows a mailbox, and counts what it skips" do
    channel = start(capacity: 2)
    subscription = Channel.subscribe!(channel, mode: :latest)
    :ok = publish(channel, 1)
    {held, 1} = Channel.recv!(subscription)

    for value <- 2..500, do: :ok = publish(channel, value, 0)
    assert_mailbox(0)
    assert whole?(held, 1)
    GpuMat.release!(held)
    assert take(subscription) == {500, %{seq: 500, skipped: 498}}

    for value <- 501..600, do: :ok = publish(channel, value, 0)
    assert_mailbox(1)
    assert [{501, _}, {600, %{skipped: 98}}] = [take(subscription), take(subscription)]
  end

  test "a :latest node that is stopped holds up neither the publisher nor the others" do
    c = Peer.start()
    channel = start(capacity: 3)
    run(c, fn -> keep(:subscription, Channel.subscribe!(channel, mode: :latest)) end)
    subscription = Channel.subscribe!(channel)
    Peer.pause(c)

    for value <- 1..100,
        do: assert({:ok, {^value, _}} = {publish(channel, value), take(subscription)})
  end

  test "a frame that a subscriber forwards is not loaned again until that ends", %{b: b} do
    channel = start(capacity: 2)
    run(b, fn -> keep(:subscription, Channel.subscribe!(channel, mode: :latest)) end)
    :ok = publish(channel, 1)

    handle =
      run(b, fn ->
        {frame, 1} = Channel.recv!(kept(:subscription))
        tap(GpuMat.share!(frame), fn _ -> GpuMat.release!(frame) end)
      end)

    for value <- 2..20, do: :ok = publish(channel, value, 0)
    assert GpuMat.with_open!(handle, &whole?(&1, 1))

    assert {20, _} =
             run(b, fn ->
               tap(take(kept(:subscription)), fn _ -> Channel.unsubscribe(kept(:subscription)) end)
             end)
  end
end
