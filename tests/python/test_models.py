"""quantize_model and from_pretrained, judged by the dense model with dequantized weights."""

import copy
import fnmatch
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import packmul
from accuracy import error
from packmul import PackedTensor
from packmul.models import plan

TOKENS = torch.tensor([[1, 5, 5, 90, 17, 3, 64], [2, 8, 33, 41, 7, 99, 12]])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def forbid_dequantize(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a packed weight was expanded")

    return lambda: monkeypatch.setattr(PackedTensor, "dequantize", refuse)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=100, n_positions=32, n_embd=64, n_layer=2, n_head=2, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=100,
        d_model=64,
        d_kv=16,
        d_ff=256,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def gemma():
    config = transformers.GemmaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
    )
    return transformers.GemmaForCausalLM(config).eval()


def stack(*widths):
    return nn.Sequential(*(nn.Linear(width, 16) for width in widths))


def pack(model, format="q8_0", pure=True, **options):
    """test_recipe.py has the rules that `pure` turns off."""
    return packmul.quantize_model(model, format, pure=pure, progress=False, **options)


def pack_with_dense_twin(model, format="q8_0", **options):
    dense = copy.deepcopy(model)
    report = pack(model, format, **options)
    for weight in report.packed:
        dense.get_parameter(weight.name).data = model.get_parameter(weight.name).dequantize()
    return dense, report


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **extra).logits


def identities(model):
    return [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [llama, gpt2, t5, gemma])
def test_model_runs_fused_and_matches_dense(make, grad_mode, forbid_dequantize):
    model = make()
    with grad_mode():
        dense, report = pack_with_dense_twin(model, "q4_k")
    assert not report.left_in_float
    forbid_dequantize()
    with grad_mode():
        expected = logits(dense)
        assert error(logits(model), expected) < 0.03
        with packmul.precision("exact"):
            assert error(logits(model), expected) < 1e-4
            options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
            assert torch.equal(model.generate(TOKENS, **options), dense.generate(TOKENS, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [llama, gpt2])
def test_casting_keeps_weights_packed_and_tied(make, dtype, forbid_dequantize):
    model = make()
    dense, _ = pack_with_dense_twin(model)
    forbid_dequantize()
    model = copy.deepcopy(model.to(dtype))
    assert isinstance(model.lm_head.weight, PackedTensor)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    with torch.no_grad():
        assert logits(model).dtype == dtype
        assert error(logits(model), logits(dense)) < 0.03


def test_conv1d_is_blocked_along_its_inputs():
    model = gpt2()
    layer = model.transformer.h[0].mlp.c_proj
    expected = packmul.quantize(layer.weight.detach().t(), "q4_k").dequantize().t()
    assert pack(model, "q4_k")["transformer.h.0.mlp.c_proj"].format == "q4_k"
    assert torch.equal(layer.weight.dequantize(), expected)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("key_width", [None, 64, 32], ids=["self", "cross", "narrow-keys"])
def test_multihead_attention_runs_fused(key_width, batch_first, forbid_dequantize):
    model = nn.MultiheadAttention(64, 4, kdim=key_width, vdim=key_width, batch_first=batch_first)
    dense, report = pack_with_dense_twin(model.eval())
    assert not report.left_in_float
    query = torch.randn(3, 3, 64)
    key = query if key_width is None else torch.randn(3, 3, key_width)
    forbid_dequantize()
    with torch.no_grad(), packmul.precision("exact"):
        assert error(model(query, key, key)[0], dense(query, key, key)[0]) < 1e-4


class TestTies:
    def test_are_counted_once(self):
        model = llama()
        float_bytes = sum(parameter.nbytes for parameter in model.parameters())
        report = pack(model)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert report["lm_head"] is report["model.embed_tokens.weight"]
        assert report["lm_head"].tied == ("lm_head.weight",)
        assert report.bytes_before == float_bytes
        assert report.bytes_after == sum(parameter.nbytes for parameter in model.parameters())
        assert report.bytes_after < 0.3 * float_bytes

    def test_through_shared_memory(self):
        model = stack(32, 32)
        model[1].weight.data = model[0].weight.data
        assert len(pack(model).packed) == 1
        assert model[0].weight is model[1].weight

    def test_stay_in_float_together(self):
        model = llama()
        report = pack(model, filter=lambda name, module: name != "lm_head")
        assert report["model.embed_tokens"].reason.startswith("tied to lm_head.weight: excluded")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert type(model.lm_head.weight) is nn.Parameter

    def test_across_a_transpose_stay_in_float(self):
        model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64))
        model[1].weight = nn.Parameter(model[0].weight.t())
        assert "transposed" in pack(model)["1"].reason

    def test_follow_a_format_named_for_either_layer(self):
        assert pack(llama(), layer_formats={"lm_head": "q5_0"})["lm_head"].format == "q5_0"

    def test_refuse_two_formats(self):
        with pytest.raises(packmul.Error, match="embed_tokens as q4_0, lm_head as q5_0"):
            pack(llama(), layer_formats={"lm_head": "q5_0", "embed_tokens": "q4_0"})


