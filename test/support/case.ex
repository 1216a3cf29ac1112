defmodule GpuMat.Test.Case do
  @moduledoc false
  # Every test starts with an empty node and must leave one, so every test is a leak test.
  # `use GpuMat.Test.Case, peer: true` gives the module's tests one peer node, as `b`.

  use ExUnit.CaseTemplate
  alias GpuMat.Test.{Helpers, Peer}

  using opts do
    quote do
      import GpuMat.Test.Helpers
      import GpuMat.Test.Needs, only: [needs: 1]
      import GpuMat.Test.Peer, only: [run: 2, keep: 2, kept: 1]
      alias GpuMat.Test.{Foreign, Peer}
      @after_compile Peer

      if unquote(opts[:peer]) do
        setup_all do: [b: Peer.start()]
        setup %{b: b}, do: on_exit(fn -> Peer.forget(b) end)
      end
    end
  end

  setup do
    # One test's leak is reported once, not by every test after it.
    if Helpers.stat(:live_buffers) == 0, do: on_exit(&assert_empty/0)
    GpuMat.trim()
    [device: GpuMat.Args.Device.option!([])]
  end

  defp assert_empty do
    Helpers.eventually(fn ->
      if Helpers.stat(:live_buffers) > 0, do: Helpers.collect_everything()
      assert %{live_bytes: 0, handles: 0, opening: 0, leases: 0} = GpuMat.stats()
      assert GpuMat.buffers() == []
    end)
  end
end
