defmodule Bench.Sets do
  @moduledoc false
  # The sets of JPEGs that jpeg_sets.py writes.

  @titles [
    small: "500 x 375",
    "1080p": "1080p",
    photos: "Photographs",
    uploads: "Uploads",
    dense: "Dense 1080p",
    phone: "Phone, 12 Mpx"
  ]

  @doc "Calls `fun` with a folder that has the sets, and with each set's name, title and files."
  @spec with_sets(Path.t(), (Path.t(), [map()] -> result)) :: result when result: var
  def with_sets(photos, fun) do
    folder = Path.join(System.tmp_dir!(), "gpu_mat_bench_#{System.pid()}")
    Bench.python("jpeg_sets.py", [photos, folder | Keyword.keys(@titles)])
    read = &Enum.map(Path.wildcard("#{folder}/#{&1}/*.jpg"), fn path -> File.read!(path) end)

    try do
      fun.(
        folder,
        for({name, title} <- @titles, do: %{name: name, title: title, files: read.(name)})
      )
    after
      File.rm_rf!(folder)
    end
  end
end
