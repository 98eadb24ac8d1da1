"""Tiny transformers models, written by the `gguf` package in llama.cpp's layout."""

import math

import gguf
import numpy as np
import torch
import transformers

TOKENS = torch.tensor([[1, 5, 5, 290, 17, 3, 64, 8, 33, 41, 7, 99]])
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["<|im_end|>", "▁", "a", "b", "ab", "▁a", "▁ab", "1", "2", "\x1b[2J"]
PIECES += [f"▁w{index}" for index in range(320 - len(PIECES))]

DECODER = {
    "vocab_size": len(PIECES),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-4,
}
EXPERTS = {**DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {**DECODER, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
T5 = {"vocab_size": len(PIECES), "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2}
T5 |= {"num_heads": 4, "decoder_start_token_id": 0}
GATED = {**T5, "feed_forward_proj": "gated-gelu"}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **settings}}


def llama3_rope(context):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling = rope("llama3", factor=32.0, original_max_position_embeddings=context, **bands)
    return {**DECODER, **scaling, "max_position_embeddings": 2**14}


# Each case: the architecture in the file, the model's class, and its settings.
CASES = {
    "llama": ("llama", "LlamaForCausalLM", {**DECODER, **rope("default")}),
    "llama-tied": ("llama", "LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "llama-biases": (
        "llama",
        "LlamaForCausalLM",
        {**DECODER, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": ("llama", "LlamaForCausalLM", llama3_rope(8192)),
    "llama3-other-bands": ("llama", "LlamaForCausalLM", llama3_rope(32)),
    "llama-linear": ("llama", "LlamaForCausalLM", {**DECODER, **rope("linear", factor=4.0)}),
    "mistral": ("llama", "MistralForCausalLM", {**DECODER, "head_dim": 32, "sliding_window": None}),
    "mixtral": ("llama", "MixtralForCausalLM", {**DECODER, "num_local_experts": 4}),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", DECODER),
    "qwen2-yarn": (
        "qwen2",
        "Qwen2ForCausalLM",
        {**DECODER, **rope("yarn", factor=2.0, original_max_position_embeddings=32)},
    ),
    "qwen2moe": (
        "qwen2moe",
        "Qwen2MoeForCausalLM",
        {**EXPERTS, "shared_expert_intermediate_size": 64},
    ),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", {**DECODER, "head_dim": 128}),
    "qwen3-narrow": ("qwen3", "Qwen3ForCausalLM", {**DECODER, "head_dim": 32}),
    "qwen3moe": ("qwen3moe", "Qwen3MoeForCausalLM", {**EXPERTS, "norm_topk_prob": True}),
    "gemma": ("gemma", "GemmaForCausalLM", {**DECODER, "head_dim": 32}),
    "gemma2": (
        "gemma2",
        "Gemma2ForCausalLM",
        {**GEMMA, "head_dim": 256, "query_pre_attn_scalar": 256},
    ),
    "gemma2-caps": (
        "gemma2",
        "Gemma2ForCausalLM",
        {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3",
        "Gemma3ForCausalLM",
        {**GEMMA, "head_dim": 256, "query_pre_attn_scalar": 256},
    ),
    "gemma3-scaled": (
        "gemma3",
        "Gemma3ForCausalLM",
        {**GEMMA, "num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt2": (
        "gpt2",
        "GPT2LMHeadModel",
        {
            "vocab_size": len(PIECES),
            "n_embd": 64,
            "n_layer": 2,
            "n_head": 4,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "t5": ("t5", "T5ForConditionalGeneration", {**T5, "num_decoder_layers": 1}),
    "flan-t5": ("t5", "T5ForConditionalGeneration", {**GATED, "tie_word_embeddings": False}),
    "t5encoder": ("t5encoder", "T5EncoderModel", GATED),
    "umt5encoder": ("t5encoder", "UMT5EncoderModel", GATED),
}


def build(case):
    """A model in which every tensor matters, with matrices that q8_0 and bfloat16 hold exactly."""
    _, name, settings = CASES[case]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    # SDPA has no soft cap.
    attention = {"attn_implementation": "eager"} if "Gemma2" in name else {}
    model = kind(kind.config_class(**settings, **attention)).eval()
    if settings.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for layer_name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
            continue
        codes = (32 * torch.randn(parameter.shape)).round().clamp(-127, 127)
        if parameter.shape[-1] % 32 == 0:
            largest = (codes.t() if ".c_" in layer_name else codes)[..., ::32]
            largest.copy_(127 * torch.randn(largest.shape).sign())
        is_t5_query = layer_name.endswith(".q.weight")  # T5 does not scale its scores
        parameter.data = codes / (1024 if is_t5_query else 256)
    return model


def outputs(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **extra)[0]


def stored_tensors(architecture, model):
    config = model.config
    known = {name: value for value, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    tensors = {}
    for name, value in model.named_parameters():
        value = value.detach()
        if ".experts." in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            for part, stack in zip(parts, value.chunk(len(parts), dim=1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = stack
            continue
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            halves = value.unflatten(0, (-1, 2, head_size(config) // 2))
            value = halves.transpose(1, 2).reshape(value.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            value = value + 1
        if ".c_" in name:
            value = value.t()
        if "shared_expert_gate" in name:
            value = value[0]
        tensors[table.get_name(name, (".weight", ".bias"))] = value
    scaling = getattr(config, "rope_parameters", {})
    if scaling.get("rope_type") == "llama3":
        exponents = torch.arange(0, head_size(config), 2) / head_size(config)
        wavelengths = 2 * math.pi * scaling["rope_theta"] ** exponents
        blend = ((scaling["original_max_position_embeddings"] / wavelengths - 1) / 3).clamp(0, 1)
        tensors["rope_freqs.weight"] = 1 / ((1 - blend) / scaling["factor"] + blend)
    return tensors


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def stored_keys(architecture, config):
    def first(*names):
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    scaling = first("rope_parameters") or {}
    scaling = scaling.get("full_attention", scaling)
    keys = {
        "block_count": config.num_hidden_layers,
        "decoder_block_count": first("num_decoder_layers"),
        "context_length": first("max_position_embeddings") or 512,
        "embedding_length": config.hidden_size,
        "feed_forward_length": first("intermediate_size", "d_ff") or 4 * config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": first("num_key_value_heads"),
        "attention.key_length": first("head_dim"),
        "attention.value_length": first("head_dim"),
        "attention.layer_norm_epsilon": first("layer_norm_epsilon"),
        "attention.layer_norm_rms_epsilon": first("rms_norm_eps", "layer_norm_epsilon"),
        "attention.relative_buckets_count": first("relative_attention_num_buckets"),
        "attention.sliding_window": first("sliding_window"),
        "attn_logit_softcapping": first("attn_logit_softcapping"),
        "final_logit_softcapping": first("final_logit_softcapping"),
        "expert_count": first("num_experts"),
        "expert_used_count": first("num_experts_per_tok"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
        "expert_shared_feed_forward_length": first("shared_expert_intermediate_size"),
        "rope.dimension_count": head_size(config) if architecture == "llama" else None,
        "rope.freq_base": scaling.get("rope_theta"),
        "decoder_start_token_id": getattr(config, "decoder_start_token_id", None),
    }
    if first("query_pre_attn_scalar") not in (None, 256):
        keys["attention.scale"] = config.query_pre_attn_scalar**-0.5
    if scaling.get("rope_type") in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling["rope_type"]
        keys["rope.scaling.factor"] = scaling["factor"]
        keys["rope.scaling.original_context_length"] = scaling.get(
            "original_max_position_embeddings"
        )
    return {f"{architecture}.{key}": value for key, value in keys.items()}


VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": [-float(index) for index in range(len(PIECES))],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, 3, *[1] * (len(PIECES) - 260)],
    "tokenizer.ggml.unknown_token_id": 0,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}


def write(path, architecture, tensors, keys=None, format="q8_0", **writer_options):
    """Matrices get `format` where it fits; a pair of a tensor and a format overrides that."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (keys or {}).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, bytearray):
            writer.add_array(key, bytes(value))
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, tuple):
            is_small = any(part in name for part in ("gate_inp", "position_embd", "rel_b"))
            fits = tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and not is_small
            tensor = tensor, format if fits else "f32"
        kind = gguf.GGMLQuantizationType[tensor[1].upper()]
        if tensor[0].is_meta:
            data = np.zeros(gguf.quant_shape_to_byte_shape(tensor[0].shape, kind), np.uint8)
        else:
            data = gguf.quantize(np.ascontiguousarray(tensor[0].detach().float().numpy()), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_case(path, case, model=None, *, tensors=None, keys=None, **options):
    """`tensors` and `keys` replace those of the model, or with None remove them."""
    architecture, model = CASES[case][0], model or build(case)
    all_keys = stored_keys(architecture, model.config) | VOCABULARY | (keys or {})
    all_tensors = stored_tensors(architecture, model) | (tensors or {})
    return write(path, architecture, all_tensors, all_keys, **options)
