"""diffusers' from_pretrained and save_pretrained with packed weights, for models and pipelines."""

import pickle
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from diffusers import PipelineQuantizationConfig, UNet2DConditionModel
from torch import nn

import packmul
from packmul import Error, PackedTensor, PackmulConfig
from saved_models import TOKENS, assert_same_weights, file_bytes, weight_bytes

Q8 = PackmulConfig("q8_0", pure=True)


def unet():
    return UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    ).eval()


def output(model):
    noise = torch.linspace(-1, 1, 64, dtype=model.dtype).view(1, 4, 4, 4)
    with torch.no_grad():
        return model(noise, 5, noise.view(1, 2, 32)).sample


def packed(model, format="q8_0", **options):
    packmul.quantize_model(model, format, pure=True, progress=False, **options)
    return model


def reloaded(model, folder, tolerance=0, **options):
    model.save_pretrained(folder, **options)
    loaded, info = type(model).from_pretrained(
        folder, output_loading_info=True, variant=options.get("variant")
    )
    assert not any(info.values()), info
    assert_same_weights(loaded, model)
    torch.testing.assert_close(output(loaded), output(model), rtol=0, atol=tolerance)
    return loaded


def test_packing_on_load_equals_loading_then_packing(tmp_path):
    original, formats = unet(), {"to_k": "q5_0", "to_v": None}
    original.save_pretrained(tmp_path / "floats", max_shard_size="500KB")
    config = PackmulConfig("q4_k", layer_formats=formats, filter=lambda name, layer: True)
    with packmul.fallbacks("error"):
        model = UNet2DConditionModel.from_pretrained(
            tmp_path / "floats", quantization_config=config
        )
    report = packmul.quantize_model(original, "q4_k", layer_formats=formats, progress=False)
    assert model.quantization_report == report
    assert isinstance(model.mid_block.attentions[0].proj_in.weight, PackedTensor)  # 1 x 1
    assert_same_weights(model, original)
    assert_same_weights(pickle.loads(pickle.dumps(model)), model)
    assert reloaded(model, tmp_path / "packed").config.quantization_config.layer_formats == formats


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "60KB", "variant": "small"}, {"safe_serialization": False}]
)
def test_round_trip(options, tmp_path):
    model = packed(unet())
    with packmul.fallbacks("error"):
        reloaded(model, tmp_path, **options)
    assert "quantization_config" not in model.config
    assert file_bytes(tmp_path) < weight_bytes(model) + 60_000


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
def test_by_hand_with_a_tie_a_transposed_weight_and_a_delta(tmp_path):
    model = unet()
    attention = model.mid_block.attentions[0].transformer_blocks[0].attn1
    weight = packmul.quantize(attention.to_q.weight, "q4_0")
    attention.to_q.weight = attention.to_k.weight = nn.Parameter(weight, requires_grad=False)
    attention.to_v.weight = nn.Parameter(packmul.quantize(torch.eye(64), "q8_0").t(), False)
    attention.to_v.weight.data += 0.01
    loaded = reloaded(model, tmp_path, max_shard_size="200KB")
    attention = loaded.mid_block.attentions[0].transformer_blocks[0].attn1
    assert attention.to_q.weight is attention.to_k.weight


