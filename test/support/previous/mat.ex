defmodule GpuMat.Test.Previous.Mat do
  @moduledoc false
  # What nodes and Python processes can both do, so that one test serves every pair of sides.
  # Each function works on the side's variable `mat`. A handle is its bytes.

  import ExUnit.Assertions
  import GpuMat.Test.Previous.Side, only: [on: 2, python: 2, python: 3]
  alias GpuMat.Handle

  @doc "Allocates `mat` on the device under test, with these bytes."
  def new(side, bytes, memory \\ :default)

  def new(%{kind: :node} = side, bytes, memory),
    do: on(side, mat = GpuMat.upload!(bytes, :u8, {byte_size(bytes)}, memory: memory))

  # Python cannot write to a GPU without another library, so the test's own node writes for it.
  def new(%{kind: :python} = side, bytes, memory) do
    :ok = status(side, "mat = gpu_mat.empty(#{byte_size(bytes)}, 'uint8', memory='#{memory}')")
    handle = Handle.from_binary!(share(side, access: :write))
    GpuMat.with_open!(handle, &GpuMat.write!(&1, bytes))
    :ok = status(side, "gpu_mat.drain(10_000, leases=True)")
  end

  def share(side, opts \\ [])

  def share(%{kind: :node} = side, opts),
    do: on(side, Handle.to_binary(GpuMat.share!(mat, opts)))

  def share(%{kind: :python} = side, opts) do
    keywords = Enum.map_join(opts, fn {name, value} -> ", #{name}=#{literal(value)}" end)
    assert "GMAT" <> _ = python(side, "reply = gpu_mat.share(mat#{keywords})")
  end

  defp literal(true), do: "True"
  defp literal(:infinity), do: "None"
  defp literal(value) when is_atom(value), do: "'#{value}'"
  defp literal(value) when is_integer(value), do: "#{value}"

  @doc "Opens the handle in place as `mat`. Gives `:ok` or the error's reason."
  def open(%{kind: :python} = side, handle), do: status(side, "mat = gpu_mat.open(data)", handle)

  def open(%{kind: :node} = side, handle) do
    case on(side, opened = GpuMat.open(Handle.from_binary!(handle), copy: :never)) do
      {:ok, _} -> with %{origin: :shared} <- on(side, mat = elem(opened, 1)), do: :ok
      {:error, error} -> error.reason
    end
  end

  def download(%{kind: :node} = side), do: on(side, GpuMat.download!(mat))
  def download(%{kind: :python} = side), do: python(side, "reply = mat.tobytes()")

  def access(%{kind: :node} = side), do: on(side, mat.access)
  def access(%{kind: :python} = side), do: String.to_atom(python(side, "reply = mat.access"))

  def release(%{kind: :node} = side), do: on(side, GpuMat.release!(mat))
  def release(%{kind: :python} = side), do: :ok = status(side, "mat.release()")

  def revoke(%{kind: :node} = side, handle),
    do: on(side, GpuMat.revoke!(Handle.from_binary!(handle)))

  def revoke(%{kind: :python} = side, handle),
    do: :ok = status(side, "gpu_mat.revoke(data)", handle)

  @doc "Opens, downloads and releases."
  def read(side, handle) do
    assert open(side, handle) == :ok
    tap(download(side), fn _ -> release(side) end)
  end

  defp status(side, code, data \\ "") do
    reply = python(side, code, data)

    case Regex.run(~r/^Error: .*\((\w+)\)$/s, reply) do
      [_, reason] -> String.to_atom(reason)
      nil -> if reply == "", do: :ok, else: flunk("in the #{side.version} Python: #{reply}")
    end
  end
end
