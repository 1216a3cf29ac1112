defmodule GpuMat.Args.Device do
  @moduledoc false
  # Resolves the option `:device`. Without it, `GPU_MAT_DEVICE` decides, and then the application's
  # configuration. `:auto` looks for a GPU once and remembers the answer.

  alias GpuMat.Native
  alias GpuMat.Args.Options
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Config

  @devices ":host, :cuda, {:cuda, n} or :auto"

  @doc "The device that `opts` name, or the default one."
  @spec option!(keyword()) :: GpuMat.device()
  def option!(opts) do
    case List.keyfind(opts, :device, 0) do
      nil -> default_device()
      {_, device} -> resolve!(device, ":device")
    end
  end

  @doc "Like `option!/1`, for foreign memory. Nil means that the driver is to be asked."
  @spec named!(keyword()) :: GpuMat.device() | nil
  def named!(opts), do: if(opts[:device] not in [nil, :auto], do: option!(opts))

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
            Config.log_once(
              :auto,
              :info,
              "GpuMat is using host shared memory, because #{error.message}"
            )

            :host
        end

      :persistent_term.put({__MODULE__, :auto}, device)
      device
    end
  end
end
