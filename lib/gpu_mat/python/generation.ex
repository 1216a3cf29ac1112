defmodule GpuMat.Python.Generation do
  @moduledoc false
  # One model as a pool has loaded it: the launch options, the message for `setup`, and the script's
  # text. Each start and each reload makes one, and every worker belongs to one.

  alias GpuMat.Error
  alias GpuMat.Memory.Buffer
  alias GpuMat.Message.Codec
  alias GpuMat.Python.Settings
  alias GpuMat.Runtime.Result

  @typedoc "The path and the text of each of the user's modules that a worker has read, by name."
  @type sources :: %{String.t() => {binary(), binary()}}

  @typedoc "`init` is `:unloaded` until the function of that option has given its message."
  @type t :: %__MODULE__{
          number: non_neg_integer(),
          launch: Settings.launch(),
          init: {:ok, term()} | :unloaded,
          sources: sources()
        }

  @enforce_keys [:number, :launch, :init]
  defstruct @enforce_keys ++ [sources: %{}]

  @doc "The generation has references of its own to the mats of `init`, until `release/1`."
  @spec new(non_neg_integer(), Settings.launch()) :: Result.t(t())
  def new(number, launch) do
    with :ok <- Settings.check_size(launch), {:ok, init} <- Buffer.retain_all(launch.init) do
      loaded = if is_function(init), do: :unloaded, else: {:ok, init}
      {:ok, %__MODULE__{number: number, launch: %{launch | init: init}, init: loaded}}
    end
  end

  @spec size(t()) :: pos_integer()
  def size(%{launch: launch}), do: launch.workers + launch.spares

  @doc """
  Runs the `init` function in a linked process, which sends `{:loaded, pid, result}`. The function's own
  references end with that process.
  """
  @spec load(t()) :: pid()
  def load(%{launch: %{init: function}}) do
    pool = self()
    spawn_link(fn -> send(pool, {:loaded, self(), run(function)}) end)
  end

  defp run(function) do
    Buffer.retain_all(tap(function.(), &Codec.check!/1))
  catch
    :error, %Error{} = error -> {:error, error}
    kind, reason -> {:error, failed(Exception.format(kind, reason, __STACKTRACE__))}
  end

  @spec failed(String.t()) :: Error.t()
  def failed(how), do: %Error{reason: :init, message: "the pool's :init function failed: #{how}"}

  @doc "It may wait for the GPU."
  @spec release(t()) :: term()
  def release(generation), do: Buffer.release_all(generation.init, [])
end
