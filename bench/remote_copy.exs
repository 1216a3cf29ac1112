# Copies and frames between two nodes in network namespaces of their own, beside one plain TCP stream.
# The link has 10 Gbit/s and a round trip of 2 ms. It needs root, `ip` and /dev/net/tun.
#
#     mix run bench/remote_copy.exs
Code.require_file("support/bench.exs", __DIR__)

side =
  defmodule Side do
    alias GpuMat.Channel

    @size 1024 ** 3
    @frame {1080, 1920, 3}
    @frames 172
    @piece 16 * 1024 ** 2

    @spec size() :: pos_integer()
    def size, do: @size

    defp piece(index), do: :binary.copy(<<index::64>>, div(@piece, 8))

    defp parts(mat),
      do:
        for(
          i <- 0..(div(@size, @piece) - 1),
          do: {i, GpuMat.slice(mat, [(i * @piece)..((i + 1) * @piece - 1)])}
        )

    @spec share() :: GpuMat.Handle.t()
    def share do
      mat = GpuMat.new!(:u8, {@size}, zero: false)
      for {index, part} <- parts(mat), do: GpuMat.write!(part, piece(index))
      GpuMat.share!(mat, opens: :infinity)
    end

    @doc "As `timed/2`, and the peak of extra memory during the open."
    @spec open(GpuMat.Handle.t(), node()) :: {float(), [integer()], integer()}
    def open(handle, owner) do
      before = reset_peak()
      {{seconds, pings}, mat} = timed(owner, fn -> GpuMat.open!(handle, copy: :always) end)
      :copied = mat.origin
      extra = peak() - before - if(mat.device == :host, do: @size, else: 0)
      true = Enum.all?(parts(mat), fn {index, part} -> GpuMat.download!(part) == piece(index) end)
      GpuMat.release(mat)
      {seconds, pings, extra}
    end

    @spec publish() :: pid()
    def publish do
      {:ok, channel} = Channel.start_link(type: :u8, shape: @frame)
      Process.unlink(channel)

      spawn(fn ->
        for number <- Stream.iterate(0, &(&1 + 1)) do
          while_unheard(channel)
          frame = Channel.loan!(channel, :infinity)
          GpuMat.fill!(GpuMat.slice(frame, [-1]), rem(number, 256))
          Channel.publish!(channel, frame, number)
        end
      end)

      channel
    end

    defp while_unheard(channel),
      do:
        if(Channel.info!(channel).subscribers == 0,
          do: Process.sleep(5) && while_unheard(channel)
        )

    @doc "As `timed/2`, for as many bytes as the other runs have."
    @spec subscribe(pid(), pos_integer()) :: {float(), [integer()]}
    def subscribe(channel, max_held) do
      Logger.configure(level: :error)

      check = fn {frame, number} ->
        true = GpuMat.download!(GpuMat.slice(frame, [-1, -1, -1])) == <<number>>
      end

      frames = Channel.stream(channel, copy: :auto, max_held: max_held)

      {{seconds, pings}, :ok} =
        timed(node(channel), fn -> frames |> Stream.take(@frames) |> Enum.each(check) end)

      {seconds * @size / (@frames * Tuple.product(@frame)), pings}
    end

    @spec plug(String.t()) :: term()
    def plug(address) do
      {_, 0} = System.cmd("ip", ~w(address add #{address}/24 dev cable))
      {_, 0} = System.cmd("ip", ~w(link set cable up))
    end

    @spec send_tcp(node()) :: {float(), [integer()]}
    def send_tcp(node) do
      options = [:binary, active: false, buffer: 256 * 1024]
      {:ok, listener} = :gen_tcp.listen(0, options)
      {:ok, port} = :inet.port(listener)
      request = :erpc.send_request(node, Side, :receive_tcp, [port, options])
      {:ok, socket} = :gen_tcp.accept(listener)
      bytes = piece(1)

      {timing, @size} =
        timed(node, fn ->
          for _ <- 1..div(@size, @piece), do: :ok = :gen_tcp.send(socket, bytes)
          :gen_tcp.close(socket)
          :erpc.receive_response(request)
        end)

      timing
    end

    @spec receive_tcp(:inet.port_number(), list()) :: non_neg_integer()
    def receive_tcp(port, options) do
      {:ok, socket} = :gen_tcp.connect({192, 0, 2, 1}, port, options)

      Stream.repeatedly(fn -> :gen_tcp.recv(socket, 0) end)
      |> Stream.take_while(&match?({:ok, _}, &1))
      |> Enum.reduce(0, fn {:ok, bytes}, total -> total + byte_size(bytes) end)
    end

    # The seconds that `fun` takes, with the round trips of the calls to `node` meanwhile, and its result.
    defp timed(node, fun) do
      pinger = Task.async(fn -> ping(node) end)
      {us, result} = :timer.tc(fun)
      send(pinger.pid, :stop)
      {{us / 1.0e6, Task.await(pinger, :infinity)}, result}
    end

    defp ping(node) do
      receive do
        :stop -> []
      after
        1 -> [elem(:timer.tc(:erpc, :call, [node, :erlang, :node, []]), 0) | ping(node)]
      end
    end

    @spec reset_peak() :: integer()
    def reset_peak do
      Enum.each(Process.list(), &:erlang.garbage_collect/1)
      # The VM gives freed segments back to the system after a delay.
      Process.sleep(1_500)
      File.write!("/proc/self/clear_refs", "5")
      peak()
    end

    @spec peak() :: integer()
    def peak do
      [_, kib] = Regex.run(~r/VmHWM:\s+(\d+)/, File.read!("/proc/self/status"))
      String.to_integer(kib) * 1024
    end
  end

Bench.header("Copying between two nodes, at 10 Gbit/s with a round trip of 2 ms")
call = &:peer.call(&1.control, Side, &2, &3, :infinity)
{:module, Side, code, _} = side

pair = fn args ->
  wrapper = ~w(unshare --net sh -c) ++ [~S(ip link set lo up && exec "$@"), "sh"]
  opts = [wrapper: wrapper, address: {0, 0, 0, 0}, connect: false, args: args]
  [a, b] = for n <- 1..2, do: GpuMat.Runtime.LocalNode.start!([host: "192.0.2.#{n}"] ++ opts)

  link = [
    "--net",
    "python3",
    Path.expand("link.py", __DIR__),
    "#{a.os_pid}",
    "#{b.os_pid}",
    "1",
    "10"
  ]

  port = Port.open({:spawn_executable, System.find_executable("unshare")}, args: link)
  receive(do: ({^port, {:data, _ready}} -> :ok))

  for {peer, n} <- [{a, 1}, {b, 2}] do
    {:module, _} = :peer.call(peer.control, :code, :load_binary, [Side, ~c"bench", code])
    call.(peer, :plug, ["192.0.2.#{n}"])
  end

  :peer.call(b.control, GpuMat, :upload!, [<<0>>, :u8, {1}])
  {a, b, call.(a, :share, [])}
end

{a, b, handle} = pair.([])
channel = call.(a, :publish, [])
first = Tuple.delete_at(call.(b, :open, [handle, a.node]), 2)

[copies, frames, single, tcp] =
  for _ <- 1..3 do
    copy = Tuple.delete_at(call.(b, :open, [handle, a.node]), 2)
    [frames, single] = for held <- [3, 1], do: call.(b, :subscribe, [channel, held])
    [copy, frames, single, call.(a, :send_tcp, [b.node])]
  end
  |> Enum.zip_with(& &1)

# Memory is measured without the VM's cache of segments, which could hide what the copy needs.
{a, b, handle} = pair.(~w(+MMmcs 0))
before = call.(a, :reset_peak, [])
{_seconds, _pings, on_receiver} = call.(b, :open, [handle, a.node])
extras = [sender: call.(a, :peak, []) - before, receiver: on_receiver]

[[_, copy | _], _, [_, frame | _], _, [_, stream | _]] =
  rows =
  for {name, runs} <- [
        {"Opening 1 GiB by copy", copies},
        {"The same, when its buffer must be allocated", [first]},
        {"1080p frames to a subscriber with `max_held: 3`", frames},
        {"The same, with `max_held: 1`", single},
        {"A plain TCP stream", tcp}
      ] do
    {seconds, pings} = Enum.unzip(runs)
    pings = Enum.concat(pings)
    [name, Side.size() / Bench.median(seconds) / 1.0e9, Bench.median(pings), Bench.p99(pings)]
  end

Bench.table([["What", "GB/s", "Another call on the link, median µs", "p99"] | rows])
Bench.target("copy / TCP", copy / stream, :>=, 0.8)
Bench.target("frames / TCP", frame / stream, :>=, 0.8)

for {name, bytes} <- extras,
    do: Bench.target("extra MiB on the #{name}", bytes / 1024 ** 2, :<=, 128)
