[
  inputs: [
    "{mix,.formatter}.exs",
    "native/*.exs",
    "{.ci,bench,bin,examples,lib,test}/**/*.{ex,exs}"
  ]
]
