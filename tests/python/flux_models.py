"""Flux under the names of its published files."""

import re

import torch

# From diffusers' names to those of Black Forest Labs. Tensors with one name are joined in order.
FLUX_NAMES = {
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"time_text_embed.timestep_embedder": "time_in",
    r"time_text_embed.text_embedder": "vector_in",
    r"time_text_embed.guidance_embedder": "guidance_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"^context_embedder": "txt_in",
    r"^x_embedder": "img_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out.linear": "final_layer.adaLN_modulation.1",
    r"(single_blocks.\d).(attn.to_[qkv]|proj_mlp)": r"\1.linear1",
    r"(single_blocks.\d).attn.norm_": r"\1.norm.",
    r"\.norm.linear": ".modulation.lin",
    r"\.proj_out": ".linear2",
    r"norm1.linear": "img_mod.lin",
    r"norm1_context.linear": "txt_mod.lin",
    r"attn.to_[qkv]": "img_attn.qkv",
    r"attn.add_[qkv]_proj": "txt_attn.qkv",
    r"attn.to_out.0": "img_attn.proj",
    r"attn.to_add_out": "txt_attn.proj",
    r"attn.norm_added_": "txt_attn.norm.",
    r"attn.norm_": "img_attn.norm.",
    r"norm.q.weight": "norm.query_norm.scale",
    r"norm.k.weight": "norm.key_norm.scale",
    r"ff.net.(\d)(.proj)?": r"img_mlp.\1",
    r"ff_context.net.(\d)(.proj)?": r"txt_mlp.\1",
}


def with_original_names(state):
    parts = {}
    # In a single block's linear1, the MLP's rows follow those of Q, K and V.
    for name, value in sorted(state.items(), key=lambda item: "proj_mlp" in item[0]):
        for pattern, replacement in FLUX_NAMES.items():
            name = re.sub(pattern, replacement, name)
        parts.setdefault(name, []).extend(value.chunk(2)[::-1] if "adaLN" in name else [value])
    return {name: torch.cat(values) for name, values in parts.items()}
