defmodule GpuMat.EvisionTest do
  # The test kit stands in for Evision: it pitches its own images, and reads ours as dense.
  use GpuMat.Test.Case, peer: true
  import GpuMat.Evision
  alias Evision.CUDA.GpuMat, as: Image

  @compile {:no_warn_undefined, Image}

  defp local(fields), do: Map.new([__struct__: Evision.IPCHandle.Local] ++ fields)

  defp read_as_evision(handle, device),
    do:
      Foreign.read(
        Foreign.gpu(device),
        handle.handle,
        handle.rows * handle.cols * handle.channels
      )

  @tag needs(:foreign)
  test "a pitched image keeps its rows, as a struct or a list", %{device: device} do
    gpu = Foreign.gpu(device)
    {address, step} = Foreign.allocate(gpu, 2304, 576)
    padded = noise(step * 576)
    Foreign.write(gpu, address, padded)
    rows = for <<row::binary-2304, _::binary-size(step - 2304) <- padded>>, into: "", do: row
    assert step > 2304

    handle =
      local(
        handle: address,
        step: step,
        rows: 576,
        cols: 768,
        channels: 3,
        type: {:u, 8},
        device_id: gpu
      )

    list = :binary.bin_to_list(<<address::64-little>>)

    for mat <- [
          from_pointer!(handle, device: device),
          from_pointer!(list, :u8, {576, 768, 3}, step: step, device: device)
        ] do
      assert {mat.shape, mat.strides, GpuMat.download!(mat)} ==
               {{576, 768, 3}, {step, 3, 1}, rows}

      assert with_pointer!(mat, :local, &read_as_evision(&1, device)) == rows
      GpuMat.release!(mat)
    end

    Foreign.free(gpu, address, step * 576)
  end

  test "a dense mat goes in place, described as Evision takes it", %{device: device} do
    for {shape, {rows, cols, channels}} <- [
          {{5}, {5, 1, 1}},
          {{5, 4}, {5, 4, 1}},
          {{5, 4, 3}, {5, 4, 3}}
        ] do
      mat = GpuMat.new!(:f32, shape)

      assert to_pointer!(mat, copy: :never) ==
               local(
                 handle: address(mat),
                 step: cols * channels * 4,
                 rows: rows,
                 cols: cols,
                 channels: channels,
                 type: :f32,
                 device_id: Foreign.gpu(device)
               )

      assert to_pointer!(mat, format: :list) == GpuMat.to_pointer!(mat)
    end
  end

  @tag needs(:foreign)
  test "a strided mat's dense copy lasts as long as the pin", %{device: device} do
    {mat, bytes} = noise_mat({6, 5, 3}, pitch: :aligned)
    assert reason(to_pointer(mat, copy: :never)) == :not_contiguous
    handle = to_pointer!(mat)
    collect_everything()
    churn({6, 5, 3})
    assert {handle.step, read_as_evision(handle, device)} == {15, bytes}

    GpuMat.unpin(mat)
    eventually(fn -> stat(:live_buffers) == 1 end)
    assert_raise RuntimeError, fn -> with_pointer(mat, :local, fn _ -> raise "oops" end) end
    assert stat(:live_buffers) == 1
    GpuMat.release!(mat)
  end

  @tag needs(:gpu)
  test "a CUDA handle opens on another node, for any mat", %{b: b, device: {:cuda, gpu}} do
    {dense, _} = noise_mat({6, 5, 3})

    others =
      for opts <- [[pitch: :aligned], [memory: :vmm]], do: elem(noise_mat({6, 5, 3}, opts), 0)

    for mat <- [dense, GpuMat.slice(dense, [1..5]) | others] do
      handle = to_pointer!(mat, :cuda_ipc)

      assert %{
               __struct__: Evision.IPCHandle.CUDA,
               handle: <<_::binary-64>>,
               step: 15,
               device_id: ^gpu
             } = handle

      assert run(b, fn -> GpuMat.download!(from_pointer!(handle)) end) == GpuMat.download!(mat)
    end
  end

  test "writes through the handle to a dense copy reach the mat, if it takes writes" do
    mat = GpuMat.new!(:u8, {2, 3}, pitch: 8)
    with_pointer!(mat, :local, &GpuMat.fill!(from_pointer!(&1), 7))
    assert GpuMat.download!(mat) == <<7, 7, 7, 7, 7, 7>>

    handle = GpuMat.share!(mat)
    with_pointer!(mat, :local, &GpuMat.fill!(from_pointer!(&1), 9))
    assert read!(handle) == <<7, 7, 7, 7, 7, 7>>
  end

  test "a failed upload is named" do
    empty = local(handle: 0, step: 0, rows: 4, cols: 4, channels: 3, type: :u8, device_id: nil)

    for handle <- [empty, %{empty | rows: 0, cols: 0}, {:error, "out of memory"}] do
      assert {:error, %{reason: :invalid_pointer, message: message}} = from_pointer(handle)
      assert message =~ "upload failed"
    end
  end

  describe "with Evision," do
    setup %{b: b}, do: run(b, &GpuMat.Test.StandIns.evision/0)

    test ":keep_alive holds the memory through the image's release", %{b: b} do
      run(b, fn ->
        {own, bytes} = noise_mat({4, 5, 3})
        {image, handle} = {Image.on(own), to_pointer!(own)}
        headers = Image.headers()
        mat = from_pointer!(handle, keep_alive: image)
        Image.release(image)
        assert {Image.headers(), GpuMat.download!(mat)} == {headers, bytes}

        other = to_pointer!(GpuMat.new!(:u8, {1}))
        assert reason(from_pointer(other, keep_alive: image)) == :invalid_pointer
      end)
    end

    test "with_image lends a pitched mat in place, for the call", %{b: b} do
      run(b, fn ->
        mat = GpuMat.from_list!([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], :f32)
        pitched = GpuMat.clone!(mat, pitch: 64)
        both = &{Image.cudaPtr(&1), Image.gpuMat(&1, {0, 1, 2, 1}), keep(:image, &1) && :kept}
        {start, row, :kept} = with_image!(pitched, [copy: :never], both)
        GpuMat.fill!(pitched, 0)

        assert start == address(GpuMat.slice(pitched, [0]))
        assert GpuMat.to_list!(Image.mat(row)) == [[[5.0, 6.0], [7.0, 8.0]]]
        assert Image.mat(kept(:image)) == nil

        turned = GpuMat.permute(mat, [1, 0, 2])
        assert reason(with_image(turned, [copy: :never], & &1)) == :not_contiguous
        with_image!(turned, &GpuMat.fill!(GpuMat.slice(Image.mat(&1), [0]), 0))
        assert floats(mat) == [0.0, 0.0, 3.0, 4.0, 0.0, 0.0, 7.0, 8.0]
      end)
    end
  end

  test "an Evision with OpenCV 4 takes 512 channels, and a later one 128" do
    assert to_pointer!(GpuMat.new!(:u8, {1, 1, 128})).channels == 128
    :ok = :application.load({:application, :evision, vsn: ~c"0.2.14"})
    on_exit(fn -> Application.unload(:evision) end)
    assert to_pointer!(GpuMat.new!(:u8, {1, 1, 512})).channels == 512
    assert_raise ArgumentError, ~r/512/, fn -> to_pointer(GpuMat.new!(:u8, {1, 1, 513})) end
  end

  test "what the other side lacks is named" do
    for shape <- [{}, {1, 1, 1, 1}, {0, 2}, {1, 1, 129}] do
      assert_raise ArgumentError, ~r/a shape that Evision has/, fn ->
        to_pointer(GpuMat.new!(:u8, shape))
      end
    end

    assert reason(to_pointer(GpuMat.new!(:u8, {1}, device: :host), :cuda_ipc)) == :not_exportable

    handle = to_pointer!(GpuMat.new!(:u8, {4, 4, 3}))

    assert_raise ArgumentError, ~r/:step.*at least 12/, fn ->
      from_pointer(%{handle | step: 4})
    end

    assert_raise ArgumentError, ~r/a type/, fn -> from_pointer(%{handle | type: {:user, 9}}) end
    assert_raise ArgumentError, ~r/from_pointer\/4/, fn -> from_pointer([0]) end
    assert reason(from_pointer(%{handle | step: 16})) == :out_of_bounds
  end
end
