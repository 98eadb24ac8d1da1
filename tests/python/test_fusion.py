"""A fused model gives what its modules give, whatever is asked of it or done to it."""

import contextlib
import copy
import gc
import io
import signal
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import packmul
from fused_models import (
    FAMILIES,
    OperatorNames,
    assert_same,
    cache_of,
    float_model,
    program_runs,
    tokens,
    twins,
    with_cache,
)
from packmul.bench.language import english_tokens
from packmul.fusion import families
from packmul.integrations.patches import FOR_FUSED_MODELS

ALL = [0, 1, 2]


@pytest.fixture(autouse=True)
def _inference(exact):
    with torch.no_grad():
        yield


def fused_layers(fused, plain, ids=None, **options):
    """Checks the logits, and gives the layers of each program that has run."""
    ids = tokens() if ids is None else ids
    packmul.fuse(fused)
    with program_runs() as runs:
        assert_same(fused(ids, **options).logits, plain(ids, **options).logits)
    return [layers for layers, _ in runs]


def test_every_family_is_patched_and_tested():
    patched = {name.split(".")[0] for it in FOR_FUSED_MODELS.values() for name in it}
    tested = {type(float_model(it).base_model).__name__ for it in FAMILIES}
    assert set(families.FAMILIES) == tested
    assert tested <= patched


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_as_one_program(family):
    fused, plain = twins(family)
    report = packmul.fuse(fused)
    assert (len(report.fused), report.unfused) == (3, {})
    assert fused_layers(fused, plain, tokens(2, 300)) == [ALL]
    assert fused_layers(fused, plain, tokens(3, 9), logits_to_keep=2, use_cache=False) == [ALL]


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_on_a_padded_batch(family):
    fused, plain = twins(family)
    ids, mask = tokens(3, 90), torch.ones(3, 90, dtype=torch.long)
    mask[1, :40] = mask[2, 3:7] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    caches = [transformers.DynamicCache(config=fused.config) for _ in range(2)]
    for start, end in (0, 50), (50, 51), (51, 85), (85, 86), (86, 90):
        options = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        ours, theirs = (
            model(ids[:, start:end], **options, **with_cache(cache)).logits
            for model, cache in zip((fused, plain), caches, strict=True)
        )
        seen = mask[:, start:end].bool()
        assert_same(ours[seen], theirs[seen])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_it_is_no_further_from_float32(family, dtype):
    fused, plain = twins(family, dtype)
    assert not packmul.fuse(fused).unfused
    ids = tokens(2, 40)
    ours, theirs = fused(ids).logits, plain(ids).logits
    wide = plain.float()(ids).logits
    assert ours.dtype == dtype
    assert (ours - wide).norm() <= 1.2 * (theirs - wide).norm()


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_cache_goes_between_fused_and_unfused_models(family):
    fused, plain = twins(family)
    ids = tokens(2, 100)
    expected = plain(ids).logits
    cache = transformers.DynamicCache(config=fused.config)
    for start, model in zip(range(0, 100, 20), [fused, plain, fused, fused, plain], strict=True):
        logits = model(ids[:, start : start + 20], **with_cache(cache)).logits
        assert_same(logits, expected[:, start : start + 20])
        assert cache.get_seq_length() == start + 20


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cache_shows_copies_and_saves_its_tensors(family):
    fused, plain = twins(family)
    ids = tokens(2, 80)
    ours, theirs = (cache_of(it(ids[:, :70])) for it in (fused, plain))
    file = io.BytesIO()
    torch.save(ours, file)
    assert b"packmul" not in file.getvalue()
    file.seek(0)
    copies = copy.deepcopy(ours), torch.load(file, weights_only=False), copy.deepcopy(ours)
    fused(ids[:, :5], **with_cache(ours))
    for a, b in zip(copies[2].layers, theirs.layers, strict=True):
        assert_same(a.keys, b.keys)
        assert_same(a.values, b.values)
    expected = plain(ids[:, 70:], **with_cache(theirs)).logits
    for it in copies:
        assert_same(fused(ids[:, 70:], **with_cache(it)).logits, expected)


