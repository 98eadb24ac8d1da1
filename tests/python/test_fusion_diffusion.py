"""diffusers' transformer blocks in the core. The oracle is diffusers on the same packed weights."""

import contextlib
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, HookRegistry, ModelHook, apply_group_offloading
from diffusers.models import attention_processor
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers import transformer_flux

import packmul
import tiny_models
from accuracy import error
from flux_models import with_original_names
from fused_models import assert_same
from gguf_models import write
from lora_models import factors, randomize
from packmul.fusion.blocks import Block
from packmul.fusion.kinds import BLOCKS

pytestmark = pytest.mark.usefixtures("exact")

UNET = {"sample_size": 8, "block_out_channels": (32, 64), "layers_per_block": 1}
UNET |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 64}
UNET |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "attention_head_dim": 2}
SD3 = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "num_layers": 2}
SD3 |= {"attention_head_dim": 16, "num_attention_heads": 4, "caption_projection_dim": 64}
SD3 |= {"joint_attention_dim": 64, "pooled_projection_dim": 64}
#: The class, its settings, and how many transformer blocks it has.
MODELS = {
    "flux": ("FluxTransformer2DModel", tiny_models.FLUX, 2),
    "sd": ("UNet2DConditionModel", UNET, 4),
    "sdxl": ("UNet2DConditionModel", UNET | {"use_linear_projection": True}, 4),
    "sd3": ("SD3Transformer2DModel", SD3, 2),
    "sd3.5": (
        "SD3Transformer2DModel",
        SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": [0]},
        2,
    ),
}
DOUBLE, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"
MIDDLE = "mid_block.attentions.0.transformer_blocks.0"


def float_model(family, **settings):
    torch.manual_seed(0)
    name, usual, _ = MODELS[family]
    return varied(getattr(diffusers, name)(**usual | settings))


@torch.no_grad()
def varied(model):
    """As they start, norms are all alike, and blocks add little to their input."""
    for name, it in model.named_parameters():
        if it.ndim == 1:
            it += 0.2 * torch.randn_like(it)
        elif "transformer_blocks" in name:
            it *= 2
    return model.eval()


def packed_twins(model):
    """The fused model, then the unfused."""
    models = model, copy.deepcopy(model)
    for it, fuse in zip(models, (True, False), strict=True):
        packmul.quantize_model(it, "q8_0", pure=True, fuse=fuse, progress=False)
    return models


def twins(family, dtype=torch.float32, **settings):
    return packed_twins(float_model(family, **settings).to(dtype))


def inputs_for(model, batch=2, side=4, seed=0):
    random = torch.Generator().manual_seed(seed)

    def values(*shape):
        return torch.randn(batch, *shape, generator=random).to(model.dtype)

    inputs = {"encoder_hidden_states": values(7, 64), "timestep": values().sigmoid()}
    if isinstance(model, diffusers.UNet2DConditionModel):
        return inputs | {"sample": values(4, side, side)}
    inputs["pooled_projections"] = values(64)
    if isinstance(model, diffusers.SD3Transformer2DModel):
        return inputs | {"hidden_states": values(4, side, side)}
    ids = torch.cartesian_prod(torch.ones(1), *[torch.arange(float(side))] * 2)
    inputs |= {"img_ids": ids, "txt_ids": torch.zeros(7, 3)}
    return inputs | {"hidden_states": values(side * side, 32)}


@torch.no_grad()
def output(model, **inputs):
    return model(**inputs_for(model) | inputs)[0]


@contextlib.contextmanager
def served_calls():
    """Gathers the transformer blocks whose calls the core serves. Trials do not count."""
    served = []

    def counted(original):
        def run(self, module, arguments):
            result = original(self, module, arguments)
            if result is not None and vars(module)["_packmul_fused"]:
                served.append(module)
            return result

        return run

    kinds = {kind: kind.run for name, kind in BLOCKS.items() if "Transformer" in name}
    with pytest.MonkeyPatch.context() as patch:
        for kind, original in kinds.items():
            patch.setattr(kind, "run", counted(original))
        yield served


def runs_of(fused, plain, **inputs):
    """How many blocks ran fused, in a call that gave the unfused model's result."""
    with served_calls() as served:
        assert_same(output(fused, **inputs), output(plain, **inputs))
    return len(served)


def reasons(model):
    return {name: it for name, it in packmul.fuse(model).unfused.items() if "transformer" in name}


@pytest.mark.parametrize("family", MODELS)
def test_each_family(family):
    fused, plain = twins(family)
    count = MODELS[family][2]
    with packmul.fallbacks("error"):
        assert runs_of(fused, plain) == count
    assert reasons(fused) == {}
    assert sum("transformer_blocks" in it for it in packmul.fuse(fused).fused) == count


