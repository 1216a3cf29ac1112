import Config

integer = fn name, default -> String.to_integer(System.get_env(name, default)) end
{:ok, ip} = :inet.parse_address(String.to_charlist(System.get_env("BIND", "127.0.0.1")))

python =
  if System.get_env("RELEASE_ROOT"),
    do: GpuMat.Release.python(),
    else: ~w(uv run --locked --project python python)

config :logger, level: :info

config :service,
  http: [ip: ip, port: integer.("PORT", "4000")],
  drain: integer.("DRAIN_MS", "5000"),
  model: [
    folder: Path.expand(System.get_env("MODEL", "model")),
    python: python,
    workers: integer.("WORKERS", "1"),
    max_queue: integer.("MAX_QUEUE", "256")
  ]
