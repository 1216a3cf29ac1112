defmodule GpuMat.WeightsTest do
  # Real models from Hugging Face, in a pool whose worker is killed.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.{Python, Safetensors, Store}

  @moduletag timeout: 600_000
  @patient [timeout: 300_000]

  defp start_model(kind, repository) do
    folder = pretrained(repository)
    store = start_supervised!(Store)
    weights = Store.fetch_or_put!(store, kind, fn -> Safetensors.load(folder) end)
    init = %{kind: kind, folder: folder, weights: weights}
    pool = start_pool(script: "test/support/pretrained.py", init: init, spares: 1)
    GpuMat.release_all!(weights)
    Store.delete!(store, kind)
    pool
  end

  defp kill_active(pool) do
    %{workers: workers, restarts: restarts} = Python.info(pool)
    signal(Enum.find(workers, &(&1.state in [:idle, :busy])).os_pid, "KILL")
    eventually(fn -> Python.info(pool).restarts == restarts + 1 end)
  end

  @tag needs([:timm, :hub])
  test "ResNet-18 gives timm's own scores, before and after its worker is killed" do
    pool = start_model(:resnet, "timm/resnet18.a1_in1k")
    {pixels, _} = noise_mat({2, 3, 224, 224})
    scores = &floats(Python.call!(pool, :scores, [pixels, &1], @patient))
    expected = scores.(false)

    assert length(Enum.uniq(expected)) > 1_900
    assert scores.(true) == expected
    kill_active(pool)
    assert scores.(true) == expected
  end

  @tag needs([:transformers, :hub])
  test "DistilGPT2 streams transformers' own tokens, before and after its worker is killed" do
    pool = start_model(:gpt, "distilbert/distilgpt2")
    # "The capital of France is"
    tokens =
      &Enum.take(Python.stream(pool, :tokens, [[464, 3139, 286, 4881, 318], &1], @patient), 8)

    expected = tokens.(false)

    assert length(Enum.uniq_by(expected, &elem(&1, 0))) > 4
    assert tokens.(true) == expected
    kill_active(pool)
    assert tokens.(true) == expected
  end
end
