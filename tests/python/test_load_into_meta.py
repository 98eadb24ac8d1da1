"""A model that is built on the meta device loses the tensors that its constructor computes."""

import diffusers
import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import packmul
from tiny_models import DECODER

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
AXES = {"axes_dims_rope": (4, 6, 6)}
WAN = HEADS | {"text_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32}
SIZES = {
    "QwenImageTransformer2DModel": HEADS | AXES | {"joint_attention_dim": 32},
    "WanTransformer3DModel": WAN,
    "SkyReelsV2Transformer3DModel": WAN,
    "ChromaTransformer2DModel": HEADS
    | AXES
    | {"num_single_layers": 1, "joint_attention_dim": 32, "approximator_hidden_dim": 32},
    "CogVideoXTransformer3DModel": HEADS
    | {"text_embed_dim": 32, "sample_width": 8, "sample_height": 8, "sample_frames": 5},
    "DiTTransformer2DModel": HEADS,
    "Lumina2Transformer2DModel": {
        "hidden_size": 48,
        "num_layers": 1,
        "num_refiner_layers": 1,
        "num_attention_heads": 4,
        "num_kv_heads": 2,
        "axes_dim_rope": (4, 4, 4),
        "cap_feat_dim": 32,
    },
    "PriorTransformer": HEADS | {"embedding_dim": 32},
    "AutoencoderOobleck": {"encoder_hidden_size": 8, "decoder_channels": 4},
}


def reloaded(make, tmp_path):
    """The model as its constructor makes it, and the same from the meta device and a file."""
    original = make().eval()
    packmul.save(original.state_dict(), tmp_path / "m.safetensors")
    with torch.device("meta"):
        model = make().eval()
    packmul.load_into(model, tmp_path / "m.safetensors", progress=False)
    return original, model


def computed_tensors(model):
    return {
        (layer, name, index): leaf
        for layer, module in model.named_modules()
        for name, value in vars(module).items()
        for index, leaf in enumerate(tree_leaves(value))
        if type(leaf) is torch.Tensor and name != "weight"  # which weight_norm makes on each call
    }


@pytest.mark.parametrize("name", SIZES)
def test_diffusers_models_get_them_back(name, tmp_path):
    original, model = reloaded(lambda: getattr(diffusers, name)(**SIZES[name]), tmp_path)
    torch.testing.assert_close(computed_tensors(model), computed_tensors(original), rtol=0, atol=0)
    assert not any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_qwen_image_runs_inside_another_module(dtype, tmp_path):
    name = "QwenImageTransformer2DModel"
    original, model = reloaded(
        lambda: nn.Sequential(getattr(diffusers, name)(**SIZES[name])).to(dtype), tmp_path
    )
    inputs = {
        "hidden_states": torch.randn(1, 16, 64, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, 5, 32, dtype=dtype),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [(1, 4, 4)],
    }
    assert torch.equal(model[0](**inputs).sample, original[0](**inputs).sample)


def test_a_transformers_model_gets_its_attributes_back(tmp_path):
    class WithTable(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.norm.table = torch.arange(4.0)

    _, model = reloaded(lambda: WithTable(transformers.LlamaConfig(**DECODER)), tmp_path)
    assert model.norm.table.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("hold", [lambda it: it, lambda it: {"of": [it]}])
def test_any_other_module_is_refused_before_it_runs(hold, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4))
        model[0].table = hold(torch.arange(4.0))
        return model

    with pytest.raises(packmul.Error, match=r"\(0\.table\).*init_empty_weights"):
        reloaded(make, tmp_path)


def test_a_recurrent_layers_list_of_weights_is_not_lost(tmp_path):
    original, model = reloaded(lambda: nn.LSTM(4, 4), tmp_path)
    x = torch.randn(3, 4)
    assert torch.equal(model(x)[0], original(x)[0])
