defmodule GpuMat.Memory.BufferTest do
  use GpuMat.Test.Case

  describe "new" do
    test "gives the documented struct", %{device: device} do
      assert %GpuMat{
               type: {:u, 8},
               shape: {576, 768, 3},
               strides: {2304, 3, 1},
               offset: 0,
               device: ^device,
               access: :write,
               origin: :allocated
             } =
               GpuMat.new!(:u8, {576, 768, 3})
    end

    test "zeroes a recycled block, padding included" do
      dirty = GpuMat.upload!(:binary.copy(<<255>>, 4096), :u8, {4096})
      recycled = address(dirty)
      GpuMat.release(dirty)

      mat = GpuMat.new!(:u8, {8, 100}, pitch: 512)
      assert address(mat) == recycled
      assert GpuMat.download!(%{mat | shape: {8, 512}}) == <<0::4096*8>>
    end

    test "pads any axis" do
      assert GpuMat.new!(:f32, {2, 3, 4, 5}, pitch: {2, :aligned}).strides == {6144, 2048, 512, 4}
      assert GpuMat.new!(:u16, {4, 5}, pitch: 12).strides == {12, 2}
    end

    test "makes empty and rank-0 mats" do
      for shape <- [{0}, {3, 0, 2}], mat = GpuMat.new!(:f32, shape) do
        assert :ok = GpuMat.fill(mat, 1)
        assert :ok = GpuMat.write(mat, [])
        assert mat |> GpuMat.clone!() |> GpuMat.share!() |> read!() == ""
      end

      scalar = GpuMat.new!(:s64, {})
      GpuMat.fill!(scalar, -7)
      assert scalar |> GpuMat.clone!() |> GpuMat.share!() |> read!() == <<-7::64-native>>
    end
  end

  test "every type is filled with its own bytes, dense and strided" do
    for name <- ~w(u8 u16 u32 u64 s8 s16 s32 s64 f16 f32 f64 bf16)a,
        pitch <- [nil, :aligned],
        width <- [5, 16] do
      mat = GpuMat.new!(name, {3, width}, pitch: pitch)
      GpuMat.fill!(mat, 101)

      assert GpuMat.download!(mat) ==
               :binary.copy(GpuMat.Args.Type.encode!(101, mat.type), 3 * width)
    end
  end

  test "elements that are not aligned are filled and copied whole" do
    bytes = GpuMat.new!(:u8, {64})
    odd = %{bytes | type: {:u, 64}, shape: {2, 2}, strides: {19, 8}, offset: 3}
    GpuMat.fill!(odd, 0x0807060504030201)

    assert GpuMat.download!(GpuMat.clone!(odd)) ==
             :binary.copy(<<0x0807060504030201::64-native>>, 4)
  end

  test "transfers of many chunks are whole, dense and strided" do
    for pitch <- [nil, 7_001] do
      {mat, bytes} = noise_mat({3_001, 6_999}, pitch: pitch)
      assert GpuMat.download!(mat) == bytes
      on_host = GpuMat.new!(:u8, mat.shape, device: :host, pitch: 7_005)
      GpuMat.copy!(mat, on_host)
      GpuMat.fill!(mat, 0)
      GpuMat.copy!(on_host, mat)
      assert GpuMat.download!(mat) == bytes
    end
  end

  @tag needs(:gpu)
  test "transfers in which each thread moves many chunks are whole, side by side" do
    round_trip = fn {first, pitch} ->
      bytes = for row <- first..(first + 799), into: "", do: :binary.copy(<<row::32>>, 150_001)
      mat = GpuMat.upload!(bytes, :u8, {800, 600_004}, pitch: pitch)
      tap(GpuMat.download!(mat) == bytes, fn _ -> GpuMat.release!(mat) end)
    end

    results = Task.async_stream([{0, nil}, {1_000, 600_011}], round_trip, timeout: :infinity)
    assert Enum.to_list(results) == [ok: true, ok: true]
  end

  test "long rows are copied whole at every alignment, and their neighbours left alone" do
    {src, bytes} = noise_mat({2, 3, 401})

    for from <- 0..16, to <- [0, 1, 7, 8, 15], width <- [128, 131, 257] do
      dst = GpuMat.new!(:u8, {2, 4, 300})

      GpuMat.copy!(
        GpuMat.slice(src, [0..1, 0..2, from..(from + width - 1)]),
        GpuMat.slice(dst, [0..1, 0..2, to..(to + width - 1)])
      )

      row =
        &<<0::size(to * 8), binary_part(bytes, &1 * 401 + from, width)::binary,
          0::size((300 - to - width) * 8)>>

      assert GpuMat.download!(dst) ==
               Enum.map_join([0..2, 3..5], &(Enum.map_join(&1, row) <> <<0::2400>>))
    end
  end

  # A stride of zero makes a huge mat of a small buffer, and a copy between nodes reads it in ranges.
  test "a range far past the 32-bit line is read from the right place" do
    for width <- [3, 129] do
      {mat, bytes} = noise_mat({5, width}, pitch: width + 2)

      {:ok, huge} =
        GpuMat.Native.Mat.to_native(%{
          mat
          | shape: {2 ** 40, 5, width},
            strides: {0, width + 2, 1}
        })

      first = 2 ** 39 * 5 * width + 7

      assert GpuMat.Native.Call.run(&GpuMat.Native.download(&1, huge, {first, 1_000}, nil)) ==
               {:ok, binary_part(:binary.copy(bytes, 100), 7, 1_000)}
    end
  end

  test "a copy between overlapping views reads before it writes" do
    {mat, bytes} = noise_mat({512, 512})
    GpuMat.copy!(GpuMat.slice(mat, [0..510]), GpuMat.slice(mat, [1..511]))
    assert GpuMat.download!(mat) == binary_part(bytes, 0, 512) <> binary_part(bytes, 0, 511 * 512)

    transposed = GpuMat.permute(mat, [1, 0])
    expected = GpuMat.download!(transposed)
    GpuMat.copy!(transposed, mat)
    assert GpuMat.download!(mat) == expected
  end

  describe "memory" do
    test "is counted, cached on release, reused and trimmed" do
      mat = GpuMat.new!(:u8, {1_000_000})
      assert %{live_bytes: 1_000_000, live_buffers: 1, cached_bytes: 0} = GpuMat.stats()
      first = address(mat)
      GpuMat.release(mat)
      assert %{live_bytes: 0, live_buffers: 0, cached_bytes: 1_048_576} = GpuMat.stats()

      similar = GpuMat.new!(:f32, {250_100}, zero: false)
      assert address(similar) == first
      GpuMat.release(similar)
      assert GpuMat.trim() == :ok
      assert %{cached_bytes: 0, freeing_bytes: 0} = GpuMat.stats()
    end

    test "is released by garbage collection" do
      in_process(fn -> GpuMat.new!(:u8, {4096}) && assert(stat(:live_buffers) <= 1) end)
      eventually(fn -> match?(%{live_buffers: 0, cached_bytes: 4096}, GpuMat.stats()) end)
    end

    test "is released when the last reference is dropped on another scheduler" do
      last = :erlang.system_info(:schedulers_online)
      test = self()

      holder =
        :erlang.spawn_opt(fn -> receive(do: (mat -> send(test, GpuMat.download!(mat)))) end, [
          {:scheduler, last}
        ])

      bytes = noise(4096)

      :erlang.spawn_opt(fn -> send(holder, GpuMat.upload!(bytes, :u8, {4096})) end, [
        {:scheduler, 1}
      ])

      assert_receive ^bytes
      eventually(fn -> match?(%{live_buffers: 0, cached_bytes: 4096}, GpuMat.stats()) end)
    end

    test "stays right for a download that races release and reuse" do
      for _ <- 1..200 do
        {mat, bytes} = noise_mat({256, 1024})
        readers = for _ <- 1..3, do: Task.async(fn -> GpuMat.download(mat) end)
        if :rand.uniform(2) == 1, do: :erlang.yield()
        GpuMat.release!(mat)
        GpuMat.release!(GpuMat.new!(:u8, {256, 1024}))

        for result <- Task.await_many(readers),
            do: assert(result == {:ok, bytes} or reason(result) == :released)
      end
    end
  end

  describe "bad input" do
    test "a released mat refuses everything but release" do
      mat = GpuMat.new!(:u8, {4})
      other = GpuMat.new!(:u8, {4})
      GpuMat.release(mat)

      for call <- [
            &GpuMat.download/1,
            &GpuMat.write(&1, "abcd"),
            &GpuMat.fill(&1, 0),
            &GpuMat.copy(&1, other),
            &GpuMat.copy(other, &1),
            &GpuMat.clone/1,
            &GpuMat.to_pointer(&1, :local),
            &GpuMat.with_pointer(&1, :local, fn _ -> :ok end),
            &GpuMat.share/1,
            &GpuMat.revoke/1,
            &GpuMat.monitor/1
          ] do
        assert reason(call.(mat)) == :released
      end

      assert GpuMat.release(mat) == :ok
    end

    test "wrong byte counts and shapes raise, and change nothing" do
      {mat, bytes} = noise_mat({2, 3})

      assert_raise ArgumentError, ~r/expected 6 bytes.*got 5/, fn ->
        GpuMat.upload("12345", :u8, {2, 3})
      end

      assert_raise ArgumentError, ~r/expected 6 bytes.*got 7/, fn ->
        GpuMat.write(mat, "1234567")
      end

      assert_raise ArgumentError, ~r/iodata/, fn -> GpuMat.write(mat, [1, :two]) end

      assert_raise ArgumentError, ~r/shapes must be equal/, fn ->
        GpuMat.copy(GpuMat.new!(:u8, {3, 2}), mat)
      end

      assert_raise ArgumentError, ~r/shapes must be equal/, fn ->
        GpuMat.copy(GpuMat.new!(:s8, {2, 3}), mat)
      end

      assert GpuMat.download!(mat) == bytes
    end

    test "malformed arguments raise" do
      for {type, shape, opts} <- [
            {:u7, {1}, []},
            {{:f, 4}, {1}, []},
            {:u8, [1], []},
            {:u8, {-1}, []},
            {:u8, {1.0}, []},
            {:u8, Tuple.duplicate(1, 9), []},
            {:u8, {2, 8}, pitch: 7},
            {:f32, {2, 2}, pitch: 9},
            {:u8, {2, 2, 2, 2}, pitch: 64},
            {:u8, {2, 2}, pitch: {2, 64}},
            {:u8, {1}, device: :gpu},
            {:u8, {1}, zero: :no},
            {:u8, {1}, memory: :managed},
            {:u8, {1}, label: noise(2000)},
            {:u8, {1}, colour: :red},
            {:u8, {1}, %{}}
          ] do
        assert_raise ArgumentError, fn -> GpuMat.new(type, shape, opts) end
      end

      assert_raise ArgumentError, fn -> GpuMat.download(:mat) end
    end

    test "sizes that overflow or cannot fit are errors, and the next call works" do
      assert reason(GpuMat.new(:u8, {2 ** 40, 2 ** 40})) == :out_of_bounds
      assert reason(GpuMat.new(:f64, {2 ** 61})) == :out_of_bounds
      assert reason(GpuMat.new(:u8, {2 ** 62})) == :out_of_memory
      assert reason(GpuMat.new(:u8, {2 ** 44})) == :out_of_memory
      assert reason(GpuMat.new(:u8, {1}, device: {:cuda, 2 ** 70})) == :no_cuda
      assert GpuMat.download!(GpuMat.new!(:u8, {1})) == <<0>>
    end

    @tag :alone
    test "a full device is an error, and the next call works", %{device: device} do
      %{total_bytes: total} = Enum.find(GpuMat.devices(), &(&1.device == device))
      assert {:error, error} = GpuMat.new(:u8, {total - 4096}, zero: false)
      assert error.reason == :out_of_memory
      assert error.cuda_code == if(device == :host, do: nil, else: 2)
      assert GpuMat.download!(GpuMat.new!(:u8, {1})) == <<0>>
    end

    test "an edited struct cannot leave the size that was asked for" do
      {mat, bytes} = noise_mat({10, 10})

      for edit <- [
            [shape: {11, 10}],
            [offset: 1],
            [offset: -1],
            [offset: 2 ** 64 - 1],
            [strides: {11, 1}],
            [strides: {-10, 1}],
            [strides: {2 ** 63, 1}],
            [type: {:f, 64}],
            [shape: {2 ** 62, 2 ** 62}, strides: {0, 0}]
          ],
          call <- [
            &GpuMat.download/1,
            &GpuMat.fill(&1, 1),
            &GpuMat.clone/1,
            &GpuMat.share/1,
            &GpuMat.to_pointer/1
          ] do
        assert {edit, reason(call.(struct!(mat, edit)))} == {edit, :out_of_bounds}
      end

      for edit <- [
            [shape: {10}],
            [shape: {:a, :b}],
            [strides: nil],
            [type: :text],
            [offset: 0.5],
            [ref: 1]
          ] do
        assert_raise ArgumentError, fn -> GpuMat.download(struct!(mat, edit)) end
      end

      assert reason(GpuMat.download(%{mat | ref: make_ref()})) == :released
      assert GpuMat.download!(GpuMat.clone!(%{mat | device: {:cuda, 9}})) == bytes
    end

    test "a stride of zero can be read but not written, and cannot ask for endless memory" do
      mat = GpuMat.upload!("ab", :u8, {2})
      assert GpuMat.download!(%{mat | shape: {3, 2}, strides: {0, 1}}) == "ababab"
      endless = %{mat | shape: {2 ** 50, 2}, strides: {0, 1}}
      assert reason(GpuMat.download(endless)) == :out_of_memory
      assert_raise ArgumentError, ~r/overlap/, fn -> GpuMat.fill(endless, 0) end
    end
  end
end
