defmodule GpuMat.Python.Spans do
  @moduledoc false
  # The pool's `:telemetry` spans, which `GpuMat.Telemetry` lists.

  @typedoc "Nil if the application has no `:telemetry`."
  @type t :: {atom(), integer(), map()} | nil

  @spec start(:queue | :run, map()) :: t()
  def start(name, metadata) do
    if function_exported?(:telemetry, :execute, 3) do
      now = System.monotonic_time()
      metadata = Map.put(metadata, :telemetry_span_context, make_ref())
      emit(name, :start, %{monotonic_time: now, system_time: System.system_time()}, metadata)
      {name, now, metadata}
    end
  end

  @doc "`result` is `:ok` or the reason of an error."
  @spec stop(t(), atom()) :: :ok
  def stop(nil, _result), do: :ok

  def stop({name, started, metadata}, result) do
    now = System.monotonic_time()

    emit(
      name,
      :stop,
      %{monotonic_time: now, duration: now - started},
      Map.put(metadata, :result, result)
    )
  end

  defp emit(name, edge, measurements, metadata) do
    measurements = Map.merge(measurements, Map.take(metadata, [:batch_size]))
    apply(:telemetry, :execute, [[:gpu_mat, :python, name, edge], measurements, metadata])
  end
end
