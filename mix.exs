Code.require_file("native/compiler.exs", __DIR__)

defmodule GpuMat.MixProject do
  use Mix.Project

  def project do
    [
      app: :gpu_mat,
      version: "0.1.0",
      elixir: "~> 1.14",
      description: "Zero-copy, crash-safe sharing of CUDA buffers between BEAM nodes",
      compilers: [:gpu_mat_nif | Mix.compilers()],
      elixirc_paths: if(Mix.env() == :test, do: ["lib", "test/support"], else: ["lib"]),
      # The tests use Nx if ERL_LIBS has it.
      prune_code_paths: Mix.env() != :test,
      deps: [],
      package: [
        licenses: ["Apache-2.0"],
        links: %{},
        files: ~w(lib docs examples native/compiler.exs native/*/Cargo.toml native/*/build.rs
                  native/*/src native/python/launch.py native/python/gpu_mat/*.{py,pyi,typed}
                  Cargo.toml Cargo.lock
                  pyproject.toml mix.exs README.md CONTRIBUTING.md LICENSE)
      ]
    ]
  end

  def application do
    [mod: {GpuMat.Runtime.Application, []}, extra_applications: [:logger]]
  end
end
