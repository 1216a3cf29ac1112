# Four nodes exchange, forward, revoke and decode mats while they are killed, stopped and
# disconnected. A stall check piles up calls on a stopped node, and checks that other calls go on.
# Each node publishes on a channel, and subscribes to the others'.
# The nodes also call a supervised Python pool, which is reloaded, crashed and drained, and whose
# workers are killed and stopped.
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
    Keyword.validate!(opts, seed: 1, hand_offs: 1_000_000, kills: 200, seconds: nil) ++
      [python: true]
  )

Bench.table([
  [
    "Seed",
    "Seconds",
    "Hand-offs",
    "Frames",
    "Kills",
    "Stops",
    "Stall checks",
    "Disconnections",
    "Python calls",
    "Pool faults"
  ],
  [
    run.seed,
    run.seconds,
    run.hand_offs,
    run.frames,
    run.kills,
    run.stops,
    run.stalls,
    run.disconnections,
    run.calls,
    run.pool_faults
  ]
])

IO.puts("No wrong byte, no hang, no stall and no leak.")
