"""kohya's and ComfyUI's LoRAs name an image model's layers as its authors did, not as diffusers.

diffusers' own LoRA converters will not do: they drop tensors that they do not know, and assume the
published models' widths. Names here have underscores for dots, as in kohya's files.
"""

import re
from typing import Any

from torch import nn

#: Its two halves, scale and shift, are in the other order in diffusers.
SWAPPED_HALVES = "final_layer_adaLN_modulation_1"

_IMAGE_QKV = ("attn_to_q", "attn_to_k", "attn_to_v")
_TEXT_QKV = ("attn_add_q_proj", "attn_add_k_proj", "attn_add_v_proj")
# The names that start with "processor" are XLabs'.
_FLUX_DOUBLE_BLOCK = {
    "img_attn_qkv": _IMAGE_QKV,
    "img_attn_proj": ("attn_to_out_0",),
    "img_mlp_0": ("ff_net_0_proj",),
    "img_mlp_2": ("ff_net_2",),
    "img_mod_lin": ("norm1_linear",),
    "txt_attn_qkv": _TEXT_QKV,
    "txt_attn_proj": ("attn_to_add_out",),
    "txt_mlp_0": ("ff_context_net_0_proj",),
    "txt_mlp_2": ("ff_context_net_2",),
    "txt_mod_lin": ("norm1_context_linear",),
    "processor_qkv_lora1": _IMAGE_QKV,
    "processor_qkv_lora2": _TEXT_QKV,
    "processor_proj_lora1": ("attn_to_out_0",),
    "processor_proj_lora2": ("attn_to_add_out",),
}
_FLUX_SINGLE_BLOCK = {
    "linear1": (*_IMAGE_QKV, "proj_mlp"),
    "linear2": ("proj_out",),
    "modulation_lin": ("norm_linear",),
}
_FLUX_BLOCKS: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "double": ("transformer_blocks", _FLUX_DOUBLE_BLOCK),
    "single": ("single_transformer_blocks", _FLUX_SINGLE_BLOCK),
}
_FLUX_OTHERS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_text_embed_timestep_embedder_linear_1",
    "time_in_out_layer": "time_text_embed_timestep_embedder_linear_2",
    "vector_in_in_layer": "time_text_embed_text_embedder_linear_1",
    "vector_in_out_layer": "time_text_embed_text_embedder_linear_2",
    "guidance_in_in_layer": "time_text_embed_guidance_embedder_linear_1",
    "guidance_in_out_layer": "time_text_embed_guidance_embedder_linear_2",
    "final_layer_linear": "proj_out",
    SWAPPED_HALVES: "norm_out_linear",
}

_UNET_RESNET = {
    "in_layers_2": "conv1",
    "emb_layers_1": "time_emb_proj",
    "out_layers_3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_OTHERS = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}


def diffusers_names(model: nn.Module, name: str) -> list[str]:
    """The layers that hold an original layer's rows, in order. An unknown name has none."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if "FluxTransformer2DModel" in kinds:
        return _flux_names(name)
    if "UNet2DConditionModel" in kinds:
        return _unet_names(name, model.config)
    return []


def _flux_names(name: str) -> list[str]:
    if match := re.fullmatch(r"(double|single)_blocks_(\d+)_(.+)", name):
        blocks, layers = _FLUX_BLOCKS[match[1]]
        return [f"{blocks}_{match[2]}_{layer}" for layer in layers.get(match[3], ())]
    return [_FLUX_OTHERS[name]] if name in _FLUX_OTHERS else []


def _unet_names(name: str, config: Any) -> list[str]:
    if name in _UNET_OTHERS:
        return [_UNET_OTHERS[name]]
    if match := re.fullmatch(r"middle_block_([012])_(.+)", name):
        block, position, layer = "mid_block", int(match[1]) // 2, match[2]
    elif match := re.fullmatch(r"(in|out)put_blocks_(\d{1,4})_\d_(.+)", name):
        if not isinstance(config.layers_per_block, int):
            return []
        # The original numbers all steps through, and the first step down is conv_in.
        is_down = match[1] == "in"
        level, position = divmod(int(match[2]) - is_down, config.layers_per_block + 1)
        block, layer = f"{'down' if is_down else 'up'}_blocks_{level}", match[3]
    else:
        return []
    if layer in ("op", "conv"):
        return [f"{block}_{'down' if layer == 'op' else 'up'}samplers_0_conv"]
    if layer in _UNET_RESNET:
        return [f"{block}_resnets_{position}_{_UNET_RESNET[layer]}"]
    return [f"{block}_attentions_{position}_{layer}"]
