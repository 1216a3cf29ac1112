"""Prints the model's folder, and then each photo's top five by timm's own pipeline."""

import os
import sys

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

REPOSITORY = "timm/resnet18.a1_in1k"

net = timm.create_model(f"hf-hub:{REPOSITORY}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
label = timm.data.ImageNetInfo().index_to_description
print(os.path.dirname(hf_hub_download(REPOSITORY, "config.json")))

for path in sys.argv[1:]:
    pixels = transform(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    with torch.inference_mode():
        best = net(pixels[None]).softmax(1)[0].topk(5)
    for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"{100 * probability:.1f}%  {label(index)}")
