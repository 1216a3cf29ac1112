defmodule GpuMat.Test.StandIns do
  @moduledoc false
  # GpuMat has no Hex dependency. Unless ERL_LIBS has the real ones, these define the little that
  # the tests use of some libraries. Call them on a peer, since a module stays.

  def telemetry do
    with {:error, _} <- Application.ensure_all_started(:telemetry) do
      Code.eval_string("""
      defmodule :telemetry do
        def attach_many(id, events, handler, config),
          do: :persistent_term.put(__MODULE__, [{id, events, handler, config} | handlers()])

        def execute([_ | _] = event, %{} = measurements, %{} = metadata) do
          for {_, events, handler, config} <- handlers(), event in events,
              do: handler.(event, measurements, metadata, config)

          :ok
        end

        defp handlers, do: :persistent_term.get(__MODULE__, [])
      end
      """)
    end

    :ok
  end

  @doc "Replaces a real Nx and EXLA too, since the tests steer them. Each call resets them."
  def exla(opts \\ []) do
    Process.put(:donation, opts[:donation])
    load("exla_stand_in.exs")
    Application.put_env(:exla, :clients, cuda: [platform: :cuda], host: [platform: :host])
    Application.delete_env(:exla, :default_client)
    Enum.each([:platforms, :clients, :computations], &Process.delete/1)
  end

  def evision, do: load("evision_stand_in.exs")

  defp load(file) do
    Code.put_compiler_option(:ignore_module_conflict, true)
    Code.eval_file(file, "test/support")
    :ok
  end

  def kino do
    unless Code.ensure_loaded?(Kino.Image) do
      Code.eval_string("""
      defmodule Kino.Image do
        defstruct [:content, :mime_type]
        def new(<<_::binary>> = content, :png), do: %__MODULE__{content: content, mime_type: "image/png"}
      end
      """)
    end

    :ok
  end
end
