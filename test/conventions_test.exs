defmodule GpuMat.ConventionsTest do
  # What every module does alike.
  use GpuMat.Test.Case, peer: true
  alias GpuMat.{CudaStream, Evision, Image, JPEG, PointCloud}

  @identity [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]

  defp picture, do: GpuMat.new!(:u8, {8, 8, 3})

  # Each takes a picture and options.
  defp readers do
    as_frame = fn mat -> with %GpuMat{} <- mat, do: %{mat | shape: {8, 8, 2}} end

    [
      download: &GpuMat.download/2,
      copy_from: &GpuMat.copy(&1, picture(), &2),
      synchronize: &GpuMat.synchronize/2,
      preview: &GpuMat.preview/2,
      to_pointer: &GpuMat.to_pointer(&1, :local, &2),
      with_pointer: &GpuMat.with_pointer(&1, :local, &2, fn _ -> :ok end),
      share: &GpuMat.share(&1, &2 ++ [ttl: 0]),
      send: &GpuMat.Cluster.send(spawn(fn -> :ok end), &1, &2 ++ [ttl: 0]),
      encode: &JPEG.encode/2,
      to_png: &Image.to_png/2,
      crops: &Image.crops(&1, [{0, 0, 4, 4}], [size: {2, 2}] ++ &2),
      from_yuv: &Image.from_yuv(as_frame.(&1), [format: :yuyv] ++ &2),
      nx_pointer: &GpuMat.Nx.to_pointer(&1, :local, &2),
      evision_pointer: &Evision.to_pointer(&1, :local, &2),
      evision_with: &Evision.with_pointer(&1, :local, &2, fn _ -> :ok end)
    ] ++ derivers()
  end

  # Each makes a picture of the same shape.
  defp derivers do
    [
      clone: &GpuMat.clone/2,
      convert: &GpuMat.convert(&1, :u8, &2),
      concatenate: &GpuMat.concatenate([&1], &2),
      resize: &Image.resize(&1, {8, 8}, &2)
    ]
  end

  # Each takes options alone.
  defp makers do
    {jpeg, png} = {JPEG.encode!(picture()), Image.to_png!(picture())}

    [
      new: &GpuMat.new(:u8, {8, 8, 3}, &1),
      upload: &GpuMat.upload(noise(192), :u8, {8, 8, 3}, &1),
      decode: &JPEG.decode(jpeg, &1),
      decode_png: &Image.decode(png, &1)
    ] ++ for({name, derive} <- derivers(), do: {name, &derive.(picture(), &1)})
  end

  defp writers do
    as_points = fn mat ->
      with %GpuMat{} <- mat, do: mat |> GpuMat.reshape({16, 12}) |> GpuMat.bitcast(:f32)
    end

    [
      write: &GpuMat.write(&1, noise(192), &2),
      fill: &GpuMat.fill(&1, 1, &2),
      copy_to: &GpuMat.copy(picture(), &1, &2),
      draw_boxes: &Image.draw_boxes(&1, [{0, 0, 4, 4}], &2),
      transform: &PointCloud.transform(as_points.(&1), @identity, &2),
      preprocess:
        &Image.preprocess(
          picture(),
          [size: {8, 8}, type: :u8, layout: :nhwc, into: GpuMat.reshape(&1, {1, 8, 8, 3})] ++ &2
        )
    ] ++ for({name, make} <- makers(), do: {:"#{name}_into", &make.([into: &1] ++ &2)})
  end

  defp outcomes(calls, mat, opts) do
    calls
    |> Enum.group_by(fn {_, call} -> outcome(fn -> call.(mat.(), opts) end) end, &elem(&1, 0))
    |> then(&if(map_size(&1) == 1, do: hd(Map.keys(&1)), else: &1))
  end

  defp outcome(call) do
    with {:error, %GpuMat.Error{reason: reason, message: <<_, _::binary>>}} <- call.(),
         do: reason,
         else: (_ -> :ok)
  rescue
    ArgumentError -> ArgumentError
  end

  test "every call takes :stream, and raises on an unknown option or what is no mat" do
    calls = readers() ++ writers()
    assert outcomes(calls, &picture/0, stream: CudaStream.new!()) == :ok
    assert outcomes(calls, &picture/0, stream: :none) == ArgumentError
    assert outcomes(calls, &picture/0, colour: :red) == ArgumentError
    assert outcomes(calls, fn -> "pixels" end, []) == ArgumentError
  end

  test "a released mat, and another node's mat or stream, give one reason everywhere", %{b: b} do
    calls = readers() ++ writers()
    {theirs, stream} = run(b, fn -> {picture(), CudaStream.new!()} end)
    assert outcomes(calls, fn -> tap(picture(), &GpuMat.release!/1) end, []) == :released
    assert outcomes(calls, fn -> theirs end, []) == :wrong_node
    assert outcomes(calls, &picture/0, stream: stream) == :wrong_node
    # Waiting concerns the buffer, whatever the view.
    assert outcomes(
             Keyword.delete(calls, :synchronize),
             fn -> %{picture() | offset: 4096} end,
             []
           ) == :out_of_bounds
  end

  test "every write gives :read_only or :shared" do
    mat = picture()
    reader = GpuMat.open!(GpuMat.share!(mat))
    assert outcomes(writers(), fn -> reader end, []) == :read_only
    assert outcomes(writers(), fn -> mat end, []) == :shared
    GpuMat.release!(reader)
  end

  test "every maker takes :pitch, :memory and :label, but not with :into" do
    for {name, make} <- makers() do
      assert {:ok, %{strides: {64, 3, 1}} = mat} = make.(pitch: 64, memory: :vmm, label: name)
      assert [_] = GpuMat.buffers(label: name)
      assert_raise ArgumentError, ~r/:into/, fn -> make.(into: mat, label: name) end
    end
  end

  test "every function that can fail has a twin that raises" do
    for module <- [
          GpuMat,
          GpuMat.Channel,
          GpuMat.Cluster,
          GpuMat.CudaKernel,
          CudaStream,
          Evision,
          GpuMat.Handle,
          Image,
          JPEG,
          GpuMat.Message,
          GpuMat.Safetensors,
          GpuMat.Store,
          GpuMat.Nx,
          PointCloud,
          GpuMat.Python
        ],
        {:ok, specs} = Code.Typespec.fetch_specs(module),
        {{name, arity}, [spec]} <- specs,
        Macro.to_string(Code.Typespec.spec_to_quoted(name, spec)) =~ ~r/result\(|status\(|:error/ do
      assert function_exported?(Code.ensure_loaded!(module), :"#{name}!", arity),
             "#{inspect(module)}.#{name}"
    end
  end
end
