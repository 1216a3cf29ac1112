defmodule Service.Metrics do
  @moduledoc "What `/metrics` shows. LiveDashboard and PromEx take the same list."
  import Telemetry.Metrics

  @spec all() :: [Telemetry.Metrics.t()]
  def all do
    buckets = [0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10]
    seconds = [unit: {:native, :second}, reporter_options: [buckets: buckets]]
    route = &%{route: Plug.Router.match_path(&1.conn), status: &1.conn.status}

    [
      distribution(
        "service.http.stop.duration",
        [tags: [:route, :status], tag_values: route] ++ seconds
      ),
      distribution("gpu_mat.python.queue.stop.duration", [tags: [:result]] ++ seconds),
      distribution("gpu_mat.python.run.stop.duration", [tags: [:result]] ++ seconds),
      distribution("gpu_mat.python.run.stop.batch_size",
        reporter_options: [buckets: [1, 2, 4, 8, 16]]
      ),
      counter("gpu_mat.python.refused.count", tags: [:reason]),
      counter("gpu_mat.python.worker.ready.count"),
      counter("gpu_mat.python.worker.down.count", tags: [:planned]),
      last_value("service.memory.live_bytes"),
      last_value("service.memory.cached_bytes")
    ]
  end

  @doc "The metrics in Prometheus's text format."
  @spec scrape() :: String.t()
  def scrape do
    :telemetry.execute([:service, :memory], GpuMat.stats())
    TelemetryMetricsPrometheus.Core.scrape()
  end
end
