"""A pool's script that runs a real model, on shared weights or as its own library loads it."""

import os

import torch

import gpu_mat

DEVICE = "cpu" if os.environ["GPU_MAT_DEVICE"] == "host" else "cuda"
torch.set_grad_enabled(False)
torch.set_num_threads(1)


def setup(init):
    global kind, folder, model
    kind, folder = init["kind"], init["folder"]
    if kind == "resnet":
        import timm

        model = gpu_mat.torch.attach(lambda: timm.create_model("resnet18"), init["weights"])
    else:
        from transformers import AutoModelForCausalLM

        model = gpu_mat.torch.from_pretrained(AutoModelForCausalLM, folder, init["weights"])
        assert model.lm_head.weight is model.transformer.wte.weight
    addresses = {torch.from_dlpack(mat).data_ptr() for mat in init["weights"].values()}
    assert all(it.data_ptr() in addresses for it in model.state_dict().values())


def usual():
    if kind == "resnet":
        import timm

        path = os.path.join(folder, "model.safetensors")
        return timm.create_model("resnet18", checkpoint_path=path).eval().to(DEVICE)
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


def scores(pixels, shared):
    return (model if shared else usual())(torch.from_dlpack(pixels) / 255)


def tokens(ids, shared):
    net, ids = model if shared else usual(), list(ids)
    while True:
        logits = net(torch.tensor([ids], device=DEVICE)).logits[0, -1]
        ids.append(int(logits.argmax()))
        yield ids[-1], float(logits.max())
