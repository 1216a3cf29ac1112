defmodule GpuMat.ClassifyTest do
  use ExUnit.Case
  import GpuMat.Test.Needs, only: [needs: 1, photo: 1]

  @moduletag :tmp_dir
  @moduletag timeout: 600_000

  # The arguments are shell text, since `System.cmd` cannot pass a name that is not UTF-8.
  defp classify(dir, arguments, env \\ []) do
    env = [{"MIX_ENV", "test"}, {"CLASSIFY", Path.expand("bin/classify")} | env]
    {output, status} = System.shell(~s|"$CLASSIFY" #{arguments} 2>errors|, cd: dir, env: env)
    {status, output, File.read!("#{dir}/errors")}
  end

  defp labels(output) do
    for [_, percent, label] <- Regex.scan(~r/^ *([\d.]+)%  (.*)$/m, output),
        do: {label, String.to_float(percent)}
  end

  defp names(output), do: for(line <- String.split(output, "\n"), line =~ ~r/^\S/, do: line)

  @tag needs([:timm, :hub, :dog])
  test "gives timm's top five, from the hub or a folder, and a bad file fails alone", %{
    tmp_dir: dir
  } do
    {reference, 0} = System.cmd("python3", ["test/support/timm_reference.py", photo("dog.jpg")])
    expected = labels(reference)
    File.cp!(photo("dog.jpg"), "#{dir}/dog.jpg")

    assert {0, output, _} = classify(dir, "dog.jpg")
    assert names(output) == ["dog.jpg"]
    assert [{top, _}, _, _, _, _] = found = labels(output)
    assert top =~ ~r/malamute|husky|dog|bike|bicycle/
    assert Enum.map(found, &elem(&1, 0)) == Enum.map(expected, &elem(&1, 0))

    for {{_, ours}, {_, theirs}} <- Enum.zip(found, expected),
        do: assert_in_delta(ours, theirs, 2)

    File.ln_s!(hd(String.split(reference, "\n")), "#{dir}/a model #1?")
    File.write!("#{dir}/notes.jpg", "not a picture")
    for name <- ["-é $(x) *.jpg", "\xFF.jpg"], do: File.cp!("#{dir}/dog.jpg", "#{dir}/#{name}")
    on_exit(fn -> File.rm("#{dir}/\xFF.jpg") end)
    photos = ~S|absent.jpg notes.jpg . -- '-é $(x) *.jpg' "$(printf '\377').jpg"|

    assert {1, output, errors} =
             classify(dir, "--model 'a model #1?' #{photos}", [{"HF_HUB_OFFLINE", "1"}])

    assert names(output) == ["-é $(x) *.jpg", ~S|"\xFF.jpg"|]
    assert Enum.map(labels(output), &elem(&1, 0)) == Enum.map(found ++ found, &elem(&1, 0))
    assert errors =~ "absent.jpg: no such file"
    assert errors =~ "notes.jpg: these 13 bytes are not a JPEG"
    assert errors =~ ".: illegal operation on a directory"
  end

  test "refuses bad arguments before it installs anything", %{tmp_dir: dir} do
    for {arguments, message} <- [
          {"", "at least one photo"},
          {"--fast a.jpg", "no option --fast"},
          {"a.jpg --model", "needs a folder"},
          {"--model=absent a.jpg", "absent is not a folder with a config.json"}
        ] do
      assert {2, "", errors} = classify(dir, arguments)
      assert errors =~ message and errors =~ "Usage: bin/classify"
    end
  end
end
