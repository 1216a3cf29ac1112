defmodule GpuMat.DriversTest do
  # Nodes on machines unlike this one. Each gets the real driver with something taken away.
  use GpuMat.Test.Case
  import ExUnit.CaptureIO
  import ExUnit.CaptureLog

  @moduletag :tmp_dir
  @moduletag timeout: 180_000

  # The folder of a library of this name. The loader splits its path at characters that a test's
  # own folder has.
  defp library(name, flags) do
    dir =
      Path.join(System.tmp_dir!(), "gpu_mat_driver_#{System.pid()}_#{System.unique_integer()}")

    File.mkdir!(dir)
    on_exit(fn -> File.rm_rf!(dir) end)
    args = ~w(-shared -fPIC test/support/lesser_driver.c -o) ++ ["#{dir}/#{name}" | flags]
    assert {_, 0} = System.cmd("cc", args, stderr_to_stdout: true)
    dir
  end

  defp lesser_driver(lacks) do
    [real] = Regex.run(~r"/\S+/libcuda\.so\S*", File.read!("/proc/self/maps"))
    # Linking to a library whose name is the driver's path makes that path a dependency.
    named = library("named.so", ["-DSTUB", "-Wl,-soname,#{real}"])
    link = [~s(-DDRIVER="#{real}"), "-Wl,--no-as-needed", "#{named}/named.so", "-ldl"]
    library("libcuda.so.1", Enum.map(lacks, &"-D#{&1}") ++ link)
  end

  defp start_with(folder, env \\ []) do
    path = Enum.join([folder | List.wrap(System.get_env("LD_LIBRARY_PATH"))], ":")
    peer = Peer.start(env: [LD_LIBRARY_PATH: path] ++ env)
    tap(peer, &run(&1, fn -> Application.ensure_all_started(:ex_unit) end))
  end

  defp doctor(peer), do: run(peer, fn -> with_io(&GpuMat.doctor/0) end)

  @tag needs(:cc)
  test "a stub in the driver's place is named, and :auto uses the host" do
    folder = library("libcuda.so.1", ["-DSTUB"])
    assert {:ok, output} = doctor(start_with(folder, GPU_MAT_DEVICE: "auto"))
    assert output =~ ~r/^note +Driver +#{folder}\/libcuda.so.1 is the CUDA toolkit's stub/m
    assert output =~ ~r/^ok +Device +host/m
  end

  @tag needs([:gpu, :cc])
  test "a stub beside the driver does not hide it", %{device: device} do
    peer = start_with(library("libcuda.so", ["-DSTUB"]), GPU_MAT_DEVICE: "auto")
    assert run(peer, fn -> GpuMat.new!(:u8, {1}).device end) == device
  end

  @tag needs([:nvrtc, :cc])
  test "an older driver or GPU never gets NVRTC 13, and CUDA_HOME comes first", %{tmp_dir: home} do
    compile = fn ->
      GpuMat.CudaKernel.compile("__global__ void f() {}", "f")
      |> then(&{&1, File.read!("/proc/self/maps")})
    end

    for lack <- ~w(CUDA_12 VOLTA) do
      {result, maps} = run(start_with(lesser_driver([lack]), GPU_MAT_NVRTC: ""), compile)
      refute maps =~ "libnvrtc.so.13"
      assert maps =~ "libnvrtc.so.12" or elem(result, 1).message =~ "too old for version 13"
    end

    File.mkdir!("#{home}/lib64")
    File.cp!("#{library("empty", ["-DSTUB"])}/empty", "#{home}/lib64/libnvrtc.so.12")
    {result, _maps} = run(Peer.start(env: [CUDA_HOME: home, GPU_MAT_NVRTC: ""]), compile)
    assert elem(result, 1).message =~ "libnvrtc has no nvrtcCreateProgram"
  end

  @tag needs([:gpu, :cc])
  test "without CUDA IPC, mats are :vmm memory, which is shared in place and used again" do
    peer = start_with(lesser_driver(~w(NO_IPC)))

    handle =
      run(peer, fn ->
        GpuMat.release!(GpuMat.new!(:u8, {3}))
        mat = GpuMat.upload!("abc", :u8, {3})
        assert {[%{memory: :vmm}], 0} = {GpuMat.buffers(), stat(:cached_bytes)}
        assert reason(GpuMat.to_pointer(mat, :cuda_ipc)) == :not_exportable
        GpuMat.share!(mat)
      end)

    assert GpuMat.with_open!(handle, [copy: :never], &GpuMat.download!/1) == "abc"
    assert {:ok, _output} = doctor(peer)
  end

  @tag needs([:gpu, :cc])
  test "without :vmm memory too, handles open by copy, with one log line", %{device: device} do
    peer = start_with(lesser_driver(~w(NO_IPC NO_VMM)))
    handle = run(peer, fn -> GpuMat.share!(GpuMat.upload!("abc", :u8, {3}), opens: 3) end)
    assert reason(GpuMat.open(handle, copy: :never)) == :wrong_device
    assert run(peer, fn -> read!(handle) end) == "abc"
    look = &{&1.origin, &1.device, GpuMat.download!(&1)}

    log =
      capture_log(fn ->
        for _ <- 1..2, do: assert(GpuMat.with_open!(handle, look) == {:copied, device, "abc"})
      end)

    assert [_] = Regex.scan(~r/copying buffers .* neither CUDA IPC nor :vmm/, log)
    assert %{handles: 0, leases: 0} = run(peer, &GpuMat.stats/0)
    assert {:ok, output} = doctor(peer)
    assert output =~ ~r/^note +Hand-off .* get copies/m
  end

  @tag needs([:gpu, :cc, :torch])
  test "without :vmm memory, what prefers it takes the other kind", %{tmp_dir: dir} do
    File.write!(
      "#{dir}/model.py",
      "import torch\ndef twice(mat): return torch.from_dlpack(mat) * 2"
    )

    run(start_with(lesser_driver(~w(NO_VMM))), fn ->
      GpuMat.Safetensors.save!(%{"w" => GpuMat.from_list!([1, 2], :u8)}, "#{dir}/w.safetensors")
      %{"w" => weights} = GpuMat.Safetensors.load!("#{dir}/w.safetensors")

      assert reason(GpuMat.Safetensors.load("#{dir}/w.safetensors", memory: :vmm)) ==
               :not_exportable

      {:ok, _channel} = GpuMat.Channel.start_link(type: :u8, shape: {4})
      {:ok, pool} = GpuMat.Python.start_link(script: "#{dir}/model.py")

      assert GpuMat.to_list!(GpuMat.Python.call!(pool, :twice, [weights], timeout: 60_000)) == [
               2,
               4
             ]
    end)
  end

  @tag needs(:old_nvjpeg)
  test "nvJPEG 12.0 encodes, and changes no decoded pixel" do
    peer = Peer.start(env: [GPU_MAT_NVJPEG: System.get_env("GPU_MAT_TEST_OLD_NVJPEG")])

    run(peer, fn ->
      Application.ensure_all_started(:ex_unit)
      jpeg = GpuMat.JPEG.encode!(GpuMat.upload!(noise(64 * 64 * 3), :u8, {64, 64, 3}))
      pixels = &GpuMat.download!(GpuMat.JPEG.decode!(jpeg, backend: &1))
      assert pixels.(:auto) == pixels.(:cpu)
    end)

    assert {:ok, output} = doctor(peer)
    assert output =~ ~r/^ok +nvJPEG +encodes/m
  end
end
