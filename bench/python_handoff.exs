# Hands a 1080p frame to PyTorch in a process behind a Port, which acknowledges over that Port.
#
#     pip install . torch
#     mix run bench/python_handoff.exs
Code.require_file("support/bench.exs", __DIR__)

Bench.header("Hand-off of a 1080p frame to PyTorch, µs")
bytes = 1080 * 1920 * 3

port =
  Port.open(
    {:spawn_executable, System.find_executable("python3")},
    [:binary, :exit_status, packet: 4, args: [Path.expand("python_holder.py", __DIR__)]]
  )

ask = fn request ->
  Port.command(port, request)

  receive do
    {^port, {:data, answer}} -> answer
    {^port, {:exit_status, _}} -> raise "python3 needs the packages gpu_mat and torch"
  end
end

[frame, unprotected] =
  for memory <- [:vmm, :default], do: GpuMat.new!(:u8, {1080, 1920, 3}, memory: memory)

hand_off = &ask.([&1, GpuMat.Handle.to_binary(GpuMat.share!(&2))])
message = :binary.copy("m", 200)

steps = [
  {"A 200-byte packet", fn -> ask.(message) end},
  {"GpuMat: open and release", fn -> "" = hand_off.("o", frame) end},
  {"GpuMat: default memory, copied to a tensor", fn -> "" = hand_off.("t", unprotected) end},
  {"GpuMat: as a PyTorch tensor, in place", fn -> "" = hand_off.("t", frame) end}
]

# In turns, so that a slow spell of the machine meets all alike. The first turn warms up.
turns =
  for stamp <- 1..11 do
    for mat <- [frame, unprotected] do
      # This write is refused unless every release has reached us.
      GpuMat.fill!(mat, stamp)
      <<^stamp, ^stamp>> = hand_off.("c", mat)
    end

    for {_, step} <- steps, do: Bench.samples(500, step)
  end

Port.close(port)
ours = turns |> tl() |> Enum.zip_with(&Enum.concat/1)
theirs = Bench.pytorch("torch_handoff.py", [bytes])["warm#{bytes}"]
names = Enum.map(steps, &elem(&1, 0)) ++ ["torch.multiprocessing"]

Bench.table([
  ["", "Median", "p99"]
  | Enum.zip_with(names, ours ++ [theirs], &[&1, Bench.median(&2), Bench.p99(&2)])
])

speed_up = Bench.median(theirs) / Bench.median(List.last(ours))
Bench.target("times faster than torch.multiprocessing", speed_up, :>=, 4)
