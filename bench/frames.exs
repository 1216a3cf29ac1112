# NV12 frames and a detector's boxes to a model's input, beside PyTorch and torchvision.
#
#     mix run bench/frames.exs
#
# The peer gets the same inputs, and compares its results with ours.
Code.require_file("support/bench.exs", __DIR__)
alias GpuMat.Image

Bench.header("Frames and boxes, µs")
:rand.seed(:exsss, 1)
{queued, runs} = if Bench.device() == :host, do: {2, 2}, else: {20, 30}
normal = [mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]]

# For many calls and for one: from the first call until the work of all is done.
measure = fn call, result ->
  for count <- [queued, 1] do
    run = fn -> for(_ <- 1..count, do: call.()) && GpuMat.synchronize!(result) end
    Bench.median(tl(Bench.samples(runs + 1, run))) / count
  end
end

[nv12, rgb] = for count <- [1620 * 1920, 1080 * 1920 * 3], do: :rand.bytes(count)
frames = for _ <- 1..32, do: GpuMat.upload!(nv12, :u8, {1620, 1920})
batch = GpuMat.new!(:f32, {32, 3, 640, 640})
opts = [yuv: [format: :nv12], size: {640, 640}, into: batch] ++ normal
for_frames = measure.(fn -> Image.preprocess!(frames, opts) end, batch)

# Sides of 48 to 400 pixels. The edges are whole, so that `roi_align` reads the same pixels.
boxes =
  for _ <- 1..100, [w, h] = for(_ <- 1..2, do: Enum.random(48..400)) do
    {x, y} = {Enum.random(0..(1920 - w)), Enum.random(0..(1080 - h))}
    Enum.map([x, y, x + w, y + h], &(&1 / 1))
  end

{picture, on_device} = {GpuMat.upload!(rgb, :u8, {1080, 1920, 3}), GpuMat.from_list!(boxes, :f32)}
crops = GpuMat.new!(:f32, {100, 3, 224, 224})
opts = [size: {224, 224}, into: crops] ++ normal
for_list = measure.(fn -> Image.crops!(picture, boxes, opts) end, crops)
from_list = GpuMat.download!(crops)
GpuMat.fill!(crops, 0)
for_mat = measure.(fn -> Image.crops!(picture, on_device, opts) end, crops)
true = GpuMat.download!(crops) == from_list

folder = Path.join(System.tmp_dir!(), "gpu_mat_frames_#{System.pid()}")
File.mkdir!(folder)

theirs =
  try do
    last = GpuMat.download!(GpuMat.slice(batch, [31]))

    files = [
      nv12: nv12,
      rgb: rgb,
      boxes: GpuMat.download!(on_device),
      last: last,
      crops: from_list
    ]

    for {name, bytes} <- files, do: File.write!(Path.join(folder, "#{name}"), bytes)
    Bench.pytorch("torch_frames.py", [folder, queued, runs])
  after
    File.rm_rf!(folder)
  end || System.halt(1)

rows =
  for {name, [ours, ours_alone], peer} <- [
        {"32 NV12 frames to 640 x 640", for_frames, "frames"},
        {"The same, where PyTorch resizes Y and UV first, and gets other colours", for_frames,
         "shortcut"},
        {"100 boxes in a list to 224 x 224", for_list, "crops"},
        {"The same, with the boxes in a mat", for_mat, "crops"}
      ],
      [peer, peer_alone, gap] = theirs[peer],
      do: [name, ours, peer, ours_alone, peer_alone, gap]

head = ["Queued", "PyTorch", "One call and a wait", "PyTorch", "Largest difference, levels"]
Bench.table([["1080p to normalised f32" | head] | rows])

for {what, index, bound} <- [{"NV12", 0, 8}, {"boxes", 2, 2}],
    [_, ours, peer, ours_alone, peer_alone, gap] = Enum.at(rows, index) do
  Bench.target("#{what}, queued, PyTorch / GpuMat", peer / ours, :>=, bound)

  Bench.target(
    "#{what}, one call and a wait, PyTorch / GpuMat",
    peer_alone / ours_alone,
    :>=,
    bound
  )

  if gap > 2, do: raise("#{what}: the results differ by #{gap} levels")
end
