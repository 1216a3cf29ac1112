Code.require_file("native/compiler.exs", __DIR__)

defmodule GpuMat.MixProject do
  use Mix.Project

  def project do
    [
      app: :gpu_mat,
      name: "GpuMat",
      version: "0.3.0",
      elixir: "~> 1.14",
      description: "Serve Python models and share CUDA buffers between processes, with no copies",
      compilers: [:gpu_mat_nif | Mix.compilers()],
      elixirc_paths: if(Mix.env() == :test, do: ["lib", "test/support"], else: ["lib"]),
      # The tests use Nx, and the docs ExDoc, if ERL_LIBS has it.
      prune_code_paths: Mix.env() not in [:test, :docs],
      deps: deps(Mix.env()),
      aliases: [docs: ["deps.get", "docs"]],
      docs: docs(),
      package: [
        licenses: ["Apache-2.0"],
        links: %{},
        files: ~w(lib src docs native/compiler.exs native/*/build.rs native/*/src
                  examples/{*.exs,*.livemd,chat,video} rebar.config.script native/rebar3.sh
                  native/{core,imaging,message,nif,python,testkit,weights}/Cargo.toml
                  native/python/launch.py native/python/gpu_mat/**/*.{py,pyi,typed}
                  Cargo.toml Cargo.lock pyproject.toml mix.exs README.md CHANGELOG.md CONTRIBUTING.md
                  LICENSE)
      ]
    ]
  end

  # Elixir 1.14 does not read this, and needs MIX_ENV=docs.
  def cli, do: [preferred_envs: [docs: :docs]]

  def application do
    [mod: {GpuMat.Runtime.Application, []}, extra_applications: [:logger]]
  end

  # Mix wants Hex as soon as a dependency is listed, whatever its `only:` says.
  defp deps(:docs),
    do: if(Code.ensure_loaded?(ExDoc), do: [], else: [{:ex_doc, "~> 0.34", runtime: false}])

  defp deps(_env), do: []

  defp docs do
    pages = &for(name <- &1, do: "docs/#{name}.md")
    modules = &for(name <- &1, do: Module.concat(GpuMat, name))

    extras = [
      Guides:
        pages.(~w(serving concurrency sharing weights video images erlang deployment)) ++
          ["examples/tour.livemd"],
      Reference:
        pages.(
          ~w(lifetimes pools pointers libraries channels decoding limits platforms benchmarks)
        ) ++ ["CHANGELOG.md"],
      Internals: pages.(~w(architecture protocol)) ++ ["CONTRIBUTING.md", "LICENSE"]
    ]

    [
      main: "readme",
      extras: ["README.md" | Enum.concat(Keyword.values(extras))],
      groups_for_extras: extras,
      # These pages name hidden modules on purpose.
      skip_undefined_reference_warnings_on: pages.(~w(deployment protocol)),
      assets: %{"docs/assets" => "assets"},
      groups_for_docs:
        for {group, names} <- facade_groups() do
          named? = &(String.trim_trailing("#{&1[:name]}", "!") in names)
          {group, &(&1[:module] == GpuMat and &1[:kind] == :function and named?.(&1))}
        end,
      groups_for_modules: [
        Models: modules.(~w(Python Python.Object Safetensors Store)),
        Sharing: modules.(~w(Handle Cluster Message Channel Channel.Subscription)),
        Pictures: modules.(~w(Image JPEG Video PointCloud Preview)),
        "CUDA and other libraries": modules.(~w(CudaStream CudaKernel Nx Evision)),
        Erlang: [:gpu_mat, :gpu_mat_python],
        Operations: modules.(~w(Error Telemetry Release))
      ]
    ]
  end

  defp facade_groups do
    [
      "Making mats": ~w(new upload from_list clone convert concatenate stack),
      "Reading and writing": ~w(download to_list write fill copy synchronize preview),
      Views: ~w(slice permute reshape bitcast contiguous?),
      Lifetimes: ~w(release release_all retain),
      Pointers: ~w(to_pointer with_pointer unpin from_pointer),
      Sharing:
        ~w(share open with_open revoke monitor demonitor drain share_all open_all revoke_all),
      Diagnostics: ~w(devices stats buffers trim doctor)
    ]
  end
end
