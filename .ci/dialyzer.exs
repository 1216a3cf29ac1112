# Runs Dialyzer on lib/. Its table of types covers only the modules that lib/ uses, since all of
# OTP and Elixir would take minutes.
Enum.each([:compiler, :syntax_tools, :dialyzer], &Mix.ensure_application!/1)

ours = Application.spec(:gpu_mat, :modules)
beam = &:code.where_is_file(~c"#{&1}.beam")

called =
  for module <- ours,
      {:ok, {_, [imports: imports]}} = :beam_lib.chunks(beam.(module), [:imports]),
      {callee, _name, _arity} <- imports,
      do: callee

# Named only in types and behaviours. Dialyzer warns of any that this list lacks.
named = [:elixir, :sets, Enumerable, Inspect, Inspect.Opts, IO.ANSI, Mix.Release, Mix.Task]

table = ~c"#{Mix.Project.build_path()}/dialyzer.plt"
# An optional library, such as Nx, has no file.
files = Enum.map(Enum.uniq(called ++ named) -- ours, beam) |> Enum.filter(&is_list/1)
:dialyzer.run(analysis_type: :plt_build, output_plt: table, files: files, warnings: [:no_unknown])

warnings =
  :dialyzer.run(plts: [table], files: Enum.map(ours, beam), warnings: [:error_handling, :unknown])

for warning <- warnings, do: IO.puts(:dialyzer.format_warning(warning, filename_opt: :fullpath))
IO.puts("Dialyzer: #{length(warnings)} warning(s)")
if warnings != [], do: System.halt(1)
