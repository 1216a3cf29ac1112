defmodule GpuMat.JPEG.DamageTest do
  use GpuMat.Test.Case
  alias GpuMat.JPEG
  alias GpuMat.Test.Python

  @shape {149, 227, 3}
  @finish <<0xFF, 0xD9>>

  defp backends do
    Enum.filter(
      [:cuda, :hybrid, :hardware, :cpu],
      &is_binary(pixels(JPEG.decode(noisy(0), backend: &1)))
    )
  end

  # Noise within 64 levels, with a quantisation table of its own.
  defp noisy(level) do
    data = for <<byte <- noise(Tuple.product(@shape))>>, into: <<>>, do: <<level + div(byte, 4)>>
    mat = GpuMat.upload!(data, :u8, @shape, device: :host)
    tap(JPEG.encode!(mat, quality: 50 + div(level, 4)), fn _ -> GpuMat.release!(mat) end)
  end

  defp pixels({:ok, mat}), do: tap(GpuMat.download!(mat), fn _ -> GpuMat.release!(mat) end)
  defp pixels({:error, error}), do: error.reason

  defp outcomes(jpegs, opts), do: Enum.map(JPEG.decode_batch(jpegs, opts), &pixels/1)

  defp made(python, code), do: Python.ask(python, "reply = #{code}")
  defp names(python, table), do: String.split(made(python, "','.join(#{table})"), ",")

  @tag needs(:pillow)
  test "a file that lacks a block, a scan, a restart marker or a table is refused by every back end" do
    python = Python.start_with_pictures()
    {good, into} = {noisy(100), GpuMat.new!(:u8, @shape)}
    GpuMat.fill!(into, 7)

    for name <- names(python, "DAMAGED"), backend <- [:auto | backends()] do
      jpeg = made(python, "DAMAGED['#{name}']()")
      [whole] = outcomes([good], backend: backend)
      batch = outcomes([good, jpeg, good], backend: backend)
      assert {name, backend, batch} == {name, backend, [whole, :invalid_image, whole]}
      assert reason(JPEG.decode(jpeg, backend: backend)) == :invalid_image
      assert reason(JPEG.decode(jpeg, backend: backend, into: into)) == :invalid_image
    end

    assert GpuMat.download!(into) == :binary.copy(<<7>>, Tuple.product(@shape))
  end

  @tag needs(:pillow)
  test "a file that is cut anywhere and given an end marker is refused" do
    python = Python.start_with_pictures()

    for options <- ["", "progressive=True", "restart_marker_blocks=1", "optimize=True"],
        backend <- backends() do
      jpeg = made(python, "saved(scene(33, 41), #{options})")
      cut = for size <- 0..(byte_size(jpeg) - 4), do: binary_part(jpeg, 0, size) <> @finish
      assert Enum.uniq(outcomes(cut, backend: backend)) == [:invalid_image]
    end
  end

  @tag needs(:pillow)
  test "complete files of every size, quality and coding are accepted" do
    python = Python.start_with_pictures()
    jpegs = for seed <- 1..300, do: made(python, "arbitrary(#{seed})")
    assert Enum.reject(outcomes(jpegs, []), &is_binary/1) == []
  end

  @tag needs(:pillow)
  test "a complete file in an unusual form is Pillow's picture, in each back end that takes it" do
    {python, backends} = {Python.start_with_pictures(), [:auto | backends()]}

    gaps =
      for name <- String.split(made(python, "';'.join(UNUSUAL)"), ";"),
          jpeg = made(python, "jpeg = UNUSUAL[#{inspect(name)}]()"),
          backend <- backends do
        case JPEG.decode(jpeg, backend: backend) do
          {:ok, mat} -> {name, backend, elem(Python.difference(python, mat, "decoded(jpeg)"), 0)}
          {:error, %{reason: :unavailable}} when backend not in [:auto, :cpu] -> nil
          {:error, error} -> {name, backend, error.message}
        end
      end

    allowed = &if(&1 == :hardware, do: 1, else: 0)
    assert for({_, backend, gap} = found <- gaps, gap > allowed.(backend), do: found) == []
  end

  @tag needs(:pillow)
  test "a file that lacks only its end marker is the same picture in every back end" do
    python = Python.start_with_pictures()

    for kind <- ~w(420 grey restarts progressive cmyk), backend <- backends() do
      jpeg = made(python, "KINDS['#{kind}']()")
      cut = for lacking <- 0..2, do: binary_part(jpeg, 0, byte_size(jpeg) - lacking)
      assert [result] = Enum.uniq(outcomes(cut, backend: backend))
      assert is_binary(result) or (result == :unavailable and backend != :cpu)
    end

    jpeg = noisy(0)

    for trailer <- [<<0, 1, "SEF", 0xFF, 0x3F, 1, 2, 0xFF, 0xD9, 3>>, noisy(190)] do
      file = binary_part(jpeg, 0, byte_size(jpeg) - 2) <> trailer
      assert outcomes([file], []) == outcomes([jpeg], backend: :cpu)
    end
  end

  @tag needs(:pillow)
  test "whatever the damage, the result does not depend on the pictures before it" do
    python = Python.start_with_pictures()
    count = String.to_integer(System.get_env("GPU_MAT_TEST_MUTATIONS", "300"))
    files = for seed <- 1..count, do: {seed, made(python, "mutated(#{seed})")}
    earlier = [noisy(0), noisy(190)]

    for backend <- backends() do
      opts = [backend: backend, max_pixels: 1_000_000]
      # Enough to fill the working memory of every engine.
      copies = if backend == :hardware, do: 28, else: 2

      results =
        for {seed, jpeg} <- files do
          [first, second] =
            for other <- earlier do
              [last | others] =
                Enum.reverse(JPEG.decode_batch(List.duplicate(other, copies) ++ [jpeg], opts))

              for {:ok, mat} <- others, do: GpuMat.release!(mat)
              {pixels(last), pixels(JPEG.decode(jpeg, opts))}
            end

          {seed, first == second and elem(first, 0) == elem(first, 1), is_binary(elem(first, 0))}
        end

      assert {backend, for({seed, false, _} <- results, do: seed)} == {backend, []}
      assert Enum.count(results, &elem(&1, 2)) in div(count, 10)..(count - div(count, 10))
    end
  end

  @tag needs([:gpu, :pillow])
  test "whatever the damage, a GPU gives the host's pixels or its error" do
    python = Python.start_with_pictures()
    count = String.to_integer(System.get_env("GPU_MAT_TEST_MUTATIONS", "300"))
    files = for seed <- 1..(5 * count), do: made(python, "mutated(#{seed})")
    results = &for(it <- JPEG.decode_batch(files, &1), do: with({:ok, _} <- it, do: pixels(it)))

    same =
      Enum.zip_with(
        results.(max_pixels: 1_000_000),
        results.(max_pixels: 1_000_000, device: :host),
        &==/2
      )

    assert for({false, seed} <- Enum.with_index(same, 1), do: seed) == []
  end

  @tag needs(:pillow)
  test "no back end loses its place over an uncommon choice of tables or sampling" do
    {python, other, ids} = {Python.start_with_pictures(), noisy(190), [0x00, 0x01, 0x10, 0x11]}
    factors = [0x11, 0x12, 0x21, 0x22]
    tables = for y <- ids, cb <- ids, cr <- ids, do: {[0x22, 0x11, 0x11], [y, cb, cr]}

    samplings =
      for y <- factors ++ [0x13, 0x14, 0x31, 0x41, 0x42, 0x24],
          cb <- factors,
          cr <- factors,
          do: {[y, cb, cr], [0x00, 0x11, 0x11]}

    {grey, backends} = {:binary.copy(<<128>>, Tuple.product(@shape)), backends()}

    results =
      for {sampling, ids} <- tables ++ samplings,
          jpeg =
            made(python, "level_128([#{Enum.join(sampling, ",")}], [#{Enum.join(ids, ",")}])"),
          backend <- backends do
        for mat <- JPEG.decode_batch!([other, other, other], backend: backend),
            do: GpuMat.release!(mat)

        result = pixels(JPEG.decode(jpeg, backend: backend))
        name = "#{backend} " <> Base.encode16(:binary.list_to_bin(sampling ++ ids))
        {name, if(is_atom(result), do: result, else: result == grey)}
      end

    assert Enum.join(for({name, false} <- results, do: name), ", ") == ""
    assert Enum.count(results, &(elem(&1, 1) == true)) > 64
  end

  test "an encoded file does not depend on the pictures before it" do
    for {height, width} <- [{1, 1}, {9, 17}, {149, 227}],
        {channels, subsample?} <- [{1, false}, {3, false}, {3, true}] do
      mat = GpuMat.upload!(noise(height * width * channels), :u8, {height, width, channels})

      [first, second] =
        for level <- [0, 255] do
          other = GpuMat.new!(:u8, {256, 256, 3})
          GpuMat.fill!(other, level)
          JPEG.encode!(other, quality: 1 + div(level, 3))
          GpuMat.release!(other)
          JPEG.encode!(mat, subsample: subsample?)
        end

      assert first == second
    end
  end
end
