"""A whole diffusers pipeline from GGUF files under ComfyUI's names, judged by the dense one."""

import copy
from unittest import mock

import accelerate
import diffusers
import gguf
import pytest
import tokenizers
import torch
import transformers

import packmul
from flux_models import with_original_names
from gguf_models import stored_keys, stored_tensors, write
from tiny_models import ENCODER, FLUX, T5, formats

WORDS = ["<pad>", "<unk>", "a", "cat", "on", "the", "moon", "</s>"]
PACKED_PARTS = ("transformer", "text_encoder", "text_encoder_2")


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", model_max_length=8
    )


def rounded_by_gguf(model):
    """Gives the matrices values that q4_0 holds, so that the dense pipeline is an oracle."""
    kind = gguf.GGMLQuantizationType.Q4_0
    for weight in model.parameters():
        if weight.ndim == 2 and weight.shape[1] % 32 == 0:
            blocks = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.from_numpy(gguf.dequantize(blocks, kind))
    return model.eval()


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(**ENCODER, vocab_size=8, bos_token_id=0, eos_token_id=7)
    t5 = transformers.T5Config(**T5, feed_forward_proj="gated-gelu")
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[32, 64],
        latent_channels=8,
        scaling_factor=0.36,
        shift_factor=0.12,
    )
    transformer = diffusers.FluxTransformer2DModel(
        **FLUX | {"num_layers": 2, "num_single_layers": 2, "guidance_embeds": True}
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=rounded_by_gguf(transformers.CLIPTextModel(clip)),
        tokenizer=tokenizer(),
        text_encoder_2=rounded_by_gguf(transformers.T5EncoderModel(t5)),
        tokenizer_2=tokenizer(),
        transformer=rounded_by_gguf(transformer),
    )


@pytest.fixture(scope="module")
def files(dense, tmp_path_factory):
    """Black Forest Labs' names for Flux, llama.cpp's for T5, and the checkpoint's for CLIP."""
    folder, t5 = tmp_path_factory.mktemp("comfy"), dense.text_encoder_2
    flux = with_original_names(dense.transformer.state_dict())
    clip = {
        "text_model." + name.removeprefix("text_model."): value
        for name, value in dense.text_encoder.state_dict().items()
    }
    clip |= {"text_projection.weight": torch.eye(64), "logit_scale": torch.ones(1)}
    contents = {
        "transformer": ("flux", {f"model.diffusion_model.{k}": v for k, v in flux.items()}, None),
        "text_encoder": ("clip", clip, None),
        "text_encoder_2": (
            "t5encoder",
            stored_tensors("t5encoder", t5),
            stored_keys("t5encoder", t5.config),
        ),
    }
    return {
        part: write(folder / f"{part}.gguf", *content, format="q4_0")
        for part, content in contents.items()
    }


@pytest.fixture
def pipeline(dense, files):
    with torch.device("meta"):
        parts = {
            "transformer": type(dense.transformer).from_config(dense.transformer.config).eval(),
            "text_encoder": type(dense.text_encoder)(dense.text_encoder.config).eval(),
        }
    for name, model in parts.items():
        packmul.load_into(model, files[name], progress=False)
    parts["text_encoder_2"] = packmul.from_pretrained(files["text_encoder_2"], progress=False)
    parts["vae"] = copy.deepcopy(dense.vae)
    with packmul.fallbacks("error"):
        yield diffusers.FluxPipeline(**dense.components | parts)


def draw(pipeline, precision="exact"):
    pipeline.set_progress_bar_config(disable=True)
    # Given, since an older PyTorch draws other noise for each dtype.
    shape = 1, (8 // pipeline.vae_scale_factor) ** 2, pipeline.transformer.config.in_channels
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with packmul.precision(precision):
        return pipeline(
            "a cat on the moon </s>",
            height=16,
            width=16,
            num_inference_steps=4,
            max_sequence_length=8,
            latents=noise,
            output_type="pt",
        ).images.float()


def psnr(image, reference):
    return -10 * (image - reference).square().mean().log10().item()


def all_formats(pipeline):
    return {part: formats(getattr(pipeline, part)) for part in PACKED_PARTS}


@pytest.fixture(scope="module")
def expected(dense):
    image = draw(dense)
    assert image.std() > 0.1  # any two flat images would agree
    return image


@pytest.mark.parametrize("is_fused", [False, True])
def test_exact_is_the_dense_pipeline_and_fast_is_near_it(pipeline, expected, is_fused):
    if is_fused:
        pipeline.transformer.fuse_qkv_projections()
        fused = [name for name in formats(pipeline.transformer) if "qkv" in name]
        assert len(fused) == 6
    assert all(set(held.values()) == {"q4_0"} for held in all_formats(pipeline).values())
    exact = draw(pipeline)
    assert psnr(exact, expected) > 100
    assert 35 < psnr(draw(pipeline, "fast"), exact) < 100


def test_fused_layers_do_the_work_until_they_are_unfused(pipeline, expected):
    transformer, calls = pipeline.transformer, []
    transformer.fuse_qkv_projections()
    transformer.transformer_blocks[0].attn.to_qkv.register_forward_hook(lambda *_: calls.append(1))
    draw(pipeline)
    transformer.unfuse_qkv_projections()
    assert psnr(draw(pipeline), expected) > 100
    assert len(calls) == 4


@pytest.mark.parametrize("part", PACKED_PARTS)
def test_the_image_depends_on_each_packed_part(pipeline, expected, part):
    model = getattr(pipeline, part)
    for name in formats(model):
        weight = model.get_parameter(name)
        weight.data = weight.data.scaled(2)
    assert psnr(draw(pipeline), expected) < 70


def test_with_a_packed_vae(pipeline, expected):
    report = packmul.quantize_model(pipeline.vae, "q8_0", pure=True, progress=False)
    assert report["decoder.up_blocks.1.resnets.0.conv_shortcut"].format == "q8_0"
    assert psnr(draw(pipeline, "fast"), expected) > 35


def test_in_bfloat16(pipeline, expected):
    before = all_formats(pipeline)
    assert psnr(draw(pipeline.to(torch.bfloat16), "fast"), expected) > 30
    assert all_formats(pipeline) == before


def offload_groups(pipeline, **options):
    for part in PACKED_PARTS:
        cpu = torch.device("cpu")
        diffusers.hooks.apply_group_offloading(getattr(pipeline, part), cpu, cpu, **options)


def offload_sequentially(pipeline):
    """diffusers would ask for "cpu:0", with which accelerate fails on dense weights too."""
    offload = accelerate.cpu_offload
    with mock.patch(
        "accelerate.cpu_offload", lambda model, _, **more: offload(model, "cpu", **more)
    ):
        pipeline.enable_sequential_cpu_offload(device="cpu")


OFFLOADING = {
    "sequential": offload_sequentially,
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    "leaves": lambda pipeline: offload_groups(pipeline, offload_type="leaf_level"),
    "blocks": lambda pipeline: offload_groups(pipeline, num_blocks_per_group=1),
}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("way", OFFLOADING)
def test_offloading(pipeline, expected, way, is_fused):
    """The CPU stands in for the accelerator."""
    if is_fused:
        pipeline.transformer.fuse_qkv_projections()
    before = all_formats(pipeline)
    OFFLOADING[way](pipeline)
    for _ in range(2):
        assert psnr(draw(pipeline), expected) > 100
    assert all_formats(pipeline) == before
    assert pipeline.transformer.proj_out.weight.is_meta == (way == "sequential")
