defmodule GpuMat.Args.Placement do
  @moduledoc false
  # Checks the options that say where a result goes: into a new buffer (`:device`, `:pitch`,
  # `:memory`, `:label`), or into a mat that the caller gives (`:into`).

  alias GpuMat.Native
  alias GpuMat.Args.{Device, Layout, Options, Type}
  alias GpuMat.Native.Mat

  @placement [:device, :pitch, :memory, :label]
  @kinds [:default, :vmm]
  @max_label_bytes 1024

  @doc "The options of a function that makes a mat."
  @spec options() :: [atom()]
  def options, do: [:into, :stream | @placement]

  @doc "Like `options/0`, for a result that is always on its source's device."
  @spec derived_options() :: [atom()]
  def derived_options, do: options() -- [:device]

  @doc "The mat of the option `:into`, if any, which must have this type and shape."
  @spec into!(keyword(), term(), term()) :: GpuMat.t() | nil
  def into!(opts, type, shape) do
    with into when into != nil <- opts[:into] do
      expected = {Type.normalize!(type), Layout.shape!(shape)}

      if {Mat.well_formed!(into).type, into.shape} != expected,
        do: Options.malformed!(":into to have the type and shape #{inspect(expected)}", into)

      refuse_new!(opts)
      into
    end
  end

  @doc "Raises if a call that was given `:into` also has an option for a new buffer."
  @spec refuse_new!(keyword()) :: nil
  def refuse_new!(opts) do
    if option = Enum.find(@placement, &Keyword.has_key?(opts, &1)),
      do: raise(ArgumentError, "#{inspect(option)} is for a new buffer, and cannot go with :into")
  end

  @doc "Describes a new buffer, in the form that the NIF takes."
  @spec wanted!(term(), term(), keyword(), GpuMat.access(), boolean()) :: Native.wanted()
  def wanted!(type, shape, opts, access, zero?) do
    {type, shape} = {Type.normalize!(type), Layout.shape!(shape)}
    {strides, bytes} = Layout.arrange!(type, shape, opts[:pitch])

    {{type, shape, strides, 0}, bytes, Device.option!(opts), memory!(opts), access, zero?,
     label!(opts[:label])}
  end

  @doc "The kind of memory that `opts` name, or else the configured one."
  @spec memory!(keyword()) :: :default | :vmm
  def memory!(opts), do: named_memory!(opts) || configured_memory!()

  @spec named_memory!(keyword()) :: :default | :vmm | nil
  def named_memory!(opts), do: Options.get!(opts, :memory, nil, {:in, @kinds})

  defp configured_memory! do
    case Application.get_env(:gpu_mat, :memory, :default) do
      kind when kind in @kinds -> kind
      other -> Options.malformed!("config :gpu_mat, :memory to be :default or :vmm", other)
    end
  end

  @doc "Calls `allocate` with `opts`, whose `:memory` is `:vmm` by default if the GPU has that."
  @spec preferring_vmm(keyword(), (keyword() -> result)) :: result when result: var
  def preferring_vmm(opts, allocate) do
    with {:error, %{reason: :not_exportable}} <- allocate.(opts ++ [memory: :vmm]),
         do: allocate.(opts)
  end

  @doc "Encodes a label, which the NIF stores as bytes."
  @spec label!(term()) :: binary() | nil
  def label!(nil), do: nil

  def label!(label) do
    if :erlang.external_size(label) <= @max_label_bytes,
      do: :erlang.term_to_binary(label),
      else: Options.malformed!(":label to take at most #{@max_label_bytes} bytes", label)
  end
end
