defmodule GpuMat.Doctor.InterpreterTest do
  use GpuMat.Test.Case
  import ExUnit.CaptureIO
  alias GpuMat.Doctor.Interpreter

  @moduletag timeout: 180_000

  # These flags hide every installed package, so the pool provides gpu_mat.
  @bare ~w(python3 -I -S)

  defp version, do: "#{Application.spec(:gpu_mat, :vsn)}"

  # An interpreter whose only package is a `torch` with this source.
  defp with_torch(dir, source) do
    File.write!("#{dir}/torch.py", source)
    ["env", "PYTHONPATH=#{dir}", "python3", "-S"]
  end

  @tag needs(:torch)
  test "a good interpreter runs a worker, and its PyTorch takes a mat", %{device: device} do
    assert {:ok, output} = with_io(fn -> GpuMat.doctor(python: "python3") end)
    assert output =~ ~r/^ok +Python +3\.\d+.* runs a worker, with gpu_mat #{version()}$/m
    memory = if device == :host, do: "host memory", else: "memory of {:cuda"
    assert [line] = Regex.run(~r/^ok +PyTorch +\d.*/m, output)
    assert line =~ "took #{memory}"
    refute_received _
  end

  @tag needs(:python)
  test "an interpreter without PyTorch is a note, and the pool's package has the version" do
    task = fn -> Mix.Tasks.GpuMat.Doctor.run(["--python", Enum.join(@bare, " ")]) end
    assert {:ok, output} = with_io(task)
    assert output =~ ~r/^ok +Python .* with gpu_mat #{version()}$/m
    assert output =~ ~r/^note +PyTorch +is not installed.*pip install torch/m
  end

  test "an interpreter that does not exist fails, from Erlang too" do
    {result, output} = with_io(fn -> :gpu_mat.doctor(python: ~c"/no/such/python") end)
    assert {:error, %{reason: :unhealthy, message: "Python: " <> _}} = result
    assert output =~ ~r"^FAIL +Python .*/no/such/python was not found: install"m
  end

  test "a program that is not Python fails" do
    assert [{:fail, "Python", "no worker could be started: " <> _}] = Interpreter.check("false")
  end

  @tag needs(:python)
  @tag :tmp_dir
  test "a PyTorch that does not import, or computes wrong bytes, fails", %{tmp_dir: dir} do
    assert [{:ok, "Python", _}, {:fail, "PyTorch", text}] =
             Interpreter.check(with_torch(dir, "raise OSError('libcudnn is missing')"))

    assert text =~ "libcudnn is missing" and text =~ "reinstall"

    wrong = """
    __version__ = "0"
    class cuda:
        is_available = lambda: True
    class from_dlpack:
        def __init__(self, mat): self.mat = mat
        def __rsub__(self, _): return self.mat
    """

    assert [_, {:fail, "PyTorch", "saw wrong bytes" <> _}] =
             Interpreter.check(with_torch(dir, wrong))
  end

  @tag needs([:gpu, :python])
  @tag :tmp_dir
  test "a PyTorch without CUDA fails on a GPU", %{tmp_dir: dir} do
    source = "__version__ = '2+cpu'\nclass cuda:\n    is_available = lambda: False\n"

    assert [_, {:fail, "PyTorch", "2+cpu cannot use the GPU" <> _}] =
             Interpreter.check(with_torch(dir, source))
  end

  test "a malformed option raises before any check" do
    for opts <- [[python: 3], [python: []], [pyton: "python3"]],
        do: assert_raise(ArgumentError, fn -> GpuMat.doctor(opts) end)

    for args <- [["--python"], ["--python", " "], ["--python", "'open"]],
        do: assert_raise(Mix.Error, ~r/Usage/, fn -> Mix.Tasks.GpuMat.Doctor.run(args) end)
  end
end
