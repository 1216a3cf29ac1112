defmodule GpuMat.Test.Previous.Case do
  @moduledoc false
  # Tests between the current and the previous version. The module's tests share a node and a
  # Python process of each version, and each test must leave all four empty.

  alias GpuMat.Test.Needs
  alias GpuMat.Test.Previous.Side

  defmacro __using__(_opts) do
    quote do
      use GpuMat.Test.Case
      import GpuMat.Test.Previous.Case, only: [both_ways: 3]
      import GpuMat.Test.Previous.Side, only: [on: 2, python: 2]
      alias GpuMat.Test.Previous.{Mat, Side}

      setup_all do: [sides: unquote(__MODULE__).start_sides()]
      setup %{sides: sides}, do: unquote(__MODULE__).clean_up_on_exit(Map.values(sides))
    end
  end

  def start_sides do
    kinds = if Needs.met?(:python), do: [:node, :python], else: [:node]

    for version <- [:current, :previous], kind <- kinds, into: %{} do
      {{version, kind}, Side.start({version, kind})}
    end
  end

  # One test's leak is reported once, not by every test after it.
  def clean_up_on_exit(sides) do
    if Enum.all?(sides, &(Side.stats(&1).live_buffers == 0)),
      do: ExUnit.Callbacks.on_exit(fn -> Side.assert_empty(sides) end),
      else: ExUnit.Callbacks.on_exit(fn -> Enum.each(sides, &Side.forget/1) end)
  end

  @doc """
  Defines a test for each way that two sides of different versions can take the two roles.

      both_ways "a mat is read", owner: :any, holder: :node do
        Mat.new(owner, "abc")
        assert Mat.read(holder, Mat.share(owner)) == "abc"
      end

  A role is `:node`, `:python` or `:any`, and becomes a variable. `needs:` adds to the test's needs.
  """
  defmacro both_ways(name, roles, block) do
    {opts, [{first, first_kinds}, {second, second_kinds}]} =
      Keyword.split(roles ++ block, [:do, :needs])

    for {one, other} <- [current: :previous, previous: :current],
        first_kind <- kinds(first_kinds),
        second_kind <- kinds(second_kinds) do
      title = "#{name} (#{first}: #{one} #{first_kind}, #{second}: #{other} #{second_kind})"
      python = if :python in [first_kind, second_kind], do: [:python], else: []

      quote do
        @tag Needs.needs(unquote([:previous | python] ++ List.wrap(opts[:needs])))
        test unquote(title), %{sides: sides} do
          unquote(Macro.var(first, nil)) = sides[unquote({one, first_kind})]
          unquote(Macro.var(second, nil)) = sides[unquote({other, second_kind})]
          unquote(opts[:do])
        end
      end
    end
  end

  defp kinds(:any), do: [:node, :python]
  defp kinds(kind) when kind in [:node, :python], do: [kind]
end
