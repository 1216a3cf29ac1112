defmodule GpuMat.Image.RecipesTest do
  # Runs each row of the manual's table of recipes beside the library that it names.
  use GpuMat.Test.Case
  alias GpuMat.Test.Python

  @external_resource "docs/images.md"
  manual = File.read!("docs/images.md")
  [names] = Regex.run(~r/^imagenet = .*?(?=^$)/ms, manual)
  rows = Regex.scan(~r/^\| (torchvision|timm|transformers) \| (.+) \| `(.+)` \|$/m, manual)
  [_ | _] = libraries = Enum.group_by(rows, &Enum.at(&1, 1), &Enum.drop(&1, 2)) |> Enum.to_list()

  # Between them, the margins of their crops leave every remainder by four. Pillow 13 would resize
  # a much taller picture down first.
  @sizes [{480, 640}, {427, 640}, {500, 443}, {301, 305}, {310, 307}, {333, 500}, {260, 263}]

  for {library, rows} <- libraries do
    @tag needs(
           if library == "transformers",
             do: [:pillow, :transformers, :hub],
             else: [:pillow, :timm]
         )
    @tag timeout: 300_000
    test "the recipes for #{library} give its own input" do
      python = Python.start_with_pictures()

      for [models, recipe] <- unquote(rows), [_, model] <- Regex.scan(~r/`(.+?)`/, models) do
        {opts, _} = Code.eval_string(unquote(names) <> recipe)

        assert Python.ask(
                 python,
                 "import recipes; transform = recipes.#{unquote(library)}('#{model}')"
               ) == ""

        for {h, w} <- @sizes do
          {picture, bytes} = noise_mat({h, w, 3})

          "" =
            Python.ask(python, "a = np.frombuffer(data, 'uint8').reshape(#{h}, #{w}, 3)", bytes)

          {batch, _} = GpuMat.Image.preprocess!(picture, opts)
          {_mean, worst} = Python.difference(python, batch, "recipes.model_input(transform, a)")
          assert worst < 1.0e-5, "#{model} at #{h} x #{w} differs by #{worst}"
        end
      end
    end
  end
end
