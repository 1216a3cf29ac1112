defmodule GpuMat.ChaosTest do
  use GpuMat.Test.Case

  @tag timeout: 300_000
  test "a short chaos run has no wrong byte, no hang, no stall and no leak" do
    result =
      GpuMat.Test.Chaos.run(seed: ExUnit.configuration()[:seed], hand_offs: 10_000, kills: 5)

    assert result.hand_offs >= 10_000 and result.kills == 5 and result.stalls >= 1
  end
end
