defmodule GpuMat.MessageClusterTest do
  # Messages between this node and a Python process.
  use GpuMat.Test.Case
  alias GpuMat.Message
  alias GpuMat.Test.{Manual, Python}

  # Around each size at which MessagePack changes its form.
  @integers for(
              bits <- [0, 5, 7, 8, 15, 16, 31, 32, 63],
              n <- [2 ** bits - 1, 2 ** bits, -(2 ** bits), 1 - 2 ** bits],
              do: n
            ) ++
              [-33, -129, -32_769, -2_147_483_649, 2 ** 64 - 1]
  @sizes [0, 1, 2, 4, 8, 15, 16, 31, 32, 255, 256, 65_535, 65_536]

  defp start_python, do: tap(Python.start(), &Python.ask(&1, "import gpu_mat, msgpack"))

  defp scalar do
    case :rand.uniform(5) do
      1 -> Enum.random([nil, true, false, :ok, :é])
      2 -> Enum.random(@integers)
      3 -> :rand.normal() * :math.pow(10, :rand.uniform(600) - 300)
      4 -> Enum.random(["", "é", "😀"]) <> String.duplicate("a", Enum.random(@sizes))
      5 -> {:bytes, noise(Enum.random(@sizes), :rand.uniform(100))}
    end
  end

  defp term(0),
    do: if(:rand.uniform(6) == 1, do: elem(noise_mat({:rand.uniform(9), 3}), 0), else: scalar())

  defp term(depth) do
    items = for _ <- 1..Enum.random([0, 1, 2, 3, 15, 16])//1, do: term(:rand.uniform(depth) - 1)
    key = fn n -> Enum.random([n, "k#{n}", :"k#{n}", {n, "a"}, n + 0.5, {:bytes, <<255, n>>}]) end

    case :rand.uniform(3) do
      1 -> items
      2 -> List.to_tuple([0 | items])
      3 -> items |> Enum.with_index() |> Map.new(fn {item, n} -> {key.(n), item} end)
    end
  end

  # What a term has in common with what arrives of it.
  defp plain(%GpuMat{} = mat), do: {:mat, mat.type, mat.shape, mat.device, GpuMat.download!(mat)}
  defp plain({:bytes, bytes}), do: bytes
  defp plain(atom) when is_atom(atom) and atom not in [nil, true, false], do: to_string(atom)
  defp plain(list) when is_list(list), do: Enum.map(list, &plain/1)

  defp plain(tuple) when is_tuple(tuple),
    do: tuple |> Tuple.to_list() |> plain() |> List.to_tuple()

  defp plain(map) when is_map(map), do: Map.new(map, fn {key, it} -> {plain(key), plain(it)} end)
  defp plain(other), do: other

  @tag needs(:python)
  test "random terms come back from Python as they went, through loads and through msgpack" do
    :rand.seed(:exsss, 1)
    python = start_python()
    long = [Enum.to_list(1..65_536), Map.new(1..65_536, &{&1, nil}), {}]

    for term <- [long | for(_ <- 1..100, do: term(3))],
        code <- [
          "reply = gpu_mat.dumps(gpu_mat.loads(data))",
          "reply = msgpack.packb(msgpack.unpackb(data, strict_map_key=False))"
        ] do
      back = Message.decode!(Python.ask(python, code, Message.encode!(term)))
      assert plain(back) === plain(term)
      GpuMat.release_all!(back)
    end
  end

  @tag needs(:python)
  test "each value has the type that the tables give" do
    python = start_python()
    term = [nil, true, 1, 1.0, :a, "b", {:bytes, "c"}, {1, []}, %{k: {}}]

    assert Python.ask(python, "reply = repr(gpu_mat.loads(data))", Message.encode!(term)) ==
             "[None, True, 1, 1.0, 'a', 'b', b'c', (1, []), {'k': ()}]"

    for pack <- ["gpu_mat.dumps(value)", "msgpack.packb(value, use_single_float=True)"] do
      reply = Python.ask(python, "value = [np.nan, np.inf, -np.inf, 0.5]; reply = #{pack}")
      assert Message.decode!(reply) == [:nan, :infinity, :neg_infinity, 0.5]
    end
  end

  @tag needs(:python)
  test "errors and buffers/1 name the process whose tensor outlives a with block" do
    python = start_python()
    {:os_pid, os_pid} = Port.info(python, :os_pid)
    mat = GpuMat.new!(:u8, {4}, label: :held, memory: :vmm)
    code = "with gpu_mat.loads(data) as mat: tensor = mat.__dlpack__()"
    assert Python.ask(python, code, Message.encode!(mat)) == ""

    assert {:error, %{reason: :shared, message: message}} = GpuMat.fill(mat, 1)
    assert message =~ "python (OS pid #{os_pid})" and message =~ "`with` block"
    assert [%{holders: [%{node: :python, os_pid: ^os_pid}]}] = GpuMat.buffers(label: :held)

    Python.ask(python, "del tensor")
    eventually(fn -> GpuMat.fill(mat, 1) == :ok end)
  end

  @tag needs(:torch)
  test "the example in docs/libraries.md" do
    {python, [_, code]} = {start_python(), Manual.blocks("docs/libraries.md", "python")}
    request = Message.encode!(%{pixels: GpuMat.upload!(<<5, 9, 7>>, :u8, {3}), top: 2})
    reply = Python.ask(python, "import torch; model = torch.Tensor.float\n" <> code, request)
    assert %{"best" => best, "model" => "v2"} = Message.decode!(reply)
    assert GpuMat.download!(best) == <<1::64-native, 2::64-native>>
  end
end