@pytest.mark.parametrize("config", [Q8, None], ids=["floats", "saved"])
class TestLoadedModel:
    @pytest.fixture
    def open_model(self, config, tmp_path):
        (unet() if config else packed(unet())).save_pretrained(tmp_path)
        loader = UNet2DConditionModel.from_pretrained
        return lambda **options: loader(tmp_path, quantization_config=config, **options)

    def test_memory_counts_packed_bytes(self, open_model):
        size, float_size = weight_bytes(open_model()), weight_bytes(unet())
        model = open_model(device_map="auto", max_memory={"cpu": float_size - 1})
        assert model.get_memory_footprint() == size < float_size
        with pytest.raises(Error, match="on 'disk'"):
            open_model(device_map="auto", max_memory={"cpu": size // 2})

    def test_casts(self, open_model):
        model = open_model(torch_dtype=torch.bfloat16)
        assert {it.dtype for it in model.parameters()} == {torch.bfloat16}
        assert output(model.to(torch.float32)).dtype == torch.float32
        assert model.half().time_embedding.linear_1.weight.format == "q8_0"

    def test_dequantize_gives_an_ordinary_model(self, open_model, tmp_path):
        model = open_model().dequantize()
        assert {type(it) for it in model.parameters()} == {nn.Parameter}
        # An older PyTorch's dense results change in the last bits when a model is reloaded.
        assert "quantization_config" not in reloaded(model, tmp_path / "dense", 1e-5).config

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_leaves_no_file_mapped(self, open_model, tmp_path):
        model = open_model()
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        assert output(model).isfinite().all()


def test_from_single_file(tmp_path):
    model, file = unet(), tmp_path / "packed.safetensors"
    model.save_pretrained(tmp_path)
    packmul.save(packed(model).state_dict(), file)
    floats = tmp_path / "diffusion_pytorch_model.safetensors"
    for source, config in (floats, Q8), (file, PackmulConfig(None)), (file, PackmulConfig("q4_0")):
        options = {"config": str(tmp_path), "quantization_config": config}
        loaded = UNet2DConditionModel.from_single_file(str(source), **options)
        assert_same_weights(loaded, model)
    reloaded(loaded, tmp_path / "again")


def test_a_model_of_another_size_is_refused(tmp_path):
    packed(unet()).save_pretrained(tmp_path)
    with pytest.raises(Error, match=r"to_k.weight' has the shape \[64, 32\], but .* \[64, 64\]"):
        UNet2DConditionModel.from_pretrained(tmp_path, cross_attention_dim=64)


def pipeline():
    text = transformers.CLIPTextConfig(
        vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1
    )
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=None,
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def image(pipe):
    pipe.set_progress_bar_config(disable=True)
    with torch.no_grad():
        prompt = pipe.text_encoder(TOKENS[:1])[0]
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    return pipe(prompt_embeds=prompt, height=8, width=8, generator=torch.manual_seed(0), **options)[
        0
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_mapping": {"unet": Q8, "text_encoder": Q8}},
        {
            "quant_backend": "packmul",
            "quant_kwargs": {"format": "q8_0", "pure": True},
            "components_to_quantize": ["unet", "text_encoder"],
        },
    ],
)
def test_a_pipeline_is_packed_on_load_and_round_trips(settings, tmp_path):
    original = pipeline()
    original.save_pretrained(tmp_path / "floats")
    packed(original.unet), packed(original.text_encoder)

    def load(folder, **options):
        return diffusers.DiffusionPipeline.from_pretrained(folder, tokenizer=None, **options)

    first = load(tmp_path / "floats", quantization_config=PipelineQuantizationConfig(**settings))
    first.save_pretrained(tmp_path / "packed")
    for pipe in first, load(tmp_path / "packed"):
        for name in "unet", "text_encoder", "vae":
            assert_same_weights(getattr(pipe, name), getattr(original, name))
        assert torch.equal(image(pipe), image(original))
    assert first.to(torch.bfloat16).unet.dtype == torch.bfloat16


def test_an_import_before_the_libraries_is_light_and_enough(tmp_path, run_python):
    pipe = pipeline()
    packed(pipe.unet, "q5_0").save_pretrained(tmp_path / "unet")
    packed(pipe.text_encoder, "q4_0").save_pretrained(tmp_path / "text")
    printed = run_python(f"""
        import importlib.util, os, sys, packmul
        print(sys.modules.keys() & {{"torch", "transformers", "diffusers", "safetensors"}})
        importlib.util.find_spec("transformers.modeling_utils")
        import diffusers, transformers
        os.chdir({str(tmp_path)!r})
        print(next(transformers.AutoModel.from_pretrained("text").parameters()).format)
        print(diffusers.AutoModel.from_pretrained("unet").time_embedding.linear_1.weight.format)
    """)
    assert printed.split() == ["set()", "q4_0", "q5_0"]
