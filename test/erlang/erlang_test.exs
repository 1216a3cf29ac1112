defmodule GpuMat.ErlangTest do
  # Runs the EUnit modules of this folder, and the code of docs/erlang.md.
  use GpuMat.Test.Case, peer: true
  import ExUnit.CaptureIO
  alias GpuMat.Test.Manual

  @compile {:no_warn_undefined, :eunit}
  @moduletag needs(:eunit)
  @moduletag timeout: 180_000
  @page "docs/erlang.md"

  setup_all %{b: b} do
    for file <- Path.wildcard("test/erlang/*_tests.erl") do
      {:ok, module, beam} = :compile.file(~c"#{file}", [:binary, :report, :warnings_as_errors])

      for node <- [node(), b.node],
          do: {:module, _} = :erpc.call(node, :code, :load_binary, [module, ~c"#{file}", beam])
    end

    Application.put_env(:gpu_mat_tests, :peer, b.node)
  end

  # EUnit gives a test 5 s, which a first use of CUDA can exceed. OTP 25 has no option for that.
  defp eunit(module) do
    tests =
      for {name, 0} <- module.module_info(:exports), "#{name}" =~ ~r/_test_?$/ do
        if String.ends_with?("#{name}", "_"),
          do: {:generator, module, name},
          else: {:timeout, 60, {:test, module, name}}
      end

    {result, output} = with_io(fn -> :eunit.test(tests, [:verbose]) end)
    assert result == :ok and output =~ ~r/All \d+ tests passed/, output
  end

  test "gpu_mat", do: eunit(:gpu_mat_tests)

  @tag needs(:python)
  test "gpu_mat_python", do: eunit(:gpu_mat_python_tests)

  # Takes one expression at a time, as the shell does.
  defp shell(code) do
    {:ok, tokens, _} = :erl_scan.string(to_charlist(code))

    Enum.reduce(tokens, {[], :erl_eval.new_bindings()}, fn
      {:dot, _} = dot, {before, bindings} ->
        {:ok, expressions} = :erl_parse.parse_exprs(Enum.reverse([dot | before]))
        {[], elem(:erl_eval.exprs(expressions, bindings), 2)}

      token, {before, bindings} ->
        {[token | before], bindings}
    end)
  end

  test "the page hands a mat from erl to iex", %{b: b} do
    [_config, sender, _python] = Manual.blocks(@page, "erlang")
    viewer = :erpc.send_request(b.node, Manual, :evaluate, [Manual.blocks(@page)])
    eventually(fn -> :erpc.call(b.node, Process, :whereis, [:viewer]) end)
    assert {[], _} = shell(String.replace(sender, "b@127.0.0.1", "#{b.node}"))
    assert {[:ok], _} = :erpc.receive_response(viewer)
  end

  @tag needs(:python)
  test "the page calls Python" do
    [_config, _sender, python] = Manual.blocks(@page, "erlang")
    assert capture_io(fn -> {[], _} = shell(python) end) =~ ~r/TypeError.*\(python\)/s
  end

  @tag needs(:python)
  test "a pool starts the application, as a shell's user expects" do
    result =
      run(Peer.start(), fn ->
        Logger.configure(level: :none)
        :ok = Application.stop(:gpu_mat)
        {:ok, pool} = :gpu_mat_python.start_link(module: ~c"math")
        :gpu_mat_python.call(pool, :sqrt, [4])
      end)

    assert result == {:ok, 2.0}
  end

  test "rebar3 is told of the application that Mix builds" do
    script = "src/gpu_mat.app.src.script"
    {:ok, {:application, :gpu_mat, theirs}} = :file.script(script, SCRIPT: to_charlist(script))

    for key <- [:vsn, :description, :mod, :applications],
        do: assert(theirs[key] == Application.spec(:gpu_mat, key))
  end

  test "each exported function has a spec, and docs where OTP has them" do
    for module <- [:gpu_mat, :gpu_mat_python] do
      exports = Enum.sort(Keyword.delete(module.module_info(:exports), :module_info))
      {:ok, specs} = Code.Typespec.fetch_specs(module)
      assert Enum.sort(Enum.map(specs, &elem(&1, 0))) == exports

      if String.to_integer(System.otp_release()) >= 27 do
        {_, _, _, _, %{"en" => _}, _, entries} = Code.fetch_docs(module)
        documented = for {{:function, f, a}, _, _, %{"en" => _}, _} <- entries, do: {f, a}
        assert Enum.sort(documented) == exports
      end
    end
  end
end
