"""Small random models of the families that users bring, with inputs and dense twins."""

import copy

import torch
import transformers

import packmul
from packmul import PackedTensor

DECODER = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
}
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
EXPERTS = {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT2 = {"vocab_size": 100, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
T5 = {"vocab_size": 100, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2}
WHISPER = {"vocab_size": 100, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 10}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}
FIRST_TOKENS = {f"{kind}_token_id": 0 for kind in ("bos", "eos", "pad", "decoder_start")}

TRANSFORMERS = {
    "gpt2": ("GPT2LMHeadModel", GPT2 | FIRST_TOKENS),
    "t5": ("T5ForConditionalGeneration", T5 | FIRST_TOKENS | {"feed_forward_proj": "gated-gelu"}),
    "bert": ("BertModel", ENCODER | {"vocab_size": 100}),
    "vit": ("ViTForImageClassification", ENCODER | {"image_size": 16, "patch_size": 8}),
    "whisper": ("WhisperForConditionalGeneration", WHISPER | FIRST_TOKENS),
    "llama": ("LlamaForCausalLM", DECODER | {"num_hidden_layers": 2, "tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "qwen3moe": ("Qwen3MoeForCausalLM", DECODER | QWEN_EXPERTS),
    "gpt-oss": ("GptOssForCausalLM", EXPERTS),
    "llama4": ("Llama4ForCausalLM", EXPERTS | {"intermediate_size_mlp": 96}),
    "jetmoe": (
        "JetMoeForCausalLM",
        {k: v for k, v in EXPERTS.items() if "attention_heads" not in k} | {"kv_channels": 32},
    ),
}
FLUX = {
    "in_channels": 32,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 64,
    "pooled_projection_dim": 64,
    "axes_dims_rope": (8, 12, 12),
}


def build(family):
    if family == "flux":
        import diffusers  # a machine that only tests devices may lack it

        return diffusers.FluxTransformer2DModel(**FLUX).eval()
    name, settings = TRANSFORMERS[family]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


def inputs(family, batch=2, length=7, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)

    def tokens():
        return torch.randint(1, 100, (batch, length), generator=generator)

    def values(*shape):
        return torch.randn(batch, *shape, generator=generator).to(dtype)

    if family == "flux":
        return {
            "hidden_states": values(length, 32),
            "encoder_hidden_states": values(5, 64),
            "pooled_projections": values(64),
            "timestep": values().sigmoid(),
            "img_ids": torch.arange(3.0 * length).view(length, 3),
            "txt_ids": torch.zeros(5, 3),
        }
    if family == "vit":
        return {"pixel_values": values(3, 16, 16)}
    if family == "whisper":
        return {"input_features": values(8, 20), "decoder_input_ids": tokens()}
    return {"input_ids": tokens()} | ({"decoder_input_ids": tokens()} if family == "t5" else {})


def output(model, family, **sizes):
    with torch.no_grad():
        return model(**inputs(family, **sizes))[0]


def packed(family, format="q8_0", **options):
    model = build(family)
    packmul.quantize_model(model, format, pure=True, progress=False, **options)
    return model


def dense_twin(model):
    """A copy in which plain parameters hold the packed ones' values."""
    plain = {
        id(weight): torch.nn.Parameter(weight.dequantize().contiguous())
        for weight in model.parameters()
        if isinstance(weight, PackedTensor)
    }
    return copy.deepcopy(model, plain)


def formats(model):
    """Each packed parameter's format, under all of its names."""
    held = model.named_parameters(remove_duplicate=False)
    return {name: weight.format for name, weight in held if isinstance(weight, PackedTensor)}
