"""Fused encoder-decoders against their own modules in PyTorch."""

import contextlib
import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache

import packmul
from fused_models import assert_same, cache_of, program_runs, tokens, with_cache
from packmul._base.fused_classes import FUSED_SEQ2SEQ
from packmul.fusion.seq2seq_families import SEQ2SEQ
from packmul.fusion.source import Source
from packmul.fusion.steps import CoreSteps

LAYERS = 3
IDS = {"vocab_size": 128, "pad_token_id": 0, "decoder_start_token_id": 1, "eos_token_id": None}
DECODER = IDS | {"d_model": 64, "decoder_layers": LAYERS, "init_std": 0.15, "bos_token_id": 1}
DECODER |= {"decoder_attention_heads": 4, "decoder_ffn_dim": 96}
BOTH = DECODER | {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
T5 = {"d_model": 64, "d_kv": 24, "d_ff": 96, "num_heads": 4, "relative_attention_max_distance": 24}
MODELS = {
    "bart": BOTH | {"scale_embedding": True, "forced_eos_token_id": None},
    "t5": IDS | T5 | {"num_layers": LAYERS},
    "trocr": DECODER | {"cross_attention_hidden_size": 32},
    "whisper": BOTH | {"max_source_positions": 40, "begin_suppress_tokens": None},
}
VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
VIT |= {"intermediate_size": 32, "patch_size": 8, "initializer_range": 0.15}
ALL = list(range(LAYERS))
every_family = pytest.mark.parametrize("family", MODELS)
with_quick_steps = pytest.mark.parametrize("family", ["bart", "t5", "whisper"])


@pytest.fixture(autouse=True)
def exact_without_gradients():
    with packmul.precision("exact"), torch.no_grad():
        yield


def float_model(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **MODELS[family] | settings)
    if family == "whisper":
        return transformers.WhisperForConditionalGeneration(config)
    if family != "trocr":
        return transformers.AutoModelForSeq2SeqLM.from_config(config)
    both = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VIT), config
    )
    return transformers.VisionEncoderDecoderModel(both)


def twins(family, dtype=torch.float32, **settings):
    """The fused model, then the unfused."""
    model = float_model(family, **settings).eval()
    for name, it in model.state_dict().items():
        if it.ndim == 1 or name.endswith(("relative_attention_bias.weight", "logits_bias")):
            it += (0.2 if it.ndim == 1 else 1) * torch.randn_like(it)
    fused = model.to(dtype)
    plain = copy.deepcopy(fused)
    packmul.quantize_model(fused, "q8_0", progress=False)
    packmul.quantize_model(plain, "q8_0", fuse=False, progress=False)
    packmul.fuse(fused)
    return fused, plain


def sources(model, batch=3, length=45, seed=1):
    """Texts are padded on either side."""
    random = torch.Generator().manual_seed(seed)
    if (name := model.main_input_name) != "input_ids":
        shape = (3, 32, 32) if name == "pixel_values" else (80, 80)
        return {name: torch.randn(batch, *shape, generator=random).to(model.dtype)}
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length - 9 :] = mask[1:2, :7] = 0
    return {name: tokens(batch, length, seed) * mask, "attention_mask": mask}


def decoder_of(model):
    return next(it for it in reversed(list(model.modules())) if type(it).__name__ in SEQ2SEQ)


def layers_of(model):
    return decoder_of(model).get_submodule("block" if model.config.model_type == "t5" else "layers")


def runs_of(fused, plain, bound=1e-4, **inputs):
    """Checks the logits, and lists the decoder's layers in each program that gave them."""
    inputs = sources(fused) | {"decoder_input_ids": tokens(3, 40)} | inputs
    packmul.fuse(fused)
    with program_runs() as runs:
        ours = fused(**inputs)
    theirs = plain(**inputs)
    assert list(ours) == list(theirs)
    assert_same(ours.logits, theirs.logits, bound)
    for name in "decoder_hidden_states", "cross_attentions":
        for pair in zip(ours.get(name, ()), theirs.get(name, ()), strict=True):
            assert_same(*pair, bound)
    return [layers for layers, _ in runs if layers]


