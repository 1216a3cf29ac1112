defmodule GpuMat.ProtocolTest do
  # What nodes of other versions call by name. The tests in previous/ check that the calls still work.
  use GpuMat.Test.Case

  @called [
    {GpuMat.Transfer, :serve, 3},
    {GpuMat.Transfer, :revoke, 2},
    {GpuMat.Doctor.HandOff, :to_node, 1},
    {GpuMat, :with_open, 3},
    {GpuMat, :download, 1},
    {GpuMat, :open_all, 2},
    {GpuMat.Channel, :address, 2}
  ]

  test "the functions that other nodes call are exported and listed in the manual" do
    page = File.read!("docs/protocol.md")

    for {module, function, arity} <- @called do
      name = Exception.format_mfa(module, function, arity)
      assert function_exported?(Code.ensure_loaded!(module), function, arity), "#{name} is gone"
      assert page =~ "| `#{name}` |"
    end
  end

  test "the module that another node's doctor looks for loads" do
    assert Code.ensure_loaded?(GpuMat.Native)
  end

  test "the structs that cross between nodes keep their fields" do
    for {module, fields} <- [
          {GpuMat.Handle, [:type, :shape, :access, :token]},
          {GpuMat.Error, [:reason, :message, :cuda_code, :handle, :meta]}
        ],
        do: assert(fields -- Map.keys(module.__struct__()) == [])
  end

  test "a channel refuses a call that it does not know, and goes on" do
    channel = start_supervised!({GpuMat.Channel, type: :u8, shape: {1}})
    assert reason(GenServer.call(channel, {:subscriptions, self()})) == :unsupported
    assert GpuMat.Channel.info!(channel).subscribers == 0
  end
end
