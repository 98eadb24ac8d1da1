"""Fused encoders against their own modules in PyTorch."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.models.data2vec.modeling_data2vec_text import Data2VecTextLayer

import packmul
from fused_models import assert_same, continued, program_runs, tokens
from fused_models import twins as decoder_twins
from packmul._base.fused_classes import FUSED_BLOCKS, FUSED_ENCODERS
from packmul.fusion.encoder_families import ENCODERS
from packmul.fusion.kinds import BLOCKS

LAYERS = 3
COMMON = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
BERT = COMMON | {"intermediate_size": 96, "initializer_range": 0.15}
TEXT = BERT | {"vocab_size": 128, "max_position_embeddings": 700}
IMAGE = {"image_size": 32, "patch_size": 8}
SOUND = BERT | {"conv_dim": [32], "conv_kernel": [8], "conv_stride": [8]}
SEQ2SEQ = {"d_model": 64, "encoder_layers": LAYERS, "decoder_layers": 1, "init_std": 0.15}
SEQ2SEQ |= {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
SEQ2SEQ |= {f"{side}_ffn_dim": 96 for side in ("encoder", "decoder")}
T5 = {"vocab_size": 128, "d_model": 64, "d_kv": 24, "d_ff": 96, "num_layers": LAYERS}
MODELS = {
    "bart": SEQ2SEQ | {"vocab_size": 128},
    "bert": TEXT,
    "camembert": TEXT,
    "deit": BERT | IMAGE,
    "dinov2": COMMON | IMAGE | {"initializer_range": 0.15, "drop_path_rate": 0.1},
    "distilbert": {
        "vocab_size": 128,
        "dim": 64,
        "n_layers": LAYERS,
        "n_heads": 4,
        "hidden_dim": 96,
    },
    "electra": TEXT | {"embedding_size": 32},
    "hubert": SOUND,
    "mpnet": TEXT,
    "roberta": TEXT,
    "t5": T5 | {"num_heads": 4, "feed_forward_proj": "gated-gelu"},
    "vit": BERT | IMAGE,
    "wav2vec2": SOUND,
    "whisper": SEQ2SEQ | {"max_source_positions": 40},
    "xlm-roberta": TEXT,
}


@pytest.fixture(autouse=True)
def exact_without_gradients():
    with packmul.precision("exact"), torch.no_grad():
        yield


def twins(family="bert", dtype=torch.float32, format="q8_0", **settings):
    """The fused encoder, then the unfused."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **MODELS[family] | settings)
    model = transformers.AutoModel.from_config(config).eval()
    model = model.encoder if config.is_encoder_decoder else model
    for name, it in model.named_parameters():
        if it.ndim == 1 or "relative" in name:  # they start all alike, or too small to matter
            it += (0.2 if it.ndim == 1 else 1) * torch.randn_like(it)
    fused = model.to(dtype)
    plain = copy.deepcopy(fused)
    packmul.quantize_model(fused, format, progress=False)
    packmul.quantize_model(plain, format, fuse=False, progress=False)
    return fused, plain


def padded(model, spans=((0, 20), (0, 7), (5, 20), (3, 9)), length=20):
    mask = torch.tensor([[first <= i < end for i in range(length)] for first, end in spans])
    ids = tokens(len(spans), length).clamp(min=3).where(mask, model.config.pad_token_id)
    return {"input_ids": ids, "attention_mask": mask.long()}


def inputs_for(model):
    random = torch.Generator().manual_seed(1)
    if (name := model.main_input_name) == "input_ids" and "Whisper" not in type(model).__name__:
        return padded(model)
    if name == "input_values":
        mask = torch.arange(400) < torch.tensor([[400], [250]])
        return {name: torch.randn(2, 400, generator=random), "attention_mask": mask.long()}
    shape = (2, 3, 32, 32) if name == "pixel_values" else (2, 80, 80)
    return {name: torch.randn(shape, generator=random)}


def runs_of(fused, plain, inputs, bound=1e-4, **options):
    """Checks the result, and counts the programs that gave it."""
    packmul.fuse(fused)
    with program_runs() as runs:
        ours = fused(**inputs, **options)
    theirs = plain(**inputs, **options)
    assert type(ours) is type(theirs)
    assert_same(ours[0], theirs[0], bound)
    for pair in zip(ours.hidden_states or (), theirs.hidden_states or (), strict=True):
        assert_same(*pair, bound)
    return len(runs)


def test_the_tables_agree():
    assert {encoder for encoder, _ in FUSED_ENCODERS.values()} == set(ENCODERS)
    assert {name.replace("-", "_") for name in MODELS} == set(FUSED_ENCODERS)
    assert {name for names in FUSED_BLOCKS.values() for name in names} == set(BLOCKS)