class TestChoiceOfFormat:
    @pytest.mark.parametrize(
        ("requested", "bits"), [("q2_k", 4.5), ("Q4_K", 5.5), ("q5_k", 6), ("q6_k", 8.5)]
    )
    def test_falls_back_to_llama_quantizes_size(self, requested, bits):
        model = stack(576, 256)
        report = pack(model, requested)
        assert packmul.format_info(model[0].weight.format).bits == bits
        assert model[1].weight.format == requested.lower()
        assert report.fallbacks == (report["0"],)
        assert f"Fell back to {model[0].weight.format}: rows of 576" in str(report)

    @pytest.mark.parametrize(("requested", "nearest"), [("iq4_xs", "iq4_nl"), ("q3_k", "iq4_nl")])
    def test_falls_back_to_uneven_levels(self, requested, nearest):
        model = torch.nn.Sequential(torch.nn.Linear(576, 16))
        packmul.quantize_model(model, requested, progress=False)
        assert model[0].weight.format == nearest

    @pytest.mark.parametrize("row_length", [50, 96, 192, 384])
    def test_falls_back_to_nothing_exotic(self, format, row_length):
        model = stack(row_length)
        fits = row_length % packmul.format_info(format).block_values == 0
        usual = {"q4_0", "iq4_nl", "q5_0", "q5_1", "q8_0", "f16"}
        allowed = {format.removeprefix("sparse_")} if fits else usual
        assert pack(model, format)["0"].format in allowed

    def test_falls_back_to_16_bits_only_to_save_memory(self):
        assert pack(stack(50))["0"].format == "f16"
        outcome = pack(stack(50).bfloat16())["0"]
        assert (outcome.format, outcome.requested) == (None, "q8_0")

    def test_first_matching_pattern_counts(self):
        formats = {"layers.0.*": None, "down_proj": "q6_k", "*.mlp.*": "q4_1"}
        report = pack(llama(), layer_formats=formats)
        assert report["model.layers.0.mlp.down_proj"].format is None
        assert report["model.layers.1.mlp.down_proj"].format == "q6_k"
        assert report["model.layers.1.mlp.up_proj"].format == "q4_1"
        assert report["model.layers.1.self_attn.q_proj"].format == "q8_0"

    def test_packed_layers_are_not_quantized_twice(self):
        model = stack(32, 32)
        pack(model, "q4_0", filter=lambda name, module: name == "0")
        before = model[0].weight
        report = pack(model)
        assert model[0].weight is before
        assert [weight.format for weight in report] == ["q4_0", "q8_0"]
        assert "Kept as q4_0: already packed" in str(report)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class TestLeftInFloat:
    @pytest.mark.parametrize(
        ("make", "reason"),
        [
            (lambda: nn.Linear(32, 8, device="meta"), "meta"),
            (lambda: nn.Linear(32, 8).double(), "float64"),
            (lambda: nn.LazyLinear(8), "not initialized"),
            (lambda: nn.Embedding(0, 32), "empty"),
            (lambda: nn.Embedding(8, 32, max_norm=1.0), "max_norm"),
            (lambda: nn.Conv2d(32, 8, 3), "Conv2d"),
            (lambda: nn.Conv2d(64, 8, 1, groups=2), "Conv2d"),
            (lambda: parametrizations.weight_norm(nn.Linear(32, 8)), "parametrized"),
            (lambda: prune.identity(nn.Linear(32, 8), "weight"), "parametrized"),
            (lambda: Doubled(32, 8), "Doubled has its own forward"),
        ],
    )
    def test_with_a_reason(self, make, reason):
        model = nn.Sequential(make(), nn.Linear(32, 8))
        before = identities(model[0])
        report = pack(model)
        assert identities(model[0]) == before
        assert [weight.name for weight in report.packed] == ["1.weight"]
        assert reason in report.left_in_float[0].reason
        assert report.left_in_float[0].name in str(report)

    def test_unless_a_subclass_is_plain_or_named(self):
        plain = type("Plain", (nn.Linear,), {})
        model = nn.Sequential(plain(32, 32), Doubled(32, 8))
        assert len(pack(model, layer_formats={"1": "q8_0"}).packed) == 2

    def test_report_merges_numbered_layers(self):
        model = nn.ModuleDict({"h": stack(32, 32, 32, 32, 32)})
        report = pack(model, layer_formats={"h.[0124]": None})
        assert "\n  h.{0-2,4}.weight\n" in str(report)


