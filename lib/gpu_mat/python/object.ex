defmodule GpuMat.Python.Object do
  @moduledoc """
  A Python object that lives in one worker of a pool. `GpuMat.Python.object/4` makes it.

  It is a plain term, which any process on any connected node can use. Its fields are private.
  """

  @type t :: %__MODULE__{class: String.t(), pool: pid(), id: pos_integer(), worker: pid()}

  @derive {Inspect, only: [:class, :pool, :id]}
  @enforce_keys [:class, :pool, :id, :worker]
  defstruct @enforce_keys
end
