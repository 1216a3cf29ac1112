# Runs the benchmarks, and rewrites their page, its chart and the README's headlines.
#
#     bin/bench FOLDER [SECTION ...]
#
# FOLDER has the photographs. A section that is not named, or that fails, keeps its old figures.
Code.require_file("support/page.exs", __DIR__)
alias Bench.Page

{photos, wanted} =
  case System.argv() do
    [photos | wanted] -> {photos, wanted}
    [] -> Mix.raise("Usage: bin/bench FOLDER [SECTION ...]")
  end

pictures = Path.wildcard(Path.join(photos, "*.jpg"))
if pictures == [], do: Mix.raise("#{photos} has no .jpg file")

# The script, its arguments, how they are shown, and its environment.
sections = [
  handoff: {"bench/handoff.exs", [], "", []},
  python_handoff: {"bench/python_handoff.exs", [], "", []},
  channel: {"bench/channel.exs", [], "", []},
  jpeg: {"bench/jpeg.exs", [photos], " FOLDER", []},
  kernels: {"bench/kernels.exs", [], "", []},
  frames: {"bench/frames.exs", [], "", []},
  dali: {"bench/dali.exs", [photos], " FOLDER", []},
  serving: {"bench/serving.exs", [photos], " FOLDER", []},
  video: {"bench/video.exs", [photos], " FOLDER", []},
  pool: {"bench/pool.exs", [], "", []},
  concurrency: {"bench/concurrency.exs", [], "", []},
  language: {"bench/language.exs", [], "", []},
  calls: {"bench/calls.exs", [], "", []},
  sweep: {"bench/sweep.exs", [photos], " FOLDER", []},
  weights: {"bench/weights.exs", [], "", []},
  remote_copy: {"bench/remote_copy.exs", [], "", []},
  robustness: {"bench/robustness.exs", [], "", []},
  chaos: {"bench/chaos.exs", ~w(--seconds 40), " --seconds 40", []},
  host_chaos:
    {"bench/chaos.exs", ~w(--hand-offs 3000000 --kills 1000 --seconds 1800),
     " --hand-offs 3000000 --kills 1000 --seconds 1800", [{"GPU_MAT_DEVICE", "host"}]}
]

names = for {name, _} <- sections, do: "#{name}"
if wanted -- names != [], do: Mix.raise("The sections are #{Enum.join(names, ", ")}")

failed =
  for {name, {script, args, shown, env}} <- sections,
      wanted == [] or "#{name}" in wanted,
      reduce: [] do
    failed ->
      {output, status} = System.cmd("mix", ["run", "--no-compile", script | args], env: env)
      IO.write(output)

      if status == 0 do
        command =
          Enum.map_join(env, &"#{elem(&1, 0)}=#{elem(&1, 1)} ") <> "mix run #{script}#{shown}"

        Page.record("#{name}", command, output)
        failed
      else
        failed ++ [name]
      end
  end

for {path, content} <- Page.derived(), do: File.write!(path, content)

if failed != [],
  do: Mix.raise("These failed, and keep their old figures: #{Enum.join(failed, ", ")}")