def test_a_cache_is_cropped_selected_and_reset():
    fused, plain = twins()
    results = []
    for model in fused, plain:
        cache = cache_of(model(tokens(3, 40)))
        cache.crop(-7)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 0, 1]))
        results.append(model(tokens(3, 4, seed=1), **with_cache(cache)).logits)
        cache.reset()
        results.append(torch.tensor(cache.get_seq_length()))
    assert_same(results[0], results[2])
    assert results[1] == results[3]


def test_the_precision_may_change_within_a_text():
    fused, plain = twins()
    ids = tokens(1, 40)
    with packmul.precision("fast"):
        cache = cache_of(fused(ids[:, :30]))
    assert_same(fused(ids[:, 30:], **with_cache(cache)).logits, plain(ids).logits[:, 30:], 0.05)


def test_a_cache_for_another_batch_is_refused():
    fused, _ = twins()
    with pytest.raises(packmul.Error, match="batch of 3"):
        fused(tokens(3), **with_cache(cache_of(fused(tokens(2)))))


def _scale_norm(model):
    model.model.layers[1].input_layernorm.weight.mul_(2)


def _replace_data(model):
    model.model.norm.weight.data = model.model.norm.weight.data + 1


def _add_to_packed(model):
    model.model.layers[0].mlp.up_proj.weight[:32] *= 3


def _replace_weight(model):
    layers = model.model.layers
    layers[2].self_attn.o_proj.weight = layers[0].self_attn.o_proj.weight


def _swap_weights(model):
    torch.utils.swap_tensors(*(it.mlp.up_proj.weight for it in model.model.layers[:2]))


def _load(model):
    other = float_model(initializer_range=0.1)
    packmul.quantize_model(other, "q8_0", progress=False)
    model.load_state_dict(other.state_dict())


def _add_bias(model):
    model.model.layers[1].mlp.down_proj.bias = nn.Parameter(torch.ones(64))


def _replace_activation(model):
    model.model.layers[1].mlp.act_fn = nn.ReLU()


def _change_scaling(model):
    model.model.layers[0].self_attn.scaling = 2.0


def _add_lora(model):
    random, name = torch.Generator().manual_seed(0), "model.layers.1.self_attn.v_proj"
    factors = {"A": (4, 64), "B": (48, 4)}
    state = {
        f"{name}.lora_{k}.weight": torch.randn(v, generator=random) for k, v in factors.items()
    }
    packmul.add_lora(model, state, scale=0.1)


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning", "ignore::packmul.FallbackWarning")
@pytest.mark.parametrize(
    "change",
    [
        _scale_norm,
        _replace_data,
        _add_to_packed,
        _replace_weight,
        _swap_weights,
        _load,
        _add_bias,
        _replace_activation,
        _change_scaling,
        _add_lora,
    ],
)
def test_no_change_is_missed(change):
    fused, plain = twins()
    before = fused(tokens()).logits
    change(fused)
    change(plain)
    assert fused_layers(fused, plain) == [ALL]
    assert (fused(tokens()).logits - before).abs().max() > 0.01


def test_a_dropped_layer_is_not_missed():
    fused, plain = twins()
    fused(tokens())
    for model in fused, plain:
        del model.model.layers[2]
    assert fused_layers(fused, plain, use_cache=False) == [[0, 1]]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_loras_stay_fused(family):
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear")
    models = []
    for model in twins(family):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, copy.deepcopy(config)).eval())
    fused, plain = models
    assert fused_layers(fused, plain) == [ALL]
    with fused.disable_adapter(), plain.disable_adapter():
        assert fused_layers(fused, plain) == [ALL]
    for model in models:
        for it in model.modules():
            if isinstance(it, peft.tuners.lora.LoraLayer):
                it.scale_layer(0.3)
    assert fused_layers(fused, plain) == [ALL]


