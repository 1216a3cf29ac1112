defmodule GpuMat.ChaosTest do
  use GpuMat.Test.Case

  @tag timeout: 300_000
  @tag :alone
  test "a short chaos run has no wrong byte, no hang, no stall and no leak" do
    {seed, python?} = {ExUnit.configuration()[:seed], GpuMat.Test.Needs.met?(:python)}
    result = GpuMat.Test.Chaos.run(seed: seed, hand_offs: 10_000, kills: 5, python: python?)

    assert result.hand_offs >= 10_000 and result.kills == 5 and result.stalls >= 1
    assert result.frames > 0
    assert result.calls > 0 == python?
  end
end