@contextlib.contextmanager
def results_of(owner, name):
    results, original = [], getattr(owner, name)

    def noting(*args):
        results.append(original(*args))
        return results[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, noting)
        yield results


def quick_steps_of(fused, plain, **options):
    """Checks the tokens and their scores, and counts the steps that ran in the core."""
    options = {"max_new_tokens": 12, "repetition_penalty": 3.0} | options
    records = {"output_scores": True, "return_dict_in_generate": True}
    theirs = plain.generate(**options, **records)
    assert len(theirs.sequences.unique()) > 4
    with results_of(CoreSteps, "run") as steps:
        ours = fused.generate(**options, **records)
    assert torch.equal(ours.sequences, theirs.sequences)
    for pair in zip(ours.scores, theirs.scores, strict=True):
        assert_same(*(it.nan_to_num(neginf=-1) for it in pair))
    assert torch.equal(fused.generate(**options), plain.generate(**options))
    return len(steps)


def test_the_tables_agree():
    assert {decoder for decoder, _ in FUSED_SEQ2SEQ.values()} == set(SEQ2SEQ)
    assert set(MODELS) == set(FUSED_SEQ2SEQ)


@every_family
def test_each_family(family):
    fused, plain = twins(family)
    report = packmul.fuse(fused)
    assert (len(report.fused), report.unfused) == (LAYERS + (LAYERS if family == "t5" else 1), {})
    assert all(map(fused.get_submodule, report.fused))
    assert runs_of(fused, plain) == runs_of(fused, plain, use_cache=False) == [ALL]
    by_layer = [[it] for it in ALL[family == "t5" :]]
    runs_of(fused, plain, output_hidden_states=True)  # in which transformers adds its hooks
    assert runs_of(fused, plain, output_hidden_states=True) == by_layer
    on_the_right = torch.arange(40) < torch.tensor([[40], [3], [33]])
    if family != "trocr":  # whose attention is eager
        on_the_left = on_the_right.flip(1)
        assert runs_of(fused, plain, decoder_attention_mask=on_the_left) == [ALL] * (family != "t5")
    assert runs_of(fused, plain, decoder_attention_mask=on_the_right) == [ALL]


@pytest.mark.parametrize(
    ("family", "settings", "runs"),
    [
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, [ALL]),
        ("trocr", {"layernorm_embedding": False}, [ALL]),
        ("trocr", {"use_learned_position_embeddings": False}, [[0], [1], [2]]),
    ],
)
def test_variants(family, settings, runs):
    assert runs_of(*twins(family, **settings)) == runs


def test_a_source_and_a_text_longer_than_a_window():
    fused, plain = twins("t5")
    inputs = sources(fused, 2, 600) | {"decoder_input_ids": tokens(2, 530)}
    assert runs_of(fused, plain, **inputs) == [ALL]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_16_bits_in_fast(family, dtype):
    fused, plain = twins(family, dtype, init_std=0.05)
    with packmul.precision("fast"):
        assert runs_of(fused, plain, 0.05) == [ALL]
        assert fused.generate(**sources(fused), max_new_tokens=3).shape[0] == 3


@every_family
def test_a_cache_goes_on_whoever_filled_it(family):
    fused, plain = twins(family)
    inputs, ids = sources(fused), tokens(3, 40)
    theirs = plain(**inputs, decoder_input_ids=ids).logits
    cache = cache_of(fused(**inputs, decoder_input_ids=ids[:, :30], use_cache=True))
    with results_of(Source, "pages") as fills, program_runs() as runs:
        for model, change, part in [
            (fused, copy.deepcopy, slice(30, 31)),
            (plain, lambda it: it, slice(31, 34)),
            (fused, lambda it: it, slice(34, 36)),
            (fused, lambda it: it.crop(-4) or pickle.loads(pickle.dumps(it)), slice(32, 40)),
        ]:
            cache = change(cache)
            ours = model(**inputs, decoder_input_ids=ids[:, part], **with_cache(cache))
            assert_same(ours.logits, theirs[:, part])
    assert ([layers for layers, _ in runs if layers], fills) == ([ALL] * 3, [])


