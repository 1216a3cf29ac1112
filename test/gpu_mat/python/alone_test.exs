defmodule GpuMat.Python.AloneTest do
  # Promise 8 as a property: in any batch, or sent in parts, a call gets the answer that it gets alone.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  # The result has the arguments' nesting. Each row is changed in place, and depends on itself alone.
  @source """
  import gpu_mat, numpy as np
  def change(value, by):
      if isinstance(value, gpu_mat.Mat):
          array = np.from_dlpack(value, device="cpu")
          if not value.ndim: return gpu_mat.for_all(array)
          array += by
          return array
      if isinstance(value, list): return [ValueError(it) if it == "bad" else (it, by) for it in value]
      if isinstance(value, tuple): return tuple(change(it, by) for it in value)
      if isinstance(value, dict): return {key: change(it, by) for key, it in value.items()}
      return None if value is None else gpu_mat.for_all(value)
  def f(*args, by):
      if by == 3 and "bad" in args[0]: raise KeyError("bad")
      return change(args, by)
  """

  defp form(0),
    do: Enum.random([:list, {:plain, Enum.random([nil, 1, "a", 2.5])}, mat_form(), mat_form()])

  defp form(depth) do
    forms = for _ <- 1..Enum.random(0..3)//1, do: form(Enum.random(0..(depth - 1)))
    Enum.random([{:tuple, forms}, {:map, forms}, form(0)])
  end

  defp mat_form,
    do:
      {:mat, Enum.random([:u8, :s32, :s64]),
       for(_ <- 1..Enum.random(0..2)//1, do: Enum.random(0..3))}

  defp value(:list, rows),
    do: for(_ <- 1..rows//1, do: Enum.random([1, "x", [2, 3], {4}, %{"k" => []}]))

  defp value({:plain, value}, _rows), do: value
  defp value({:tuple, forms}, rows), do: forms |> Enum.map(&value(&1, rows)) |> List.to_tuple()

  defp value({:map, forms}, rows),
    do: Map.new(Enum.with_index(forms, &{"k#{&2}", value(&1, rows)}))

  # Half of the mats are every other row of a larger one.
  defp value({:mat, type, axes}, rows) do
    step = if rows == 0, do: 1, else: Enum.random(1..2)
    shape = List.to_tuple([rows * step | axes])
    bytes = GpuMat.Args.Layout.bytes(GpuMat.Args.Type.normalize!(type), shape)
    mat = GpuMat.upload!(noise(bytes, :rand.uniform(1_000_000)), type, shape)
    if step == 1, do: mat, else: GpuMat.slice(mat, [0..-1//2])
  end

  defp bytes(term) do
    mats = GpuMat.Sharing.Tree.leaves(term, GpuMat)

    GpuMat.Sharing.Tree.replace(
      term,
      GpuMat,
      Enum.map(mats, &{&1.type, &1.shape, GpuMat.download!(&1)})
    )
  end

  defp answer(pool, {args, by}) do
    case Python.call(pool, :f, args, kwargs: [by: by], timeout: 50_000) do
      {:ok, result} -> tap(bytes(result), fn _ -> GpuMat.release_all!(result) end)
      {:error, error} -> {error.reason, error.exception}
    end
  end

  test "for any nesting, shapes and neighbours", %{tmp_dir: dir} do
    :rand.seed(:exsss, 8)

    [large, small] =
      for size <- [1_000, 3], do: start_script(dir, @source, batch: [f: [size: size]])

    answers =
      for _ <- 1..40 do
        forms = for _ <- 1..Enum.random(1..3), do: form(3)

        calls =
          for _ <- 1..6 do
            rows = Enum.random([0, 1, 1, 2, 3, 8])
            first = for _ <- 1..rows//1, do: if(:rand.uniform(20) == 1, do: "bad", else: "good")
            {[first | Enum.map(forms, &value(&1, rows))], Enum.random([1, 3, 3])}
          end

        before = bytes(calls)
        alone = Enum.map(calls, &answer(large, &1))
        assert together(large, dir, for(it <- calls, do: fn -> answer(large, it) end)) == alone

        assert Task.await_many(for it <- calls, do: Task.async(fn -> answer(small, it) end)) ==
                 alone

        assert bytes(calls) == before
        GpuMat.release_all!(calls)
        alone
      end

    errors = for {:python, exception} <- Enum.concat(answers), uniq: true, do: exception
    assert Enum.sort(errors) == ["KeyError", "ValueError"]
  end
end
