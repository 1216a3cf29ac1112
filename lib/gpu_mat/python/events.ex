defmodule GpuMat.Python.Events do
  @moduledoc false
  # The pool's `:telemetry` events and spans, which `GpuMat.Telemetry` lists.

  @typedoc "Nil if the application has no `:telemetry`."
  @type span :: {atom(), integer(), map()} | nil

  @spec enabled?() :: boolean()
  def enabled?, do: function_exported?(:telemetry, :execute, 3)

  @spec emit([atom()], map(), map()) :: :ok
  def emit(name, measurements, metadata) do
    if enabled?(),
      do: apply(:telemetry, :execute, [[:gpu_mat, :python | name], measurements, metadata])

    :ok
  end

  @doc "Call it only if `enabled?/0`."
  @spec start(:queue | :run, map()) :: span()
  def start(name, metadata) do
    now = System.monotonic_time()
    metadata = Map.put(metadata, :telemetry_span_context, make_ref())
    edge([name, :start], %{monotonic_time: now, system_time: System.system_time()}, metadata)
    {name, now, metadata}
  end

  @doc "`result` is `:ok` or the reason of an error."
  @spec stop(span(), atom()) :: :ok
  def stop(nil, _result), do: :ok

  def stop({name, started, metadata}, result) do
    now = System.monotonic_time()
    measurements = %{monotonic_time: now, duration: now - started}
    edge([name, :stop], measurements, Map.put(metadata, :result, result))
  end

  defp edge(name, measurements, metadata),
    do: emit(name, Map.merge(measurements, Map.take(metadata, [:batch_size])), metadata)
end