@pytest.mark.parametrize("family", MODELS)
def test_each_family(family):
    fused, plain = twins(family)
    report = packmul.fuse(fused)
    assert (len(report.fused), report.unfused) == (LAYERS, {})
    assert all(map(fused.get_submodule, report.fused))
    assert runs_of(fused, plain, inputs_for(fused)) == 1
    by_layer = LAYERS - 1 if family == "t5" else LAYERS
    assert runs_of(fused, plain, inputs_for(fused), output_hidden_states=True) == by_layer


@pytest.mark.parametrize("family", ["bert", "mpnet", "t5"])
def test_texts_longer_than_a_window_and_than_the_reach_of_a_bias(family):
    fused, plain = twins(family)
    assert runs_of(fused, plain, padded(fused, ((0, 600), (0, 300), (40, 90)), 600)) == 1


def test_t5_without_a_gate():
    fused, plain = twins("t5", feed_forward_proj="relu")
    assert runs_of(fused, plain, padded(fused)) == 1


@pytest.mark.parametrize("family", ["bert", "mpnet", "roberta", "t5"])
def test_padding_does_not_run(family):
    fused, plain = twins(family, format="f32")
    inputs = padded(fused)
    inputs["attention_mask"][0, 4] = 0
    theirs, real = plain(**inputs)[0], inputs["attention_mask"].bool()
    packmul.fuse(fused)
    with packmul.precision("fast"):
        ours = fused(**inputs)[0]
    assert_same(ours[real], theirs[real], 0.02)
    assert_same(ours[0, 4], theirs[0, 4], 0.02)
    assert_same(ours[1, 7:], theirs[1, 7].expand(13, -1), 0.02)
    assert (ours[1, 7:] == ours[1, 7]).all()
    assert (ours[2, :5] == ours[2, 4]).all()


def test_t5_without_a_decoder_gives_each_pad_its_own_result():
    fused = transformers.T5EncoderModel(transformers.T5Config(**MODELS["t5"])).eval()
    plain = copy.deepcopy(fused)
    packmul.quantize_model(fused, "f32", progress=False)
    with packmul.precision("fast"):
        assert runs_of(fused, plain, padded(fused), 0.02) == 1


def test_hidden_tokens_that_are_no_pads_get_their_own_results():
    """ColBERT fills a query up with mask tokens, hides them from attention, and uses them."""
    fused, plain = twins(format="f32")
    inputs = padded(fused)
    inputs["input_ids"] = tokens(4, 20)
    with packmul.precision("fast"):
        assert runs_of(fused, plain, inputs, 0.02) == 1


@pytest.mark.parametrize("format", ["q4_0", "int8", "sparse_int8"])
def test_fast(format):
    fused, plain = twins(format=format, initializer_range=0.05)
    ids = tokens(9, 130)
    theirs = plain(ids)[0]
    with packmul.precision("fast"):
        assert_same(fused(ids)[0], theirs, 0.02)


def test_bfloat16():
    fused, plain = twins(dtype=torch.bfloat16, initializer_range=0.05)
    assert runs_of(fused, plain, padded(fused), 0.03) == 1


def test_the_threads_change_no_bit():
    fused, _ = twins()
    inputs, results = padded(fused, [(0, 9 * i + 5) for i in range(14)], 130), []
    threads = torch.get_num_threads()
    try:
        for count in 1, 2, 3:
            torch.set_num_threads(count)
            with packmul.precision("fast"):
                results.append(fused(**inputs)[0])
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(it, results[0]) for it in results)


def double(module, inputs, output):
    return 2 * output


def train(module):
    module.dropout.p = 0
    module.train()


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        (lambda it: it.encoder.layer[1].register_forward_hook(double), 3),
        (lambda it: it.encoder.layer[1].output.register_forward_hook(double), 2),
        (lambda it: it.encoder.layer[0].output.dropout.register_forward_hook(double), 2),
        (lambda it: it.encoder.layer[1].register_forward_pre_hook(lambda _, a: (a[0], None)), 2),
        (lambda it: setattr(it.encoder.layer[2].output, "dropout", nn.Tanh().eval()), 2),
        (lambda it: setattr(it.encoder, "layer", it.encoder.layer[::-1]), 1),
        (lambda it: it.encoder.layer.append(it.encoder.layer[0]), 2),
        (lambda it: it.encoder.layer[1].output.dense.weight.add_(torch.eye(64, 96)), 1),
        (lambda it: it.encoder.layer[1].output.LayerNorm.bias.add_(1), 1),
        (lambda it: train(it.encoder.layer[1].output), 2),
        (lambda it: it.encoder.layer[1].compile(backend="eager"), 2),
        (lambda it: setattr(it.encoder.layer[1], "__class__", Data2VecTextLayer), 2),
        (
            lambda it: it.encoder.register_forward_pre_hook(
                lambda _, a, named: (a, named | {"attention_mask": None}), with_kwargs=True
            ),
            0,
        ),
    ],
)
def test_a_change_takes_effect(change, runs):
    fused, plain = twins()
    assert runs_of(fused, plain, padded(fused)) == 1
    change(fused)
    change(plain)
    assert runs_of(fused, plain, padded(fused)) == runs