class TestFailureLeavesTheModelUnchanged:
    @pytest.fixture
    def model(self):
        model = llama()
        before = identities(model)
        yield model
        assert identities(model) == before

    @pytest.mark.parametrize("value", [float("nan"), float("inf")])
    def test_bad_value_in_a_late_layer(self, model, value):
        model.model.layers[1].mlp.down_proj.weight.data[3, 7] = value
        with pytest.raises(packmul.Error, match=r"layers\.1\.mlp\.down_proj\.weight"):
            pack(model)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"format": "q4k"}, "q4_k"),
            ({"layer_formats": {"up_proj": "q9"}}, "'up_proj'.*q9"),
            ({"layer_formats": {"lm_haed": "q8_0"}}, "'lm_haed' matches no .* lm_head"),
            ({"layer_formats": ["lm_head"]}, "must map patterns"),
            ({"filter": "lm_head"}, "must be a function"),
            ({"filter": lambda name, module: module.in_features}, "AttributeError.*embed_tokens"),
        ],
    )
    def test_bad_argument(self, model, options, message):
        with pytest.raises(packmul.Error, match=message):
            pack(model, **options)

    def test_ctrl_c_while_packing(self, model, monkeypatch):
        def interrupt(weight, format, importance):
            if weight.shape[1] == 256:
                raise KeyboardInterrupt
            return packmul.quantize(weight, format)

        monkeypatch.setattr(plan, "quantize", interrupt)
        with pytest.raises(KeyboardInterrupt, match=r"layers\.0\.mlp\.down_proj") as caught:
            pack(model)
        assert isinstance(caught.value, packmul.Error)

    def test_layer_that_refuses_its_new_weight(self, model, monkeypatch):
        def refuse(name, parameter):
            raise RuntimeError("frozen")

        monkeypatch.setattr(model.model.layers[1].mlp.up_proj, "register_parameter", refuse)
        with pytest.raises(packmul.Error, match=r"layers\.1\.mlp\.up_proj.*frozen"):
            pack(model)


