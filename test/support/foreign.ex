defmodule GpuMat.Test.Foreign do
  @moduledoc false
  # Another library in this OS process: see native/testkit.

  @name "libgpu_mat_testkit"

  @doc "Builds the library or finds a prebuilt one, and loads it. False if there is neither."
  def install do
    case {System.get_env("GPU_MAT_NIF"), System.find_executable("cargo")} do
      {nil, nil} -> false
      {nil, cargo} -> load_from(build(cargo))
      {prebuilt, _} -> load_from(Path.dirname(prebuilt))
    end
  end

  defp build(cargo) do
    # Beside the product's crates, it shares the third-party ones that they were built with.
    args =
      ~w(build --release --locked --quiet -p gpu_mat_nif -p gpu_mat_python -p gpu_mat_testkit)

    {_, 0} = System.cmd(cargo, args, env: [{"PYO3_NO_PYTHON", "1"}])
    Path.join(System.get_env("CARGO_TARGET_DIR", "target"), "release")
  end

  defp load_from(folder) do
    System.put_env("GPU_MAT_TESTKIT", Path.expand(@name, folder))
    load() == :ok
  end

  @doc "Loads it on a peer node."
  def load do
    with {:error, {:reload, _}} <- :erlang.load_nif(System.get_env("GPU_MAT_TESTKIT"), 0), do: :ok
  end

  @doc "The first argument of the functions below."
  def gpu(:host), do: nil
  def gpu({:cuda, ordinal}), do: ordinal

  def allocate(_gpu, _width, _rows), do: :erlang.nif_error(:not_loaded)
  def free(_gpu, _address, _bytes), do: :erlang.nif_error(:not_loaded)
  def read(_gpu, _address, _bytes), do: :erlang.nif_error(:not_loaded)
  def write(_gpu, _address, _data), do: :erlang.nif_error(:not_loaded)
  def stream(_gpu), do: :erlang.nif_error(:not_loaded)
  def idle(_gpu, _stream), do: :erlang.nif_error(:not_loaded)
  def slow_copy(_gpu, _stream, _dst_src_bytes, _ms), do: :erlang.nif_error(:not_loaded)
  def vmm_writable(_gpu, _address), do: :erlang.nif_error(:not_loaded)
end
