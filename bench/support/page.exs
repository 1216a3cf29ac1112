Code.require_file("chart.exs", __DIR__)

defmodule Bench.Page do
  @moduledoc false
  # docs/benchmarks.md has a marked region for each benchmark's output. The chart and the README's
  # table are made from that page alone.

  @page "docs/benchmarks.md"
  # These lines repeat the tables, beside the targets.
  @target ~r/^(met|MISSED) /

  # What, its unit, its section, and the row and column of our figure and of the peer's. A row is
  # the first that begins so. A section that has no table gives no headline.
  @headlines [
    {"From a 1080p JPEG to a tuned ResNet-18's scores (PyTorch: fed by DALI)", "a second", "dali",
     {"1080p |", 1}, {"1080p |", 2}},
    {"The same, from 500 x 375", "a second", "dali", {"500 x 375", 1}, {"500 x 375", 2}},
    {"The same, with a plain model (PyTorch: fed by torchvision)", "a second", "serving",
     {"500 x 375", 1}, {"500 x 375", 2}},
    {"Hand-off of a 1080p frame, round trip", "µs", "handoff", {"GpuMat, 1080p", 1},
     {"torch.multiprocessing, 1080p", 1}},
    {"Frames to one subscriber", "a second", "channel", {"1 subscriber, no", 1},
     {"1 subscriber, no", 2}},
    {"The same, when both sides run kernels", "a second", "channel", {"1 subscriber, both", 1},
     {"1 subscriber, both", 2}},
    {"1080p JPEGs, in a batch of 64", "a second", "jpeg", {"1080p", 2}, {"1080p", 3}},
    {"32 frames to a 640 x 640 batch, and a wait", "µs", "kernels", {"linear", 3}, {"linear", 4}}
  ]

  @doc "Puts a benchmark's output on the page."
  @spec record(String.t(), String.t(), String.t()) :: :ok
  def record(section, command, output),
    do: File.write!(@page, replace(File.read!(@page), section, render(command, output)))

  @spec render(String.t(), String.t()) :: String.t()
  def render(command, output) do
    # The title comes first, and then the machine.
    [_title, machine | lines] =
      output
      |> String.split("\n")
      |> Enum.reject(&(&1 =~ ~r/^\d\d:\d\d:\d\d/))
      |> Enum.drop_while(&(&1 == ""))

    ["`#{command}`, on #{machine}.", "" | Enum.reject(lines, &(&1 =~ @target))]
    |> Enum.join("\n")
    |> String.replace(~r/\n{3,}/, "\n\n")
    |> String.trim()
  end

  @doc "The files that follow from the page, with the contents that they should have."
  @spec derived() :: [{Path.t(), String.t()}]
  def derived do
    page = File.read!(@page)
    [_, gpu] = Regex.run(~r/, on ([^,]+),/, region(page, "handoff"))

    rows =
      for {what, unit, section, ours, theirs} <- @headlines, region(page, section) =~ "| --- |" do
        [a, b] = for at <- [ours, theirs], do: cell(region(page, section), at)

        [x, y] =
          for text <- [a, b], do: text |> String.replace(",", "") |> Float.parse() |> elem(0)

        {what, "#{a} #{unit}", "#{b} #{unit}", if(unit == "µs", do: y / x, else: x / y)}
      end

    table =
      ["| On an #{gpu} | GpuMat | PyTorch |", "|---|---|---|"] ++
        for({what, a, b, _} <- rows, do: "| #{what} | #{a} | #{b} |")

    [bare, copied] =
      for row <- ["200-byte", "1080p frame as"], do: cell(region(page, "handoff"), {row, 1})

    table =
      table ++
        [
          "",
          "There a bare message's round trip takes #{bare} µs, and the frame as a binary #{copied} µs."
        ]

    bars = for {what, _, _, ratio} <- rows, do: {what, ratio}

    [
      {"README.md", replace(File.read!("README.md"), "headlines", Enum.join(table, "\n"))},
      {"docs/assets/benchmarks.svg",
       Bench.Chart.svg("Times as fast as PyTorch, on an #{gpu}", bars)}
    ]
  end

  defp cell(region, {row, column}) do
    line = Enum.find(String.split(region, "\n"), &String.starts_with?(&1, "| #{row}"))
    line |> String.split("|", trim: true) |> Enum.at(column) |> String.trim()
  end

  defp region(text, name), do: text |> split(name) |> Enum.at(1)

  defp replace(text, name, content) do
    [before, _old, rest] = split(text, name)
    "#{before}<!-- #{name} -->\n#{content}\n<!-- /#{name} -->#{rest}"
  end

  defp split(text, name), do: String.split(text, ["<!-- #{name} -->", "<!-- /#{name} -->"])
end
