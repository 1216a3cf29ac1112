defmodule GpuMatTest do
  use GpuMat.Test.Case

  doctest GpuMat
  doctest GpuMat.Channel
  doctest GpuMat.Cluster
  doctest GpuMat.CudaStream
  doctest GpuMat.Evision
  doctest GpuMat.Handle
  doctest GpuMat.Image
  doctest GpuMat.JPEG
  doctest GpuMat.PointCloud
  doctest GpuMat.Telemetry

  test "inspect shows the layout, and works on any struct", %{device: device} do
    mat = GpuMat.new!(:u8, {4, 6})
    tail = "device: #{inspect(device)}, access: :write, origin: :allocated>"
    show = &inspect(&1, width: :infinity)
    GpuMat.release(mat)

    assert show.(mat) == "#GpuMat<type: {:u, 8}, shape: {4, 6}, #{tail}"

    assert show.(GpuMat.slice(mat, [1..2, 2..3])) ==
             "#GpuMat<type: {:u, 8}, shape: {2, 2}, strides: {6, 1}, offset: 8, #{tail}"

    assert show.(%{mat | shape: :odd, type: nil}) =~ "#GpuMat<type: nil, shape: :odd"
  end

  test "devices lists the one in use, and the host last", %{device: device} do
    devices = GpuMat.devices()
    assert %{device: :host, uuid: nil} = List.last(devices)

    assert %{name: name, total_bytes: total, free_bytes: free} =
             info = Enum.find(devices, &(&1.device == device))

    assert is_binary(name) and free in 1..total
    assert device == :host or info.uuid =~ ~r/^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/
  end

  test "a twin with ! raises the error" do
    mat = GpuMat.new!(:u8, {1})
    GpuMat.release!(mat)
    assert_raise GpuMat.Error, ~r/released/, fn -> GpuMat.download!(mat) end
  end

  test "a handle does not show its secret" do
    handle = GpuMat.share!(GpuMat.new!(:u8, {1}))
    refute inspect(handle) =~ "token"
    GpuMat.revoke(handle)
  end

  test "an error is printed without its empty fields" do
    error = %GpuMat.Error{reason: :timeout, message: "late", meta: false}
    assert inspect(error) == ~s(%GpuMat.Error{reason: :timeout, message: "late", meta: false})
  end

  test "each function is in one group of the reference" do
    groups = Mix.Project.config()[:docs][:groups_for_docs]
    {:docs_v1, _, _, _, _, _, docs} = Code.fetch_docs(GpuMat)

    for {{kind, name, _}, _, _, %{}, _} <- docs do
      found =
        Enum.count(groups, fn {_, has?} -> has?.(%{module: GpuMat, kind: kind, name: name}) end)

      assert {name, found} == {name, if(kind == :function, do: 1, else: 0)}
    end
  end
end