def test_progress_goes_to_a_terminals_stderr(capsys, monkeypatch):
    packmul.quantize_model(stack(32, 32), "q8_0", pure=True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pack(stack(32))
    assert capsys.readouterr() == ("", "")
    packmul.quantize_model(stack(32, 32), "q8_0", pure=True)
    out, err = capsys.readouterr()
    assert (out, err.split("\r")[-1][:13]) == ("", "Packing: 100%")


def test_only_from_pretrained_needs_transformers():
    script = """
import sys, torch, packmul
assert packmul.quantize_model(torch.nn.Linear(32, 16), "q8_0").packed
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
packmul.from_pretrained("some/model")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Error: loading a model needs transformers (pip install" in result.stderr


class TestFromPretrained:
    @pytest.mark.parametrize("make", [llama, gpt2, t5])
    def test_equals_loading_then_packing(self, make, tmp_path):
        original = make()
        original.save_pretrained(tmp_path)
        model = packmul.from_pretrained(tmp_path, "q4_k")
        assert type(model) is type(original)
        assert model.quantization_report == pack(original, "q4_k", pure=False)
        with torch.no_grad():
            assert torch.equal(logits(model), logits(original))

    def test_without_a_format_is_as_stored(self, tmp_path):
        llama().bfloat16().save_pretrained(tmp_path)
        model = packmul.from_pretrained(str(tmp_path))
        assert {(type(p), p.dtype) for p in model.parameters()} == {(nn.Parameter, torch.bfloat16)}

    def test_keeps_the_saved_head(self, tmp_path):
        transformers.LlamaForSequenceClassification(llama().config).save_pretrained(tmp_path)
        model = packmul.from_pretrained(tmp_path, "q8_0", layer_formats={"score": None})
        assert type(model) is transformers.LlamaForSequenceClassification
        assert [w.name for w in model.quantization_report.left_in_float] == ["score.weight"]

    @pytest.mark.parametrize(("make", "names"), [(gpt2, None), (t5, ["T5WithLMHeadModel"])])
    def test_finds_the_class_of_an_old_checkpoint(self, make, names, tmp_path):
        original = make()
        original.save_pretrained(tmp_path)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": names}))
        assert type(packmul.from_pretrained(tmp_path)) is type(original)

    def test_widens_only_after_packing(self, tmp_path):
        llama().bfloat16().save_pretrained(tmp_path)
        expected = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        float32_bytes = pack(expected).bytes_before
        model = packmul.from_pretrained(tmp_path, "q8_0", dtype=torch.float32)
        assert model.quantization_report.bytes_before == float32_bytes // 2
        assert model.dtype == model.config.dtype == torch.float32
        with torch.no_grad():
            assert torch.equal(logits(model), logits(expected))

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_leaves_no_file_mapped(self, tmp_path):
        llama().save_pretrained(tmp_path)
        model = packmul.from_pretrained(tmp_path, "q8_0")
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        assert logits(model).isfinite().all()

    def test_checks_the_format_first(self, tmp_path):
        with pytest.raises(packmul.Error, match="q4_k"):
            packmul.from_pretrained(tmp_path / "missing", "q4k")

    def test_missing_model(self, tmp_path):
        with pytest.raises(packmul.Error, match="does not exist"):
            packmul.from_pretrained(tmp_path / "missing")
        with pytest.raises(packmul.Error, match=r"holds no config\.json"):
            packmul.from_pretrained(tmp_path)
        with pytest.raises(packmul.Error, match="hub model named 'some/model'"):
            packmul.from_pretrained("some/model", local_files_only=True, cache_dir=tmp_path)

    def test_damaged_checkpoint(self, tmp_path):
        llama().save_pretrained(tmp_path)
        file = tmp_path / "model.safetensors"
        with pytest.raises(packmul.Error, match="is a file"):
            packmul.from_pretrained(file)
        file.write_bytes(file.read_bytes()[:5000])
        with pytest.raises(packmul.Error, match=f"{tmp_path.name}.* is cut off"):
            packmul.from_pretrained(tmp_path, "q8_0")


def test_a_format_for_each_layer_is_looked_up_and_the_first_match_counts(monkeypatch):
    model = nn.ModuleDict({"blocks": nn.Sequential(*(nn.Linear(32, 2) for _ in range(30)))})
    formats = {"blocks.1": "q4_1", "blocks.?": "q5_0"} | {str(n): "q8_0" for n in range(29)}
    tried = set()

    def fnmatchcase(name, pattern):
        tried.add(pattern)
        return fnmatch.fnmatchcase(name, pattern)

    monkeypatch.setattr("packmul.models.patterns.fnmatchcase", fnmatchcase)
    report = pack(model, "q4_0", layer_formats=formats)
    chosen = [report[f"blocks.{n}"].format for n in (1, 2, 11, 29)]
    assert chosen == ["q4_1", "q5_0", "q8_0", "q4_0"]
    assert tried == {"blocks.?", "*.blocks.?"}
