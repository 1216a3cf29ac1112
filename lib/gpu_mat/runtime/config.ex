defmodule GpuMat.Runtime.Config do
  @moduledoc false
  # The node's settings. They are read at each use, so a change takes effect at once.

  require Logger
  alias GpuMat.Native
  alias GpuMat.Args.Options
  alias GpuMat.Native.Call

  @devices ":host, :cuda, {:cuda, n} or :auto"

  @doc "The device that `opts` name, or the default one."
  @spec device!(keyword()) :: GpuMat.device()
  def device!(opts) do
    case List.keyfind(opts, :device, 0) do
      nil -> default_device()
      {_, device} -> resolve!(device, ":device")
    end
  end

  defp default_device do
    case :os.getenv(~c"GPU_MAT_DEVICE", ~c"") do
      ~c"" -> resolve!(Application.get_env(:gpu_mat, :device, :auto), "config :gpu_mat, :device")
      ~c"auto" -> auto()
      ~c"host" -> :host
      ~c"cuda" -> {:cuda, 0}
      other -> numbered!(List.to_string(other))
    end
  end

  defp numbered!(text) do
    with "cuda:" <> digits <- text, {ordinal, ""} when ordinal >= 0 <- Integer.parse(digits) do
      {:cuda, ordinal}
    else
      _ -> Options.malformed!("GPU_MAT_DEVICE to be auto, host, cuda or cuda:N", text)
    end
  end

  defp resolve!(:host, _name), do: :host
  defp resolve!(:cuda, _name), do: {:cuda, 0}
  defp resolve!({:cuda, n} = device, _name) when is_integer(n) and n >= 0, do: device
  defp resolve!(:auto, _name), do: auto()
  defp resolve!(other, name), do: Options.malformed!("#{name} to be #{@devices}", other)

  defp auto do
    with nil <- :persistent_term.get({__MODULE__, :auto}, nil) do
      device =
        case Call.run(&Native.driver/1) do
          {:ok, _gpus} ->
            {:cuda, 0}

          {:error, error} ->
            log_once(:auto, :info, "GpuMat is using host shared memory, because #{error.message}")
            :host
        end

      :persistent_term.put({__MODULE__, :auto}, device)
      device
    end
  end

  @doc "Logs a line unless one with this key has been logged on this node."
  @spec log_once(term(), Logger.level(), String.t()) :: :ok
  def log_once(key, level, message) do
    if Native.first_time?(:erlang.term_to_binary(key)), do: Logger.log(level, message)
    :ok
  end

  @spec apply_memory_limit() :: :ok
  def apply_memory_limit do
    case Application.get_env(:gpu_mat, :memory_limit) do
      none when none in [nil, :infinity] ->
        Native.set_memory_limit(nil)

      bytes when bytes in 0..0xFFFF_FFFF_FFFF_FFFF ->
        Native.set_memory_limit(bytes)

      other ->
        Options.malformed!("config :gpu_mat, :memory_limit to be bytes or :infinity", other)
    end
  end

  @doc "The microseconds for which a caller on an idle node polls for its result."
  @spec busy_wait() :: non_neg_integer()
  def busy_wait do
    case Application.get_env(:gpu_mat, :busy_wait, 2) do
      ms when is_integer(ms) and ms >= 0 ->
        ms * 1000

      # Raising would lose the result of the call that is under way.
      other ->
        log_once(
          :busy_wait,
          :error,
          "config :gpu_mat, :busy_wait must be milliseconds, and is taken as 0; got: #{inspect(other)}"
        )

        0
    end
  end

  @doc "How this node presents itself to its peers."
  @spec place() :: Native.place()
  def place do
    case Application.get_env(:gpu_mat, :socket_dir) do
      dir when is_nil(dir) or is_binary(dir) -> {Atom.to_string(node()), dir}
      other -> Options.malformed!("config :gpu_mat, :socket_dir to be a path", other)
    end
  end
end
