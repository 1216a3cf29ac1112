defmodule GpuMat.Safetensors do
  @moduledoc """
  Loads and saves model weights in the safetensors format.

      iex> path = Path.join(System.tmp_dir!(), "gpu_mat_\#{System.pid()}.safetensors")
      iex> bias = GpuMat.from_list!([0.5, 1.5], :f32)
      iex> :ok = GpuMat.Safetensors.save(%{"bias" => bias}, path, metadata: %{"step" => "7"})
      iex> GpuMat.Safetensors.info!(path)
      %{metadata: %{"step" => "7"}, tensors: %{"bias" => %{type: {:f, 32}, shape: {2}}}}
      iex> {:ok, %{"bias" => loaded}} = GpuMat.Safetensors.load(path)
      iex> GpuMat.to_list!(loaded)
      [0.5, 1.5]
      iex> File.rm(path)
      :ok

  [The guide](weights.md) shows how Python workers share what is loaded.

  ## Paths

  `load/2` and `info/1` take any of these:

    * a file
    * an index of shards, such as `model.safetensors.index.json`. The tensors are those that it lists
    * a folder with `model.safetensors` or its index, or else with just one file or index, which
      may be a variant's, such as `model.safetensors.index.fp16.json`
    * a model's folder in the Hugging Face cache, `models--owner--name`, for its main branch

  A file, shard or tensor that is missing gives `:not_found`. A file that is damaged, in another
  format, or written while it is read gives `:invalid_file`.
  """

  alias GpuMat.Native
  alias GpuMat.Args.{Device, Options, Placement}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Safetensors.Loader
  alias GpuMat.Sharing.Share

  @type tensors :: %{String.t() => GpuMat.t()}

  @typedoc "A type that GpuMat lacks is the format's name for it, such as `\"F4\"`."
  @type info :: %{
          tensors: %{String.t() => %{type: GpuMat.type() | String.t(), shape: tuple()}},
          metadata: %{String.t() => String.t()}
        }

  # Linux's PATH_MAX.
  @max_path_bytes 4096

  @doc """
  Reads tensors straight to a device, on several threads. After an error nothing is left allocated.

  The mats are read-only, and each is released by itself. They are packed into buffers of up to
  1 GiB, each tensor on a 256-byte boundary, and a buffer is freed with the last of its tensors.
  Progress is reported as the `GpuMat.Telemetry` event `[:gpu_mat, :load]`.

    * `:device` - as for `GpuMat.new/3`
    * `:only` - the names of the tensors to load; all by default
    * `:memory` - `:vmm` by default if the GPU has it. Other processes map that read-only, and it
      stays readable there if this node dies
    * `:label` - for `GpuMat.buffers/1`
  """
  @spec load(Path.t(), keyword()) :: GpuMat.result(tensors())
  def load(path, opts \\ []) do
    Options.check!(opts, [:device, :only, :memory, :label])
    device = Device.option!(opts)
    Placement.named_memory!(opts)
    Placement.label!(opts[:label])
    {path, only} = {path!(path), names!(opts[:only])}

    with {:ok, plan} <- Call.run(&Native.plan_weights(&1, path, only == nil, staged(only || []))),
         do: Loader.load(plan, path, device, Keyword.take(opts, [:memory, :label]))
  end

  @doc "Like `load/2`, but raises."
  @spec load!(Path.t(), keyword()) :: tensors()
  def load!(path, opts \\ []), do: Result.unwrap!(load(path, opts))

  @doc "The metadata, and each tensor's type and shape. It reads only the headers."
  @spec info(Path.t()) :: GpuMat.result(info())
  def info(path) do
    with {:ok, info} <- Call.run(&Native.describe_weights(&1, path!(path))),
         do: {:ok, %{tensors: Map.new(info.tensors), metadata: Map.new(info.metadata)}}
  end

  @doc "Like `info/1`, but raises."
  @spec info!(Path.t()) :: info()
  def info!(path), do: Result.unwrap!(info(path))

  @doc """
  Writes a map of names to mats as one file. The mats can be any views, on any devices, of any type
  but `{:c, 128}`, which the format lacks. Until this returns, a write to one of them gives `:shared`.

  A reader of `path` gets the old file or the new one, never a part: the bytes go to a temporary
  file in the same folder, named `.gpu_mat-*`, which is renamed once it is on the disk.

    * `:metadata` - a map of strings to strings
  """
  @spec save(tensors(), Path.t(), keyword()) :: GpuMat.status()
  def save(tensors, path, opts \\ []) do
    Options.check!(opts, [:metadata])
    {path, metadata} = {path!(path), metadata!(Keyword.get(opts, :metadata, %{}))}

    unless is_map(tensors) and not is_struct(tensors),
      do: Options.malformed!("a map of names to mats", tensors)

    with {:ok, _checked} <- Result.map(Map.to_list(tensors), &tensor!/1) do
      frozen = for {name, mat} <- tensors, do: {name, freeze(mat)}
      item = fn {name, result} -> with {:ok, mat} <- result, do: tensor!({name, mat}) end

      try do
        with {:ok, items} <- Result.map(frozen, item),
             do: Result.done(Call.run(&Native.save_weights(&1, path, staged(items ++ metadata))))
      after
        Buffer.release_all(frozen, [])
      end
    end
  end

  # A reference that keeps writers out. Another library's read-only memory has none to keep out, and
  # writers that share a buffer coordinate among themselves.
  defp freeze(%{origin: :borrowed, access: :read} = mat), do: Buffer.retain(mat)

  defp freeze(mat) do
    case Share.freeze_all([mat], Deadline.new(Deadline.default_timeout())) do
      {:ok, [frozen]} -> {:ok, frozen}
      {:error, %{reason: :shared}} -> Buffer.retain(mat)
      error -> error
    end
  end

  @doc "Like `save/3`, but raises."
  @spec save!(tensors(), Path.t(), keyword()) :: :ok
  def save!(tensors, path, opts \\ []), do: Result.unwrap!(save(tensors, path, opts))

  defp tensor!({name, mat}) when is_binary(name) and name != "__metadata__",
    do: with({:ok, native} <- Mat.to_native(mat), do: {:ok, {name, native}})

  defp tensor!({name, _mat}),
    do: Options.malformed!("a tensor's name to be a string other than \"__metadata__\"", name)

  defp metadata!(metadata) do
    if is_map(metadata) and Enum.all?(Map.keys(metadata) ++ Map.values(metadata), &is_binary/1),
      do: Map.to_list(metadata),
      else: Options.malformed!(":metadata to be a map of strings to strings", metadata)
  end

  defp names!(nil), do: nil
  defp names!(names) when length(names) >= 0, do: names
  defp names!(other), do: Options.malformed!(":only to be a list of names", other)

  defp path!(path) when is_list(path), do: path!(IO.chardata_to_string(path))

  defp path!(path) do
    if is_binary(path) and byte_size(path) in 1..@max_path_bytes and
         not String.contains?(path, <<0>>),
       do: path,
       else: Options.malformed!("a path", path)
  end

  # Even a short list is staged, so that strings of any length are decoded off the scheduler.
  defp staged([]), do: []

  defp staged(items),
    do: items |> Enum.chunk_every(Native.long_list()) |> Enum.reduce(nil, &Native.stage/2)
end
