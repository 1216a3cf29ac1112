Code.require_file("../bench/support/page.exs", __DIR__)

defmodule Bench.PageTest do
  use ExUnit.Case, async: true
  alias Bench.Page

  test "the chart and the README's headlines are those of the benchmark page" do
    assert [{"README.md", _}, {"docs/assets/benchmarks.svg", _}] = files = Page.derived()
    for {path, content} <- files, do: assert(File.read!(path) == content, "#{path} is stale")
  end

  test "a benchmark's output keeps its figures, without their targets" do
    output = """

    12:00:00.000 [info] noise

    Title
    A GPU, 4 cores

    | a | b |
    met    x: y: 1.20 (target <= 1.50)
    MISSED z: 7.40 (target >= 10)
    """

    assert Page.render("run it", output) == "`run it`, on A GPU, 4 cores.\n\n| a | b |"
  end
end
