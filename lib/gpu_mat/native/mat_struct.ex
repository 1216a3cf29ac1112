defmodule GpuMat.Native.MatStruct do
  @moduledoc false
  # `%GpuMat{}` for the modules that `GpuMat` itself calls.
  #
  # Elixir defines a struct in the module of its name, so writing `%GpuMat{}` in those modules would
  # make them and `GpuMat` depend on each other. They write `mat_struct(ref: ref)` instead, which
  # is the same map. The compiler cannot check its field names, so tests and Dialyzer must.

  @doc "Matches a `%GpuMat{}` with these fields, or builds one if all of its fields are given."
  @spec mat_struct(keyword(Macro.t())) :: Macro.t()
  defmacro mat_struct(fields \\ []), do: {:%{}, [], [{:__struct__, :"Elixir.GpuMat"} | fields]}
end
