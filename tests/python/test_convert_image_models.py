"""Converted image models, read by the rules of ComfyUI-GGUF's loader.

That loader decodes the weights of the kinds of layer that it replaces, and bfloat16 vectors. Any
other tensor reaches the model as it is stored, so it must be F32 or F16.
"""

import diffusers
import gguf
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import packmul
from accuracy import error

KNOWN = "flux sd1 sdxl sd3 aura hidream cosmos ltxv hyvid wan lumina2 qwen_image"
REPLACED = (nn.Linear, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.GroupNorm)
LINEAR = nn.Linear(256, 256)
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}

#: Parts of each under the authors' names: a layer, or the shape of a bare parameter.
ORIGINALS = {
    "wan": {
        "blocks.0.self_attn.q": LINEAR,
        "blocks.0.self_attn.norm_q": nn.RMSNorm(256),
        "blocks.0.modulation": (1, 6, 256),
        "head.modulation": (1, 2, 256),
        "img_emb.emb_pos": (1, 8, 256),
        "patch_embedding": nn.Conv3d(4, 256, (1, 2, 2)),
        "audio_encoder.conv": nn.Conv1d(32, 64, 3),
    },
    "ltxv": {
        "transformer_blocks.0.attn1.to_q": LINEAR,
        "adaln_single.emb.timestep_embedder.linear_2": LINEAR,
        "patchify_proj": LINEAR,
        "transformer_blocks.0.scale_shift_table": (6, 256),
        "scale_shift_table": (2, 256),
    },
    "hidream": {
        "double_stream_blocks.0.block.ff_i.shared_experts.w3": LINEAR,
        "double_stream_blocks.0.block.ff_i.gate.weight": (8, 256),
    },
    "lumina2": {
        "context_refiner.0.attention.qkv": LINEAR,
        "cap_embedder.1": LINEAR,
        "x_pad_token": (1, 256),
        "cap_pad_token": (1, 256),
    },
    "cosmos": {
        "blocks.0.adaln_modulation_cross_attn.1": LINEAR,
        "extra_pos_embedder.pos_emb_h": (16, 256),
    },
    "aura": {
        "double_layers.3.modX.1": LINEAR,
        "register_tokens": (1, 8, 256),
        "positional_encoding": (1, 64, 256),
    },
    "sd3": {"joint_blocks.0.x_block.attn.qkv": LINEAR, "pos_embed": (1, 64, 256)},
    "sd1": {"input_blocks.3.0.op": nn.Conv2d(320, 320, 3), "input_blocks.0.0": nn.Conv2d(4, 32, 3)},
}
BY_DIFFUSERS = {
    "Flux": ("flux-diffusers", HEADS | {"num_single_layers": 1, "joint_attention_dim": 32}),
    "SD3": ("sd3-diffusers", HEADS | {"joint_attention_dim": 32, "caption_projection_dim": 32}),
    "Wan": ("wan-diffusers", HEADS | {"text_dim": 32, "ffn_dim": 64}),
    "LTXVideo": ("ltxv-diffusers", HEADS | {"caption_channels": 32, "cross_attention_dim": 32}),
    "Cosmos": ("cosmos-diffusers", HEADS),
    "HunyuanVideo": ("hyvid-diffusers", HEADS | {"num_single_layers": 1, "text_embed_dim": 32}),
    "QwenImage": ("qwen_image", HEADS | {"joint_attention_dim": 32}),
    "HiDreamImage": (
        "hidream",
        HEADS | {"num_single_layers": 1, "patch_size": 2, "caption_channels": [32, 32]},
    ),
}


def assert_loader_reads(path, tensors, replaced):
    """Gives the file's architecture. `replaced` names the layers whose weights are decoded."""
    reader = gguf.GGUFReader(path)
    assert {it.name for it in reader.tensors} == tensors.keys()
    for stored in reader.tensors:
        shape, kind = stored.shape.tolist()[::-1], stored.tensor_type.name
        if (field := reader.get_field(f"comfy.gguf.orig_shape.{stored.name}")) is not None:
            assert field.types == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]
            shape = field.contents()
        is_decoded = stored.name.rpartition(".")[0] in replaced or (kind, len(shape)) == ("BF16", 1)
        assert is_decoded or kind in ("F32", "F16"), stored.name
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)).view(shape)
        wanted = tensors[stored.name].float()
        assert values.shape == wanted.shape
        assert torch.equal(values, wanted) or (is_decoded and error(values, wanted) < 0.1)
    assert any(it.tensor_type.name.startswith(("Q", "IQ")) for it in reader.tensors)
    return reader.get_field("general.architecture").contents()


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "net.", "model."])
@pytest.mark.parametrize("architecture", ORIGINALS)
def test_a_single_file_checkpoint_loads(architecture, prefix, tmp_path):
    tensors, replaced = {}, set()
    for name, part in ORIGINALS[architecture].items():
        if isinstance(part, tuple):
            tensors[prefix + name] = torch.randn(part).bfloat16()
            continue
        tensors |= {f"{prefix}{name}.{k}": it.bfloat16() for k, it in part.state_dict().items()}
        replaced |= {prefix + name} if isinstance(part, REPLACED) else set()
    save_file(tensors, tmp_path / "m.safetensors")
    packmul.convert(tmp_path / "m.safetensors", tmp_path / "m.gguf", "q8_0", progress=False)
    packmul.convert(tmp_path / "m.gguf", tmp_path / "again.gguf", "q4_k", progress=False)
    for name in ("m.gguf", "again.gguf"):
        assert assert_loader_reads(tmp_path / name, tensors, replaced) == architecture


@pytest.mark.parametrize("family", BY_DIFFUSERS)
def test_a_diffusers_folder_is_labelled_by_who_can_read_it(family, tmp_path, capsys):
    label, sizes = BY_DIFFUSERS[family]
    kind = getattr(diffusers, f"{family}Transformer2DModel", None)
    model = (kind or getattr(diffusers, f"{family}Transformer3DModel"))(**sizes).bfloat16()
    model.save_pretrained(tmp_path)
    packmul.convert(tmp_path, tmp_path / "m.gguf", "q8_0", progress=False)
    replaced = {name for name, it in model.named_modules() if isinstance(it, REPLACED)}
    assert assert_loader_reads(tmp_path / "m.gguf", model.state_dict(), replaced) == label
    assert ("For ComfyUI, convert" in capsys.readouterr().err) == (label not in KNOWN.split())
    packmul.load_into(model, tmp_path / "m.gguf", progress=False)
    outer = [it for name, it in model.named_parameters() if name.startswith("proj_out")]
    assert not any(isinstance(it, packmul.PackedTensor) for it in outer)
