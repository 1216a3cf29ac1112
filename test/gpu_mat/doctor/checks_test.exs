defmodule GpuMat.Doctor.ChecksTest do
  use GpuMat.Test.Case
  import ExUnit.CaptureIO
  alias GpuMat.Doctor.HandOff
  alias GpuMat.Test.Needs

  @moduletag timeout: 180_000

  defp doctor(node \\ nil), do: with_io(fn -> GpuMat.doctor(node) end)

  defp doctor_on(peer) do
    run(peer, fn -> Application.ensure_all_started(:ex_unit) && doctor() end)
  end

  defp task(args, env \\ []),
    do:
      System.cmd("mix", ["gpu_mat.doctor" | args],
        env: [{"MIX_ENV", "test"} | env],
        stderr_to_stdout: true
      )

  test "a healthy machine passes, with each kind of memory read by another OS process", %{
    device: device
  } do
    assert {:ok, output} = doctor()

    for topic <- ~w(Driver Descriptors Device JPEG nvJPEG NVRTC),
        do: assert(output =~ ~r/^(ok|note) +#{topic}/m)

    readers = Regex.scan(~r/^ok +Hand-off .* OS process (\d+) read the same bytes/m, output)
    assert length(readers) == if(device == :host, do: 1, else: 3)
    [[_, os_pid] | _] = readers
    assert os_pid != System.pid()
    eventually(fn -> not File.exists?("/proc/#{os_pid}/fd/0") end)
    assert device == :host or output =~ ~r/^ok +GPU 0 +\S/m
    assert output =~ ~r/^ok +nvJPEG +encodes/m == Needs.met?(:nvjpeg)
    assert output =~ ~r/^ok +NVRTC +compiles/m == Needs.met?(:nvrtc)
    refute_received _
  end

  test "a mapping that shows zeroes, or does not follow the memory, fails" do
    honest = &apply/3

    zeroes = fn m, f, a ->
      with {:ok, {:ok, bytes}} <- apply(m, f, a), do: {:ok, {:ok, <<0::size(bit_size(bytes))>>}}
    end

    snapshot = fn m, f, a ->
      fresh = apply(m, f, a)
      Process.put(:first, fresh) || fresh
    end

    assert {:ok, _, _} = HandOff.in_place(honest, [device: :host], 1)

    for broken <- [zeroes, snapshot] do
      assert {:fail, _, text} = HandOff.in_place(broken, [device: :host], 1)
      assert text =~ "wrong bytes" and text =~ "copy: :always"
    end
  end

  test "a second process that cannot see the device is a failure", %{device: device} do
    blind = fn _, _, _ -> {:error, %GpuMat.Error{reason: :wrong_device, message: "unseen"}} end
    assert {:fail, _, text} = HandOff.in_place(blind, [device: device, memory: :default], 1)
    assert text =~ "CUDA_VISIBLE_DEVICES"
  end

  test "each failure and note says what to do" do
    for {opts, status, expected} <- [
          {[env: [GPU_MAT_DEVICE: "cuda:99"]], :error, ~r/^FAIL +Device .*CUDA_VISIBLE_DEVICES/m},
          {[env: [GPU_MAT_DEVICE: "gpu"]], :error, ~r/^FAIL +Device .*GPU_MAT_DEVICE.*Correct/m},
          {[env: [GPU_MAT_DEVICE: "host"], config: [socket_dir: "/proc/nowhere"]], :error,
           ~r/^FAIL +Hand-off .*Check that :socket_dir/m},
          {[env: [GPU_MAT_DEVICE: "host"], wrapper: ~w(prlimit --nofile=256)], :ok,
           ~r/^note +Descriptors +\d+ of 256.*ulimit -n/m}
        ] do
      {result, output} = doctor_on(Peer.start(opts))
      assert output =~ expected
      assert if(status == :ok, do: result == :ok, else: reason(result) == :unhealthy)
    end
  end

  @tag needs(:gpu)
  test "a missing nvJPEG or NVRTC is a note, and a node that cannot see the GPU gets copies" do
    assert {:ok, output} =
             doctor_on(Peer.start(env: [GPU_MAT_NVJPEG: "/none.so", GPU_MAT_NVRTC: "/none.so"]))

    for name <- ~w(nvJPEG NVRTC), do: assert(output =~ ~r/^note +#{name} .*cannot be loaded/m)

    blind = Peer.start(env: [CUDA_VISIBLE_DEVICES: "-1", GPU_MAT_DEVICE: "host"])
    assert [{:note, _, there}, {:ok, _, back}] = HandOff.with_node(blind.node)
    assert there =~ ~r/by copy, because .*GPU.*CUDA_VISIBLE_DEVICES/ and back =~ "in place"
  end

  test "a node beside this one shares in place both ways, unless its GpuMat is too old" do
    b = Peer.start()
    assert {:ok, output} = doctor(b.node)

    for way <- ["#{node()} to #{b.node}", "#{b.node} to #{node()}"],
        do: assert(output =~ "#{way}: in place")

    assert %{handles: 0, leases: 0, live_buffers: 0} = run(b, &GpuMat.stats/0)

    run(b, fn -> :code.del_path(:gpu_mat) && :code.delete(HandOff) && :code.purge(HandOff) end)
    assert [{:fail, _, text}] = HandOff.with_node(b.node)
    assert text =~ "GpuMat 0.2 or later"
  end

  @tag needs(:root)
  test "another user's node shares by copy, and is told why" do
    b = Peer.start(Peer.as_stranger(GPU_MAT_DEVICE: "host"))
    assert [{:note, _, there}, {:note, _, back}] = HandOff.with_node(b.node)

    for text <- [there, back],
        do: assert(text =~ ~r/by copy, because .*another user\. To share in place/)
  end

  test "a node that is absent, or lacks GpuMat, fails" do
    assert [{:fail, _, text}] = HandOff.with_node(:"absent_#{System.pid()}@127.0.0.1")
    assert text =~ "the cookie"
    b = Peer.start()
    run(b, fn -> :code.del_path(:gpu_mat) && :code.delete(GpuMat.Native) end)
    assert [{:fail, _, text}] = HandOff.with_node(b.node)
    assert text =~ "deps"
    assert_raise ArgumentError, fn -> GpuMat.doctor("b@host") end
  end

  @tag :tmp_dir
  test "a native library that does not load fails, and nothing else is tried", %{tmp_dir: dir} do
    File.write!("#{dir}/broken.so", "no library")
    # With a copy of this build, Mix need only replace the library.
    File.mkdir_p!("#{dir}/build/lib")
    File.cp_r!(Mix.Project.app_path(), "#{dir}/build/lib/gpu_mat")
    # This manifest names the original's Erlang modules, which Mix would delete as stale.
    File.rm!("#{dir}/build/lib/gpu_mat/.mix/compile.erlang")

    assert {output, 1} =
             task([], [{"GPU_MAT_NIF", "#{dir}/broken.so"}, {"MIX_BUILD_PATH", "#{dir}/build"}])

    assert [[line]] = Regex.scan(~r/^(?:ok|note|FAIL) .*/m, output)
    assert line =~ ~r/FAIL +Library .*glibc/
  end

  test "the task reaches a node, and exits with 1 on a failure" do
    b = Peer.start()
    assert {output, 0} = task(["#{b.node}", "--cookie", "#{Node.get_cookie()}"])
    assert length(Regex.scan(~r/^ok +Node .*in place/m, output)) == 2
    assert {output, 1} = task([], [{"GPU_MAT_DEVICE", "cuda:99"}])
    assert output =~ "FAIL"
    assert_raise Mix.Error, ~r/Usage/, fn -> Mix.Tasks.GpuMat.Doctor.run(["no_host"]) end
  end
end
