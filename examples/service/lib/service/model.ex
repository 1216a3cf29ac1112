defmodule Service.Model do
  @moduledoc "The pool that classifies pictures."
  alias GpuMat.{Error, Image, Python, Safetensors}

  @timeout 10_000
  @recipe [
    size: {224, 224},
    fit: :crop,
    crop_fraction: 0.95,
    filter: :pillow_bicubic,
    mean: [0.485, 0.456, 0.406],
    std: [0.229, 0.224, 0.225],
    # Each picture of a batch is decoded whole, so this bounds the memory.
    max_pixels: 25_000_000
  ]

  @doc """
  `:folder` has a timm model's `config.json` and `model.safetensors`. The other options are those of
  `GpuMat.Python`.
  """
  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(opts) do
    {folder, opts} = Keyword.pop!(opts, :folder)

    Python.child_spec(
      [
        name: __MODULE__,
        start: :async,
        init: fn -> load(folder) end,
        batch: [top_five: [size: 16, prepare: &prepare/1]]
      ] ++ opts
    )
  end

  @doc "The five likeliest labels of an encoded picture."
  @spec top_five(binary()) :: {:ok, [map()]} | {:error, Error.t()}
  def top_five(file) do
    with {:ok, [labels]} <-
           Python.call(__MODULE__, :top_five, [[file]], timeout: @timeout, retries: 1),
         do: {:ok, labels}
  end

  @doc "Loads the folder again, while calls go on. If that fails, it raises and the old model stays."
  @spec reload!() :: :ok
  def reload!, do: Python.reload!(__MODULE__)

  @doc "Whether a worker has the model."
  @spec ready?() :: boolean()
  def ready?, do: Python.ready?(__MODULE__)

  @doc "The most ms that `top_five/1` takes."
  @spec timeout() :: pos_integer()
  def timeout, do: @timeout

  defp load(folder) do
    %{
      config: File.read!(Path.join(folder, "config.json")),
      weights: Safetensors.load!(Path.join(folder, "model.safetensors")),
      recipe: Map.new(Keyword.take(@recipe, [:size, :mean, :std]))
    }
  end

  defp prepare([files]) do
    {pixels, _placements} = Image.preprocess!(files, @recipe)
    [pixels]
  end
end
