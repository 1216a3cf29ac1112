defmodule GpuMat.Nx.PointerTest do
  use GpuMat.Test.Case, peer: true

  import GpuMat.Nx,
    only: [
      from_pointer: 3,
      from_pointer: 4,
      from_pointer!: 3,
      from_pointer!: 4,
      to_pointer: 2,
      to_pointer!: 2
    ]

  import GpuMat.Nx.Backend, only: [bare: 1]
  alias GpuMat.Test.Needs

  @compile {:no_warn_undefined, Nx}

  doctest GpuMat.Nx, except: [:moduledoc]

  @pointer %{__struct__: Nx.Pointer, kind: :local, address: nil, handle: nil, data_size: 4}

  defp pointer(fields), do: Map.merge(@pointer, Map.new(fields))

  defp shared_object(bytes, mode) do
    # As long as a CUDA handle.
    name =
      String.pad_trailing("nx:ipc:#{System.pid()}:#{System.unique_integer([:positive])}", 64, "_")

    File.write!("/dev/shm/#{name}", bytes)
    File.chmod!("/dev/shm/#{name}", mode)
    on_exit(fn -> File.rm("/dev/shm/#{name}") end)
    name
  end

  test "from_pointer takes what each version of Nx returns" do
    mat = GpuMat.upload!("abcd", :u8, {4})
    {list, struct} = {GpuMat.to_pointer!(mat), pointer(address: address(mat))}

    for returned <- [{:ok, list}, list, {:ok, struct}, struct],
        do: assert(GpuMat.download!(from_pointer!(returned, :u16, {2})) == "abcd")

    assert to_pointer!(mat, mode: :local) in [list, struct]
  end

  test "to_pointer pins, and refuses what Nx would misread" do
    mat = GpuMat.new!(:u8, {2, 128})
    assert reason(to_pointer(GpuMat.permute(mat, [1, 0]), :local)) == :not_contiguous
    assert {:error, %{message: message}} = to_pointer(GpuMat.slice(mat, [0, 32..63]), :local)
    assert message =~ "aligned to 64 bytes"
    assert reason(to_pointer(GpuMat.new!(:u8, {1}, device: :host), :ipc)) == :not_exportable
    assert Enum.flat_map(GpuMat.buffers(), & &1.pins) == []

    to_pointer!(GpuMat.slice(mat, [1]), :local)
    assert Enum.flat_map(GpuMat.buffers(), & &1.pins) == [self()]
    assert_raise ArgumentError, ~r/:local or :ipc/, fn -> to_pointer(mat, :cuda_ipc) end
  end

  test "a wrong data_size or a malformed pointer is named" do
    mat = GpuMat.new!(:u8, {64})

    for size <- [3, 5, nil] do
      assert {:error, %{reason: :invalid_pointer, message: message}} =
               from_pointer(pointer(address: address(mat), data_size: size), :f32, {})

      assert message =~ "data_size of #{inspect(size)}" and message =~ "take 4 bytes"
    end

    for bad <- [
          pointer([]),
          pointer(kind: :ipc),
          pointer(kind: :ipc, handle: <<0>>),
          {:error, :no}
        ],
        do: assert_raise(ArgumentError, fn -> from_pointer(bad, :u8, {4}) end)

    GpuMat.release!(mat)
  end

  test "host IPC maps the named object in place, and closes it" do
    name = shared_object("abcd", 0o600)
    mat = from_pointer!(pointer(kind: :ipc, handle: name), :u8, {4})
    assert %{device: :host, access: :write, origin: :borrowed} = mat
    GpuMat.write!(mat, "wxyz")
    assert File.read!("/dev/shm/#{name}") == "wxyz"

    File.rm!("/dev/shm/#{name}")
    assert read!(GpuMat.share!(mat)) == "wxyz"
    GpuMat.release!(mat)
    refute File.read!("/proc/self/maps") =~ name
  end

  test "host IPC keeps to the object's size, mode and folder" do
    ipc = &pointer(kind: :ipc, handle: &1)
    read_only = ipc.(shared_object("abcd", 0o400))
    assert reason(GpuMat.fill(from_pointer!(read_only, :u8, {4}), 1)) == :read_only
    assert reason(from_pointer(read_only, :u8, {4}, access: :write)) == :read_only
    assert reason(from_pointer(read_only, :u8, {4}, device: :cuda)) == :wrong_device
    assert reason(from_pointer(ipc.(shared_object("abc", 0o600)), :u8, {4})) == :out_of_bounds

    link = shared_object("", 0o600)
    File.rm!("/dev/shm/#{link}")
    File.ln_s!(Path.expand("mix.exs"), "/dev/shm/#{link}")

    for name <- ["nx:ipc:gone", "../..#{Path.expand("mix.exs")}", "", link],
        do: assert(reason(from_pointer(ipc.(name), :u8, {4})) == :invalid_pointer)
  end

  @tag needs(:gpu)
  test "a CUDA IPC pointer opens on another node", %{b: b, device: {:cuda, gpu}} do
    {mat, bytes} = noise_mat({64})

    assert %{kind: :ipc, handle: <<_::binary-64>>, address: ^gpu, data_size: 64} =
             ipc = to_pointer!(mat, :ipc)

    assert run(b, fn -> GpuMat.download!(from_pointer!(ipc, :u8, {64})) end) == bytes
  end

  @tag needs(:nx_pointers)
  test "a real back end takes our local pointer, and we take its", %{device: device} do
    backend = Needs.nx_backend(device)
    mat = GpuMat.new!(:s32, {2, 2})
    tensor = bare(Nx.from_pointer(backend, to_pointer!(mat, :local), :s32, {2, 2}))
    GpuMat.fill!(mat, 7)
    assert Nx.to_flat_list(tensor) == [7, 7, 7, 7]

    theirs = Nx.tensor([1, 2, 3], type: :u8, backend: backend)
    view = from_pointer!(Nx.to_pointer(theirs), :u8, {3}, device: device, keep_alive: theirs)
    assert GpuMat.download!(view) == <<1, 2, 3>>
  end

  @tag needs(:nx_pointers)
  test "we open a real back end's host IPC pointer from another node", %{b: b} do
    tensor = Nx.tensor([1, 2, 3], type: :u8, backend: Needs.nx_backend(:host))
    ipc = Nx.to_pointer(tensor, mode: :ipc)
    assert run(b, fn -> GpuMat.download!(from_pointer!(ipc, :u8, {3})) end) == <<1, 2, 3>>
    Nx.backend_deallocate(tensor)
    assert reason(from_pointer(ipc, :u8, {3})) == :invalid_pointer
  end

  @tag needs([:gpu, :nx_pointers])
  test "CUDA IPC goes both ways with a real back end on another node", %{b: b, device: device} do
    {mat, bytes} = noise_mat({4096})
    ours = to_pointer!(mat, :ipc)

    theirs =
      run(b, fn ->
        tensor = bare(Nx.from_pointer(Needs.nx_backend(device), ours, :u8, {4096}))
        assert Nx.to_binary(tensor) == bytes
        # Large enough for an allocation of its own.
        keep(:tensor, Nx.tile(tensor, [8192]))
        Nx.to_binary(kept(:tensor), limit: 1)
        Nx.backend_deallocate(tensor)
        Nx.to_pointer(kept(:tensor), mode: :ipc)
      end)

    opened = from_pointer!(theirs, :u8, {8192, 4096})
    assert GpuMat.download!(GpuMat.slice(opened, [-1])) == bytes
    GpuMat.release!(opened)
  end
end
