defmodule GpuMat.NxTest do
  # Tensors, on real Nx. nx/pointer_test.exs has %Nx.Pointer{}.
  use GpuMat.Test.Case

  import GpuMat.Nx,
    only: [
      from_tensor: 2,
      from_tensor!: 1,
      from_tensor!: 2,
      to_tensor!: 2,
      with_tensor: 3,
      with_tensor!: 3
    ]

  alias GpuMat.Test.Needs

  @compile {:no_warn_undefined, Nx}

  doctest GpuMat.Nx, only: [:moduledoc], tags: needs(:nx)

  setup %{device: device} = context do
    [
      backend:
        if(context[:kind] == :nx_pointers, do: Needs.nx_backend(device), else: Nx.BinaryBackend)
    ]
  end

  defp tensor(bytes, type, shape, backend),
    do: bytes |> Nx.from_binary(type, backend: backend) |> Nx.reshape(shape)

  defp in_place(Nx.BinaryBackend), do: []
  defp in_place(_backend), do: [copy: :never]

  defp address_of(tensor), do: GpuMat.Nx.Backend.address(tensor)

  @tag needs(:no_nx)
  test "without Nx, the error says what to add" do
    mat = GpuMat.new!(:u8, {1})

    for result <- [from_tensor(:any, []), GpuMat.Nx.to_tensor(mat), with_tensor(mat, [], & &1)] do
      assert {:error, %{reason: :no_nx, message: message}} = result
      assert message =~ "add :nx"
    end
  end

  for kind <- [:nx, :nx_pointers] do
    describe "on the back end for #{kind}," do
      @describetag kind: kind

      @tag needs(kind)
      test "every type and rank goes both ways, bit for bit", %{backend: backend} do
        for {_, bits} = type <- types(), shape <- [{}, {1}, {3, 50}, {1, 2, 1, 2, 1, 2, 1, 2}] do
          bytes = noise(Tuple.product(shape) * div(bits, 8), bits)
          mat = from_tensor!(tensor(bytes, type, shape, backend))
          assert {mat.type, mat.shape, GpuMat.download!(mat)} == {type, shape, bytes}

          own = GpuMat.upload!(bytes, type, shape)
          describe = &{Nx.type(&1), Nx.shape(&1), Nx.to_binary(&1)}
          assert describe.(to_tensor!(own, backend: backend)) == {type, shape, bytes}
          assert with_tensor!(own, [backend: backend], describe) == {type, shape, bytes}
        end
      end

      @tag needs(kind)
      test "strided and offset views arrive right", %{backend: backend} do
        {mat, _} = noise_mat({9, 7, 3}, pitch: :aligned)
        odd = %{GpuMat.upload!(noise(20), :f32, {5}) | shape: {4}, offset: 1}

        for view <- [mat, GpuMat.permute(mat, [2, 0, 1]), GpuMat.slice(mat, [3, 1..2]), odd] do
          bytes = GpuMat.download!(view)
          assert Nx.to_binary(to_tensor!(view, backend: backend)) == bytes
          assert with_tensor!(view, [backend: backend], &Nx.to_binary/1) == bytes
        end

        transposed = Nx.transpose(tensor(<<1, 2, 3, 4, 5, 6>>, :u8, {2, 3}, backend))
        assert GpuMat.download!(from_tensor!(transposed)) == <<1, 4, 2, 5, 3, 6>>
        assert from_tensor!(Nx.vectorize(transposed, :batch)).shape == {3, 2}
      end

      @tag needs(kind)
      test "to_tensor owns its data", %{backend: backend} do
        {mat, bytes} = noise_mat({64, 64})
        tensor = to_tensor!(mat, backend: backend, names: [:y, :x])
        GpuMat.release!(mat)
        churn({64, 64})
        GpuMat.trim()
        assert {Nx.names(tensor), Nx.to_binary(tensor)} == {[:y, :x], bytes}
      end

      @tag needs(kind)
      test "a result that is a view of the mat outlives it", %{backend: backend} do
        {mat, bytes} = noise_mat({64, 64})

        {same, [%{flat: flat}], row, twice} =
          with_tensor!(mat, [backend: backend, names: [:y, :x]] ++ in_place(backend), fn tensor ->
            {tensor, [%{flat: Nx.flatten(tensor)}], tensor[1], Nx.transpose(tensor)}
          end)

        GpuMat.fill!(mat, 0)
        GpuMat.release!(mat)
        GpuMat.trim()
        assert Nx.names(same) == [:y, :x]
        for whole <- [same, flat, Nx.transpose(twice)], do: assert(Nx.to_binary(whole) == bytes)
        assert Nx.to_binary(row) == binary_part(bytes, 64, 64)
      end

      @tag needs(kind)
      test "with_tensor unpins when its function raises, and passes its errors on", %{
        backend: backend
      } do
        mat = GpuMat.new!(:u8, {4})

        assert_raise RuntimeError, fn ->
          with_tensor(mat, [backend: backend], fn _ -> raise "oops" end)
        end

        assert [%{pins: [], references: 1}] = GpuMat.buffers()

        error = {:error, %GpuMat.Error{reason: :wrong_device}}

        assert with_tensor(mat, [backend: backend], fn _ -> send(self(), :ran) && error end) ==
                 {:ok, error}

        assert_received :ran
        refute_received :ran
      end

      @tag needs(kind)
      test "from_tensor copies to another device, or into a mat", %{backend: backend} do
        tensor = tensor("abcd", :u8, {2, 2}, backend)
        into = GpuMat.new!(:u8, {2, 2}, pitch: 8)

        for opts <- [
              [device: :host],
              [copy: :always],
              [into: into, stream: GpuMat.CudaStream.new!()]
            ],
            do: assert(GpuMat.download!(from_tensor!(tensor, opts)) == "abcd")

        assert from_tensor!(tensor, device: :host).device == :host
        assert from_tensor!(tensor, copy: :always).origin == :allocated
        assert GpuMat.download!(into) == "abcd"
      end

      @tag needs(kind)
      test "what the other side lacks is named", %{backend: backend} do
        nibbles = Nx.iota({2}, type: :u4, backend: Nx.BinaryBackend)
        assert_raise ArgumentError, ~r/a type.*\{:u, 4\}/, fn -> from_tensor!(nibbles) end
        deep = Nx.iota(Tuple.duplicate(1, 9), backend: backend)
        assert_raise ArgumentError, ~r/at most 8/, fn -> from_tensor!(deep) end
        assert_raise ArgumentError, ~r/Nx.Tensor/, fn -> from_tensor!([1]) end
        empty = GpuMat.new!(:u8, {0, 3})

        assert_raise ArgumentError, ~r/no empty tensors/, fn ->
          to_tensor!(empty, backend: backend)
        end

        released = tap(GpuMat.new!(:u8, {1}), &GpuMat.release!/1)
        assert reason(with_tensor(released, [backend: backend], & &1)) == :released
      end
    end
  end

  @tag needs(:nx)
  test "a back end without pointers gets copies, unless they are forbidden" do
    tensor = tensor("ab", :u8, {2}, Nx.BinaryBackend)
    assert %{origin: :allocated, access: :write} = mat = from_tensor!(tensor)

    for refused <- [
          from_tensor(tensor, copy: :never),
          with_tensor(mat, [backend: Nx.BinaryBackend, copy: :never], & &1)
        ] do
      assert {:error,
              %{reason: :not_exportable, message: "Nx.BinaryBackend has no pointers" <> _}} =
               refused
    end
  end

  describe "in place," do
    @describetag kind: :nx_pointers

    @tag needs(:nx_pointers)
    test "from_tensor borrows, read-only unless asked", %{backend: backend, device: device} do
      tensor = tensor(<<1, 2, 3>>, :u8, {3}, backend)
      mat = from_tensor!(tensor, copy: :never)
      assert {mat.origin, mat.device, address(mat)} == {:borrowed, device, address_of(tensor)}
      assert reason(GpuMat.fill(mat, 9)) == :read_only
      GpuMat.release!(mat)

      if {elem(backend, 0), device} == {EXLA.Backend, :host} do
        assert reason(from_tensor(tensor, access: :write)) == :read_only
      else
        GpuMat.fill!(from_tensor!(tensor, access: :write), 9)
        assert Nx.to_binary(tensor) == <<9, 9, 9>>
      end
    end

    @tag needs(:nx_pointers)
    test "the mat keeps its tensor alive", %{backend: backend} do
      bytes = noise(4_000_000)

      mat =
        in_process(fn -> from_tensor!(tensor(bytes, :u8, {4_000_000}, backend), copy: :never) end)

      collect_everything()
      for _ <- 1..4, do: tensor(noise(4_000_000, 1), :u8, {4_000_000}, backend)
      assert GpuMat.download!(mat) == bytes
      assert read!(GpuMat.share!(mat)) == bytes
    end

    @tag needs(:nx_pointers)
    test "with_tensor shows the mat's own memory, for the call only", %{backend: backend} do
      mat = GpuMat.new!(:f32, {4})

      with_tensor!(mat, [backend: backend, copy: :never], fn tensor ->
        assert address_of(tensor) == address(mat)
        GpuMat.fill!(mat, 2.5)
        GpuMat.release!(mat)
        churn({16})
        assert tensor |> Nx.sum() |> Nx.to_number() == 10.0
        keep(:smuggled, tensor)
      end)

      assert stat(:live_buffers) == 0
      assert catch_error(Nx.to_binary(kept(:smuggled)))
    end

    @tag needs(:nx_pointers)
    test "with_tensor says why it cannot share", %{backend: backend} do
      opts = [backend: backend, copy: :never]

      assert reason(with_tensor(GpuMat.new!(:u8, {2, 2}, pitch: 8), opts, & &1)) ==
               :not_contiguous

      odd = %{GpuMat.new!(:f32, {2}) | shape: {1}, offset: 1}
      assert {:error, %{message: message}} = with_tensor(odd, opts, & &1)
      assert message =~ "aligned"
    end

    @tag needs([:gpu, :nx_pointers])
    test "with_tensor waits for the GPU before it unpins", %{backend: backend} do
      mat = GpuMat.new!(:f32, {4096, 4096})
      GpuMat.fill!(mat, 1)

      sum =
        with_tensor!(mat, [backend: backend, copy: :never], fn ones ->
          slow = Enum.reduce(1..20, ones, fn _, it -> it |> Nx.dot(ones) |> Nx.divide(4096) end)
          GpuMat.release!(mat)
          Nx.add(slow, ones)
        end)

      churn({4096 * 4096 * 4})
      assert {Nx.to_number(Nx.reduce_min(sum)), Nx.to_number(Nx.reduce_max(sum))} == {2.0, 2.0}
    end

    @tag needs([:gpu, :nx_pointers])
    test "a tensor on another device is copied, or refused", %{backend: backend, device: device} do
      cpu = Needs.nx_backend(:host)
      {mat, bytes} = noise_mat({16})
      assert with_tensor!(mat, [backend: cpu], &Nx.to_binary/1) == bytes
      assert reason(with_tensor(mat, [backend: cpu, copy: :never], & &1)) == :wrong_device
      assert from_tensor!(to_tensor!(mat, backend: elem(backend, 0))).device == device

      tensor = tensor(bytes, :u8, {16}, cpu)
      assert reason(from_tensor(tensor, device: device, copy: :never)) == :wrong_device
      assert %{device: ^device} = copy = from_tensor!(tensor, device: device)
      assert GpuMat.download!(copy) == bytes
    end
  end
end
