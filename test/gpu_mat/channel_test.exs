defmodule GpuMat.ChannelTest do
  use GpuMat.Test.Case, peer: true
  import ExUnit.CaptureLog
  alias GpuMat.Channel

  @count 65_536

  defp start(opts),
    do: start_supervised!({Channel, opts ++ [type: :u32, shape: {@count}]}, restart: :temporary)

  defp publish(channel, value, timeout \\ 10_000) do
    with {:ok, frame} <- Channel.loan(channel, timeout),
         :ok <- GpuMat.fill(frame, value),
         do: Channel.publish(channel, frame, value)
  end

  defp whole?(frame, value),
    do: GpuMat.download!(frame) == :binary.copy(<<value::32-native>>, @count)

  defp take(subscription) do
    {frame, value} = Channel.recv!(subscription)
    assert whole?(frame, value)
    GpuMat.release!(frame)
    {value, frame.frame}
  end

  defp assert_mailbox(count) do
    eventually(fn -> Process.info(self(), :message_queue_len) >= {:message_queue_len, count} end)
    Process.sleep(20)
    assert Process.info(self(), :message_queue_len) == {:message_queue_len, count}
  end

  defp await_subscribers(channel, count),
    do: eventually(fn -> Channel.info!(channel).subscribers == count end)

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

  test "the probe has the ring's kind of memory", %{device: device} do
    for memory <- [:default, :vmm] do
      channel = start(capacity: 2, memory: memory, name: memory)
      {:ok, token} = GenServer.call(channel, :probe)
      kind = if device == :host, do: :default, else: memory
      assert Enum.map(GpuMat.buffers(), & &1.memory) == [kind, kind, kind]
      GpuMat.revoke!(GpuMat.Handle.from_binary!(token))
      stop_supervised!(memory)
    end
  end

  test "another node subscribes to a ring that fills :memory_limit, in any state", %{b: b} do
    configure(:memory_limit, 2 * 2_097_152)
    channel = start(type: :u8, shape: {2_097_152}, capacity: 2)
    assert reason(GpuMat.new(:u8, {1})) == :out_of_memory
    visit = fn -> run(b, fn -> Channel.unsubscribe(Channel.subscribe!(channel)) end) end

    visit.()
    loans = for _ <- 1..2, do: Channel.loan!(channel)
    run(b, fn -> keep(:subscription, Channel.subscribe!(channel)) end)

    for frame <- loans do
      visit.()
      GpuMat.fill!(frame, 7)
      Channel.publish!(channel, frame)
    end

    visit.()

    run(b, fn ->
      for _ <- 1..2 do
        {frame, nil} = Channel.recv!(kept(:subscription))
        assert GpuMat.download!(GpuMat.slice(frame, [0..1])) == <<7, 7>>
        GpuMat.release!(frame)
      end
    end)

    eventually(fn -> Channel.info!(channel).free == 2 end)
  end

  test "the channel's work grows with the number of subscribers and borrowers, and no faster" do
    work = fn count ->
      channel = start(type: :u8, shape: {2}, capacity: 2)
      subscribe = fn -> Channel.subscribe!(channel) && Process.sleep(:infinity) end
      subscribers = for _ <- 1..count, do: spawn(subscribe)
      eventually(fn -> map_size(:sys.get_state(channel).subscribers) == count end)
      for _ <- 1..2, do: Channel.publish!(channel, Channel.loan!(channel))

      for(_ <- 1..count, do: Task.async(fn -> reason(Channel.loan(channel, 200)) end))
      |> Task.await_many(30_000)

      Enum.each(subscribers, &Process.exit(&1, :kill))
      eventually(fn -> :sys.get_state(channel).subscribers == %{} end)
      {:reductions, reductions} = Process.info(channel, :reductions)
      stop_supervised!(Channel)
      reductions
    end

    assert work.(2_000) < 20 * work.(200)
  end

  test "frames that wait for room under the limit on handles keep their buffers" do
    channel = start(capacity: 2)
    subscription = Channel.subscribe!(channel, mode: :latest)
    mat = GpuMat.new!(:u8, {1})
    on_exit(fn -> GpuMat.revoke!(mat) && GpuMat.release!(mat) end)
    Enum.find(Stream.cycle([mat]), &match?({:error, %{reason: :limit}}, GpuMat.share(&1)))

    :ok = publish(channel, 1)
    assert reason(Channel.recv(subscription, 50)) == :timeout
    for value <- 2..4, do: :ok = publish(channel, value)
    Channel.unsubscribe(subscription)
    eventually(fn -> Channel.info!(channel).free == 2 end)

    subscription = Channel.subscribe!(channel, mode: :latest)
    :ok = publish(channel, 5)
    assert reason(Channel.recv(subscription, 50)) == :timeout
    for value <- 6..8, do: :ok = publish(channel, value)
    GpuMat.revoke!(mat)
    assert [{5, _}, {8, _}] = [take(subscription), take(subscription)]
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

  test "a starving loan or recv names who holds the frames, in its error or in one line", %{b: b} do
    channel = start(capacity: 3, name: Camera)
    subscription = Channel.subscribe!(channel)
    there = run(b, fn -> keep(:subscription, Channel.subscribe!(channel)) && inspect(self()) end)
    assert {:error, %{message: "no frame arrived within 10 ms"}} = Channel.recv(subscription, 10)
    for value <- 1..2, do: :ok = publish(channel, value)
    {held, 1} = Channel.recv!(subscription)
    loan = Channel.loan!(channel)
    holding = "the subscriber #{inspect(self())} on #{node()} holds 1"

    assert {:error, %{reason: :timeout, message: message}} = Channel.loan(channel, 10)
    assert message =~ holding <> " and has 1 more waiting"
    assert message =~ "on #{b.node} holds 1"
    assert message =~ "the process #{inspect(self())} has 1 on loan"

    assert {:error, %{reason: :timeout, message: message}} =
             run(b, fn ->
               keep(:held, Channel.recv!(kept(:subscription)))
               Channel.recv(kept(:subscription), 10)
             end)

    assert message =~ String.replace_prefix(there, "#PID<0", "") <> " on #{b.node} holds 1"

    log =
      capture_log(fn ->
        waiting = for _ <- 1..3, do: Task.async(fn -> reason(Channel.loan(channel, 2_500)) end)
        assert reason(Channel.recv(subscription, 2_500)) == :timeout
        Task.await_many(waiting)
      end)

    assert [_] = Regex.scan(~r/Camera: a loan has waited .*#{holding}/, log)
    assert [_] = Regex.scan(~r/is starving: #{holding}, which is its max_held/, log)
    GpuMat.release_all([held, loan])
    run(b, fn -> Channel.unsubscribe(channel) end)
  end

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
      if resubscribe, do: start_supervised!({Channel, name: Camera, type: :u32, shape: {@count}})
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

  test "a ring that is too small and a foreign frame get clear errors" do
    channel = start(capacity: 3)
    other = start(capacity: 2, name: Other)
    assert {:error, %{reason: :limit, message: message}} = Channel.subscribe(channel, max_held: 3)
    assert message =~ ":capacity of 3" and message =~ "need 4"
    for _ <- 1..2, do: Channel.subscribe!(channel, mode: :latest)
    assert reason(Channel.subscribe(channel, mode: :latest)) == :limit

    for frame <- [GpuMat.new!(:u32, {@count}), Channel.loan!(other)] do
      assert reason(Channel.publish(channel, frame)) == :foreign_frame
      assert GpuMat.fill(frame, 1) == :ok
    end

    frame = Channel.loan!(channel)
    handle = GpuMat.share!(frame, access: :write)
    assert reason(Channel.publish(channel, frame)) == :shared
    GpuMat.revoke!(handle)
    assert Channel.publish(channel, frame) == :ok
    assert reason(Channel.subscribe(Nobody)) == :unreachable
  end

  test "bad options raise, and a ring that does not fit is an error" do
    for opts <- [[], [type: :u8, shape: {1}, capacity: 1], [type: :u8, shape: {1}, size: 2]] do
      assert_raise ArgumentError, fn -> Channel.start_link(opts) end
    end

    assert_raise ArgumentError, fn -> Channel.stream(Nobody, mode: :some) end
    Process.flag(:trap_exit, true)
    configure(:memory_limit, 5 * 2_097_152)

    assert reason(Channel.start_link(type: :u8, shape: {2_097_152}, capacity: 6)) ==
             :out_of_memory
  end
end
