defmodule Bench.Chart do
  @moduledoc false
  # Horizontal bars of ratios, with a line at 1.

  @left 480
  @longest 280
  @width @left + @longest + 60
  @top 44
  @row 28

  @spec svg(String.t(), [{String.t(), float()}]) :: String.t()
  def svg(title, bars) do
    unit = @longest / Enum.max([1 | Enum.map(bars, &elem(&1, 1))])
    {bottom, one} = {@top + @row * length(bars), @left + round(unit)}

    """
    <svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 #{@width} #{bottom + 26}" width="#{@width}" font-family="sans-serif" font-size="13">
    <rect width="100%" height="100%" fill="#fff"/>
    <text x="12" y="24" font-size="15" font-weight="bold">#{title}</text>
    #{bars |> Enum.with_index() |> Enum.map_join("\n", &bar(&1, unit, one))}
    <path d="M#{one} #{@top - 4}V#{bottom + 2}" stroke="#222" stroke-dasharray="3"/>
    <text x="#{one}" y="#{bottom + 17}" text-anchor="middle">PyTorch</text>
    </svg>
    """
  end

  defp bar({{label, ratio}, index}, unit, one) do
    {y, width} = {@top + @row * index, round(ratio * unit)}
    figure = :erlang.float_to_binary(ratio, decimals: if(ratio < 2, do: 2, else: 1))

    ~s|<text x="#{@left - 8}" y="#{y + 15}" text-anchor="end">#{label}</text>| <>
      ~s|<rect x="#{@left}" y="#{y}" width="#{width}" height="20" fill="#4e79a7"/>| <>
      ~s|<text x="#{max(@left + width, one) + 6}" y="#{y + 15}">#{figure}</text>|
  end
end
