"""ComfyUI-GGUF's conventions for image and video models."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packmul.converter.source import SourceTensor
from packmul.models.sources import DIFFUSION_PREFIX

FLAT_ROW = 256

_SMALL = 1024

# The first architecture with all the tensors of one of its rows.
_SIGNATURES = (
    ("flux", "double_blocks.0.img_attn.proj.weight"),
    ("flux", "single_transformer_blocks.0.proj_mlp.weight", "x_embedder.weight"),
    ("qwen_image", "transformer_blocks.0.img_mlp.net.0.proj.weight", "txt_norm.weight"),
    ("sd3", "joint_blocks.0.x_block.attn.qkv.weight"),
    ("sd3", "transformer_blocks.0.attn.add_q_proj.weight", "pos_embed.proj.weight"),
    ("aura", "double_layers.3.modX.1.weight"),
    ("hidream", "double_stream_blocks.0.block.ff_i.shared_experts.w3.weight"),
    ("cosmos", "blocks.0.adaln_modulation_cross_attn.1.weight"),
    ("ltxv", "adaln_single.emb.timestep_embedder.linear_2.weight", "patchify_proj.weight"),
    ("hyvid", "double_blocks.0.img_attn_proj.weight"),
    ("wan", "blocks.0.self_attn.norm_q.weight", "head.modulation"),
    ("lumina2", "cap_embedder.1.weight", "context_refiner.0.attention.qkv.weight"),
    ("sdxl", "down_blocks.0.downsamplers.0.conv.weight", "add_embedding.linear_1.weight"),
    ("sdxl", "input_blocks.3.0.op.weight", "label_emb.0.0.weight"),
    ("sd1", "down_blocks.0.downsamplers.0.conv.weight"),
    ("sd1", "input_blocks.3.0.op.weight"),
)
ARCHITECTURES = frozenset(signature[0] for signature in _SIGNATURES)
# Their rows are multiples of 320, which no K-quant block divides.
FLATTENED_ARCHITECTURES = ("sd1", "sdxl")

# The layers before the first block and after the last: small, and every output depends on them.
_OUTER_LAYER = re.compile(
    r"(\w+_in|\w+_embedder|\w+_embed|\w+_embedding|\w+_emb|\w+_projection|\w+_out|patchify_proj"
    r"|final_layer|final_linear|adaln_single|head|out|input_blocks\.0)\."
)


def detect_architecture(names: Iterable[str]) -> str | None:
    present = {name.removeprefix(DIFFUSION_PREFIX) for name in names}
    return next((found for found, *needed in _SIGNATURES if present.issuperset(needed)), None)


def reason_to_keep(tensor: SourceTensor, *, prefixed: bool) -> str | None:
    if prefixed and not tensor.name.startswith(DIFFUSION_PREFIX):
        return "not part of the diffusion model"
    if _OUTER_LAYER.match(tensor.name.removeprefix(DIFFUSION_PREFIX)):
        return "an input or output layer"
    return f"at most {_SMALL} values" if tensor.size <= _SMALL else None