@pytest.mark.parametrize("family", ["flux", "sd", "sd3.5"])
def test_fast_is_within_35_db_and_as_near_as_unfused(family):
    name, settings, _ = MODELS[family]
    # The varied weights amplify any rounding, in the layers around the blocks too.
    usual = getattr(diffusers, name)(**settings).eval()
    errors = []
    for fused, plain in packed_twins(usual), twins(family):
        inputs = inputs_for(fused, side=8)
        exact = output(plain, **inputs)
        with packmul.precision("fast"):
            errors.append([error(output(it, **inputs), exact) for it in (fused, plain)])
    assert 1e-4 < errors[0][0] < 10 ** (-35 / 20)
    assert errors[1][0] < 1.25 * errors[1][1]


@pytest.mark.parametrize(("family", "side"), [("flux", 24), ("sd", 24), ("sd3.5", 48)])
def test_more_tokens_than_a_window(family, side):
    fused, plain = twins(family)
    assert runs_of(fused, plain, **inputs_for(fused, side=side)) == MODELS[family][2]


@pytest.mark.parametrize("family", ["flux", "sd", "sd3.5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_near_to_float32_as_unfused(family, dtype):
    fused, plain = twins(family, dtype)
    inputs = inputs_for(fused)
    with served_calls() as served:
        ours, theirs = output(fused), output(plain)
    assert (len(served), ours.dtype) == (MODELS[family][2], dtype)
    wide = output(plain.float(), **{name: it.float() for name, it in inputs.items()})
    assert error(ours, wide) < 1.5 * error(theirs, wide)


def test_flux_clips_float16():
    fused, plain = twins("flux", torch.float16)
    x, embedding = torch.randn(1, 3, 64).half(), torch.randn(1, 64).half()
    tables = torch.ones(6, 32), torch.zeros(6, 32)
    for name, bias in (DOUBLE, "ff_context.net.2.bias"), (SINGLE, "proj_out.bias"):
        results = []
        for block in (it.get_submodule(name) for it in (fused, plain)):
            with torch.no_grad(), served_calls() as served:
                block(x, x, embedding, tables)  # the trial needs finite results
                block.get_parameter(bias).fill_(60000)
                results.append((block(x, x, 5 * embedding, tables)[0], len(served)))
        assert [(float(y.abs().max()), runs) for y, runs in results] == [(65504, 2), (65504, 0)]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, None),
        ({"cross_attention_dim": 64, "activation_fn": "gelu", "attention_bias": True}, None),
        ({"activation_fn": "gelu-approximate", "final_dropout": True}, None),
        ({"activation_fn": "swiglu"}, "net.0 is a SwiGLU"),
        ({"norm_elementwise_affine": False}, "norm1 has no weight"),
        ({"norm_type": "ada_norm_single"}, "norms of the type ada_norm_single"),
        ({"cross_attention_dim": 64, "only_cross_attention": True}, "only to the text"),
        ({"double_self_attention": True}, "twice to the image"),
        ({"positional_embeddings": "sinusoidal", "num_positional_embeddings": 9}, "a pos_embed"),
    ],
)
@torch.no_grad()
def test_kinds_of_basic_block(settings, reason):
    fused, plain = packed_twins(varied(BasicTransformerBlock(64, 2, 48, **settings)))
    inputs = torch.randn(2, 9, 64), None, torch.randn(2, 5, 64), None, torch.randn(2, 6 * 64)
    if "cross_attention_dim" not in settings:
        inputs = *inputs[:2], None, *inputs[3:]
    with served_calls() as served:
        assert_same(fused(*inputs), plain(*inputs))
    assert len(served) == (reason is None)
    assert reason is None or reason in packmul.fuse(fused).unfused[""]


def flux_pipeline(model):
    absent = "vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, transformer=model, **dict.fromkeys(absent))
    return pipeline, {"pooled_prompt_embeds": torch.ones(2, 64)}


def unet_pipeline(model):
    absent = "vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"
    parts = dict.fromkeys(absent) | {"requires_safety_checker": False}
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(unet=model, scheduler=scheduler, **parts)
    return pipeline, {"negative_prompt_embeds": torch.ones(2, 7, 64)}


def image_of(model):
    is_flux = isinstance(model, diffusers.FluxTransformer2DModel)
    pipeline, options = (flux_pipeline if is_flux else unet_pipeline)(model)
    pipeline.set_progress_bar_config(disable=True)
    options |= {"height": 64, "width": 64, "num_inference_steps": 3, "output_type": "latent"}
    text = inputs_for(model)["encoder_hidden_states"]
    return pipeline(prompt_embeds=text, generator=torch.Generator().manual_seed(0), **options)[0]