def test_a_hook_unfuses_only_its_layer_and_only_while_it_is_there():
    fused, plain = twins()
    fused(tokens())
    calls = []
    handles = [
        it.model.layers[1].mlp.up_proj.register_forward_hook(lambda *a: calls.append(1) or 2 * a[2])
        for it in (fused, plain)
    ]
    assert fused_layers(fused, plain) == [[0], [2]]
    assert len(calls) == 2
    assert "up_proj has a hook" in str(packmul.fuse(fused))
    for it in handles:
        it.remove()
    assert fused_layers(fused, plain) == [ALL]


def test_hooks_after_a_layer_or_the_decoder_see_all_tokens():
    fused, plain = twins()
    seen = []
    for it in fused, plain:
        it.model.layers[1].register_forward_hook(lambda _, __, y: y + 1)
        it.model.register_forward_hook(lambda _, __, y: seen.append(y.last_hidden_state.shape[1]))
    assert fused_layers(fused, plain, logits_to_keep=1) == [[0], [1], [2]]
    assert seen == [20, 20]


def test_an_unknown_operator_unfuses_its_layer():
    fused, plain = twins()
    for it in fused, plain:
        it.model.layers[0].mlp.act_fn = nn.Softplus()
    assert fused_layers(fused, plain) == [[1], [2]]
    reason = "act_fn is a Softplus, for which there is no operator"
    assert packmul.fuse(fused).unfused == {"model.layers.0": reason}


def test_a_changed_library_costs_speed_and_not_the_answer(monkeypatch):
    fused, plain = twins()
    fused(tokens())
    mlp = type(fused.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert "in a trial" in str(packmul.fuse(fused))
    assert fused_layers(fused, plain) == []


def test_hidden_states_come_from_fused_layers():
    fused, plain = twins("gemma3_text")
    for _ in range(2):  # transformers installs its hooks during the first call
        ours, theirs = (it(tokens(), output_hidden_states=True) for it in (fused, plain))
        assert_same(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))
    assert fused_layers(fused, plain, output_hidden_states=True) == [[0], [1], [2]]
    assert fused_layers(fused, plain) == [ALL]


@pytest.mark.parametrize(
    "options",
    [
        {"output_attentions": True},
        {"attention_mask": torch.zeros(1, 1, 20, 20)},
        {"position_ids": torch.arange(20)[None] % 10, "use_cache": False},
        {"is_causal": False},
    ],
    ids=lambda it: next(iter(it)),
)
def test_other_kinds_of_attention_run_unfused(options):
    fused, plain = twins("gemma2")
    assert fused_layers(fused, plain, **options) == []


def test_only_layers_that_gradients_pass_run_unfused():
    models = twins()
    for model in models:
        model.requires_grad_(False).model.layers[1].input_layernorm.requires_grad_(True)
    packmul.fuse(models[0])
    with torch.enable_grad(), program_runs() as runs:
        for model in models:
            model(tokens(), labels=tokens()).loss.backward()
    assert runs == [([0], 20)]
    assert_same(*(it.model.layers[1].input_layernorm.weight.grad for it in models))


def test_dropout_and_modes_get_their_operators():
    fused, _ = twins("gpt2")
    fused(tokens())
    with OperatorNames() as mode:
        fused(tokens())
    assert any("layer_norm" in it for it in mode.names)
    assert "training mode" in str(packmul.fuse(fused.train()))
    assert not packmul.fuse(fused.eval()).unfused


def test_copies_and_pickles_are_fused_on_their_own_weights():
    fused, plain = twins()
    fused(tokens())
    file = io.BytesIO()
    torch.save(fused, file)
    assert b"packmul.fusion" not in file.getvalue()
    file.seek(0)
    copies = copy.deepcopy(fused), torch.load(file, weights_only=False)
    _scale_norm(fused)
    for it in copies:
        with program_runs() as runs:
            assert_same(it(tokens()).logits, plain(tokens()).logits)
        assert runs[-1] == (ALL, 20)


@contextlib.contextmanager
def _without_garbage_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_a_model_is_freed_without_the_garbage_collector():
    fused, _ = twins()
    fused.generate(tokens(), max_new_tokens=3)
    with _without_garbage_collector():
        layer = weakref.ref(fused.model.layers[0])
        del fused
        assert layer() is None