def test_a_cache_that_is_reset_takes_another_source():
    models = twins("bart")
    results = []
    for model in models:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        for seed in 1, 2:
            inputs = sources(model, seed=seed) | with_cache(cache)
            results.append(model(**inputs, decoder_input_ids=tokens(3, 5)).logits)
            cache.reset()
    assert_same(results[1], results[3])


def test_calls_that_pytorch_must_serve():
    fused, plain = twins("bart")
    assert runs_of(fused, plain, attention_mask=torch.zeros(3, 45)) == []
    for it in fused, plain:
        it.set_attn_implementation("eager")
    assert runs_of(fused, plain, output_attentions=True) == []
    assert runs_of(fused, plain) == [ALL]
    assert_same(*(decoder_of(it)(tokens())[0] for it in (fused, plain)))


def test_a_gradient_reaches_the_source_through_a_frozen_decoder():
    gradients = []
    for model in twins("whisper"):
        states = torch.linspace(-1, 1, 640).view(1, 10, 64).requires_grad_()
        with torch.enable_grad():
            y = decoder_of(model.requires_grad_(False))(tokens(), encoder_hidden_states=states)[0]
            y.square().sum().backward()
        gradients.append(states.grad)
    assert_same(*gradients)


def double(module, inputs, output):
    return 2 * output


def hook(path):
    return lambda it: it.get_submodule(path).register_forward_hook(double)


@pytest.mark.parametrize(
    ("family", "change", "runs"),
    [
        ("bart", hook("layers.1.encoder_attn.k_proj"), [[0], [2]]),
        ("bart", hook("layernorm_embedding"), [[0], [1], [2]]),
        ("whisper", hook("embed_positions"), [[0], [1], [2]]),
        ("whisper", lambda it: it.layers[1].encoder_attn.v_proj.bias.add_(1), [ALL]),
        ("t5", hook("dropout"), [[1], [2]]),
        ("t5", hook("block.2.layer.1.dropout"), [[1]]),
        ("t5", hook("block.0.layer.0.SelfAttention.q"), []),
        ("t5", lambda it: setattr(it, "final_layer_norm", nn.Identity()), [[1], [2]]),
    ],
)
def test_a_change_takes_effect(family, change, runs):
    models = twins(family)
    for it in models:
        change(decoder_of(it))
    assert runs_of(*models) == runs
    quick_steps_of(*models, **sources(models[0]))


def test_replaced_cross_attention_fails_the_trial(monkeypatch):
    fused, plain = twins("t5")
    kind = type(layers_of(fused)[0].layer[1])
    monkeypatch.setattr(kind, "forward", lambda self, x, **_: (x, None, None))
    assert runs_of(fused, plain) == []
    assert "differs from the operators" in str(packmul.fuse(fused))


def test_peft_loras_stay_fused():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    models = []
    for it in twins("whisper"):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(it, copy.deepcopy(config)).eval())
    assert runs_of(*models) == [ALL]
    assert quick_steps_of(*models, **sources(models[0])) == 11


@with_quick_steps
def test_generate_takes_quick_steps(family):
    fused, plain = twins(family)
    assert quick_steps_of(fused, plain, **sources(fused)) == 11
    assert 0 < quick_steps_of(fused, plain, **sources(fused, 1), max_new_tokens=50) < 50


def test_samples_share_one_source():
    fused, plain = twins("bart")
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    assert quick_steps_of(fused, plain, **sources(fused), **options) == 11


