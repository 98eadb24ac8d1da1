"""ComfyUI-GGUF's conventions for image and video models."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packmul.converter.source import INTEGER_FORMATS, SourceTensor
from packmul.models.loading.stored import DIFFUSION_PREFIX
from packmul.recipe.places import OUTER_LAYER

_SMALL = 1024

# ComfyUI takes these off a file's names.
_PREFIX = re.compile(rf"^({re.escape(DIFFUSION_PREFIX)}|model\.|net\.)")
#: Ends the name of an architecture under diffusers' names, where ComfyUI-GGUF needs the authors'.
_DIFFUSERS = "-diffusers"

# The first architecture with all the tensors of one of its rows.
_SIGNATURES = (
    ("flux", "double_blocks.0.img_attn.proj.weight"),
    ("qwen_image", "transformer_blocks.0.img_mlp.net.0.proj.weight", "txt_norm.weight"),
    ("sd3", "joint_blocks.0.x_block.attn.qkv.weight"),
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
    ("flux-diffusers", "single_transformer_blocks.0.proj_mlp.weight", "x_embedder.weight"),
    ("flux-diffusers", "double_stream_modulation_img.linear.weight", "x_embedder.weight"),
    ("sd3-diffusers", "transformer_blocks.0.attn.add_q_proj.weight", "pos_embed.proj.weight"),
    ("aura-diffusers", "joint_transformer_blocks.0.ff_context.out_projection.weight"),
    ("cosmos-diffusers", "transformer_blocks.0.norm1.linear_2.weight", "patch_embed.proj.weight"),
    ("ltxv-diffusers", "time_embed.emb.timestep_embedder.linear_2.weight", "proj_in.weight"),
    ("hyvid-diffusers", "context_embedder.proj_in.weight", "x_embedder.proj.weight"),
    ("wan-diffusers", "blocks.0.attn1.norm_q.weight", "condition_embedder.time_proj.weight"),
    ("lumina2-diffusers", "cap_embedder.1.weight", "context_refiner.0.attention.to_q.weight"),
    ("lumina2-diffusers", "context_refiner.0.attn.to_q.weight", "x_embedder.weight"),
)
ARCHITECTURES = frozenset(signature[0] for signature in _SIGNATURES)
# Their rows are multiples of 320, which no K-quant block divides.
FLATTENED_ARCHITECTURES = ("sd1", "sdxl")

# Named like a layer's weight, and held as a plain parameter: routers, and norms for each head.
_WEIGHT_OF_NO_LAYER = re.compile(r"(\.gate|norm(_\w+|\d)?|\.ln_\w+)\.weight$")


def detect_architecture(names: Iterable[str]) -> str | None:
    present = {_PREFIX.sub("", name) for name in names}
    return next((found for found, *needed in _SIGNATURES if present.issuperset(needed)), None)


def notes_on(architecture: str | None) -> list[str]:
    if architecture not in ARCHITECTURES or not architecture.endswith(_DIFFUSERS):
        return []
    return [
        "The tensors have diffusers' names, so the file is for packmul.load_into and diffusers. "
        "For ComfyUI, convert the model's single-file checkpoint."
    ]


def reason_to_keep(tensor: SourceTensor, *, prefixed: bool) -> str | None:
    if prefixed and not tensor.name.startswith(DIFFUSION_PREFIX):
        return "not part of the diffusion model"
    if OUTER_LAYER.match(_PREFIX.sub("", tensor.name)):
        return "an input or output layer"
    if not _is_decoded(tensor):
        return "not the weight of a linear layer or a 2-D convolution"
    return f"at most {_SMALL} values" if tensor.size <= _SMALL else None


def kept_format(tensor: SourceTensor) -> str:
    """For a tensor that is not to be quantized. What ComfyUI-GGUF does not decode must be plain."""
    is_vector = len(tensor.shape) == 1 and tensor.format == "bf16"
    is_plain = tensor.format in INTEGER_FORMATS or (
        tensor.format == "f16" and len(tensor.shape) < 5
    )
    is_read = is_plain or is_vector or (_is_decoded(tensor) and tensor.format != "f64")
    return tensor.format if is_read else "f32"


def _is_decoded(tensor: SourceTensor) -> bool:
    """Whether it is the weight of a layer that ComfyUI-GGUF replaces with its own."""
    is_weight = tensor.name.endswith(".weight") and not _WEIGHT_OF_NO_LAYER.search(tensor.name)
    return is_weight and len(tensor.own_shape) in (2, 4)