@pytest.mark.parametrize("is_seen", [True, False], ids=["before_a_call", "after_it"])
@pytest.mark.parametrize(
    "tie",
    [
        lambda it: it.register_forward_hook(lambda *_, layer=it: None),
        lambda it: it.mlp.up_proj.register_forward_pre_hook(lambda *_, layer=it: None),
        lambda it: setattr(it, "forward", it.forward),
        lambda it: it.compile(backend="eager"),
    ],
    ids=["hook", "inner_pre_hook", "forward", "compiled"],
)
def test_a_deleted_layer_that_refers_to_itself_is_freed(tie, is_seen):
    fused, _ = twins()
    fused(tokens())
    tie(fused.model.layers[2])
    if is_seen:
        packmul.fuse(fused)
    modules = [weakref.ref(it) for it in fused.model.layers[2].modules()]
    del fused.model.layers[2]
    gc.collect()
    assert not any(it() is not None for it in modules)


def _last_projection(model):
    layer = model.model.layers[2].self_attn.o_proj
    return getattr(layer, "base_layer", layer)


def _delete_layer(model):
    del model.model.layers[2]


def _keep_first_layers(model):
    model.model.layers = model.model.layers[:2]


def _assign_dense(model):
    _last_projection(model).weight = nn.Parameter(torch.ones(64, 96))


def _assign_packed(model):
    _last_projection(model).weight = model.model.layers[0].self_attn.o_proj.weight


def _move(model):
    model.to("meta")


@pytest.mark.parametrize(
    "change", [_delete_layer, _keep_first_layers, _assign_packed, _assign_dense, _load, _move]
)
def test_a_packed_weight_that_is_dropped_is_freed_at_once(change):
    fused, _ = twins()
    if change is not _load:  # PEFT renames the weights
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["o_proj"]), fused).eval()
    storage = _last_projection(fused).weight._storage
    # Only tiles in PyTorch's memory show when the core lets go of them.
    storage.take_values_of(storage.mapped(torch.clone))
    memory = weakref.ref(storage.tiles.untyped_storage())
    del storage
    fused.generate(tokens(), max_new_tokens=3)
    assert not packmul.fuse(fused).unfused
    assert memory() is not None
    with _without_garbage_collector():
        change(fused)
        assert memory() is None


@pytest.mark.parametrize("fuse", [True, False])
def test_each_way_of_loading_fuses_unless_told_not_to(tmp_path, fuse):
    float_model().save_pretrained(tmp_path)
    config = packmul.PackmulConfig("q8_0", **({} if fuse else {"fuse": False}))
    for model in (
        packmul.from_pretrained(
            tmp_path, "q8_0", progress=False, **({} if fuse else {"fuse": False})
        ),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config),
    ):
        with program_runs() as runs:
            model(tokens())
        assert bool(runs) == fuse


def test_the_report_says_why_nothing_is_fused():
    assert packmul.fuse(float_model()).unfused == {"model": "it has no packed weights"}
    assert "holds no family" in str(packmul.fuse(nn.Linear(4, 4)))


def test_a_signal_stops_a_long_prompt_and_leaves_the_cache_as_it_was():
    fused, _ = twins()
    cache = cache_of(fused(tokens()))

    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    ids = tokens(1, 100_000)  # a minute's work
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        with pytest.raises(KeyboardInterrupt):
            fused(ids, **with_cache(cache))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert [it.get_seq_length() for it in cache.layers] == [20] * 3


