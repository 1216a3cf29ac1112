defmodule GpuMat.Nx.Exla do
  @moduledoc false
  # Chooses EXLA's client for a mat, without starting one. Starting a client whose platform is
  # missing crashes `EXLA.Client`, and a few such crashes stop the application. Starting a CUDA
  # client takes 90% of the GPU, so only the caller or EXLA's own default may ask for that.
  #
  # EXLA has pointers only on the clients that are named `:host` and `:cuda`.

  alias GpuMat.Runtime.Result

  @doc "The back end's options for a mat on `device`, and whether they share that memory."
  @spec place(keyword(), GpuMat.device()) :: {keyword(), boolean()}
  def place(given, :host) do
    if given[:client] in [nil, :host] and platform(:host) == :host,
      do: {Keyword.put(given, :client, :host), true},
      else: {given, false}
  end

  def place(given, {:cuda, gpu}) do
    name = client(given)

    if platform(name) == :cuda and gpu < gpus() and given[:device_id] in [nil, gpu],
      do: {Keyword.merge(given, client: name, device_id: gpu), name == :cuda},
      else: {given, false}
  end

  @doc "Refuses options whose client needs CUDA, if this EXLA has none."
  @spec check(keyword()) :: GpuMat.status()
  def check(options) do
    name = client(options)

    if platform(name) == :cuda and gpus() < 1 do
      Result.error(
        :no_cuda,
        "EXLA's client #{inspect(name)} needs CUDA, and this EXLA has no CUDA device: " <>
          "pass client: :host, or build EXLA with an XLA_TARGET for CUDA"
      )
    else
      :ok
    end
  end

  @spec on_host?(keyword()) :: boolean()
  def on_host?(options), do: platform(client(options)) == :host

  @doc """
  Whether the client only reads a tensor, and only until the call returns. A donated tensor is
  overwritten, and a copy to another of the client's devices goes on in the background.
  """
  @spec confines?(keyword()) :: boolean()
  def confines?(options) do
    not function_exported?(Nx, :donatable, 1) and
      ask(:fetch!, [client(options)]).device_count == 1
  end

  defp client(options), do: options[:client] || ask(:default_name)

  defp platform(name) do
    with options when is_list(options) <- Application.get_env(:exla, :clients, [])[name],
         do: options[:platform] || :host
  end

  defp gpus, do: Map.get(ask(:get_supported_platforms), :cuda, 0)

  # EXLA is not there when this is compiled.
  defp ask(function, arguments \\ []), do: apply(EXLA.Client, function, arguments)
end
