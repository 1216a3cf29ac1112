defmodule GpuMat.Rebar3Test do
  # Builds the package's files in a fresh rebar3 project, with the native library of this build.
  use ExUnit.Case
  import GpuMat.Test.Needs, only: [needs: 1]

  # A rebar3 that was compiled for another OTP may not start, and then leaves a dump in its folder.
  options = [cd: Mix.Project.build_path(), stderr_to_stdout: true]

  unless System.find_executable("rebar3") &&
           match?({_, 0}, System.cmd("rebar3", ["version"], options)),
         do: @moduletag(skip: "needs a rebar3 that runs on this OTP")

  @project %{
    "rebar.config" => """
    {deps, [gpu_mat]}.
    {relx, [{release, {demo, "1"}, [demo]}, {dev_mode, false}, {include_erts, false}]}.
    """,
    "src/demo.app.src" => """
    {application, demo, [{description, "A user"}, {vsn, "1"}, {applications, [kernel, stdlib, gpu_mat]}]}.
    """,
    "src/demo.erl" => """
    -module(demo).
    -export([run/0, print/0]).
    run() ->
        {ok, Pool} = gpu_mat_python:start_link([{module, "builtins"}, {python, ["python3", "-I", "-S"]}]),
        {ok, Mat} = gpu_mat:upload(<<"abc">>, u8, {3}, [{device, host}]),
        gpu_mat_python:call(Pool, bytes, [Mat]).
    print() -> io:format("~p~n", [run()]), halt().
    """,
    "test/demo_tests.erl" => """
    -module(demo_tests).
    -include_lib("eunit/include/eunit.hrl").
    run_test_() -> {timeout, 60, ?_assertEqual({ok, <<"abc">>}, demo:run())}.
    """
  }

  defp write!(path, bytes) do
    File.mkdir_p!(Path.dirname(path))
    File.write!(path, bytes)
  end

  @tag needs(:python)
  @tag :tmp_dir
  @tag timeout: 600_000
  test "eunit and a release", %{tmp_dir: dir} do
    for {name, text} <- @project, do: write!("#{dir}/#{name}", text)

    for pattern <- Mix.Project.config()[:package][:files],
        path <- Path.wildcard(pattern),
        file <- [path | Path.wildcard("#{path}/**")],
        File.regular?(file),
        do: write!("#{dir}/_checkouts/gpu_mat/#{file}", File.read!(file))

    priv = Application.app_dir(:gpu_mat, "priv")
    File.cp!("#{priv}/gpu_mat_nif.so", "#{dir}/libgpu_mat_nif.so")
    File.cp!("#{priv}/python/site/gpu_mat/_native.abi3.so", "#{dir}/libgpu_mat_python.so")

    run! = fn program, args ->
      env = [{"GPU_MAT_NIF", "#{dir}/libgpu_mat_nif.so"}]
      {output, status} = System.cmd(program, args, cd: dir, env: env, stderr_to_stdout: true)
      assert status == 0, output
      output
    end

    assert run!.("rebar3", ["eunit"]) =~ "1 tests, 0 failures"
    run!.("rebar3", ["release"])
    File.rm_rf!("#{dir}/_checkouts")

    release = "#{dir}/_build/default/rel/demo"
    boot = ["-boot", "#{release}/releases/1/start", "-boot_var", "ERTS_LIB_DIR", "#{release}/lib"]
    paths = ["-pa" | Path.wildcard("#{release}/lib/*/ebin")]
    assert run!.("erl", boot ++ paths ++ ~w(-noshell -s demo print)) =~ ~S|{ok,<<"abc">>}|
  end
end