@pytest.mark.parametrize(
    ("name", "length"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 1100), ("openai-community/gpt2", 600)],
)
def test_a_real_model_keeps_the_error_contract(name, length):
    model = packmul.from_pretrained(name, "q4_k_m", dtype=torch.float32, progress=False)
    ids = english_tokens(packmul.load_tokenizer(name), length)[None]
    assert not packmul.fuse(model).unfused
    exact = model(ids, logits_to_keep=256).logits[0]
    with packmul.precision("fast"):
        fast = model(ids, logits_to_keep=256).logits[0]
    with OperatorNames():  # a mode runs it unfused
        assert_same(exact, model(ids, logits_to_keep=256).logits[0], 2e-5)
    pair = fast.log_softmax(-1), exact.log_softmax(-1)
    assert nn.functional.kl_div(*pair, log_target=True, reduction="batchmean") < 0.005


@pytest.mark.parametrize("flag", ["output_hidden_states", "output_router_logits"])
def test_outputs_that_the_configuration_asks_for(flag):
    ours, theirs = (it(tokens())[flag[7:]] for it in twins("mixtral", **{flag: True}))
    assert_same(torch.stack(ours), torch.stack(theirs))


def test_no_hook_sees_the_trial():
    fused, plain = twins()
    seen = []
    for model in fused, plain:
        for it in model.model.layers[0], model.model.rotary_emb:
            it.register_forward_hook(lambda _, arguments, __: seen.append(arguments[0].shape[1]))
        model.model.layers[0].register_forward_hook(lambda _, __, y: y + y[:, 12:13])
    assert fused_layers(fused, plain) == [[0], [1], [2]]
    assert seen == [20] * 4


def test_gradients_reach_the_position_embedding():
    models = twins("gpt2")
    for model in models:
        model.requires_grad_(False).transformer.wpe = nn.Embedding.from_pretrained(
            torch.ones(20, 64).cumsum(1).sin(), freeze=False
        )
        with torch.enable_grad():
            model(tokens(), labels=tokens()).loss.backward()
    assert_same(*(it.transformer.wpe.weight.grad for it in models))


def test_layers_that_have_moved_keep_their_own_caches():
    fused, plain = twins(num_hidden_layers=4)
    for it in fused, plain:
        del it.model.layers[1]
        it.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert fused_layers(fused, plain) == [[0]]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("padding", [slice(5), slice(5, None)], ids=["left", "right"])
def test_padding_has_the_unfused_logits_too(family, padding):
    mask = torch.ones(2, 60, dtype=torch.long)
    mask[0, padding] = 0
    layers = fused_layers(*twins(family), tokens(2, 60), attention_mask=mask)
    assert layers == ([ALL] if family == "llama" else [])


def test_replaced_classes_and_functions_are_not_missed(monkeypatch):
    fused, plain = twins()
    fused(tokens())

    class Halved(type(fused.model.layers[0].mlp)):
        def forward(self, x):
            return super().forward(x) / 2

    for it in fused, plain:
        it.model.layers[1].mlp.__class__ = Halved
    assert fused_layers(fused, plain) == [[0], [2]]
    function = "transformers.models.llama.modeling_llama.apply_rotary_pos_emb"
    monkeypatch.setattr(function, lambda q, k, *_: (q, k))
    assert fused_layers(fused, plain) == []


def test_settings_that_the_family_ignores():
    settings = {"sliding_window": 4, "layer_types": ["sliding_attention"] * 3}
    fused, plain = twins(**settings)
    assert fused_layers(fused, plain, use_cache=False) == [ALL]


def test_another_default_device():
    (fused, plain), ids = twins(), tokens()
    with torch.device("meta"):
        ours, theirs = (it.generate(ids, max_new_tokens=3) for it in (fused, plain))
    assert torch.equal(ours, theirs)


def test_a_hook_may_call_the_decoder_again():
    fused, lengths = twins()[0], []
    fused.lm_head.register_forward_hook(
        lambda *_: lengths.append(fused.model(tokens())[0].shape[1])
    )
    fused(tokens(), logits_to_keep=1)
    assert lengths == [20]


def test_only_offloaded_layers_run_unfused():
    fused, plain = twins()
    fused(tokens())
    accelerate.cpu_offload(fused.model.layers[1], "cpu")
    assert fused_layers(fused, plain) == [[0], [2]]
    assert torch.equal(*(it.generate(tokens(), max_new_tokens=8) for it in (fused, plain)))
