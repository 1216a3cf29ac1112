defmodule GpuMat.Test.Chaos do
  @moduledoc false
  # Four nodes exchange mats while they are killed, stopped, disconnected and restarted. This
  # node takes part too and is never killed, so whatever the others leak adds up here. During
  # some of the stops, `Stall` checks that a node goes on while its calls wait for the stopped one.
  # `Frames` pass through a channel on each node meanwhile.
  # With `python: true` the nodes also call a `Pool` of Python workers, which suffers faults too.
  #
  # The seed fixes the faults and each worker's choices; the interleaving is the machine's.

  import ExUnit.Assertions
  alias GpuMat.Test.{Helpers, Peer}
  alias GpuMat.Test.Chaos.{Frames, Pool, Stall, Worker}

  @hang 30_000
  @stops_per_stall 8
  # The driver allocates in these, so any leaked buffer costs at least one. Its own tables vary by less.
  @driver_unit 2 * 1024 * 1024

  @doc "Runs until `:hand_offs` and `:kills` are both reached, or `:seconds` have passed."
  def run(opts) do
    :rand.seed(:exsss, opts[:seed])
    GpuMat.Runtime.LocalNode.distribute!()
    {:ok, _} = :inet.gethostbyname(~c"localhost")
    names = for index <- 1..4, do: "chaos_#{System.pid()}_#{index}"
    nodes = [node() | for(name <- names, do: :"#{name}@127.0.0.1")]

    for kind <- [Worker, Frames], do: kind.start_all(self(), nodes, opts[:seed])

    try do
      run(names, nodes, opts)
    after
      # After a failure these would still hold mats, and fail the tests that follow.
      for name <- [Pool.name() | names()], pid = Process.whereis(name), do: stop(pid)
    end
  end

  defp stop(pid) do
    Process.unlink(pid)
    Process.exit(pid, :shutdown)
  end

  defp run(names, nodes, opts) do
    counts = %{
      hand_offs: 0,
      kills: 0,
      stops: 0,
      stalls: 0,
      disconnections: 0,
      calls: 0,
      frames: 0,
      pool_faults: 0
    }

    state = Map.merge(counts, %{peers: %{}, nodes: nodes})
    assemble = fn -> names |> Enum.reduce(state, &start_peer/2) |> calm() end
    free_before = if gpu?(), do: stop_peers(assemble.()) && settled_free_bytes()
    state = assemble.()
    baseline = measure(state)

    if opts[:python], do: Pool.start()
    started = System.monotonic_time(:second)
    tell_all(state, :work)
    state = %{state | hand_offs: 0} |> strike(:stop) |> storm(opts, started)

    result =
      Map.put(
        Map.drop(state, [:peers, :nodes]),
        :seconds,
        System.monotonic_time(:second) - started
      )

    if opts[:python] do
      ask_all(state.nodes, :rest, :resting)
      Pool.stop()
    end

    state = calm(state)
    final = Helpers.eventually(fn -> tap(measure(state), &assert_back(&1, baseline)) end)
    stop_peers(state)

    if gpu?() do
      Helpers.eventually(fn ->
        lost = free_before - free_bytes()
        assert abs(lost) < @driver_unit, "the driver has #{lost} bytes less free than before"
      end)
    end

    Map.merge(result, %{
      seed: opts[:seed],
      device: GpuMat.Args.Device.option!([]),
      baseline: baseline,
      final: final
    })
  end

  defp gpu?, do: GpuMat.Args.Device.option!([]) != :host

  defp stop_peers(state) do
    for {_name, peer} <- state.peers do
      Peer.kill(peer)
      Helpers.eventually(fn -> not File.exists?("/proc/#{peer.os_pid}") end)
    end
  end

  # The driver's memory is compared while this node is alone, because the others are restarted, and
  # how much working memory each then gets depends on timing. This node gets all of its own first.
  defp settled_free_bytes do
    Stream.repeatedly(fn -> Worker.warm_up() && free_bytes() end)
    |> Stream.chunk_every(4, 1)
    |> Enum.find_value(&(Enum.uniq(&1) == [hd(&1)] && hd(&1)))
  end

  defp free_bytes do
    GpuMat.trim()
    Enum.find(GpuMat.devices(), &(&1.device == GpuMat.Args.Device.option!([]))).free_bytes
  end

  defp start_peer(name, state) do
    Helpers.eventually(fn ->
      not List.keymember?(elem(:erl_epmd.names({127, 0, 0, 1}), 1), ~c"#{name}", 0)
    end)

    peer = Peer.start_unsupervised(name: name, args: ~w(+S 2 +sbwt none))
    # The VM starts its resolver, and two pipes for it, whenever it first needs it.
    {:ok, _} = :peer.call(peer.control, :inet, :gethostbyname, [~c"localhost"])
    :peer.call(peer.control, Logger, :configure, [[level: :error]])
    args = [self(), state.nodes, :rand.uniform(2 ** 32)]
    for kind <- [Worker, Frames], do: :peer.call(peer.control, kind, :start_all, args)
    put_in(state.peers[name], peer)
  end

  defp storm(state, opts, started) do
    state = listen(state, Enum.random(10..150))
    # Kills are spread over the whole run.
    kill? =
      state.kills < opts[:kills] and
        state.kills * opts[:hand_offs] <= state.hand_offs * opts[:kills]

    cond do
      state.hand_offs >= opts[:hand_offs] and state.kills >= opts[:kills] ->
        state

      opts[:seconds] && System.monotonic_time(:second) - started >= opts[:seconds] ->
        state

      true ->
        state
        |> strike(
          Enum.random([:stop, :disconnect] ++ if(kill?, do: [:kill, :kill], else: [:none]))
        )
        |> strike(if opts[:python] && :rand.uniform(16) == 1, do: :pool, else: :none)
        |> storm(opts, started)
    end
  end

  defp strike(state, fault) do
    [{name, victim}, {_, other}, {_, third} | _] = Enum.shuffle(state.peers)

    case fault do
      :kill ->
        # A kill must not hide a hang.
        if :rand.uniform(2) == 1, do: ask_all([victim.node], :ping, :pong)
        Peer.kill(victim)

        tap(start_peer(name, %{state | kills: state.kills + 1}), fn _ ->
          tell([victim.node], :work)
        end)

      :stop when rem(state.stops, @stops_per_stall) == 0 ->
        Stall.check(Enum.random([node(), third.node]), victim, other.node)
        %{state | stops: state.stops + 1, stalls: state.stalls + 1}

      :stop ->
        Peer.pause(victim)
        state = listen(state, Enum.random([5, 20, 50, 300]))
        Peer.resume(victim)
        %{state | stops: state.stops + 1}

      :disconnect ->
        :peer.call(victim.control, Node, :disconnect, [other.node])
        %{state | disconnections: state.disconnections + 1}

      :pool ->
        Pool.strike()
        %{state | pool_faults: state.pool_faults + 1}

      :none ->
        state
    end
  end

  defp listen(state, ms), do: listen_until(state, GpuMat.Runtime.Deadline.new(ms))

  defp listen_until(state, deadline) do
    receive do
      {:done, count} -> listen_until(%{state | hand_offs: state.hand_offs + count}, deadline)
      {:frames, count} -> listen_until(%{state | frames: state.frames + count}, deadline)
      :called -> listen_until(%{state | calls: state.calls + 1}, deadline)
      {:fault, node, what} -> flunk("on #{node}: #{what}")
    after
      GpuMat.Runtime.Deadline.left(deadline) -> state
    end
  end

  # Works without faults until every pair of nodes has surely met, then lets everything end.
  defp calm(state) do
    ask_all(state.nodes, :rest, :resting)
    state = listen(state, 100)
    tell_all(state, :work)
    target = state.hand_offs + 3_000
    deadline = GpuMat.Runtime.Deadline.new(2 * @hang)

    state =
      state
      |> Stream.iterate(&listen(&1, 50))
      |> Enum.find(
        &(&1.hand_offs >= target or
            (GpuMat.Runtime.Deadline.left(deadline) == 0 and flunk("no progress")))
      )

    # Mats that were in the post during the first rest are let go by the second.
    for pause <- [700, 0], do: ask_all(state.nodes, :rest, :resting) && Process.sleep(pause)

    Helpers.eventually(fn ->
      everywhere(state, Helpers, :collect_everything)
      everywhere(state, GpuMat, :trim)

      for stats <- everywhere(state, GpuMat, :stats),
          do: assert(Enum.uniq(Map.values(stats)) == [0], inspect(stats))
    end)

    # Spare threads end after a second.
    listen(state, 1_500)
  end

  defp measure(state) do
    state
    |> everywhere(__MODULE__, :usage)
    |> Enum.reduce(&Map.merge(&1, &2, fn _, a, b -> a + b end))
  end

  def usage do
    unix = File.read!("/proc/net/unix")

    targets =
      for fd <- File.ls!("/proc/self/fd"),
          {:ok, target} <- [File.read_link("/proc/self/fd/#{fd}")],
          do: target

    Map.merge(Enum.frequencies_by(targets, &descriptor_kind(&1, unix)), %{
      threads: length(File.ls!("/proc/self/task")),
      shared_mappings: length(Regex.scan(~r/memfd:gpu_mat/, File.read!("/proc/self/maps")))
    })
  end

  defp descriptor_kind("pipe:" <> _, _unix), do: :pipes
  defp descriptor_kind("/memfd:" <> _, _unix), do: :memfds

  defp descriptor_kind("socket:[" <> inode, unix),
    do:
      if(unix =~ ~r/ #{String.trim_trailing(inode, "]")}\b/,
        do: :unix_sockets,
        else: :tcp_sockets
      )

  defp descriptor_kind(_target, _unix), do: :other_descriptors

  defp assert_back(now, baseline) do
    for {key, value} <- now do
      assert value <= baseline[key],
             "#{key} is not back at its baseline: #{inspect(baseline)} became #{inspect(now)}"
    end
  end

  defp everywhere(state, module, function),
    do: for(node <- state.nodes, do: :erpc.call(node, module, function, [], @hang))

  defp names, do: Worker.names() ++ Frames.names()

  defp tell_all(state, message), do: tell(state.nodes, message)

  defp tell(nodes, message),
    do: for(node <- nodes, name <- names(), do: send({name, node}, message))

  defp ask_all(nodes, question, answer) do
    for _ <- tell(nodes, {question, self()}) do
      receive do
        {^answer, _pid} -> :ok
        {:fault, node, what} -> flunk("on #{node}: #{what}")
      after
        @hang -> flunk("a worker hangs")
      end
    end
  end
end
