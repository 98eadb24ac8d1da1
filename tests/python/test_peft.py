"""PEFT on packed models. The oracle is PEFT on the same model in dense."""

import contextlib
import copy
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn

import gguf_models
import packmul
import tiny_models
from accuracy import error
from lora_models import all_blocks, lora_config, output, packed_weights, pair, randomize, with_peft
from packmul import DeltaWarning, PackedTensor
from packmul._base.text import size_text

pytestmark = pytest.mark.usefixtures("exact")

each_family = pytest.mark.parametrize("family", ["llama", "gpt2", "flux"])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.04}


def gradients(model, family, context=contextlib.nullcontext):
    """Those of the input and of each adapter."""
    inputs = tiny_models.inputs(family, dtype=model.dtype)
    model.zero_grad()
    if family == "flux":
        first = inputs["hidden_states"].requires_grad_()
    else:
        first = model.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
        inputs |= {"inputs_embeds": first, "use_cache": False}
    torch.manual_seed(1)
    with context():
        result = model(**inputs)[0]
    result.backward(torch.randn(result.shape).to(result.dtype))
    return [first.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_same_gradients(actual, expected, tolerance):
    assert len(actual) > 8
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) < tolerance


@contextlib.contextmanager
def delta_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", DeltaWarning)
        yield caught


