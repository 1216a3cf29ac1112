defmodule GpuMat.Python.Answers do
  @moduledoc false
  # A batch's result: the rules that it must keep, and each caller's share of it.
  #
  # Here a `gpu_mat.for_all` value is `{:for_all, value}`, and a row that is an exception is a
  # `GpuMat.Error`. `finish` sees them in that form.

  alias GpuMat.Error
  alias GpuMat.Memory.Data
  alias GpuMat.Python.{Errors, Rows}
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.Tree

  @doc "Reads what `marked` in the worker's rows.py gives. Also lists the rows that have failed."
  @spec read({term(), list(), list()}, String.t()) :: {term(), [{non_neg_integer(), Error.t()}]}
  def read({result, for_all, failures}, function) do
    errors =
      for {path, row, class, text} <- failures do
        error = %Error{reason: :python, exception: class, message: text}
        {path, {row, Errors.raised(error, function)}}
      end

    put_errors = fn {path, errors}, result ->
      errors = Map.new(errors)
      update(result, path, &Enum.with_index(&1, fn it, row -> Map.get(errors, row, it) end))
    end

    result =
      errors |> Enum.group_by(&elem(&1, 0), &elem(&1, 1)) |> Enum.reduce(result, put_errors)

    result = Enum.reduce(for_all, result, &update(&2, &1, fn it -> {:for_all, it} end))
    {result, Enum.map(errors, &elem(&1, 1))}
  end

  defp update(term, [], fun), do: fun.(term)

  defp update(tuple, [index | path], fun) when is_tuple(tuple),
    do: put_elem(tuple, index, update(elem(tuple, index), path, fun))

  defp update(map, [key | path], fun), do: Map.update!(map, key, &update(&1, path, fun))

  @doc "Checks that all of a result is rows, nil or meant for all. `maker` has returned it."
  @spec check(term(), non_neg_integer(), String.t() | :finish) :: GpuMat.status()
  def check(result, rows, maker) do
    {_form, leaves} = Rows.describe(result)

    Enum.find_value(leaves, :ok, fn
      {_path, {:rows, ^rows, _}} -> nil
      {_path, {:plain, nil}} -> nil
      {_path, {:plain, {:for_all, _}}} -> nil
      {path, leaf} -> not_rows(maker, path, leaf, rows)
    end)
  end

  defp not_rows(maker, path, leaf, rows) do
    {reason, name, wrap} =
      if maker == :finish,
        do: {:finish, ":finish", "as {:for_all, value}"},
        else: {:python, maker, "in gpu_mat.for_all(value)"}

    found = with {:rows, count, _} <- leaf, do: "has #{count}", else: (_ -> "has no rows")

    Result.error(
      reason,
      "#{name} was given a batch of #{rows} row(s), but result#{Rows.steps(path)} #{found}. " <>
        "Return a list or an array with one row for each row given, or wrap a value that every " <>
        "caller may see #{wrap}"
    )
  end

  @doc "Each caller's rows of a result that has passed `check/3`."
  @spec cut(term(), [non_neg_integer()]) :: [term()]
  def cut(result, counts), do: Rows.cut(result, counts, &with({:for_all, it} <- &1, do: it))

  @doc "Joins the results of a call's parts, each of which has passed `check/3`."
  @spec join([term(), ...], String.t()) :: Result.t(term())
  def join([first | others] = results, function) do
    {form, leaves} = comparable(first)

    case Enum.find(others, &(elem(comparable(&1), 0) !== form)) do
      nil ->
        Rows.join(results)

      other ->
        {_, theirs} = comparable(other)
        path = with {path, _} <- List.first((leaves -- theirs) ++ (theirs -- leaves)), do: path

        Result.error(
          :python,
          "#{function} got this call in #{length(results)} parts, since it is over the batch's " <>
            ":size or :budget, and result#{Rows.steps(path || [])} differs between them. A for_all " <>
            "value must be the same for every batch, and rows must have one type and shape"
        )
    end
  end

  # A result's form and that of each leaf, in which a mat for all stands for its bytes.
  defp comparable(result) do
    [outline] = Rows.cut(result, [0], &by_value/1)
    {form, leaves} = Rows.describe(outline)
    {form, for({path, leaf} <- leaves, do: {path, leaf_form(leaf)})}
  end

  defp leaf_form({:rows, _count, rows}), do: elem(Rows.describe(rows), 0)
  defp leaf_form(plain), do: plain

  defp by_value(value) do
    mats = Tree.leaves(value, GpuMat)
    Tree.replace(value, GpuMat, Enum.map(mats, &{&1.type, &1.shape, Data.download(&1, [])}))
  end
end
