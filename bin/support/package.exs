# The Elixir half of bin/package. It writes a Hex tarball of format 3, as `mix hex.build` would, with
# the notices and each CPU's libraries from the first argument. The last argument is the sources' stamp
# from before those were built.
[built, folder, stamp] = System.argv()
{config, notices} = {Mix.Project.config(), "THIRD_PARTY_NOTICES.txt"}

if stamp != Mix.Tasks.Compile.GpuMatNif.source_stamp(),
  do: Mix.raise("The native sources changed during the build: run bin/package again.")

sources =
  for pattern <- config[:package][:files],
      path <- Path.wildcard(pattern),
      file <- [path | Path.wildcard("#{path}/**")],
      File.regular?(file) and not (file =~ "__pycache__"),
      do: {file, File.read!(file)}

prebuilt =
  for cpu <- File.ls!(built) -- [notices], name <- ~w(libgpu_mat_nif.so libgpu_mat_python.so) do
    {"native/prebuilt/#{cpu}/#{name}", File.read!(Path.join([built, cpu, name]))}
  end

made = [{"native/prebuilt/sources", stamp}, {notices, File.read!(Path.join(built, notices))}]
files = Enum.sort(made ++ sources ++ prebuilt)

tar = fn path, entries, options ->
  entries = for {name, bytes} <- entries, do: {to_charlist(name), bytes}
  :ok = :erl_tar.create(to_charlist(path), entries, options)
  File.read!(path)
end

metadata =
  for {key, value} <- [
        name: "#{config[:app]}",
        app: "#{config[:app]}",
        version: config[:version],
        description: config[:description],
        elixir: config[:elixir],
        licenses: config[:package][:licenses],
        links: Map.to_list(config[:package][:links]),
        requirements: [],
        build_tools: ["mix"],
        files: Enum.map(files, &elem(&1, 0))
      ],
      into: "",
      do: IO.chardata_to_string(:io_lib.format(~c"~tp.~n", [{"#{key}", value}]))

contents = tar.(Path.join(built, "contents.tar.gz"), files, [:compressed])
checksum = Base.encode16(:crypto.hash(:sha256, ["3", metadata, contents]))

parts = [
  VERSION: "3",
  CHECKSUM: checksum,
  "metadata.config": metadata,
  "contents.tar.gz": contents
]

tar.(Path.join(folder, "#{config[:app]}-#{config[:version]}.tar"), parts, [])
