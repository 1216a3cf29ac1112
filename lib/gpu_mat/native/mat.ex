defmodule GpuMat.Native.Mat do
  @moduledoc false
  # Converts between a `%GpuMat{}` and the `{resource, layout}` that the NIF takes.
  #
  # The struct's `device`, `access` and `origin` are there for users to read. Anyone can edit them,
  # so they are never passed to the NIF, which goes by the resource alone.

  import GpuMat.Args.Layout, only: [is_axes: 1]
  alias GpuMat.Native
  alias GpuMat.Args.{Layout, Options, Type}
  alias GpuMat.Memory.Debt
  alias GpuMat.Native.{Call, Mark}
  alias GpuMat.Runtime.Result

  @doc "The struct for a new reference, which counts towards the calling process's debt."
  @spec from_native(Native.made(), Native.layout()) :: GpuMat.t()
  def from_native({ref, device, access, origin}, {type, shape, strides, offset}) do
    Debt.add(Layout.bytes(type, shape))

    %GpuMat{
      type: type,
      shape: shape,
      strides: strides,
      offset: offset,
      device: device,
      access: access,
      origin: origin,
      ref: ref,
      mark: Mark.new()
    }
  end

  @spec to_native(term()) :: Result.t(Native.mat())
  def to_native(%GpuMat{type: type, shape: shape, strides: strides, offset: offset} = mat)
      when is_axes(shape) and is_axes(strides) do
    with {:ok, ref} <- ref(mat), do: {:ok, {ref, {Type.normalize!(type), shape, strides, offset}}}
  end

  def to_native(other), do: not_a_mat!(other)

  @spec ref(term()) :: Result.t(reference())
  def ref(%GpuMat{ref: ref}) when is_reference(ref) and node(ref) == node(), do: {:ok, ref}

  def ref(%GpuMat{ref: ref}) when is_reference(ref) do
    Result.error(
      :wrong_node,
      "this mat belongs to #{inspect(node(ref))} and cannot be used on #{inspect(node())}: " <>
        "send the handle that GpuMat.share/2 returns, and open that here. Mats inside `meta:` " <>
        "are not shared: put them in the term that GpuMat.Cluster.send/3 is given, or use GpuMat.share_all/2"
    )
  end

  def ref(other), do: not_a_mat!(other)

  @doc "The device of a mat that has not been released, according to the NIF and not the struct."
  @spec device(term()) :: Result.t(GpuMat.device())
  def device(mat), do: with({:ok, _native, device} <- located(mat), do: {:ok, device})

  @doc "`to_native/1` and `device/1` in one."
  @spec located(term()) :: {:ok, Native.mat(), GpuMat.device()} | {:error, GpuMat.Error.t()}
  def located(mat) do
    with {:ok, native} <- to_native(mat),
         {:ok, device} <- Call.wrap(Native.device_of(native)),
         do: {:ok, native, device}
  end

  @doc "Raises unless the type and layout fields are valid. Call it before computing with them."
  @spec well_formed!(term()) :: GpuMat.t()
  def well_formed!(%GpuMat{offset: offset} = mat) when is_integer(offset) do
    Layout.strides!(mat.strides, Layout.shape!(mat.shape))
    if Type.normalize!(mat.type) == mat.type, do: mat, else: not_a_mat!(mat)
  end

  def well_formed!(other), do: not_a_mat!(other)

  @spec not_a_mat!(term()) :: no_return()
  defp not_a_mat!(other), do: Options.malformed!("a well-formed %GpuMat{}", other)
end
