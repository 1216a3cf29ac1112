defmodule Service.Application do
  @moduledoc "Joins `Service` to Bandit and to the metrics."
  use Application

  @impl true
  @spec start(Application.start_type(), term()) :: Supervisor.on_start()
  def start(_type, _args) do
    config = Application.get_all_env(:service)
    script = Application.app_dir(:service, "priv/classifier.py")

    # A stopping server waits this long for its requests: to read a body, and then to classify it.
    connections = [shutdown_timeout: Service.Router.read_timeout() + Service.Model.timeout()]

    http = [
      plug: Service.Router,
      thousand_island_options: connections,
      # A stopping service sends its clients away with `Connection: close`, which HTTP/2 lacks.
      http_2_options: [enabled: false]
    ]

    Service.start_link(
      metrics:
        {TelemetryMetricsPrometheus.Core, metrics: Service.Metrics.all(), start_async: false},
      model: [script: script] ++ config[:model],
      server: {Bandit, http ++ config[:http]},
      drain: config[:drain]
    )
  end
end