class TestTraining:
    @each_family
    @each_dtype
    def test_gradients_are_the_dense_models(self, family, dtype):
        model, dense = (with_peft(it, family) for it in pair(family, dtype=dtype))
        before = all_blocks(model)
        with packmul.fallbacks("error"):
            actual = gradients(model, family)
        assert_same_gradients(actual, gradients(dense, family), 2 * TOLERANCE[dtype])
        torch.optim.AdamW(model.parameters(), 0.1).step()
        assert all(weight.grad is None for weight in packed_weights(model))
        assert torch.equal(all_blocks(model), before)

    @each_family
    def test_in_the_fast_mode(self, family):
        model, dense = (with_peft(it, family) for it in pair(family))
        with packmul.precision("fast"):
            assert_same_gradients(gradients(model, family), gradients(dense, family), 0.1)

    @each_family
    def test_no_dense_weight_is_kept_for_backward(self, family):
        def kept_matrices(model):
            shapes = {w.shape for name, w in model.named_parameters() if "base_layer.w" in name}
            kept = []

            def keep(tensor):
                is_dense = not isinstance(tensor, PackedTensor) and tensor.is_floating_point()
                if is_dense and {tensor.shape, tensor.shape[::-1]} & shapes:
                    kept.append(tensor)
                return tensor

            gradients(model, family, lambda: torch.autograd.graph.saved_tensors_hooks(keep, same))
            return len(kept)

        def same(tensor):
            return tensor

        model, dense = (with_peft(it, family) for it in pair(family))
        assert (kept_matrices(model), kept_matrices(dense) > 5) == (0, True)

    @pytest.mark.parametrize("case", ["llama", "llama-tied", "gpt2"])
    @pytest.mark.parametrize("format", ["q8_0", "q4_0"])
    def test_on_a_gguf_file(self, case, format, tmp_path):
        path = gguf_models.write_case(tmp_path / "model.gguf", case, format=format)
        model, family = packmul.from_pretrained(path, progress=False), case.partition("-")[0]
        dense = with_peft(tiny_models.dense_twin(model), family)
        before = all_blocks(model)
        with packmul.fallbacks("error"):
            actual = gradients(with_peft(model, family), family)
        assert_same_gradients(actual, gradients(dense, family), 1e-4)
        assert torch.equal(all_blocks(model), before)

    @pytest.mark.parametrize(
        ("family", "is_reentrant"), [("llama", False), ("gpt2", True), ("flux", False)]
    )
    def test_with_gradient_checkpointing(self, family, is_reentrant):
        models = pair(family)
        for model in models:
            if family == "flux":
                model.enable_gradient_checkpointing()
            else:
                model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        with packmul.fallbacks("error"):
            results = [gradients(with_peft(it, family).train(), family) for it in models]
        assert_same_gradients(*results, 1e-4)

    @each_family
    def test_under_autocast(self, family):
        model, dense = (with_peft(it, family) for it in pair(family))
        autocast = partial(torch.autocast, "cpu", torch.bfloat16)
        with packmul.fallbacks("error"):
            actual = gradients(model, family, autocast)
        assert {gradient.dtype for gradient in actual} == {torch.float32}
        ours, theirs, true = (
            torch.cat([gradient.flatten() for gradient in found])
            for found in (actual, gradients(dense, family, autocast), gradients(dense, family))
        )
        assert 0.2 < error(ours, true) / error(theirs, true) < 2

    @pytest.mark.parametrize("family", ["llama", "gpt2"])
    def test_prepare_model_for_kbit_training(self, family):
        model, dense = pair(family, dtype=torch.bfloat16)
        before = all_blocks(model)
        model = with_peft(peft.prepare_model_for_kbit_training(model), family)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        assert torch.equal(all_blocks(model), before)
        dense = with_peft(tiny_models.dense_twin(copy.deepcopy(model).unload()), family)
        assert_same_gradients(gradients(model, family), gradients(dense, family), 1e-4)

    @each_family
    def test_dora(self, family):
        model, dense = (with_peft(it, family, use_dora=True) for it in pair(family))
        assert_same_gradients(gradients(model, family), gradients(dense, family), 1e-4)

    def test_on_the_embedding_and_the_head(self):
        targets = ["embed_tokens", "lm_head", "q_proj"]
        model, dense = (with_peft(it, "llama", target_modules=targets) for it in pair("llama"))
        tokens = tiny_models.inputs("llama")["input_ids"]
        for it in (model, dense):
            it(tokens, labels=tokens).loss.backward()
        found = [[p.grad for p in it.parameters() if p.requires_grad] for it in (model, dense)]
        assert all(error(ours, theirs) < 1e-4 for ours, theirs in zip(*found, strict=True))

    @pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_checkpointing": True}])
    def test_trainer_trains_saves_and_resumes(self, options, tmp_path):
        tokens = torch.randint(100, (4, 12))
        data = [{"input_ids": row, "labels": row} for row in tokens]

        def trained(base, folder, resume=None):
            settings = transformers.TrainingArguments(
                str(tmp_path / folder),
                max_steps=6,
                save_steps=3,
                learning_rate=0.01,
                per_device_train_batch_size=4,
                use_cpu=True,
                disable_tqdm=True,
                report_to=[],
                **options,
            )
            model = with_peft(copy.deepcopy(base), "llama")
            start = model(tokens, labels=tokens).loss.item()
            transformers.Trainer(model, settings, train_dataset=data).train(resume)
            return start, model.eval()(tokens, labels=tokens).loss.item(), model

        base, dense = pair("llama")
        start, end, model = trained(base, "packed")
        assert end < 0.8 * start
        assert end == pytest.approx(trained(dense, "dense")[1], rel=0.03 if options else 1e-3)
        assert torch.equal(all_blocks(model), all_blocks(base))
        resumed = trained(base, "resumed", str(tmp_path / "packed" / "checkpoint-3"))
        assert resumed[1] == pytest.approx(end, rel=1e-3)