def test_calls_that_pytorch_must_serve():
    fused, plain = twins()
    inputs = padded(fused)
    causal = torch.ones(4, 1, 20, 20, dtype=torch.bool).tril()
    assert runs_of(fused, plain, inputs | {"attention_mask": causal}) == 0
    assert runs_of(fused, plain, inputs | {"attention_mask": torch.zeros(4, 20)}) == 0
    assert runs_of(fused, plain, inputs, is_causal=True) == 0
    with torch.enable_grad():
        assert runs_of(fused, plain, inputs) == 0
        assert fused(**inputs)[0].requires_grad


def test_a_decoder_is_not_taken_for_an_encoder():
    fused, plain = twins(is_decoder=True)
    assert runs_of(fused, plain, padded(fused, [(0, 20)]), use_cache=False) == 0
    assert "is a decoder's" in str(packmul.fuse(fused))


def test_an_encoder_under_a_causal_head_generates():
    config = transformers.BertConfig(**TEXT, is_decoder=True)
    fused = transformers.BertLMHeadModel(config).eval()
    plain = copy.deepcopy(fused)
    packmul.quantize_model(fused, "q8_0", progress=False)
    packmul.quantize_model(plain, "q8_0", fuse=False, progress=False)
    assert torch.equal(*(it.generate(tokens(), max_new_tokens=4) for it in (fused, plain)))
    assert_same(*continued(fused, plain, [[5, 6, 7], [8, 9]]))  # as the server steps


def test_a_model_that_gets_another_class_runs_in_pytorch():
    """FSDP gives it one."""
    for fused, plain in twins(), [it.model for it in decoder_twins()]:
        fused.__class__ = type("Wrapped", (type(fused),), {})
        assert runs_of(fused, plain, {"input_ids": tokens()}) == 0


def test_a_mask_of_ones_can_matter():
    fused, plain = twins()
    inputs, again = padded(fused, [(0, 20)]), torch.arange(20)[None] % 10
    assert runs_of(fused, plain, inputs, position_ids=again) == 0
    for it in fused, plain:
        it.set_attn_implementation("eager")
    assert runs_of(fused, plain, inputs | {"attention_mask": torch.ones(1, 15)}) == 0


def test_a_wrapper_of_the_layers_class_sees_each_result(monkeypatch):
    fused, plain = twins()
    kind, seen = type(fused.encoder.layer[0]), []

    def forward(*args, original=kind.forward, **kwargs):
        seen.append(original(*args, **kwargs))
        return seen[-1]

    monkeypatch.setattr(kind, "forward", forward)
    runs_of(fused, plain, padded(fused))
    assert_same(seen[-2 * LAYERS], seen[-LAYERS])


def test_t5_keeps_a_bias_that_its_first_layer_is_given():
    fused, plain = twins("t5")
    for it in fused, plain:
        it.block[0].register_forward_pre_hook(lambda _, a: (*a[:2], torch.ones(1, 4, 20, 20)))
    assert runs_of(fused, plain, padded(fused)) == 0


def test_replaced_code_fails_the_trial(monkeypatch):
    fused, plain = twins()
    assert runs_of(fused, plain, padded(fused)) == 1
    output = type(fused.encoder.layer[0].output)
    monkeypatch.setattr(output, "forward", lambda self, y, x: self.LayerNorm(self.dense(y) - x))
    assert runs_of(fused, plain, padded(fused)) == 0
    assert "in a trial" in str(packmul.fuse(fused))


def test_peft_loras_stay_fused():
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    models = []
    for it in twins():
        torch.manual_seed(1)
        models.append(peft.get_peft_model(it, copy.deepcopy(config)).eval())
    assert runs_of(*models, padded(models[0])) == 1


def test_copies_are_fused_and_nothing_keeps_a_model_alive():
    fused, plain = twins()
    runs_of(fused, plain, padded(fused))
    for twin in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        with program_runs() as runs:
            twin(**padded(fused))
        assert runs
    gc.collect()
    gc.disable()
    try:
        layer = weakref.ref(fused.encoder.layer[0])
        del fused
        assert layer() is None
    finally:
        gc.enable()
