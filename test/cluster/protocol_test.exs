defmodule GpuMat.ProtocolTest do
  # What released nodes call by name. The tests in released/ check that the calls still work.
  use ExUnit.Case, async: true

  @called [
    {GpuMat.Transfer, :serve, 3},
    {GpuMat.Transfer, :revoke, 2},
    {GpuMat.Doctor.HandOff, :to_node, 1},
    {GpuMat, :with_open, 3},
    {GpuMat, :download, 1}
  ]

  test "the functions that released nodes call are exported and listed in the manual" do
    page = File.read!("docs/protocol.md")

    for {module, function, arity} <- @called do
      name = Exception.format_mfa(module, function, arity)
      assert function_exported?(Code.ensure_loaded!(module), function, arity), "#{name} is gone"
      assert page =~ "| `#{name}` |"
    end
  end

  test "the module that a released doctor looks for loads" do
    assert Code.ensure_loaded?(GpuMat.Native)
  end

  test "the structs that cross between nodes have the released fields" do
    for {module, fields} <- [
          {GpuMat.Handle, [:type, :shape, :access, :token]},
          {GpuMat.Error, [:reason, :message, :cuda_code, :handle, :meta]}
        ],
        do: assert(fields -- Map.keys(module.__struct__()) == [])
  end
end
