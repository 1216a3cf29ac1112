# What one call through GpuMat.Python costs, beside a bare packet's round trip through a Port.
#
#     mix run bench/calls.exs
Code.require_file("support/bench.exs", __DIR__)
alias GpuMat.Python

Bench.header("Round trip to a Python function, µs")
script = Path.expand("python_calls.py", __DIR__)
{:ok, pool} = Python.start_link(script: script)
{:ok, batching} = Python.start_link(script: script, batch: [other: [size: 32_000]])
python = System.find_executable("python3")

env = [
  {~c"PYTHONPATH", ~c"#{System.get_env("PYTHONPATH")}:#{:code.priv_dir(:gpu_mat)}/python/site"}
]

port = Port.open({:spawn_executable, python}, [:binary, packet: 4, args: [script], env: env])
{packet, bytes} = {:rand.bytes(200), :rand.bytes(4000)}
mat = GpuMat.upload!(bytes, :f32, {1000})
^bytes = GpuMat.download!(Python.call!(pool, :echo, [mat]))

cases = [
  "200-byte packet through a Port": fn ->
    Port.command(port, packet)
    receive(do: ({^port, {:data, ^packet}} -> :ok))
  end,
  "A call with no mat": fn -> nil = Python.call!(pool, :nothing, []) end,
  "One mat in, another out": fn -> GpuMat.release!(Python.call!(pool, :other, [mat])) end,
  "One mat in, the same out": fn -> GpuMat.release!(Python.call!(pool, :echo, [mat])) end,
  "A lone call of a batched function": fn ->
    GpuMat.release!(Python.call!(batching, :other, [mat]))
  end
]

# The cases take turns, so that a drift in the machine's speed reaches all alike.
rounds = for _ <- 0..10, do: for({_, fun} <- cases, do: Bench.samples(300, fun))
samples = rounds |> tl() |> Enum.zip_with(&Enum.concat/1)
[bare, _, other, _, _] = Enum.map(samples, &Bench.median/1)

Bench.table([
  ["What", "Median", "p99"]
  | Enum.zip_with(cases, samples, &[elem(&1, 0), Bench.median(&2), Bench.p99(&2)])
])

Bench.target("one mat in, another out / packet", other / bare, :<=, 4)
