# Four nodes exchange, forward, revoke and decode mats while they are killed, stopped and
# disconnected. A stall check piles up calls on a stopped node, and checks that other calls go on.
#
#     bin/chaos [--seed 1] [--hand-offs 1000000] [--kills 200] [--seconds N]
Code.require_file("support/bench.exs", __DIR__)

{opts, []} =
  OptionParser.parse!(System.argv(),
    strict: [seed: :integer, hand_offs: :integer, kills: :integer, seconds: :integer]
  )

Logger.configure(level: :error)
Bench.header("Chaos")

run =
  GpuMat.Test.Chaos.run(
    Keyword.validate!(opts, seed: 1, hand_offs: 1_000_000, kills: 200, seconds: nil)
  )

Bench.table([
  ["Seed", "Seconds", "Hand-offs", "Kills", "Stops", "Stall checks", "Disconnections"],
  [run.seed, run.seconds, run.hand_offs, run.kills, run.stops, run.stalls, run.disconnections]
])

IO.puts("No wrong byte, no hang, no stall and no leak.")
