defmodule GpuMat.Test.Manual do
  @moduledoc false
  # Runs the examples of a Markdown page. A line `#=> pattern` must match the value before it.

  def blocks(path, language \\ "elixir") do
    for [_, code] <- Regex.scan(~r/^```#{language}\n(.*?)^```$/ms, File.read!(path)), do: code
  end

  @doc "Evaluates blocks in order. Gives the value of each, and the variables at the end."
  def evaluate(blocks, binding \\ []), do: Enum.map_reduce(blocks, binding, &evaluate_block/2)

  defp evaluate_block(block, binding) do
    block
    |> String.split(~r/^#=> /m)
    |> Enum.with_index()
    |> Enum.reduce({nil, binding}, fn
      {code, 0}, {_, binding} ->
        Code.eval_string(code, binding)

      {text, _}, {value, binding} ->
        [pattern, code] = String.split(text, "\n", parts: 2)
        Code.eval_string("#{pattern} = value", value: value)
        if code == "", do: {value, binding}, else: Code.eval_string(code, binding)
    end)
  end

  @doc "The README's receiver and sender, for a receiver on `node`."
  def hand_off(node) do
    for number <- 1..2 do
      "README.md"
      |> blocks()
      |> Enum.find(&String.starts_with?(&1, "# Terminal #{number}"))
      |> String.replace("b@127.0.0.1", "#{node}")
    end
  end
end
