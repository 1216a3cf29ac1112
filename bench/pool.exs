# What a pool's batches can carry: 512 processes each send one row at a time, and check its answer.
#
#     mix run bench/pool.exs
Code.require_file("support/bench.exs", __DIR__)
Code.require_file("support/load.exs", __DIR__)

defmodule PoolBench do
  alias Bench.Load
  alias GpuMat.{Image, Python}

  @callers 512
  @size 128
  @script Path.expand("pool_model.py", __DIR__)
  @recipe Bench.tuned_recipe()

  @spec run() :: :ok
  def run do
    Bench.header("Batched calls from #{@callers} processes, answers a second")
    {:ok, pool} = Python.start_link(script: @script, batch: [echo: [size: @size]])

    [echo, flawed] =
      for share <- [0, 0.01], do: Load.closed_loop(@callers, fn -> echo(pool, share) end)

    rows = [["A number, echoed", echo], ["The same, when 1 row in 100 is an exception", flawed]]

    if Bench.device() == :host do
      Bench.table([["What", "A second"] | rows])
    else
      with_model(rows)
    end

    Bench.target("with failing rows / without", flawed / echo, :>=, 0.9)
  end

  defp with_model(rows) do
    prepare = fn [pictures] -> [elem(Image.preprocess!(pictures, @recipe), 0)] end
    batch = [predict: [size: @size, prepare: prepare]]
    {:ok, pool} = Python.start_link(script: @script, concurrency: 2, batch: batch)
    alone = Python.call!(pool, :load, [@size], timeout: :infinity)
    pictures = List.to_tuple(for seed <- 1..16, do: picture(pool, seed))
    job = fn -> score(pool, elem(pictures, :rand.uniform(tuple_size(pictures)) - 1)) end
    Load.closed_loop(@callers, job)
    capacity = Load.closed_loop(@callers, job)
    flood = Load.open_loop(10 * capacity, job)

    Bench.table(
      [["What", "A second"] | rows] ++
        [
          ["ResNet-18 alone, in one process", alone],
          ["A decoded 500 x 375 picture to its scores", capacity],
          ["The same, under overload: offered", flood.offered],
          ["The same, under overload: answered", flood.answered]
        ]
    )

    Bench.target("pictures to scores / the model alone", capacity / alone, :>=, 0.8)
    Bench.target("overload: answered / full load", flood.answered / capacity, :>=, 0.9)
    Bench.target("overload: peak memory, 3rd second / 1st", flood.last / flood.first, :<=, 1.2)
  end

  defp echo(pool, share_that_fails) do
    number = :rand.uniform(1_000_000)

    if number <= share_that_fails * 1_000_000 do
      {:error, %{exception: "ValueError"}} = Python.call(pool, :echo, [[-number]])
      :failed_as_meant
    else
      {:ok, [^number]} = Python.call(pool, :echo, [[number]])
    end
  end

  # A picture of one grey with some noise, and the size of its first scores when it is alone in its batch.
  defp picture(pool, seed) do
    bytes =
      for <<noise <- :rand.bytes(500 * 375 * 3)>>, into: "", do: <<15 * seed + rem(noise, 8)>>

    picture = GpuMat.upload!(bytes, :u8, {375, 500, 3})
    {picture, norm(GpuMat.download!(Python.call!(pool, :predict, [[picture]])))}
  end

  defp score(pool, {picture, expected}) do
    with {:ok, scores} <- Python.call(pool, :predict, [[picture]], timeout: 60_000) do
      # Batches of other sizes use other kernels, which round differently.
      true = abs(norm(GpuMat.download!(scores)) - expected) < 0.01 * expected
      {:ok, GpuMat.release!(scores)}
    end
  end

  defp norm(<<first::binary-size(32), _::binary>>),
    do: Enum.sum(for <<score::float-16-native <- first>>, do: abs(score))
end

PoolBench.run()
