"""The detector of video.exs: a DETR model, from Hugging Face or a folder."""

import logging
import os
from typing import Any

import torch
import transformers

import gpu_mat

THRESHOLD = 0.9

net: Any


def setup(model: str) -> None:
    global net
    logging.getLogger("httpx").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    net = transformers.DetrForObjectDetection.from_pretrained(model)
    net.to(os.environ["GPU_MAT_DEVICE"].replace("host", "cpu"))


def detect(pixels: gpu_mat.Mat) -> list[dict[str, Any]]:
    """The labels and boxes of each square input, in its pixels."""
    with torch.inference_mode():
        output = net(torch.from_dlpack(pixels))
    # The last class is "no object". A box is a centre and a size, as fractions of the side.
    scores, classes = output.logits.softmax(-1)[..., :-1].max(-1)
    centres, sizes = (output.pred_boxes * pixels.shape[-1]).split(2, dim=-1)
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)
    return [
        {
            "labels": [net.config.id2label[it] for it in classes[row, sure].tolist()],
            "boxes": boxes[row, sure].tolist(),
        }
        for row, sure in enumerate(scores >= THRESHOLD)
    ]
