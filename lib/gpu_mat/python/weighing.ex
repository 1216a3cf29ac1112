defmodule GpuMat.Python.Weighing do
  @moduledoc false
  # A batch's `group_by` and `cost` functions, which say what may be joined.

  alias GpuMat.Python.{Errors, Rows}
  alias GpuMat.Runtime.Result

  @spec key(map(), list()) :: Result.t(term())
  def key(%{group_by: nil}, _args), do: {:ok, nil}
  def key(%{group_by: group_by}, args), do: guarded(:group_by, fn -> group_by.(args) end)

  @spec cost(map(), list()) :: Result.t(non_neg_integer())
  def cost(%{cost: nil}, _args), do: {:ok, 0}

  def cost(%{cost: cost}, args) do
    guarded(:cost, fn ->
      case cost.(args) do
        cost when is_integer(cost) and cost >= 0 -> cost
        other -> raise "expected an integer of 0 or more, got: #{inspect(other, limit: 8)}"
      end
    end)
  end

  @doc "The rows in each part of a call that is too large for one batch. A part has at least one."
  @spec parts(map(), tuple(), pos_integer()) :: Result.t([pos_integer()])
  def parts(%{cost: nil, size: size}, _args, rows),
    do: {:ok, for(first <- 0..(rows - 1)//size, do: min(size, rows - first))}

  def parts(%{size: size, budget: budget} = options, args, rows) do
    add = fn
      cost, [{rows, spent} | parts] when rows < size and spent + cost <= budget ->
        [{rows + 1, spent + cost} | parts]

      cost, parts ->
        [{1, cost} | parts]
    end

    alone = Rows.cut(args, List.duplicate(1, rows), & &1)

    with {:ok, costs} <- Result.map(alone, &cost(options, Tuple.to_list(&1))),
         do: {:ok, for({rows, _} <- Enum.reverse(Enum.reduce(costs, [], add)), do: rows)}
  end

  defp guarded(option, fun) do
    {:ok, fun.()}
  catch
    kind, why -> {:error, Errors.callback(:prepare, option, {kind, why, __STACKTRACE__})}
  end
end
