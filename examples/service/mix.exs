defmodule Service.MixProject do
  use Mix.Project

  def project do
    [
      app: :service,
      version: "0.1.0",
      elixir: "~> 1.18",
      deps: [
        {:gpu_mat, path: "../.."},
        {:bandit, "~> 1.12"},
        {:plug, "~> 1.18"},
        {:telemetry_metrics, "~> 1.1"},
        {:telemetry_metrics_prometheus_core, "~> 1.2"}
      ],
      releases: [service: [steps: [:assemble, &GpuMat.Release.bundle_python/1]]]
    ]
  end

  def application, do: [mod: {Service.Application, []}, extra_applications: [:logger]]
end
