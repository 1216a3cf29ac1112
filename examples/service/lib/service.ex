defmodule Service do
  @moduledoc """
  The supervision tree. Children stop in reverse order, so a stop loses no request:

    1. `Service.Drain` fails the readiness check, and waits while clients move away.
    2. The server stops listening, and finishes its requests.
    3. The pool ends its workers.
  """

  @doc """
  Starts the tree, and returns before the model has loaded.

  `:metrics` and `:server` are child specifications, `:model` has the options of `Service.Model`, and
  `:drain` is the ms of step 1.
  """
  @spec start_link(keyword()) :: Supervisor.on_start()
  def start_link(opts) do
    children = [
      Keyword.fetch!(opts, :metrics),
      {Service.Model, Keyword.fetch!(opts, :model)},
      Keyword.fetch!(opts, :server),
      {Service.Drain, Keyword.fetch!(opts, :drain)}
    ]

    Supervisor.start_link(children, strategy: :one_for_one, name: __MODULE__)
  end

  @doc "Whether a load balancer should send requests here."
  @spec ready?() :: boolean()
  def ready?, do: not Service.Drain.draining?() and Service.Model.ready?()
end
