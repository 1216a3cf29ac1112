defimpl Inspect, for: GpuMat do
  import Inspect.Algebra
  alias GpuMat.Args.{Layout, Type}

  # Reads the struct alone, so it is safe on a mat that is released, edited or from another node.
  @spec inspect(GpuMat.t(), Inspect.Opts.t()) :: Inspect.Algebra.t()
  def inspect(mat, opts) do
    fields = [:type, :shape] ++ layout_fields(mat) ++ [:device, :access, :origin]

    container_doc(
      "#GpuMat<",
      fields,
      ">",
      opts,
      fn field, opts ->
        concat("#{field}: ", to_doc(Map.get(mat, field), opts))
      end,
      break: :flex
    )
  end

  defp layout_fields(%GpuMat{type: type, shape: shape} = mat)
       when is_tuple(shape) and tuple_size(shape) <= 8 do
    dense? =
      type in Type.all() and Enum.all?(Tuple.to_list(shape), &is_integer/1) and
        dense(mat) == mat.strides

    if(dense?, do: [], else: [:strides]) ++ if(mat.offset == 0, do: [], else: [:offset])
  end

  defp layout_fields(_edited), do: [:strides, :offset]

  defp dense(mat), do: mat.type |> Layout.arrange!(mat.shape) |> elem(0)
end
