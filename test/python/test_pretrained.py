import pytest

import gpu_mat

torch = pytest.importorskip("torch")
T = pytest.importorskip("transformers")
load_file = pytest.importorskip("safetensors.torch").load_file

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
CAUSAL = dict(SMALL, vocab_size=64, num_key_value_heads=2)
PAIR = dict(
    d_model=16,
    **{
        f"{side}_{name}": value
        for side in ["encoder", "decoder"]
        for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
    },
)
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
IDS = {"input_ids": torch.tensor([[5, 6, 7]])}
PIXELS = {"pixel_values": torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)}
SOUND = {"input_features": torch.linspace(0, 1, 80 * 16).view(1, 80, 16)}


def t5():
    return T.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=1, **TOKENS)


def llama():
    return T.LlamaConfig(**CAUSAL, tie_word_embeddings=True)


def detr():
    backbone = T.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    return T.DetrConfig(**PAIR, backbone_config=backbone, num_queries=3)


def whisper():
    return T.WhisperConfig(
        **PAIR, **TOKENS, vocab_size=64, max_source_positions=8, begin_suppress_tokens=[3]
    )


# The class, the configuration, the type, the input, and a part of the names that get copied.
MODELS = {
    "bert": ("AutoModelForMaskedLM", lambda: T.BertConfig(**SMALL), "float32", IDS, None),
    "t5": ("AutoModelForSeq2SeqLM", t5, "float32", IDS, None),
    "half t5": ("T5ForConditionalGeneration", t5, "float16", IDS, ".wo."),
    "whisper": ("AutoModelForSpeechSeq2Seq", whisper, "float32", SOUND, None),
    "vit": ("ViTModel", lambda: T.ViTConfig(**SMALL, image_size=32), "float32", PIXELS, None),
    "detr": ("AutoModelForObjectDetection", detr, "float32", PIXELS, None),
    "llama": ("AutoModelForCausalLM", llama, "bfloat16", IDS, None),
    "experts": (
        "AutoModelForCausalLM",
        lambda: T.MixtralConfig(**CAUSAL, num_local_experts=3),
        "float32",
        IDS,
        ".experts.",
    ),
}


def save(name, folder, device):
    """Gives the class and the shared weights. The generation config changes what is generated."""
    kind, config, dtype = MODELS[name][:3]
    kind = getattr(T, kind)
    torch.manual_seed(0)
    model = getattr(kind, "from_config", kind)(config()).to(getattr(torch, dtype))
    if model.can_generate():
        model.generation_config.update(no_repeat_ngram_size=1, _from_model_config=False)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors", "cpu" if device == "host" else "cuda")
    return kind, gpu_mat.loads(gpu_mat.dumps(tensors, move=True))


def answer(model, inputs):
    inputs = {name: it.to(model.device) for name, it in inputs.items()}
    with torch.no_grad():
        if not model.can_generate():
            return model(**inputs)[0].tolist()
        out = model.generate(
            **inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )
        return out["sequences"].tolist(), [it.tolist() for it in out["logits"]]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_its_own_loading_does_on_shared_memory(name, tmp_path, device, caplog):
    kind, weights = save(name, tmp_path, device)
    *_, inputs, copied = MODELS[name]
    model = gpu_mat.torch.from_pretrained(kind, tmp_path, weights)
    usual = kind.from_pretrained(tmp_path).to(model.device)

    assert model.device.type == ("cpu" if device == "host" else "cuda")
    assert answer(model, inputs) == answer(usual, inputs)
    assert model.name_or_path == usual.name_or_path and not model.training
    addresses = {torch.from_dlpack(mat).data_ptr() for mat in weights.values()}
    own = [key for key, it in model.named_parameters() if it.data_ptr() not in addresses]
    assert own == [key for key, _ in model.named_parameters() if copied and copied in key]
    assert {(type(it), it.requires_grad) for it in model.parameters()} == {
        (torch.nn.Parameter, False)
    }
    lines = [it.message for it in caplog.records if it.name == "gpu_mat"]
    assert [it.split()[0] for it in lines] == ([str(len(own))] if copied else [])


@pytest.mark.parametrize("name", MODELS)
def test_attach_answers_the_same_or_points_to_from_pretrained(name, tmp_path, device):
    kind, weights = save(name, tmp_path, device)
    build = getattr(kind, "from_config", kind)
    try:
        model = gpu_mat.torch.attach(lambda: build(T.AutoConfig.from_pretrained(tmp_path)), weights)
    except ValueError as error:
        assert "gpu_mat.torch.from_pretrained" in str(error) and name not in ["llama", "whisper"]
    else:
        usual = kind.from_pretrained(tmp_path).to(model.device)
        assert answer(model, MODELS[name][3]) == answer(usual, MODELS[name][3])


def test_options_mean_what_they_mean_to_transformers(tmp_path, device):
    kind, weights = save("llama", tmp_path / "inner", device)
    (tmp_path / "inner/generation_config.json").unlink()
    options = {
        "subfolder": "inner",
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "rms_norm_eps": 1.0,
    }
    model = gpu_mat.torch.from_pretrained(kind, tmp_path, weights, **options)
    usual = kind.from_pretrained(tmp_path, **options).to(model.device)
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
    assert model.config.rms_norm_eps == 1.0 and answer(model, IDS) == answer(usual, IDS)


def test_malformed_arguments_raise(tmp_path):
    with pytest.raises(TypeError, match="a class of Transformers"):
        gpu_mat.torch.from_pretrained("AutoModel", tmp_path, {})
    with pytest.raises(ValueError, match="one device"):
        gpu_mat.torch.from_pretrained(T.AutoModel, tmp_path, {})
