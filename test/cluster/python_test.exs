defmodule GpuMat.PythonTest do
  # Between this node and a Python process. test/python has the package's own tests.
  use GpuMat.Test.Case, peer: true
  alias GpuMat.Handle
  alias GpuMat.Test.Python

  # In place on the host, and a copy from a GPU.
  @array ~S[np.from_dlpack(gpu_mat.open(handle), device="cpu")]

  defp start_python, do: tap(Python.start(), &Python.ask(&1, "import gpu_mat"))

  defp ask(port, code, handle \\ nil),
    do:
      Python.ask(
        port,
        "handle = data\n" <> code,
        if(handle, do: Handle.to_binary(handle), else: "")
      )

  defp shared(port, code), do: Handle.from_binary!(ask(port, code))

  defp kill(port) do
    System.shell("kill -9 #{elem(Port.info(port, :os_pid), 1)}")
    assert_receive {^port, {:exit_status, _}}
  end

  @tag needs(:python)
  test "every type that NumPy has goes both ways, by name and by value" do
    python = start_python()

    for {kind, bits} = type <- types() -- [bf: 16] do
      name = "#{[u: "uint", s: "int", f: "float"][kind]}#{bits}"
      mat = GpuMat.new!(type, {2, 3})
      GpuMat.fill!(mat, 100)
      code = "a = #{@array}; reply = a.dtype.name, a.shape, int(a.sum(dtype=float)); del a"
      assert ask(python, code, GpuMat.share!(mat)) == "('#{name}', (2, 3), 600)"

      handle = shared(python, "reply = gpu_mat.share(np.full((2, 3), 100, '#{name}'))")
      assert {handle.type, handle.shape, read!(handle)} == {type, {2, 3}, GpuMat.download!(mat)}
    end

    handle = GpuMat.share!(GpuMat.new!(:bf16, {1}, device: :host), opens: 2)
    assert ask(python, "reply = gpu_mat.open(handle).dtype", handle) == "bfloat16"

    assert ask(python, "np.asarray(gpu_mat.open(handle))", handle) =~
             "NumPy and the buffer protocol lack"
  end

  @tag needs(:python)
  test "strided and offset views go both ways" do
    python = start_python()
    mat = GpuMat.upload!(noise(9 * 7 * 3 * 2), :u16, {9, 7, 3}, pitch: :aligned)

    slices =
      for index <- [[2..5], [1..8//3, 2..4, 1], [4, 3, 2], [0..-1//1, 1..0//1]],
          do: GpuMat.slice(mat, index)

    for view <- [mat, GpuMat.permute(mat, [2, 0, 1]) | slices] do
      assert ask(python, "reply = #{@array}.tobytes()", GpuMat.share!(view)) ==
               GpuMat.download!(view)
    end

    ask(python, "a = np.asarray(gpu_mat.empty((4, 6), 'uint8', 'host')); a.flat = range(24)")
    view = GpuMat.open!(shared(python, "reply = gpu_mat.share(a[1::2, 2:5].T)"))
    assert %{origin: :shared, shape: {3, 2}, strides: {1, 12}, offset: 8} = view
    assert GpuMat.download!(view) == <<8, 20, 9, 21, 10, 22>>
  end

  @tag needs(:python)
  test "each sees the other's writes, and Python's readers exclude ours" do
    python = start_python()
    mat = GpuMat.new!(:u8, {2}, device: :host)
    ask(python, "#{@array}[:] = 7", GpuMat.share!(mat, access: :write))
    assert GpuMat.download!(mat) == <<7, 7>>

    ask(python, "kept = #{@array}", GpuMat.share!(mat))
    assert {:error, %{reason: :shared, message: message}} = GpuMat.fill(mat, 1)
    assert message =~ "python (OS pid"
    ask(python, "del kept")
    assert GpuMat.fill(mat, 1) == :ok

    code = "mat = gpu_mat.empty(2, 'uint8'); reply = gpu_mat.share(mat, access='write')"
    GpuMat.with_open!(shared(python, code), &GpuMat.fill!(&1, 9))
    assert ask(python, "reply = mat.tobytes()") == <<9, 9>>
  end

  @tag needs(:python)
  test "Python's handle is forwarded, copied and revoked like any other", %{b: b} do
    python = start_python()
    handle = shared(python, "reply = gpu_mat.share(b'abc', opens=3)")
    forwarded = GpuMat.with_open!(handle, &GpuMat.share!/1)
    assert run(b, fn -> read!(forwarded) end) == "abc"

    assert GpuMat.with_open!(handle, [copy: :always], &{&1.origin, GpuMat.download!(&1)}) ==
             {:copied, "abc"}

    GpuMat.revoke!(handle)

    assert ask(python, "gpu_mat.drain(0, leases=True); gpu_mat.open(handle)", handle) =~
             "(expired)"
  end

  @tag needs(:python)
  test "a killed Python holder leaves nothing" do
    python = start_python()
    handle = GpuMat.share!(GpuMat.new!(:u8, {4096}), move: true)
    ask(python, "with gpu_mat.open(handle) as mat: kept = mat.__dlpack__()", handle)
    assert %{leases: 1, live_buffers: 1} = GpuMat.stats()
    kill(python)
    eventually(fn -> match?(%{leases: 0, live_buffers: 0}, GpuMat.stats()) end)
  end

  @tag needs(:python)
  test "a mat outlives its killed Python owner" do
    python = start_python()

    mat =
      GpuMat.open!(
        shared(
          python,
          "mat = gpu_mat.empty(4, 'uint8', memory='vmm'); reply = gpu_mat.share(mat, access='write')"
        )
      )

    unopened = shared(python, "reply = gpu_mat.share(mat, access='write')")
    GpuMat.write!(mat, "abcd")
    ref = GpuMat.monitor(mat)
    kill(python)

    assert_receive {:gpu_mat_owner_down, ^ref}
    assert {GpuMat.download!(mat), reason(GpuMat.open(unopened))} == {"abcd", :owner_down}
    GpuMat.release!(mat)
    eventually(fn -> stat(:mapped_bytes) == 0 end)
  end
end
