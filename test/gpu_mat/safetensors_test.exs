defmodule GpuMat.SafetensorsTest do
  use GpuMat.Test.Case, peer: true
  alias GpuMat.Safetensors
  alias GpuMat.Test.{Python, StandIns}

  @compile {:no_warn_undefined, :telemetry}
  @moduletag :tmp_dir
  @mib 1024 * 1024

  doctest Safetensors

  setup %{tmp_dir: dir} do
    on_exit(fn -> File.rm_rf!(dir) end)
    [path: Path.join(dir, "model.safetensors")]
  end

  test "a save has each mat as it was at one moment", %{path: path} do
    mat = GpuMat.new!(:u8, {48 * @mib})
    ends = GpuMat.slice(mat, [0..-1//(48 * @mib - 1)])
    save = Task.async(fn -> Safetensors.save(%{"a" => mat}, path) end)

    writes =
      Stream.cycle(1..255)
      |> Stream.take_while(fn _ -> Process.alive?(save.pid) end)
      |> Enum.map(&with({:error, error} <- GpuMat.fill(ends, &1), do: error.reason))

    assert {Task.await(save, 30_000), :shared in writes} == {:ok, true}
    saved = Safetensors.load!(path)["a"]
    assert [same, same] = GpuMat.to_list!(GpuMat.slice(saved, [0..-1//(48 * @mib - 1)]))
    assert GpuMat.fill(mat, 0) == :ok
  end

  # Written by hand, so that `load` is not checked against `save` alone.
  defp file(json, data), do: <<byte_size(json)::64-little, json::binary, data::binary>>

  defp header(tensors) do
    entry = fn {name, type, shape, first, last} ->
      ~s("#{name}":{"dtype":"#{type}","shape":[#{Enum.join(shape, ",")}],"data_offsets":[#{first},#{last}]})
    end

    "{#{Enum.map_join(tensors, ",", entry)}}"
  end

  defp bytes_file(contents) do
    {tensors, _} =
      Enum.map_reduce(contents, 0, fn {name, it}, at ->
        {{name, "U8", [byte_size(it)], at, at + byte_size(it)}, at + byte_size(it)}
      end)

    file(header(tensors), Enum.map_join(contents, &elem(&1, 1)))
  end

  # A tensor of zeroes for each size, which takes no room on the disk.
  defp write_sparse(path, sizes) do
    {tensors, total} =
      Enum.map_reduce(sizes, 0, fn {name, size}, at ->
        {{name, "U8", [size], at, at + size}, at + size}
      end)

    File.write!(path, file(header(tensors), ""))
    resize(path, File.stat!(path).size + total)
  end

  defp resize(path, size),
    do: File.open!(path, [:read, :write], &(:file.position(&1, size) && :file.truncate(&1)))

  defp contents(tensors),
    do: Map.new(tensors, fn {name, it} -> {name, {it.type, it.shape, GpuMat.download!(it)}} end)

  defp bytes!(path, opts \\ []) do
    tensors = Safetensors.load!(path, opts)
    bytes = Map.new(tensors, fn {name, it} -> {name, GpuMat.download!(it)} end)
    GpuMat.release_all!(tensors)
    bytes
  end

  defp open_files(dir) do
    for link <- Path.wildcard("/proc/self/fd/*"),
        {:ok, target} <- [File.read_link(link)],
        String.starts_with?(target, dir),
        do: target
  end

  defp refused(path, opts \\ []) do
    assert {:error, %GpuMat.Error{reason: reason, message: message}} =
             Safetensors.load(path, opts)

    assert {stat(:live_bytes), open_files(Path.dirname(path))} == {0, []}
    "#{reason}: #{message}"
  end

  defp every_type do
    types = types() ++ [bool: 8, f: 8, f8_e4m3fn: 8, c: 64]

    for {{kind, bits} = type, seed} <- Enum.with_index(types),
        shape <- [{}, {0, 3}, {3, 5}],
        into: %{} do
      data = noise(Tuple.product(shape) * div(bits, 8), seed)
      data = if kind == :bool, do: for(<<it <- data>>, into: "", do: <<rem(it, 2)>>), else: data
      {"#{kind}#{bits} é\"#{inspect(shape)}", GpuMat.upload!(data, type, shape)}
    end
  end

  test "unaligned tensors of uneven sizes arrive aligned, read-only and in one buffer", context do
    sizes = [3, 0, 2 * @mib - 259, 1, 256, 5 * @mib + 7, 0, 255, 2 * @mib, 9]
    written = for {size, n} <- Enum.with_index(sizes), do: {"t#{n}", noise(size, n)}
    File.write!(context.path, bytes_file(written))
    tensors = Safetensors.load!(context.path, label: :model)

    assert [_] = GpuMat.buffers(label: :model)
    assert open_files(context.tmp_dir) == []

    for {name, bytes} <- written, mat = tensors[name] do
      assert GpuMat.download!(mat) == bytes
      assert mat.device == context.device
      assert bytes == "" or rem(address(mat), 256) == 0
      assert reason(GpuMat.fill(mat, 0)) == :read_only
      assert reason(GpuMat.share(mat, access: :write)) == :read_only
      GpuMat.release!(mat)
    end

    assert stat(:live_bytes) == 0
  end

  test "the gaps between tensors do not show what the memory held before", %{path: path} do
    File.write!(path, bytes_file(a: "a", b: "b"))
    dirty = GpuMat.upload!(:binary.copy(<<0xEE>>, 257), :u8, {257}, memory: :vmm)
    start = address(dirty)
    GpuMat.release!(dirty)
    tensors = Safetensors.load!(path)
    assert address(tensors["a"]) == start
    GpuMat.release_all!(tensors)
    :ok = GpuMat.drain()
    whole = GpuMat.new!(:u8, {257}, memory: :vmm, zero: false)
    assert {address(whole), GpuMat.download!(whole)} == {start, <<?a, 0::255*8, ?b>>}
  end

  test "every type, scalars, empty tensors, views and metadata come back", %{path: path} do
    {wide, _} = noise_mat({40, 30}, pitch: 64)
    {long, _} = noise_mat({17 * @mib}, device: :host)

    tensors =
      Map.merge(every_type(), %{"view" => GpuMat.slice(wide, [1..38//2, 3..9]), "long" => long})

    Safetensors.save!(tensors, path, metadata: %{"format" => "pt", "é" => "\"\n"})

    assert contents(Safetensors.load!(path)) == contents(tensors)

    assert %{metadata: %{"format" => "pt", "é" => "\"\n"}, tensors: listed} =
             Safetensors.info!(path)

    assert listed == Map.new(tensors, fn {name, it} -> {name, Map.take(it, [:type, :shape])} end)

    for few <- [%{}, %{"none" => GpuMat.new!(:f32, {0})}] do
      Safetensors.save!(few, path)
      assert contents(Safetensors.load!(path)) == contents(few)
    end
  end

  @tag needs(:safetensors)
  test "Python's library reads what is saved, and what it saves is loaded", %{path: path} do
    tensors = every_type()
    Safetensors.save!(tensors, path, metadata: %{"format" => "pt"})

    code = """
    import gpu_mat, safetensors.torch, torch
    path, mats = gpu_mat.loads(data)
    tensors = safetensors.torch.load_file(path)
    assert tensors.keys() == mats.keys()
    for name, it in tensors.items():
        assert (str(it.dtype), it.shape) == ("torch." + mats[name].dtype, mats[name].shape), name
        assert bytes(it.reshape(-1).view(torch.uint8).tolist()) == mats[name].tobytes(), name
    reply = safetensors.safe_open(path, "pt").metadata()["format"].encode()
    safetensors.torch.save_file(tensors, path + "2")
    """

    assert Python.ask(Python.start(), code, GpuMat.Message.encode!([path, tensors])) == "pt"
    assert contents(Safetensors.load!(path <> "2")) == contents(tensors)
  end

  test "thousands of tensors", %{path: path} do
    written = for n <- 1..5_000, do: {"t#{n}", <<n::16>>}
    File.write!(path, bytes_file(written))
    Safetensors.save!(Safetensors.load!(path, only: Enum.map(written, &elem(&1, 0))), path)
    assert bytes!(path) == Map.new(written)
  end

  test ":only loads those tensors, and can leave out a type that GpuMat lacks", %{path: path} do
    File.write!(path, file(header([{"a", "F4", [4], 0, 2}, {"b", "U8", [1], 2, 3}]), "aab"))
    assert refused(path) =~ ~r/^invalid_file: .*"a", of the type F4/
    assert %{"a" => %{type: "F4", shape: {4}}} = Safetensors.info!(path).tensors
    assert bytes!(path, only: ["b", "b"]) == %{"b" => "b"}
    assert bytes!(path, only: []) == %{}
    assert refused(path, only: ["b", "c"]) =~ ~r/^not_found: .* has no tensor "c"/
  end

  describe "a sharded model in the Hugging Face cache" do
    setup %{tmp_dir: dir} do
      folder = Path.join(dir, "snapshots/0abc")
      for it <- [folder, "#{dir}/blobs", "#{dir}/refs"], do: File.mkdir_p!(it)
      File.write!("#{dir}/refs/main", "0abc")
      shards = for n <- 1..2, do: "model-0000#{n}-of-00002.safetensors"
      [one, two] = shards

      index =
        ~s({"metadata":{"total_size":6},"weight_map":{"a":"#{one}","b":"#{two}","c":"#{one}"}})

      for {name, content} <- [
            {one, bytes_file(a: "a", c: "ccc")},
            {two, bytes_file(b: "bb")},
            {"model.safetensors.index.json", index}
          ] do
        File.write!("#{dir}/blobs/#{:erlang.phash2(name)}", content)
        File.ln_s!("../../blobs/#{:erlang.phash2(name)}", Path.join(folder, name))
      end

      [
        folder: folder,
        index: "#{folder}/model.safetensors.index.json",
        second: Path.join(folder, two)
      ]
    end

    test "loads by its folder, its snapshot or its index", context do
      for path <- [context.tmp_dir, context.folder, to_charlist(context.index)],
          do: assert(bytes!(path) == %{"a" => "a", "b" => "bb", "c" => "ccc"})
    end

    test "names a shard that is missing, unless it is not needed", context do
      File.rm!(Path.expand(File.read_link!(context.second), context.folder))

      assert refused(context.folder) =~
               ~r/^not_found: the shard "model-00002-of-00002.safetensors" is missing/

      assert bytes!(context.folder, only: ["c"]) == %{"c" => "ccc"}
      File.rm!(context.index)
      assert refused(context.folder) =~ ~r/^not_found: .* but not their index/
    end

    test "finds a variant's index", %{folder: folder, index: index} do
      expected = Map.keys(Safetensors.load!(folder))
      File.rename!(index, Path.join(folder, "model.safetensors.index.fp16.json"))
      assert Map.keys(Safetensors.load!(folder)) == expected
    end

    test "refuses an index that is wrong", context do
      for {index, cause} <- [
            {~s({"weight_map":{"a":"#{Path.basename(context.second)}"}}), ~s(lacks "a")},
            {~s({"weight_map":{"b":"#{context.second}"}}), "outside its folder"},
            {~s({"weight_map":{"b":"../0abc/#{Path.basename(context.second)}"}}),
             "outside its folder"},
            {~s({"weight_map":{"a":), "not an index"},
            {"{}", "not an index"}
          ] do
        File.write!(context.index, index)
        assert refused(context.folder) =~ ~r/^invalid_file: .*#{cause}/
      end
    end
  end

  test "a folder must have one checkpoint", %{tmp_dir: dir, path: path} do
    assert refused(path) =~ ~r/^not_found: .*model.safetensors: No such file/
    assert refused(dir) =~ ~r/^not_found: .* has no .safetensors file$/
    File.touch!("#{dir}/pytorch_model.bin")
    assert refused(dir) =~ "pickles"
    File.write!("#{dir}/x.safetensors", bytes_file(x: "x"))
    assert bytes!(dir) == %{"x" => "x"}
    File.write!("#{dir}/y.safetensors", bytes_file(y: "y"))
    assert refused(dir) =~ "name one of them: x.safetensors, y.safetensors"
    File.write!(path, bytes_file(m: "m"))
    assert bytes!(dir) == %{"m" => "m"}
  end

  test "a bad file gets an error that names the cause", %{path: path} do
    good = bytes_file(a: "abcd")
    one = &file(header([{"a", &1, &2, 0, 4}]), "abcd")

    for {content, cause} <-
          [
            {good <> "e", "too long: its header describes 4 bytes of data, and it has 5"},
            {<<2 ** 40::64-little, "{}">>, "claims a header of 1099511627776 bytes"},
            {file(header([{"a", "U8", [2 ** 40], 0, 2 ** 40}]), "abcd"), "is truncated"},
            {one.("F32", [2]), "invalid shape"},
            {one.("U8", [2 ** 62, 4, 4]), "overflow"},
            {one.("U8", [-4]), "invalid header"},
            {one.("U8", [4 | List.duplicate(1, 99)]), "whose shape no mat can have"},
            {file(header([{"a", "F32", [0, 2 ** 63, 2 ** 63], 0, 0}]), ""),
             "whose shape no mat can have"},
            {one.("F128", [4]), "unknown element type `F128`"},
            {file(header([{"a", "U8", [3], 0, 3}, {"b", "U8", [2], 2, 4}]), "abcd"),
             "offset for tensor `b`"},
            {file(header([{"a", "U8", [1], 0, 1}, {"b", "U8", [1], 3, 4}]), "abcd"),
             "offset for tensor `b`"},
            {file(~s({"a":), ""), "invalid header"},
            {file(~s({"\xFF":1}), ""), "invalid header"},
            {file(~s({"a":#{String.duplicate("[", 100_000)}), ""), "invalid header"},
            {file(~s({"__metadata__":{"a":1}}), ""), "invalid header"},
            {"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 4\n",
             "Git LFS pointer"},
            {<<0x80, 2, "}q", 0, "X", 1, 0, 0, 0, "aq", 1, "K", 1, "s.">>, "pickle"},
            {elem(elem(:zip.create(~c"a", [{~c"data.pkl", "x"}], [:memory]), 1), 1), "pickle"},
            {<<"GGUF", 3::32-little, 0::128>>, "GGUF"},
            {"<!doctype html><title>Not found</title>", "not a safetensors file"}
          ] ++
            for(
              size <- 0..(byte_size(good) - 1),
              do: {binary_part(good, 0, size), "is truncated"}
            ) do
      File.write!(path, content)
      assert "invalid_file: " <> message = refused(path)
      assert message =~ path and message =~ cause, "expected #{cause}, got: #{message}"
    end

    File.rm!(path)
    {_, 0} = System.cmd("mkfifo", [path])
    assert refused(path) =~ "not a regular file"
  end

  test "a header whose length starts like a pickle is still a header", %{path: path} do
    File.write!(path, file(String.pad_trailing(header([{"a", "U8", [1], 0, 1}]), 0x0280), "a"))
    assert bytes!(path) == %{"a" => "a"}
  end

  test "too little memory is found before anything is read, and what was allocated is freed", %{
    path: path
  } do
    write_sparse(path, a: @mib, b: 1024 * @mib)
    configure(:memory_limit, 64 * @mib)
    assert refused(path) =~ ~r/^out_of_memory: cannot load #{1025 * @mib} bytes from/
  end

  @tag needs(:memory)
  test "a large model takes a few buffers, and little other memory", %{b: b, path: path} do
    write_sparse(path, a: 600 * @mib, b: 400 * @mib + 1, c: 200 * @mib)
    File.open!(path, [:read, :write], &:file.pwrite(&1, File.stat!(path).size - 3, "end"))

    assert {2, "end", extra} =
             run(b, fn ->
               kib =
                 &String.to_integer(
                   List.last(Regex.run(~r/#{&1}:\s*(\d+)/, File.read!("/proc/self/status")))
                 )

               GpuMat.release!(GpuMat.new!(:u8, {1}))
               before = kib.("VmRSS")
               tensors = Safetensors.load!(path)
               weights = if tensors["a"].device == :host, do: 1200 * @mib, else: 0
               extra = (kib.("VmRSS") - before) * 1024 - weights

               result =
                 {length(GpuMat.buffers()),
                  GpuMat.download!(GpuMat.slice(tensors["c"], [-3..-1])), extra}

               GpuMat.release_all!(tensors) && GpuMat.trim() && result
             end)

    assert extra < 256 * @mib
  end

  def on_progress(_event, measurements, metadata, _config),
    do: if(fun = Process.get(:on_progress), do: fun.(measurements, metadata))

  # Runs on the peer. `on_progress` is called between the steps of the load.
  defp load_watched(path, on_progress) do
    unless :persistent_term.get(__MODULE__, nil) do
      StandIns.telemetry()
      :telemetry.attach_many(__MODULE__, [[:gpu_mat, :load]], &__MODULE__.on_progress/4, nil)
      :persistent_term.put(__MODULE__, true)
    end

    Process.put(:on_progress, on_progress)
    with {:ok, tensors} <- Safetensors.load(path), do: GpuMat.release_all(tensors)
  after
    Process.delete(:on_progress)
  end

  test "progress runs from nothing to the total", %{b: b, path: path, device: device} do
    write_sparse(path, a: 70 * @mib)
    test = self()
    assert run(b, fn -> load_watched(path, &send(test, {&1, &2})) end) == :ok

    for bytes <- [0, 64 * @mib, 70 * @mib] do
      assert_receive {%{bytes: seen, total: total, duration: _}, %{path: ^path, device: ^device}},
                     10_000

      assert {seen, total} == {bytes, 70 * @mib}
    end
  end

  test "a file that shrinks or is written meanwhile is refused, but one that is replaced is not",
       %{b: b, path: path} do
    during = fn change ->
      write_sparse(path, a: 70 * @mib)
      File.touch!(path, 1_000_000_000)
      half_way = fn %{bytes: bytes}, _ -> bytes == 64 * @mib && change.() end

      assert {result, 0, []} =
               run(b, fn ->
                 {load_watched(path, half_way), stat(:live_bytes), open_files(path)}
               end)

      with {:error, %{reason: :invalid_file, message: message}} <- result, do: message
    end

    assert during.(fn -> resize(path, 67 * @mib) end) =~ "shrank while it was being read"

    assert during.(fn -> File.open!(path, [:read, :write], &:file.pwrite(&1, 999, "x")) end) =~
             "changed while"

    assert during.(fn -> Safetensors.save!(%{}, path) end) == :ok
  end

  test "a caller that is killed half way leaves nothing", %{b: b, path: path} do
    write_sparse(path, a: 70 * @mib)

    run(b, fn ->
      kill = fn %{bytes: bytes}, _ -> bytes > 0 && Process.exit(self(), :kill) end
      {_, ref} = spawn_monitor(fn -> load_watched(path, kill) end)
      assert_receive {:DOWN, ^ref, _, _, :killed}, 60_000
      eventually(fn -> stat(:live_bytes) == 0 and open_files(path) == [] end)
    end)
  end

  test "tensors outlive the node that loaded them, where they are open", %{path: path} do
    File.write!(path, bytes_file(a: "aa", b: noise(@mib)))
    loader = Peer.start()
    tensors = GpuMat.open_all!(run(loader, fn -> GpuMat.share_all!(Safetensors.load!(path)) end))
    Peer.kill(loader)
    churn({2 * @mib})
    assert {tensors["a"].origin, GpuMat.download!(tensors["b"])} == {:shared, noise(@mib)}
    GpuMat.release_all!(tensors)
  end

  test "a save that fails or is abandoned leaves the old file, and no other", %{
    tmp_dir: dir,
    path: path
  } do
    File.write!(path, bytes_file(old: "old"))
    File.chmod!(path, 0o640)
    released = tap(GpuMat.new!(:u8, {0}), &GpuMat.release!/1)
    assert reason(Safetensors.save(%{"a" => released}, path)) == :released
    assert reason(Safetensors.save(%{}, "#{dir}/no/such")) == :not_found
    assert reason(Safetensors.save(%{}, tap("#{dir}/folder", &File.mkdir!/1))) == :system
    File.rmdir!("#{dir}/folder")

    mat = GpuMat.new!(:u8, {@mib})
    saver = spawn(fn -> Safetensors.save(Map.new(1..4_000, &{"#{&1}", mat}), path) end)
    eventually(fn -> length(File.ls!(dir)) == 2 end)
    assert bytes!(path) == %{"old" => "old"}
    Process.exit(saver, :kill)
    eventually(fn -> File.ls!(dir) == ["model.safetensors"] end)
    assert bytes!(path) == %{"old" => "old"}

    Safetensors.save!(%{"new" => mat}, path)
    assert Bitwise.band(File.stat!(path).mode, 0o777) == 0o640
  end

  test "malformed arguments raise", %{tmp_dir: dir, path: path} do
    mat = GpuMat.new!(:u8, {1})

    for call <- [
          fn -> Safetensors.load(:path) end,
          fn -> Safetensors.load("a\0b") end,
          fn -> Safetensors.load(path, only: "a") end,
          fn -> Safetensors.load(path, only: [:a]) end,
          fn -> Safetensors.load(path, memory: :other) end,
          fn -> Safetensors.load(path, colour: :red) end,
          fn -> Safetensors.save(mat, path) end,
          fn -> Safetensors.save(%{a: mat}, path) end,
          fn -> Safetensors.save(%{"a" => "text"}, path) end,
          fn -> Safetensors.save(%{<<255>> => mat}, path) end,
          fn -> Safetensors.save(%{"__metadata__" => mat}, path) end,
          fn -> Safetensors.save(%{"a" => GpuMat.new!({:c, 128}, {1})}, path) end,
          fn -> Safetensors.save(%{}, path, metadata: %{"a" => 1}) end
        ],
        do: assert_raise(ArgumentError, call)

    assert File.ls!(dir) == []
  end
end