class TestWholeLayersInAnAdapter:
    @pytest.mark.parametrize(
        "options",
        [
            {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
            {"modules_to_save": ["lm_head"]},
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            {"task_type": "SEQ_CLS"},
        ],
    )
    def test_are_trained_saved_and_loaded(self, options, tmp_path):
        base = tiny_models.build("llama")
        if "task_type" in options:
            base.config.pad_token_id = 0
            base = transformers.LlamaForSequenceClassification(base.config).eval()
        packmul.quantize_model(base, "iq4_nl", pure=True, progress=False)
        dense, tokens = tiny_models.dense_twin(base), tiny_models.inputs("llama")["input_ids"]
        models = [with_peft(copy.deepcopy(it), "llama", **options) for it in (base, dense)]
        for model in models:
            model(tokens).logits.square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
        expected = output(models[1], "llama")
        assert error(output(models[0], "llama"), expected) < 2e-5

        models[0].save_pretrained(tmp_path)
        for model in (base, dense):
            loaded = peft.PeftModel.from_pretrained(model, tmp_path)
            assert error(output(loaded, "llama"), expected) < 2e-5

    def test_with_transformers_own_calls(self, tmp_path):
        model, dense = pair("llama")
        model.add_adapter(lora_config("llama", target_modules=["embed_tokens", "q_proj"]))
        randomize(model).save_pretrained(tmp_path)
        dense.load_adapter(str(tmp_path))
        assert error(output(model, "llama"), output(dense, "llama")) < 2e-5


class TestMerging:
    @each_family
    @each_dtype
    @pytest.mark.parametrize("safe_merge", [False, True])
    @pytest.mark.parametrize("use_dora", [False, True])
    def test_merge_and_unmerge(self, family, dtype, safe_merge, use_dora):
        model, dense = (with_peft(m, family, use_dora=use_dora) for m in pair(family, dtype=dtype))
        blocks, unmerged = all_blocks(model), output(model, family)
        with delta_warnings() as caught:
            model.merge_adapter(safe_merge=safe_merge)
        assert len(caught) == 1
        first = next(w for w in packed_weights(model) if w.delta is not None)
        assert size_text(first.delta.nbytes) in str(caught[0].message)
        assert first.format == "q4_0"
        with packmul.fallbacks("error"):
            assert error(output(model, family), output(dense, family)) < TOLERANCE[dtype]

        model.unmerge_adapter()
        assert [w for w in packed_weights(model) if w.delta is not None] == []
        assert torch.equal(all_blocks(model), blocks)
        assert torch.equal(output(model, family), unmerged)

    @each_family
    @pytest.mark.parametrize(
        ("dtype", "safe_merge"), [(torch.float32, True), (torch.bfloat16, False)]
    )
    def test_merge_and_unload(self, family, dtype, safe_merge):
        model, dense = pair(family, dtype=dtype)
        formats = tiny_models.formats(model)
        with pytest.warns(DeltaWarning):
            merged = with_peft(model, family).merge_and_unload(safe_merge=safe_merge)
        assert tiny_models.formats(merged) == formats
        expected = output(with_peft(dense, family), family)
        assert error(output(merged, family), expected) < TOLERANCE[dtype]

    @each_dtype
    @pytest.mark.parametrize(
        ("family", "use_dora"), [("llama", True), ("flux", False), ("gpt2", False)]
    )
    def test_several_adapters(self, family, dtype, use_dora):
        model, dense = (with_peft(m, family, use_dora=use_dora) for m in pair(family, dtype=dtype))
        for it in (model, dense):
            for name, size in (("small", 0.01), ("large", 0.15)):
                it.add_adapter(name, lora_config(family, r=2, use_dora=use_dora))
                randomize(it, name, size)
            it.base_model.set_adapter(["default", "small", "large"])
            it.eval()
        blocks = all_blocks(model)
        dense.merge_adapter()
        for _ in range(2):
            with delta_warnings():
                model.merge_adapter()
            assert error(output(model, family), output(dense, family)) < 2 * TOLERANCE[dtype]
            model.unmerge_adapter()
            assert torch.equal(all_blocks(model), blocks)

    @each_dtype
    @pytest.mark.parametrize("safe_merge", [False, True])
    @pytest.mark.parametrize("format", ["q4_0", "q4_k"])
    def test_a_twelfth_of_a_step_survives(self, format, dtype, safe_merge):
        model = nn.Sequential(nn.Linear(256, 64, bias=False))
        packmul.quantize_model(model, format, pure=True, progress=False)
        base = model[0].weight.dequantize()
        model = with_peft(model.to(dtype), None, target_modules=["0"])
        layer = model.base_model.model[0]
        step = base.abs().view(-1, 32).amax(1).mean() / 8
        layer.scaling["default"] *= (step / 12 / layer.get_delta_weight("default").std()).item()
        delta = layer.get_delta_weight("default").detach()
        with pytest.warns(DeltaWarning, match=size_text(delta.numel() * dtype.itemsize)):
            weight = model.merge_and_unload(safe_merge=safe_merge)[0].weight
        assert error(weight.dequantize(torch.float32) - base, delta) < 0.01
        x = torch.randn(16, 256)
        assert error(nn.functional.linear(x, weight.float()) - x @ base.T, x @ delta.T) < 0.01

    def test_safe_merge_refuses_a_broken_adapter(self):
        model = with_peft(pair("llama")[0], "llama")
        blocks = all_blocks(model)
        next(p for name, p in model.named_parameters() if "lora_B" in name).data[0] = torch.nan
        with delta_warnings(), pytest.raises(ValueError, match="NaNs detected"):
            model.merge_adapter(safe_merge=True)
        assert torch.equal(all_blocks(model), blocks)

    @pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
    def test_a_merge_into_tied_weights_does_what_it_does_to_dense_ones(self, target):
        models = [with_peft(it, "llama", target_modules=[target]) for it in pair("llama")]
        with delta_warnings():
            model, dense = (it.merge_and_unload() for it in models)
        assert error(output(model, "llama"), output(dense, "llama")) < 2e-5

    @pytest.mark.parametrize("start", ["pissa", "olora"])
    def test_starts_that_change_the_base(self, start):
        model, dense = pair("llama")
        with delta_warnings():
            model = peft.get_peft_model(model, lora_config("llama", init_lora_weights=start))
        assert error(output(model, "llama"), output(dense, "llama")) < 1e-4


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
class TestOtherMerges:
    @staticmethod
    def adapted(config):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 96))
        packmul.quantize_model(model, "q4_0", pure=True, progress=False)
        dense = nn.Sequential(nn.Linear(64, 96))
        dense.load_state_dict(model.state_dict())
        for one in (model, dense):
            torch.manual_seed(1)
            tuned = peft.get_peft_model(one, copy.deepcopy(config))
            for parameter in tuned.parameters():
                if parameter.requires_grad:
                    parameter.data += 0.002 * torch.randn(parameter.shape)
            yield tuned, one[0].base_layer

    @pytest.mark.parametrize(
        "config",
        [
            peft.OFTConfig(target_modules=["0"], oft_block_size=8),
            peft.HRAConfig(target_modules=["0"]),
            peft.ShiraConfig(target_modules=["0"], r=4),
        ],
        ids=lambda config: config.peft_type.value,
    )
    @pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
    def test_a_small_change_survives_in_the_fast_mode(self, config, merge):
        (model, layer), (dense, dense_layer) = self.adapted(config)
        base = layer.weight.dequantize()
        with packmul.precision("fast"):
            getattr(model, merge)()
            getattr(dense, merge)()
            assert error(layer.weight.dequantize() - base, dense_layer.weight - base) < 1e-3
            if merge == "merge_adapter":
                model.unmerge_adapter()
                assert error(layer.weight.dequantize(), base) < 2e-6

    @pytest.mark.parametrize("safe_merge", [False, True])
    @pytest.mark.parametrize(
        "config",
        [
            peft.LoraConfig(target_modules=["0"], init_lora_weights=False, use_dora=True),
            peft.OFTConfig(target_modules=["0"], oft_block_size=8, init_weights=False),
        ],
        ids=lambda config: config.peft_type.value,
    )
    def test_a_merge_into_a_convolution_is_kept_and_undone(self, config, safe_merge):
        layer, dense = nn.Conv2d(32, 48, 3), nn.Conv2d(32, 48, 3)
        packmul.quantize_model(layer, "q4_0", pure=True, progress=False)
        dense.weight.data = (base := layer.weight.dequantize()).clone()
        for one in dense, layer:
            torch.manual_seed(0)
            model = peft.get_peft_model(nn.Sequential(one), config)
            model.merge_adapter(safe_merge=safe_merge)
        assert error(layer.weight.dequantize(), dense.weight) < 1e-5
        model.unmerge_adapter()
        assert error(layer.weight.dequantize(), base) < 1e-5

    @pytest.mark.parametrize("first", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    @pytest.mark.parametrize("then", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_unmerging_after_a_cast_frees_the_delta(self, first, then):
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        model, layer = next(self.adapted(config))
        model.to(first).merge_adapter()
        assert layer.weight.delta is not None
        model.to(then).unmerge_adapter()
        assert layer.weight.delta is None
