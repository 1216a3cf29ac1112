defmodule GpuMat.Doctor.Machine do
  @moduledoc false
  # Checks the native library, the driver, the default device, JPEG decoding, nvJPEG, NVRTC and the
  # descriptor limit. Each part is put to work and its result compared. Only the default device is used,
  # since a CUDA context takes memory on its GPU until the node stops.

  alias GpuMat.{CudaKernel, JPEG, Native}
  alias GpuMat.Args.Device
  alias GpuMat.Doctor.{Checks, Remedy}
  alias GpuMat.Memory.{Buffer, Data, View}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  @few_descriptors 4096
  @find_nvidia ~S|import nvidia; print(*nvidia.__path__, sep="\n")|
  @wrong "gave wrong bytes. Run another program on this GPU to see whether it is faulty, and update the driver"

  @doc "Also starts the application, which `bin/app eval` and the task do not."
  @spec library() :: [Checks.finding()]
  def library do
    case Code.ensure_loaded(Native) do
      {:module, _} ->
        {:ok, _} = Application.ensure_all_started(:gpu_mat)
        [{:ok, "Library", "the native library is loaded"}]

      {:error, _} ->
        advice =
          "Build it for this CPU and on a glibc no newer than this one, from this version's source"

        [{:fail, "Library", "priv/gpu_mat_nif.so cannot be loaded; the log says why. #{advice}"}]
    end
  end

  @spec driver() :: [Checks.finding()]
  def driver do
    case Call.run(&Native.driver/1) do
      {:ok, {version, gpus}} ->
        found =
          Enum.with_index(gpus, fn {name, bytes}, n ->
            {:ok, "GPU #{n}", "#{name}, #{div(bytes, 2 ** 20)} MiB"}
          end)

        [
          {:ok, "Driver", "runs CUDA #{div(version, 1000)}.#{div(rem(version, 1000), 10)}"}
          | found
        ]

      # A missing driver fails only if the default device needs it, which `device/0` checks.
      {:error, error} ->
        [{:note, "Driver", Remedy.explain(error)}]
    end
  end

  @spec device() :: [Checks.finding()]
  def device do
    mat = Result.unwrap!(Buffer.upload(<<1, 2, 3, 4>>, :u8, {2, 2}, []))
    transposed = Result.unwrap!(Buffer.clone(View.permute(mat, [1, 0]), []))
    right? = download!(transposed) == <<1, 3, 2, 4>>
    name = if mat.device == :host, do: "host shared memory", else: inspect(mat.device)
    [verdict(right?, "Device", "#{name} is the default, and works")]
  end

  @spec jpeg() :: [Checks.finding()]
  def jpeg do
    if Device.option!([]) == :host do
      [{:ok, "JPEG", "is decoded on the CPU"}]
    else
      jpeg = encode(for(level <- 1..(64 * 64 * 3), into: <<>>, do: <<level>>))
      pixels = &download!(JPEG.decode!(jpeg, backend: &1))
      [verdict(pixels.(:cuda) == pixels.(:cpu), "JPEG", "is decoded on the GPU")]
    end
  end

  @spec nvjpeg() :: [Checks.finding()]
  def nvjpeg do
    optional("nvJPEG", {"nvjpeg", "nvjpeg"}, "JPEGs are encoded on the CPU", fn ->
      grey = :binary.copy(<<128>>, 64 * 64 * 3)
      mat = Result.unwrap!(Buffer.upload(grey, :u8, {64, 64, 3}, []))
      how = %{mode: :rgb, quality: 90, subsample: true}

      case Call.run(&Native.jpeg_encode(&1, Result.unwrap!(Mat.to_native(mat)), how, nil)) do
        {:ok, {jpeg, nil}} ->
          engines =
            if match?({:ok, _}, JPEG.decode(jpeg, backend: :hardware)), do: "has", else: "lacks"

          {:ok, download!(JPEG.decode!(jpeg)) == grey,
           "encodes, and the GPU #{engines} JPEG engines"}

        {:ok, {_jpeg, why_on_cpu}} ->
          Result.error(:unavailable, why_on_cpu)

        error ->
          error
      end
    end)
  end

  defp encode(pixels),
    do: JPEG.encode!(Result.unwrap!(Buffer.upload(pixels, :u8, {64, 64, 3}, device: :host)))

  @spec nvrtc() :: [Checks.finding()]
  def nvrtc do
    optional("NVRTC", {"nvrtc", "cuda-nvrtc"}, "GpuMat.CudaKernel cannot be used", fn ->
      with {:ok, kernel} <- CudaKernel.compile("__global__ void f(char *at) { *at = 7; }", "f") do
        mat = Result.unwrap!(Buffer.new(:u8, {1}, []))
        CudaKernel.launch!(kernel, [mat], grid: 1, block: 1)
        {:ok, download!(mat) == <<7>>, "compiles a kernel that runs"}
      end
    end)
  end

  # `library` is `{name, package}`: the parts that differ in NVIDIA's names for a file and its wheel.
  defp optional(topic, library, without, try) do
    case Device.option!([]) == :host or try.() do
      true ->
        [{:ok, topic, "is not used on the host: #{without}"}]

      {:ok, right?, text} ->
        [verdict(right?, topic, text)]

      {:error, %{reason: :unavailable} = error} ->
        [{:note, topic, "#{without}. #{error.message}. #{from_pip(library)}"}]

      {:error, error} ->
        raise error
    end
  end

  # PyTorch's wheels bring some of NVIDIA's libraries, in folders that the loader does not search.
  defp from_pip({name, package}) do
    found =
      with python when python != nil <- System.find_executable("python3"),
           {folders, 0} <- System.cmd(python, ["-c", @find_nvidia], stderr_to_stdout: true) do
        for folder <- String.split(folders, "\n", trim: true),
            file <- :filelib.wildcard(~c"*/lib/lib#{name}.so.1[23]", ~c"#{folder}"),
            do: Path.dirname(Path.join(folder, file))
      else
        _ -> []
      end

    if found == [],
      do:
        "`pip install nvidia-#{package}-cu12` brings one, and this check then says how to use it",
      else: "pip has installed one: add #{Enum.join(found, ":")} to LD_LIBRARY_PATH"
  end

  defp download!(mat), do: Result.unwrap!(Data.download(mat, []))

  defp verdict(true, topic, text), do: {:ok, topic, text}
  defp verdict(false, topic, _text), do: {:fail, topic, @wrong}

  @spec descriptors() :: [Checks.finding()]
  def descriptors do
    [_, limit] = Regex.run(~r/^Max open files +(\d+)/m, File.read!("/proc/self/limits"))
    {used, limit} = {length(File.ls!("/proc/self/fd")), String.to_integer(limit)}
    text = "#{used} of #{limit} in use"

    advice =
      "Each host or :vmm buffer and each peer takes one: raise ulimit -n (LimitNOFILE in systemd) " <>
        "to leave #{@few_descriptors} or more"

    if limit - used >= @few_descriptors,
      do: [{:ok, "Descriptors", text}],
      else: [{:note, "Descriptors", "#{text}. #{advice}"}]
  end
end
