defmodule GpuMat.Runtime.ConfigTest do
  use GpuMat.Test.Case
  alias GpuMat.Test.Needs

  setup do
    device = System.fetch_env!("GPU_MAT_DEVICE")
    on_exit(fn -> System.put_env("GPU_MAT_DEVICE", device) end)
  end

  test "a line that many processes want to log at once is logged once" do
    {key, line} = {make_ref(), "said #{System.unique_integer()}"}
    log = fn _ -> GpuMat.Runtime.Config.log_once(key, :error, line) end
    all = fn -> Stream.run(Task.async_stream(1..200, log, max_concurrency: 200)) end
    assert [_, _] = String.split(ExUnit.CaptureLog.capture_log(all), line)
  end

  @tag needs(:cgroups)
  test "in a control group, a CPU quota turns polling off and a memory limit refuses an allocation" do
    groups = for kind <- ~w(cpu memory), do: Needs.own_cgroup(kind) <> "/gpu_mat_#{System.pid()}"
    Enum.each(groups, &File.mkdir!/1)
    on_exit(fn -> for group <- groups, do: eventually(fn -> File.rmdir(group) == :ok end) end)
    [cpu, memory] = groups
    File.write!("#{cpu}/cpu.cfs_quota_us", File.read!("#{cpu}/cpu.cfs_period_us"))
    File.write!("#{memory}/memory.limit_in_bytes", "#{512 * 1024 ** 2}")
    join = ~S(echo $$ >"$1/cgroup.procs" && echo $$ >"$2/cgroup.procs" && shift 2 && exec "$@")

    run(Peer.start(wrapper: ["sh", "-c", join, "sh" | groups]), fn ->
      # OTP 25 does not see this group's quota.
      if System.otp_release() >= "28", do: assert(GpuMat.Runtime.Config.busy_wait() == 0)
      new = &GpuMat.new(:u8, {&1, 1024, 1024}, device: :host)
      assert reason(new.(600)) == :out_of_memory
      assert {:ok, _} = new.(100)
    end)
  end

  test "a :memory that is no kind of memory is refused" do
    configure(:memory, :fast)
    assert_raise ArgumentError, ~r/config :gpu_mat, :memory/, fn -> GpuMat.new(:u8, {1}) end
    assert {:ok, _} = GpuMat.new(:u8, {1}, memory: :default)
  end

  @tag needs(:gpu)
  test ":memory is the default of each new buffer, and the option beats it" do
    jpeg = GpuMat.JPEG.encode!(GpuMat.new!(:u8, {8, 8, 3}, device: :host))
    configure(:memory, :vmm)
    mat = GpuMat.new!(:u8, {4})
    mats = [mat, GpuMat.clone!(mat), GpuMat.Image.decode!(jpeg)]
    plain = GpuMat.new!(:u8, {4}, memory: :default)
    kinds = for %{device: {:cuda, _}, memory: kind} <- GpuMat.buffers(), do: kind
    assert Enum.frequencies(kinds) == %{vmm: 3, default: 1}
    GpuMat.release_all!([plain | mats])
  end

  test "after the native module is purged and loaded again, older mats say so and are still freed" do
    run(Peer.start(), fn ->
      keep(:old, GpuMat.new!(:u8, {1000}))
      :code.delete(GpuMat.Native) && :code.purge(GpuMat.Native)
      Code.ensure_loaded!(GpuMat.Native)

      for use <- [&GpuMat.download/1, &GpuMat.release/1, &GpuMat.release_all/1] do
        assert {:error, %{reason: :released, message: message}} = use.(kept(:old))
        assert message =~ "purged and loaded again"
      end

      assert read!(GpuMat.share!(GpuMat.upload!("new", :u8, {3}))) == "new"
      keep(:old, nil)
      eventually(fn -> :erlang.garbage_collect() && stat(:live_bytes) == 0 end)
    end)
  end

  test "the option beats the environment, which beats the configuration" do
    configure(:device, {:cuda, 98})
    System.put_env("GPU_MAT_DEVICE", "host")
    assert GpuMat.new!(:u8, {1}).device == :host

    System.put_env("GPU_MAT_DEVICE", "cuda:99")
    assert reason(GpuMat.new(:u8, {1})) == :no_cuda
    assert GpuMat.new!(:u8, {1}, device: :host).device == :host

    System.delete_env("GPU_MAT_DEVICE")
    assert reason(GpuMat.new(:u8, {1})) == :no_cuda
    configure(:device, :host)
    assert GpuMat.new!(:u8, {1}).device == :host
  end

  test "a call that outlasts :busy_wait, or has none, still gets its result" do
    {mat, bytes} = noise_mat({32 * 1024 * 1024})

    for ms <- [0, 1, 60_000] do
      configure(:busy_wait, ms)
      assert GpuMat.download!(mat) == bytes
    end

    configure(:busy_wait, :never)
    assert {^bytes, log} = ExUnit.CaptureLog.with_log(fn -> GpuMat.download!(mat) end)
    assert log =~ ":busy_wait must be milliseconds"
  end

  test "a bad setting is named" do
    configure(:memory_limit, "1G")
    assert_raise ArgumentError, ~r/:memory_limit/, fn -> GpuMat.new(:u8, {1}) end
    System.put_env("GPU_MAT_DEVICE", "gpu")
    assert_raise ArgumentError, ~r/GPU_MAT_DEVICE/, fn -> GpuMat.new(:u8, {1}) end
  end

  @tag needs(:gpu)
  test "variables that the node sets for itself reach the driver and the NIF" do
    run(Peer.start(), fn ->
      System.put_env("CUDA_VISIBLE_DEVICES", "-1")
      assert reason(GpuMat.new(:u8, {1}, device: :cuda)) == :no_cuda
    end)

    run(Peer.start(), fn ->
      System.put_env("GPU_MAT_NVRTC", "/no/such/libnvrtc.so")
      assert {:error, error} = GpuMat.CudaKernel.compile("__global__ void f() {}", "f")
      assert error.message =~ "/no/such"

      # The driver has read its variables by now, and a worker must see the same GPUs.
      System.put_env("CUDA_VISIBLE_DEVICES", "-1")
      {:ok, pool} = GpuMat.Python.start_link(module: "os")
      assert GpuMat.Python.call!(pool, :getenv, ["CUDA_VISIBLE_DEVICES"]) != "-1"
    end)
  end

  test "without a GPU, :auto is the host and says so once, and :cuda is an error" do
    b = Peer.start(env: [CUDA_VISIBLE_DEVICES: "-1", GPU_MAT_DEVICE: "auto"])

    {{devices, cuda}, log} =
      run(b, fn ->
        Application.ensure_all_started(:ex_unit)

        ExUnit.CaptureLog.with_log(fn ->
          devices =
            Task.await_many(for _ <- 1..4, do: Task.async(fn -> GpuMat.new!(:u8, {1}).device end))

          {Enum.uniq(devices), GpuMat.new(:u8, {1}, device: :cuda)}
        end)
      end)

    assert devices == [:host]
    assert reason(cuda) == :no_cuda
    assert [_] = Regex.scan(~r/using host shared memory/, log)
  end
end