@every_family
def test_beams_share_one_source(family, monkeypatch):
    fused, plain = twins(family)
    counts, distinct = [], Source._distinct.func
    noting = property(lambda it: counts.append(distinct(it)[1]) or distinct(it))
    monkeypatch.setattr(Source, "_distinct", noting)
    quick_steps_of(fused, plain, **sources(fused, 2), num_beams=3, decoder_start_token_id=1)
    assert counts == [[0, 0, 0, 1, 1, 1]] * LAYERS * 2


def test_one_source_under_several_masks():
    fused, plain = twins("bart")
    states = torch.randn(1, 45, 64).expand(3, -1, -1)
    mask = torch.arange(45) < torch.tensor([[45], [20], [20]])
    assert runs_of(fused, plain, encoder_outputs=(states,), attention_mask=mask) == [ALL]


@with_quick_steps
@pytest.mark.parametrize("has_hook", [False, True])
def test_generate_after_padded_prompts(family, has_hook):
    models = twins(family)
    mask = torch.arange(6) >= torch.tensor([[0], [2], [4]])
    prompts = {
        "decoder_input_ids": tokens(3, 6).where(mask, 0),
        "decoder_attention_mask": mask.long(),
    }
    for it in models if has_hook else ():
        it.get_output_embeddings().register_forward_hook(double)
    # Whisper's own makes such prompts from earlier segments.
    for it in models:
        it.generate = transformers.GenerationMixin.generate.__get__(it)
    assert quick_steps_of(*models, **sources(models[0]), **prompts) == 11 * (not has_hook)


def test_tokens_are_hidden_without_a_search_of_the_vocabulary(monkeypatch):
    fused, plain = twins("whisper")
    inputs = sources(fused)
    usual = plain.generate(**inputs, max_new_tokens=12, repetition_penalty=3.0)
    inputs |= {
        "suppress_tokens": [500, *usual[:, 2].tolist()],
        "begin_suppress_tokens": usual[:, 0].tolist(),
    }
    assert quick_steps_of(fused, plain, **inputs) == 11
    quick_steps_of(fused, plain, **inputs, num_beams=2)
    for kind in "SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor":
        monkeypatch.setattr(getattr(transformers, kind), "__call__", None)
    for beams in 1, 2:
        assert fused.generate(**inputs, max_new_tokens=12, num_beams=beams).shape == usual.shape


def test_generate_ends_with_the_learnt_positions():
    fused, plain = twins("bart", max_position_embeddings=20)
    inputs = sources(fused, 1, 15)
    assert quick_steps_of(fused, plain, **inputs, max_new_tokens=20) > 0
    for model in fused, plain:
        with pytest.raises((IndexError, packmul.Error)):
            model.generate(**inputs, max_new_tokens=21)


def test_whisper_tiny():
    name = "openai/whisper-tiny"
    fused, plain = (
        packmul.from_pretrained(name, "q8_0", fuse=it, progress=False) for it in (True, False)
    )
    time = torch.arange(3000) / 100
    features = torch.sin(time * torch.linspace(1, 30, 80)[:, None])[None] * (time < 4) - 0.5
    inputs = {"encoder_outputs": plain.get_encoder()(features), "language": "en"}
    inputs |= {"min_new_tokens": 12, "attention_mask": torch.ones(1, 3000).long()}
    assert quick_steps_of(fused, plain, **inputs) > 0
    inputs |= {"max_new_tokens": 12, "return_timestamps": True, "force_unique_generate_call": True}
    with results_of(CoreSteps, "run") as steps:
        assert torch.equal(fused.generate(**inputs), plain.generate(**inputs))
    assert steps
    ours, theirs = (it.generate(**inputs, return_token_timestamps=True) for it in (fused, plain))
    assert theirs["token_timestamps"].any()
    assert torch.equal(ours["token_timestamps"], theirs["token_timestamps"])


def test_nothing_keeps_a_model_alive():
    fused, _ = twins("t5")
    fused.generate(**sources(fused), max_new_tokens=3)
    gc.collect()
    gc.disable()
    try:
        decoder = weakref.ref(fused.decoder)
        del fused
        assert decoder() is None
    finally:
        gc.enable()