@pytest.mark.parametrize("family", ["flux", "sd"])
def test_a_pipeline(family):
    fused, plain = twins(family)
    with served_calls() as served:
        assert_same(image_of(fused), image_of(plain))
    assert len(served) == 3 * MODELS[family][2]


def test_diffusers_own_cache_skips_the_same_blocks():
    models = twins("flux", num_layers=2)
    for it in models:
        it.enable_cache(FirstBlockCacheConfig(threshold=1e3))
    with served_calls() as served:
        assert_same(*map(image_of, models))
    assert len(served) == 3 + 1 + 1


def test_every_way_to_load_fuses(tmp_path):
    kind, floats, packed = diffusers.FluxTransformer2DModel, tmp_path / "a", tmp_path / "b"
    float_model("flux").save_pretrained(floats)
    fused, plain = (
        kind.from_pretrained(floats, quantization_config=packmul.PackmulConfig("q8_0", fuse=fuse))
        for fuse in (True, False)
    )
    assert runs_of(fused, plain) == 2
    plain.save_pretrained(packed)
    filled = float_model("flux")
    packmul.load_into(filled, packed / "diffusion_pytorch_model.safetensors")
    copies = copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))
    for it in kind.from_pretrained(packed), filled, *copies:
        assert runs_of(it, plain) == 2


def test_a_gguf_whose_projections_share_one_tensor(tmp_path):
    model, path = float_model("flux"), tmp_path / "flux.gguf"
    write(path, "flux", with_original_names(model.state_dict()), format="q4_0")
    packmul.load_into(model, path)
    assert runs_of(model, tiny_models.dense_twin(model)) == 2


@pytest.mark.parametrize("family", ["flux", "sd"])
def test_loras_stay_fused(family):
    fused, plain = models = twins(family)
    count, results = MODELS[family][2], [output(fused)]
    targets = "to_q", "to_v", "to_out.0", "add_k_proj", "net.0.proj", "linear", "proj_mlp"
    lora = {}
    for name, it in fused.named_modules():
        if name.endswith(targets) and "transformer_blocks" in name:
            lora |= factors(name, *it.weight.shape)
    options = "joint_attention_kwargs" if family == "flux" else "cross_attention_kwargs"

    def check(**inputs):
        assert runs_of(fused, plain, **inputs) == count
        results.append(output(fused, **inputs))
        assert error(*results[-2:]) > 1e-2

    for it in models:
        packmul.add_lora(it, lora)
    check()
    for it in models:
        it.add_adapter(peft.LoraConfig(r=4, target_modules=list(targets)))
        randomize(it)
    check()
    check(**{options: {"scale": 0.25}})
    for it in models:
        it.disable_adapters()
    check()


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def test_a_hook_inside_unfuses_that_block_until_it_is_removed():
    fused, plain = models = twins("flux")
    assert runs_of(fused, plain) == 2
    layers = (it.get_submodule(f"{SINGLE}.attn") for it in models)
    registries = list(map(HookRegistry.check_if_exists_or_initialize, layers))
    for _ in range(2):
        for it in registries:
            it.register_hook(Doubling(), "doubling")
        assert runs_of(fused, plain) == 1
        assert reasons(fused) == {SINGLE: "attn has a hook, or a forward of its own"}
        for it in registries:
            it.remove_hook("doubling")
        assert runs_of(fused, plain) == 2


@pytest.mark.parametrize(("level", "runs"), [("block_level", 2), ("leaf_level", 0)])
def test_offloading(level, runs):
    fused, plain = twins("flux")
    apply_group_offloading(fused, "cpu", offload_type=level, num_blocks_per_group=1)
    assert [runs_of(fused, plain), runs_of(fused, plain)] == [runs, runs]


@pytest.mark.parametrize(
    ("family", "name", "change", "reason"),
    [
        ("flux", DOUBLE, lambda it: it.attn.fuse_projections(), "attn has fused its projections"),
        ("flux", SINGLE, lambda it: it.attn.set_attention_backend("_native_math"), "_native_math"),
        ("flux", DOUBLE, lambda it: setattr(it.ff.net[1].train(), "p", 1.0), "drops out"),
        ("flux", DOUBLE, lambda it: setattr(it, "norm2", torch.nn.LayerNorm(64)), "has weights"),
        ("sd", MIDDLE, lambda it: it.attn2.set_attention_slice(1), "SlicedAttnProcessor"),
        ("sd", MIDDLE, lambda it: setattr(it.attn1, "residual_connection", True), "residual"),
        ("sd", MIDDLE, lambda it: it.set_chunk_feed_forward(1), "in chunks"),
    ],
)
def test_a_change_unfuses_that_block(family, name, change, reason):
    fused, plain = models = twins(family)
    output(fused)
    for it in models:
        change(it.get_submodule(name))
    assert runs_of(fused, plain) == MODELS[family][2] - 1
    assert list(reasons(fused)) == [name]
    assert reason in reasons(fused)[name]


