"""What each model's own library makes of a picture. Only settings are downloaded, never weights."""

import numpy as np
from PIL import Image


def torchvision(name):
    from torchvision.models import get_weight

    return get_weight(name).transforms()


def timm(name):
    from timm.data import create_transform, resolve_data_config
    from timm.models import get_pretrained_cfg

    return create_transform(
        **resolve_data_config(pretrained_cfg=get_pretrained_cfg(name).to_dict())
    )


def transformers(name):
    """The name is a model's on the hub, or a processor's class with its defaults."""
    import transformers

    if "/" in name:
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    else:
        processor = getattr(transformers, f"{name}Pil")()
    return lambda image: processor(image, return_tensors="np")["pixel_values"][0]


def model_input(transform, pixels):
    return np.asarray(transform(Image.fromarray(pixels)), "float32")[None]
