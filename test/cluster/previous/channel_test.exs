defmodule GpuMat.Previous.ChannelTest do
  # Channels between the current version and the previous one, in both directions.
  use GpuMat.Test.Previous.Case

  @moduletag timeout: 180_000

  both_ways "every frame arrives, until the channel stops",
    publisher: :node,
    subscriber: :node do
    channel = start_channel(publisher)
    on(subscriber, subscription = Channel.subscribe!(channel, max_held: 3))

    for first <- 1..12//3 do
      for seq <- first..(first + 2), do: publish(publisher, seq)

      for seq <- first..(first + 2),
          do: assert(next_frame(subscriber) == {frame(seq), seq, %{seq: seq, skipped: 0}})
    end

    assert %{capacity: 4, subscribers: 1, seq: 12} = on(subscriber, Channel.info!(channel))
    publish(publisher, 13)
    on(publisher, GenServer.stop(Camera))
    assert next_frame(subscriber) == {frame(13), 13, %{seq: 13, skipped: 0}}
    assert reason(on(subscriber, Channel.recv(subscription))) == :closed
  end

  both_ways "a :latest subscriber skips to the newest", publisher: :node, subscriber: :node do
    channel = start_channel(publisher)
    on(subscriber, subscription = Channel.subscribe!(channel, mode: :latest))
    for seq <- 1..9, do: publish(publisher, seq)
    assert on(publisher, Channel.info!(Camera)).seq == 9
    assert next_frame(subscriber) == {frame(1), 1, %{seq: 1, skipped: 0}}
    assert next_frame(subscriber) == {frame(9), 9, %{seq: 9, skipped: 7}}
  end

  both_ways "a view of a loan is published", publisher: :node, subscriber: :node do
    channel = start_channel(publisher)
    on(subscriber, subscription = Channel.subscribe!(channel))
    bytes = frame(1)

    on publisher do
      loan = Channel.loan!(Camera)
      GpuMat.write!(loan, bytes)
      Channel.publish!(Camera, GpuMat.slice(loan, [2..3, 8..15]))
    end

    expected = {{2, 8}, binary_part(bytes, 2 * 64 + 8, 8) <> binary_part(bytes, 3 * 64 + 8, 8)}
    {%{shape: shape}, nil} = on(subscriber, {mat, _} = Channel.recv!(subscription))
    assert {shape, Mat.download(subscriber)} == expected
  end

  both_ways "Python publishes to a node's channel", publisher: :python, owner: :node do
    channel = start_channel(owner)
    on(owner, subscription = Channel.subscribe!(channel))

    python(publisher, """
    with gpu_mat.Channel('#{GpuMat.Channel.address!(channel)}') as channel:
        channel.publish(channel.loan()[:2], {'pts': 40})
    """)

    assert {%{shape: {2, 64}}, %{"pts" => 40}} = on(owner, Channel.recv!(subscription))
  end

  both_ways "frames of handle format 2 are relayed",
    publisher: :node,
    subscriber: :node,
    needs: :root do
    subscriber = Side.another(subscriber, Peer.as_stranger())
    {:ok, masks} = on(publisher, Channel.start_link(name: Camera, type: :bool, shape: {2}))
    on(subscriber, subscription = Channel.subscribe!(masks, copy: :auto))
    on(publisher, Channel.publish!(masks, tap(Channel.loan!(masks), &GpuMat.fill!(&1, [1, 0]))))
    assert on(subscriber, GpuMat.to_list!(elem(Channel.recv!(subscription), 0))) == [true, false]
  end

  both_ways "unsubscribing returns the unopened frames", publisher: :node, subscriber: :node do
    channel = start_channel(publisher)
    assert reason(on(subscriber, Channel.subscribe(channel, max_held: 4))) == :limit

    for by_name? <- [false, true] do
      on(subscriber, subscription = Channel.subscribe!(channel, max_held: 2))
      for seq <- 1..3, do: publish(publisher, seq)
      on(subscriber, Channel.unsubscribe(if(by_name?, do: channel, else: subscription)))

      eventually(fn ->
        assert %{subscribers: 0, free: 4} = on(publisher, Channel.info!(Camera))
      end)

      assert on(subscriber, Process.info(self(), :messages)) == {:messages, []}
    end
  end

  # Another user cannot reach the owner's socket, like a node on another machine.
  both_ways "another user's node copies, revokes and subscribes",
    owner: :node,
    holder: :node,
    needs: :root do
    holder = Side.another(holder, Peer.as_stranger())
    Mat.new(owner, noise(4096))
    handle = on(owner, GpuMat.share!(mat, opens: 2))
    assert reason(on(holder, GpuMat.open(handle, copy: :never))) == :unreachable
    assert on(holder, mat = GpuMat.open!(handle)).origin == :copied
    assert Mat.download(holder) == noise(4096)
    on(holder, GpuMat.revoke!(handle))
    assert reason(on(owner, GpuMat.open(handle))) == :expired

    channel = start_channel(owner)
    assert reason(on(holder, Channel.subscribe(channel))) == :not_exportable
    on(holder, subscription = Channel.subscribe!(channel, copy: :auto))
    publish(owner, 1)
    assert next_frame(holder) == {frame(1), 1, %{seq: 1, skipped: 0}}
    Side.assert_empty([owner, holder])
  end

  both_ways "a killed subscriber's frames return", publisher: :node, subscriber: :node do
    {channel, subscriber} = {start_channel(publisher), Side.another(subscriber)}
    on(subscriber, subscription = Channel.subscribe!(channel, max_held: 2))
    for seq <- 1..3, do: publish(publisher, seq)
    on(subscriber, held = Channel.recv!(subscription))
    assert %{subscribers: 1, free: 1} = on(publisher, Channel.info!(Camera))
    Side.kill(subscriber)

    eventually(fn ->
      assert %{subscribers: 0, free: 4} = on(publisher, Channel.info!(Camera))
    end)
  end

  both_ways "a frame outlives its killed publisher", publisher: :node, subscriber: :node do
    publisher = Side.another(publisher)
    channel = start_channel(publisher)
    on(subscriber, subscription = Channel.subscribe!(channel))
    publish(publisher, 1)
    on(subscriber, {mat, 1} = Channel.recv!(subscription))
    Side.kill(publisher)
    assert reason(on(subscriber, Channel.recv(subscription))) == :unreachable
    assert Mat.download(subscriber) == frame(1)
  end

  defp start_channel(side) do
    {:ok, _} = on(side, Channel.start_link(name: Camera, type: :u8, shape: {64, 64}, capacity: 4))
    {Camera, side.node}
  end

  defp frame(seq), do: noise(64 * 64, seq)

  defp publish(side, seq) do
    bytes = frame(seq)

    on side do
      loan = Channel.loan!(Camera)
      GpuMat.write!(loan, bytes)
      Channel.publish!(Camera, loan, seq)
    end
  end

  defp next_frame(side) do
    on side do
      {mat, meta} = Channel.recv!(subscription)
      tap({GpuMat.download!(mat), meta, mat.frame}, fn _ -> GpuMat.release!(mat) end)
    end
  end
end
