defmodule GpuMat.Preview do
  @moduledoc """
  Some of a mat's values, from `GpuMat.preview/2`. It holds no memory.

  `values` is nested lists, with `:...` where part of an axis is left out. Each is a
  `t:GpuMat.value/0`. A float of 16 bits or more is the shortest that reads back as the same element.
  """

  @type t :: %__MODULE__{
          type: GpuMat.type(),
          shape: GpuMat.shape(),
          device: GpuMat.device(),
          values: term()
        }

  @enforce_keys [:type, :shape, :device, :values]
  defstruct @enforce_keys

  defimpl Inspect do
    import Inspect.Algebra

    @spec inspect(GpuMat.Preview.t(), Inspect.Opts.t()) :: Inspect.Algebra.t()
    def inspect(preview, opts) do
      sizes = preview.shape |> Tuple.to_list() |> Enum.map_join(&"[#{&1}]")

      title =
        "#{GpuMat.Args.Type.name(preview.type)}#{sizes} on #{Kernel.inspect(preview.device)}"

      values = values(preview.values, %{opts | limit: :infinity})
      body = nest(concat([line(), title, line(), values]), 2)
      concat(["#GpuMat.Preview<", body, line(), ">"])
    end

    defp values(:..., _opts), do: "..."

    defp values(list, opts) when is_list(list) do
      break = if Enum.any?(list, &is_list/1), do: :strict, else: :flex
      container_doc("[", list, "]", opts, &values/2, break: break)
    end

    defp values(value, opts), do: to_doc(value, opts)
  end
end
