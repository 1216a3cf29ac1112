defmodule GpuMat.Test.Needs do
  @moduledoc false
  # What a test needs of its machine. `@tag needs(:gpu)` skips it without, and counts the skip.

  alias GpuMat.Nx.Backend
  alias GpuMat.Test.Foreign

  @needs [
    gpu: "a GPU (GPU_MAT_DEVICE=cuda)",
    no_gpu: "a machine without a GPU",
    cupy: "a GPU and python3 with CuPy",
    nx: "Nx on the code path (ERL_LIBS)",
    no_nx: "a code path without Nx",
    nx_pointers: "Torchx after 0.13.1, or EXLA, on the code path",
    python: "python3 with gpu_mat and NumPy (bin/test sets that up)",
    torch: "python3 with gpu_mat and PyTorch",
    timm: "python3 with PyTorch and timm",
    transformers: "python3 with PyTorch and Transformers",
    safetensors: "python3 with PyTorch and safetensors",
    hub: "a connection to Hugging Face",
    previous: "the previous version (bin/support/previous.sh builds it)",
    install: "minutes to build in (bin/test-install)",
    pillow: "python3 with Pillow and OpenCV (bin/test sets that up)",
    av: "python3 with PyAV (bin/test sets that up)",
    av19: "python3 with PyAV 19, which needs Python 3.12",
    rtsp: "MediaMTX, an RTSP server, on PATH (.ci/run sets that up)",
    photos: "a folder of JPEGs in GPU_MAT_TEST_JPEGS",
    dog: "Darknet's dog.jpg in the folder that GPU_MAT_TEST_JPEGS names",
    nvjpeg: "a GPU and nvJPEG",
    nvrtc: "a GPU and NVRTC",
    old_nvjpeg: "a GPU, and nvJPEG 12.0's file in GPU_MAT_TEST_OLD_NVJPEG",
    eunit: "EUnit and its header (on Debian, erlang-eunit and erlang-dev)",
    cc: "a C compiler",
    foreign: "the test kit: cargo, or libgpu_mat_testkit.so beside GPU_MAT_NIF",
    namespaces: "leave to make network and PID namespaces, and iproute2",
    root: "root, and a checkout that other users can read, to run a node as one",
    cgroups: "several cores, and leave to make control groups of version 1",
    descriptors: "ulimit -n of 8192 or more",
    memory: "12 GiB of free host memory"
  ]

  # Checked only when a test asks, so that other runs never use the network.
  @lazy [:hub]
  @public_photos "../shared/jpeg"

  def start(device) do
    if System.get_env("GPU_MAT_TEST_JPEGS", "") == "" and File.dir?(@public_photos),
      do: System.put_env("GPU_MAT_TEST_JPEGS", Path.expand(@public_photos))

    {:ok, _} = Agent.start(fn -> %{} end, name: __MODULE__)

    check = fn {need, _} -> {need, met?(need, device)} end
    results = Task.async_stream(Keyword.drop(@needs, @lazy), check, timeout: :infinity)
    :persistent_term.put(__MODULE__, Map.new(results, &elem(&1, 1)))
    GpuMat.Test.Helpers.collect_everything()
  end

  def met?(need) when need in @lazy do
    with nil <- :persistent_term.get({__MODULE__, need}, nil),
         do: tap(met?(need, nil), &:persistent_term.put({__MODULE__, need}, &1))
  end

  def met?(need), do: Map.fetch!(:persistent_term.get(__MODULE__), need)

  def needs(needs) do
    case Enum.reject(List.wrap(needs), &met?/1) do
      [] ->
        []

      [need | _] ->
        Agent.update(__MODULE__, &Map.update(&1, need, 1, fn count -> count + 1 end))
        [skip: "needs #{@needs[need]}"]
    end
  end

  def report do
    for {need, count} <- Agent.get(__MODULE__, & &1) do
      IO.puts("Skipped #{count} test(s) that need #{@needs[need]}")
    end
  end

  def photo(name), do: Path.expand(name, System.get_env("GPU_MAT_TEST_JPEGS", ""))

  @doc "The folder that this process's group has in version 1 of cgroups."
  def own_cgroup(kind) do
    own = Regex.run(~r/[:,]#{kind}(?:,[^:]*)?:(.*)/, File.read!("/proc/self/cgroup")) || [""]
    Path.join("/sys/fs/cgroup/#{kind}", List.last(own))
  end

  @doc "An Nx back end that has pointers on the device, or nil."
  def nx_backend(device) do
    Enum.find_value([torchx: Torchx.Backend, exla: EXLA.Backend], fn {app, module} ->
      with {:ok, _} <- Application.ensure_all_started(app),
           {backend, true} <- Backend.place({module, []}, device),
           tensor = Backend.nx(:from_binary, [<<0>>, :u8, [backend: backend]]),
           do: Backend.address(tensor) && backend,
           else: (_ -> nil)
    end)
  end

  defp met?(:eunit, _device), do: Path.wildcard("#{:code.lib_dir()}/eunit-*/include/*.hrl") != []

  defp met?(:av19, _device),
    do: succeeds?("python3 -c 'import av; av.VideoFrame.chroma_location'")

  defp met?(:gpu, device), do: device != :host
  defp met?(:no_gpu, _device), do: match?([%{device: :host}], GpuMat.devices())
  defp met?(:cupy, device), do: device != :host and succeeds?("python3 -c 'import cupy'")
  defp met?(:python, _device), do: succeeds?("python3 -c 'import gpu_mat, numpy'")
  defp met?(:torch, _device), do: succeeds?("python3 -c 'import gpu_mat, torch'")
  defp met?(:previous, _device), do: GpuMat.Test.Previous.available?()
  defp met?(:install, _device), do: System.get_env("GPU_MAT_TEST_INSTALL") == "1"
  defp met?(:pillow, _device), do: succeeds?("python3 -c 'import PIL, cv2'")
  defp met?(:av, _device), do: succeeds?("python3 -c 'import av'")
  defp met?(:photos, _device), do: File.dir?(System.get_env("GPU_MAT_TEST_JPEGS", ""))

  defp met?(:dog, _device), do: File.regular?(photo("dog.jpg"))

  defp met?(package, _device) when package in [:timm, :transformers, :safetensors] do
    found = ~s|all(map(u.find_spec, ["torch", "#{package}"]))|
    succeeds?("python3 -c 'import importlib.util as u; assert #{found}'")
  end

  defp met?(:hub, _device) do
    url = ~s|hub.hf_hub_url("timm/resnet18.a1_in1k", "config.json")|

    succeeds?(
      "timeout 30 python3 -c 'import huggingface_hub as hub; hub.get_hf_file_metadata(#{url})'"
    )
  end

  defp met?(:nvjpeg, device),
    do: device != :host and match?([{:ok, _, _}], GpuMat.Doctor.Machine.nvjpeg())

  defp met?(:nvrtc, _device),
    do: match?({:ok, _}, GpuMat.CudaKernel.compile("__global__ void f() {}", "f"))

  defp met?(:old_nvjpeg, device),
    do: device != :host and File.regular?(System.get_env("GPU_MAT_TEST_OLD_NVJPEG", ""))

  defp met?(:rtsp, _device), do: System.find_executable("mediamtx") != nil
  defp met?(:cc, _device), do: System.find_executable("cc") != nil
  defp met?(:nx, _device), do: match?({:ok, _}, Application.ensure_all_started(:nx))
  defp met?(:no_nx, device), do: not met?(:nx, device)
  defp met?(:nx_pointers, device), do: met?(:nx, device) and nx_backend(device) != nil
  defp met?(:foreign, _device), do: Foreign.install()

  # Absolute paths, as the node uses: a relative one would not meet a private parent folder.
  defp met?(:root, _device) do
    succeeds?(~s(setpriv --reuid 65534 test -x "$ERL" -a -r "$APP"), [
      {"ERL", Path.join(:code.root_dir(), "bin/erl")},
      {"APP", Application.app_dir(:gpu_mat, "ebin/gpu_mat.app")}
    ])
  end

  defp met?(:cgroups, _device) do
    env = [{"CPU", own_cgroup("cpu")}, {"MEMORY", own_cgroup("memory")}]

    System.schedulers_online() > 1 and
      succeeds?(~S(test -w "$CPU/tasks" -a -w "$MEMORY/tasks"), env)
  end

  defp met?(:descriptors, _device), do: succeeds?("[ $(ulimit -n) -ge 8192 ]")
  defp met?(:memory, _device), do: List.last(GpuMat.devices()).free_bytes > 12 * 1024 ** 3

  defp met?(:namespaces, _device),
    do: succeeds?("unshare --net --pid --fork --mount-proc ip link set lo up")

  defp succeeds?(script, env \\ []),
    do: match?({_, 0}, System.shell(script, env: env, stderr_to_stdout: true))
end