def test_an_ip_adapter():
    fused, plain = models = twins("flux")
    output(fused)
    for it in models:
        torch.manual_seed(0)
        processor = transformer_flux.FluxIPAdapterAttnProcessor(64, 64)
        it.get_submodule(DOUBLE).attn.set_processor(processor)
    images = {"ip_hidden_states": [torch.randn(2, 4, 64)]}
    assert runs_of(fused, plain, joint_attention_kwargs=images) == 0
    assert reasons(fused) == {DOUBLE: "attn has the processor FluxIPAdapterAttnProcessor"}


def test_replaced_code_and_a_backend_for_all(monkeypatch):
    fused, plain = twins("flux")
    with attention_backend("_native_math"):
        assert runs_of(fused, plain) == 0
    assert runs_of(fused, plain) == 2
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda x, *_, **__: x)
    assert runs_of(fused, plain) == 0
    assert "in a trial" in reasons(fused)[SINGLE]

    fused, plain = twins("sd")
    assert runs_of(fused, plain) == 4
    monkeypatch.setattr(attention_processor.AttnProcessor2_0, "__call__", lambda _, a, x, **k: x)
    assert runs_of(fused, plain) == 0


def test_masks_run_in_pytorch():
    mask = torch.ones(2, 7 + 16, dtype=torch.bool)
    mask[0, 3:7] = False
    assert runs_of(*twins("sd"), encoder_attention_mask=mask[:, :7]) == 0
    assert runs_of(*twins("flux"), joint_attention_kwargs={"attention_mask": mask}) == 0


@torch.no_grad()
def test_unusual_arguments_do_what_they_would():
    ours, theirs = (it.get_submodule(DOUBLE) for it in twins("flux"))
    x, embedding, angles = torch.randn(2, 3, 64), torch.randn(2, 64), torch.randn(6, 32)
    tables = angles.repeat_interleave(2, 1)[:, :32].cos(), torch.zeros(6, 32)
    for arguments, runs in [
        ((x.mT.contiguous().mT, x[:1].expand(2, 3, 64), embedding, tables), 1),
        ((x, x, embedding[:1], tables), 0),
        ((x, x, embedding), 0),
        ((x, x, embedding, (angles.cos(), angles.sin())), 0),
    ]:
        with served_calls() as served:
            assert_same(torch.cat(ours(*arguments)), torch.cat(theirs(*arguments)))
        assert len(served) == runs
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours(x[..., :32], x, embedding, tables)


@pytest.mark.parametrize("family", ["flux", "sd"])
def test_gradients(family):
    fused, plain = (it.requires_grad_(False) for it in twins(family))
    gradients = []
    with served_calls() as served:
        for it in fused, plain:
            inputs = inputs_for(it)
            text = inputs["encoder_hidden_states"].requires_grad_()
            gradients += torch.autograd.grad(it(**inputs)[0].square().sum(), text)
        assert not served
        fused(**inputs_for(fused))
    assert len(served) == MODELS[family][2]
    assert_same(*gradients)


def test_threads_share_a_model_that_was_first_used_in_inference_mode():
    fused, _ = twins("flux")
    with torch.inference_mode():
        output(fused)

    def run(seed):
        return output(fused, **inputs_for(fused, side=12, seed=seed))

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(4) as four:
        assert all(map(torch.equal, list(one.map(run, range(8))), four.map(run, range(8))))


def test_a_deleted_block_is_freed_at_once():
    fused, _ = twins("flux")
    output(fused)
    block = fused.get_submodule(SINGLE)
    programs = vars(block)["_packmul_fused"].programs
    assert isinstance(programs, Block)
    held = [weakref.ref(it) for it in (programs, block.proj_out.weight._storage.tiles)]
    gc.disable()
    try:
        del fused.single_transformer_blocks[0], block, programs
        assert [it() for it in held] == [None, None]
    finally:
        gc.enable()


def test_it_needs_no_transformers(run_python):
    run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["transformers", "peft", "torchao"]))
        import packmul
        from diffusers.models.attention import BasicTransformerBlock

        block = BasicTransformerBlock(64, 2, 32)
        packmul.quantize_model(block, "q8_0", pure=True)
        assert packmul.fuse(block).fused == [""]
    """)
