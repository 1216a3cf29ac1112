[
  inputs: [
    "{mix,.formatter}.exs",
    "native/*.exs",
    "examples/*.exs",
    "examples/*/*.exs",
    "examples/service/{config,lib}/**/*.{ex,exs}",
    "{.ci,bench,bin,lib,test}/**/*.{ex,exs}"
  ]
]
