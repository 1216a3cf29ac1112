defmodule GpuMat.Channel.LimitsTest do
  # Channels at their limits, and what they say when they refuse.
  use GpuMat.Test.Case, peer: true
  import ExUnit.CaptureLog
  import GpuMat.Test.Channels
  alias GpuMat.Channel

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

  test "a ring that is too small and a foreign frame get clear errors" do
    channel = start(capacity: 3)
    other = start(capacity: 2, name: Other)
    assert {:error, %{reason: :limit, message: message}} = Channel.subscribe(channel, max_held: 3)
    assert message =~ ":capacity of 3" and message =~ "need 4"
    for _ <- 1..2, do: Channel.subscribe!(channel, mode: :latest)
    assert reason(Channel.subscribe(channel, mode: :latest)) == :limit

    for frame <- [GpuMat.new!(:u32, {count()}), Channel.loan!(other)] do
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
