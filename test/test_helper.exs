# One suite, for whichever device is the default. Peer nodes inherit it.
{:ok, probe} = GpuMat.new(:u8, {})
GpuMat.release(probe)
System.put_env("GPU_MAT_DEVICE", with({:cuda, n} <- probe.device, do: "cuda:#{n}") |> to_string())
IO.puts("Testing on #{inspect(probe.device)}")

GpuMat.Runtime.LocalNode.distribute!()
GpuMat.Test.Needs.start(probe.device)
ExUnit.start(capture_log: true, assert_receive_timeout: 10_000, timeout: 60_000)
ExUnit.after_suite(fn _ -> GpuMat.Test.Needs.report() end)
