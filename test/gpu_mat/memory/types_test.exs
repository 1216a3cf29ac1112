defmodule GpuMat.Memory.TypesTest do
  # Bool, the 8-bit floats and complex numbers.
  use GpuMat.Test.Case
  import GpuMat, only: [convert!: 2, convert!: 3, download!: 1, from_list!: 2, to_list!: 1]
  alias GpuMat.Test.Python

  @samples [
    bool: [true, false],
    f8: [-1.75, :infinity],
    f8_e4m3fn: [448.0, :nan],
    c64: [{1.5, -2.0}, {:nan, 0.5}],
    c128: [{0.1, :neg_infinity}, {3.0, 4.0}]
  ]

  defp every_byte(type), do: GpuMat.upload!(Enum.to_list(0..255), type, {256})

  test "each is filled, joined, shared and previewed" do
    for {type, [a, b]} <- @samples do
      mat = GpuMat.new!(type, {2, 2}, pitch: 64)
      GpuMat.fill!(mat, a)
      GpuMat.fill!(GpuMat.slice(mat, [0..1, 1]), b)
      batch = GpuMat.concatenate!([mat, from_list!([[b, a]], type)])
      assert GpuMat.with_open!(GpuMat.share!(batch), &to_list!/1) == [[a, b], [a, b], [b, a]]
      assert GpuMat.preview!(mat).values == [[a, b], [a, b]]
      assert inspect(GpuMat.preview!(mat)) =~ "#{type}[2][2]"
      assert download!(GpuMat.new!(type, {2, 2}, into: mat)) =~ ~r/^\0+$/
    end

    assert GpuMat.preview!(from_list!({0.1, 2}, :c64)).values == {0.1, 2.0}
    assert_raise ArgumentError, ~r/true, false/, fn -> from_list!([2], :bool) end
  end

  test "every type converts to and from each" do
    for old <- types(), {new, _} <- @samples do
      there = convert!(from_list!([0, 1], old), new)
      assert download!(there) == download!(from_list!([0, 1], new))

      if new in [:c64, :c128],
        do: assert_raise(ArgumentError, ~r/imaginary/, fn -> convert!(there, old) end),
        else: assert(to_list!(convert!(there, old)) == [0, 1])
    end
  end

  test "whatever is not 0 is true, and true is 1" do
    assert to_list!(convert!(from_list!([0, -0.0, 0.25, :nan, -256], :f32), :bool)) ==
             [false, false, true, true, true]

    assert download!(convert!(every_byte(:bool), :u8)) == <<0>> <> :binary.copy(<<1>>, 255)
  end

  test "both parts of a complex number are scaled, and the real one is shifted" do
    for from <- [:c64, :c128], to <- [:c64, :c128] do
      mat = from_list!([{1, 2}, {-3, 0.5}], from)
      assert to_list!(convert!(mat, to, scale: 2, shift: 1)) == [{3, 4}, {-5, 1}]
      convert!(mat, from, scale: -1, into: mat)
      assert to_list!(mat) == [{-1, -2}, {3, -0.5}]
    end
  end

  test "convert and from_list round alike at and beside every 8-bit tie" do
    for type <- [:f8, :f8_e4m3fn] do
      values = to_list!(every_byte(type))
      assert to_list!(convert!(every_byte(type), :f64)) === values
      finite = values |> Enum.filter(&is_number/1) |> Enum.sort()
      ties = Enum.zip_with(finite, tl(finite), &((&1 + &2) / 2)) ++ [464.0, 61_440.0]
      near = for tie <- ties, off <- [-1, 0, 1], do: tie * (1 + off * 2 ** -45)
      inputs = finite ++ near ++ [1.0e300, -1.0e-300, :infinity, :neg_infinity, :nan]

      assert to_list!(convert!(from_list!(inputs, :f64), type)) ===
               to_list!(from_list!(inputs, type))
    end

    assert to_list!(from_list!([1.0e9, :neg_infinity], :f8_e4m3fn)) == [448, -448]
    assert to_list!(from_list!([61_439, 61_440], :f8)) == [57_344, :infinity]
  end

  @tag needs(:torch)
  test "every 8-bit float widens, and every 16-bit float narrows, as in PyTorch" do
    python = Python.start()

    torch = fn mat, from, to, step ->
      code =
        "import torch; it = torch.frombuffer(bytearray(data), dtype=torch.#{from}).float()#{step}; " <>
          "reply = it.to(torch.#{to}).view(torch.uint8).numpy().tobytes()"

      Python.ask(python, code, download!(mat))
    end

    words = for word <- 0..65_535, into: <<>>, do: <<word::16-native>>

    # Older versions of PyTorch give NaN where newer ones saturate.
    for {type, name, step} <- [
          {:f8, "float8_e5m2", ""},
          {:f8_e4m3fn, "float8_e4m3fn", ".clamp(-448, 448)"}
        ] do
      widened = GpuMat.upload!(torch.(every_byte(type), name, "float32", ""), :f32, {256})
      assert to_list!(convert!(every_byte(type), :f32)) === to_list!(widened)

      for {half, half_name} <- [f16: "float16", bf16: "bfloat16"] do
        mat = GpuMat.upload!(words, half, {65_536})
        expected = to_list!(GpuMat.upload!(torch.(mat, half_name, name, step), type, {65_536}))
        assert to_list!(convert!(mat, type)) === expected
        assert to_list!(from_list!(to_list!(mat), type)) === expected
      end
    end
  end

  @tag needs(:nx)
  test "Nx reads the same values, and takes a mask as bytes" do
    backend = [backend: Nx.BinaryBackend]

    for type <- [:f8, :f8_e4m3fn, :c64, :c128] do
      tensor = apply(Nx, :tensor, [[1.5, -24.0], [type: type] ++ backend])
      mat = GpuMat.Nx.from_tensor!(tensor)
      assert to_list!(mat) == to_list!(from_list!([1.5, -24], type))
      assert GpuMat.Nx.to_tensor!(mat, backend) == tensor
    end

    assert to_list!(from_list!(apply(Complex, :new, [1, -2]), :c64)) == {1, -2}
    mask = GpuMat.Nx.to_tensor!(from_list!([true, false], :bool), backend)
    assert {mask.type, apply(Nx, :to_list, [mask])} == {{:u, 8}, [1, 0]}
  end

  test "Evision is given none of them" do
    for {type, _} <- @samples do
      assert_raise ArgumentError, ~r/a type that Evision has/, fn ->
        GpuMat.Evision.to_pointer(GpuMat.new!(type, {2, 2}), :local)
      end
    end
  end

  @tag needs(:nvrtc)
  test "a kernel takes a bool and a complex number" do
    source = "__global__ void put(float2 *out, bool really, float2 z) { if (really) *out = z; }"
    mat = GpuMat.new!(:c64, {})
    kernel = GpuMat.CudaKernel.compile!(source, "put")
    GpuMat.CudaKernel.launch!(kernel, [mat, true, {:c64, {1, -2}}], grid: 1, block: 1)
    GpuMat.CudaKernel.launch!(kernel, [mat, false, {:c64, 0}], grid: 1, block: 1)
    assert to_list!(mat) == {1, -2}
  end
end
