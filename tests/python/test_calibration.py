"""`quantize_model` with calibration data."""

import copy

import pytest
import torch
from torch import nn
from torchao.prototype.awq import AWQConfig
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import quantize_

import packmul
import tiny_models
from packmul import Error
from packmul.calibration import measure_importance, statistics

METHODS = ["importance", "gptq", "awq", "awq+gptq", "smoothquant"]
pytestmark = pytest.mark.usefixtures("exact")


def activations(rows, seed=0):
    """Correlated channels of unequal sizes, as a real model has."""
    fixed = torch.Generator().manual_seed(100)
    mixing, sizes = torch.randn(16, 256, generator=fixed), torch.randn(256, generator=fixed).exp()
    noise = torch.randn(rows, 16 + 256, generator=torch.Generator().manual_seed(seed))
    return (noise[:, :16] @ mixing / 4 + noise[:, 16:] / 4) * sizes


def packed(model, format=None, pure=True, **options):
    model = copy.deepcopy(model)
    return model, packmul.quantize_model(model, format, pure=pure, progress=False, **options)


@torch.no_grad()
def error(model, x, format=None, **options):
    return float((packed(model, format, **options)[0](x) - model(x)).norm() / model(x).norm())


@pytest.mark.parametrize("format", ["q4_0", "q3_k", "q4_k"])
def test_each_method_helps_on_data_that_it_did_not_see(format):
    model, data, x = nn.Linear(256, 48, bias=False), activations(2000), activations(300, seed=1)
    plain = error(model, x, format)
    errors = {m: error(model, x, format, calibration=data.split(500), method=m) for m in METHODS}
    assert max(errors["importance"], errors["smoothquant"]) < 0.95 * plain
    assert errors["awq"] < 0.95 * errors["importance"]
    assert errors["gptq"] < 0.7 * errors["importance"]
    assert errors["awq+gptq"] < 0.7 * errors["awq"]


@pytest.mark.parametrize("grids", ["tinygemm", "hqq"])
@torch.no_grad()
def test_awq_leaves_less_error_than_torchaos(grids):
    model = nn.Sequential(nn.Linear(256, 64, bias=False))
    nn.init.normal_(model[0].weight, std=0.02)
    theirs, data, x = copy.deepcopy(model), activations(2000), activations(300, seed=1)
    int4 = PrototypeInt4WeightOnlyConfig(128, grids, set_inductor_config=False)
    quantize_(theirs, AWQConfig(int4, step="prepare"))
    theirs(data)
    quantize_(theirs, AWQConfig(int4, step="convert"))
    their_error = (theirs(x) - model(x)).norm() / model(x).norm()
    ours = error(model, x, "int4", calibration=data, method="awq")
    assert ours < their_error < error(model, x, "int4")


GROUPED = [it for it in packmul.formats() if packmul.format_info(it).is_grouped]
WITH_OPTIONS = ["int3_g32_bf16", "nf4_g48", "int8_g64", "int4_row", "fp8_block", "fp8_tensor"]


@pytest.mark.parametrize("format", GROUPED + WITH_OPTIONS)
def test_each_method_on_grouped_formats_with_a_short_last_group(format):
    model = nn.Linear(200, 48, bias=False)
    nn.init.normal_(model.weight, std=0.02)
    data, x = activations(2000)[:, :200], activations(300, seed=1)[:, :200]
    plain = error(model, x, format)
    errors = {m: error(model, x, format, calibration=data, method=m) / plain for m in METHODS}
    assert max(errors["gptq"], errors["awq+gptq"]) < 0.35
    if format.startswith(("int", "nf4", "bnb")):
        assert max(errors["importance"], errors["smoothquant"]) < 0.9
        assert errors["awq"] < 0.95 * errors["importance"]
    else:
        # A float's error is relative, so no scale takes much of it away.
        assert max(errors["importance"], errors["awq"]) < 1.05
        assert errors["smoothquant"] < 1.2


@pytest.mark.parametrize(
    ("family", "format", "method"),
    [
        ("gpt2", "int8_g48", "awq"),
        ("mixtral", "fp8_block", "awq+gptq"),
        ("gpt-oss", "mxint8", "gptq"),
        ("qwen3moe", "int8_g48", "awq"),
        ("t5", "fp8_tensor", "smoothquant"),
    ],
)
def test_grouped_models_stay_close_and_reload(family, format, method, tmp_path, forbid_dequantize):
    model, batches = tiny_models.build(family), [tiny_models.inputs(family, batch=4, length=30)]
    result, report = packed(model, format, calibration=batches, method=method)
    assert {weight.format for weight in report.packed} == {format}
    packmul.save(result.state_dict(), tmp_path / "model.safetensors")
    packmul.load_into(loaded := tiny_models.build(family), tmp_path / "model.safetensors")
    forbid_dequantize()
    found, plain, expected = (
        tiny_models.output(it, family) for it in (result, packed(model, format)[0], model)
    )
    # By the median token, since any error can send a few to another expert.
    errors = [(it - expected).norm(dim=-1).median() for it in (found, plain)]
    assert errors[0] < 1.2 * errors[1]
    assert torch.equal(tiny_models.output(loaded, family), found)


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("format", ["iq2_xs", "iq4_nl", "int8", "f16"])
def test_a_format_takes_what_it_can_of_a_method(format, method):
    model, x = nn.Linear(256, 8, bias=False), activations(300, seed=1)
    found = error(model, x, format, calibration=activations(600), method=method)
    assert found <= error(model, x, format)


def test_smoothquant_evens_out_the_peaks_of_inputs_and_weights():
    model, data = nn.Linear(256, 16), activations(100)
    scale = packed(model, "q8_0", calibration=data, method="smoothquant")[0].weight.input_scale
    ratios = (data / scale).abs().amax(0) / (model.weight * scale).abs().amax(0)
    assert ratios.max() / ratios.min() < 1.001


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("gpt2", method) for method in METHODS),
        *((family, "awq+gptq") for family in ("t5", "mixtral", "gpt-oss", "flux")),
        ("qwen3moe", "awq"),
        ("llama4", "smoothquant"),
    ],
)
def test_whole_models_stay_close_and_fused(family, method, forbid_dequantize):
    model = tiny_models.build(family)
    batches = (tiny_models.inputs(family, batch=4, length=n) for n in (20, 30))
    result, report = packed(model, "q8_0", calibration=batches, method=method)
    assert tiny_models.formats(result) == tiny_models.formats(packed(model, "q8_0")[0])
    assert not any(statistics.UNREACHED in weight.notes for weight in report)
    forbid_dequantize()
    expected = tiny_models.output(model, family)
    assert (tiny_models.output(result, family) - expected).norm() < 0.03 * expected.norm()
    if family == "gpt2":
        assert result.lm_head.weight is result.transformer.wte.weight


@pytest.mark.parametrize("method", ["gptq", "smoothquant"])
def test_attention_and_convolutions(method, dtype):
    attention = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    for model, shape in ((attention, (4, 9, 32)), (nn.Conv2d(32, 8, 1), (2, 32, 6, 6))):
        x = torch.randn(shape, dtype=dtype)
        assert error(model.to(dtype), x, "q8_0", calibration=[(x,)], method=method) < 0.02


def test_measured_importance_gives_the_same_weights_later():
    model, batches = tiny_models.build("gpt2"), [tiny_models.inputs("gpt2")]
    importance = measure_importance(model, batches, progress=False)
    later, now = (
        packed(model, "q4_0", **options)[0].state_dict()
        for options in ({"importance": importance}, {"calibration": batches})
    )
    for name in importance:
        assert torch.equal(later[name].dequantize(), now[name].dequantize())


def test_calibration_guides_pruning():
    model, x = nn.Linear(256, 32, bias=False), activations(300, seed=1)
    guided = error(model, x, "sparse_int8", sparsity=0.6, calibration=activations(500))
    assert guided < 0.6 * error(model, x, "sparse_int8", sparsity=0.6)


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(256, 32), nn.Linear(256, 32)

    def forward(self, x):
        return self.used(x)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format", ["q4_k", "int4", "nf4", "fp8"])
def test_poor_data_still_gives_good_weights_and_is_reported(format, method):
    model, data = WithSpare(), torch.randn(20, 256)
    data[:, 40:80] = 0
    result, report = packed(model, format, calibration=data, method=method)
    plain, _ = packed(model, format)
    errors = [(it.used.weight.dequantize() - model.used.weight).norm() for it in (result, plain)]
    assert errors[0] < 1.5 * errors[1]
    assert torch.equal(result.spare.weight.dequantize(), plain.spare.weight.dequantize())
    assert report["spare"].notes == (statistics.UNREACHED,)
    assert statistics.DEAD_CHANNELS in report["used"].notes
    assert (statistics.SINGULAR in report["used"].notes) == ("gptq" in method or "awq" in method)
    assert all(word in str(report) for word in ("never reached", "spare.weight", "dead input"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format", ["q4_k", "int4"])
def test_inputs_that_are_all_zero(format, method):
    model, x = nn.Linear(256, 8), torch.randn(50, 256)
    found = error(model, x, format, calibration=torch.zeros(4, 256), method=method)
    assert found < 1.2 * error(model, x, format)


def test_idle_experts_are_reported():
    model = tiny_models.build("mixtral")
    result, report = packed(model, "q8_0", calibration=torch.tensor([[1]]), method="gptq")
    assert statistics.IDLE_EXPERTS in report["model.layers.0.mlp.experts.down_proj"].notes
    expected = tiny_models.output(model, "mixtral")
    assert (tiny_models.output(result, "mixtral") - expected).norm() < 0.05 * expected.norm()


class Unequal(nn.Module):
    def __init__(self, inputs=256):
        super().__init__()
        self.quiet, self.loud, self.small = (nn.Linear(inputs, n) for n in (32, 32, 1))

    def forward(self, x):
        return self.quiet(x) + 30 * self.loud(x) + self.small(x)


@pytest.mark.parametrize(("bits", "method"), [(2.2, None), (3.5, "gptq"), (4.5, None)])
def test_bits_go_where_the_output_needs_them(bits, method):
    model, x = Unequal(), torch.randn(600, 256)
    result, report = packed(model, bits=bits, calibration=x.split(200), method=method)
    widths = {weight.name: packmul.format_info(weight.format).bits for weight in report}
    mean = sum(widths[weight.name] * weight.shape[0] for weight in report) / 65
    assert bits - 0.4 < mean <= bits
    assert widths["loud.weight"] > widths["quiet.weight"]
    assert all(p.grad is None for p in result.parameters())
    if bits == 4.5:
        assert error(model, x, bits=bits, calibration=x) < 0.6 * error(model, x, "q4_k")


@pytest.mark.parametrize(("bits", "is_grouped"), [(2.6, True), (3.5, True), (4.5, False)])
def test_short_blocks_take_grouped_formats_only_below_ggmls_sizes(bits, is_grouped):
    _, report = packed(Unequal(160), bits=bits, calibration=torch.randn(300, 160))
    infos = {weight.name: packmul.format_info(weight.format) for weight in report}
    size = sum(weight.shape[0] * infos[weight.name].row_bytes(160) for weight in report)
    assert bits - 0.4 < 8 * size / (65 * 160) <= bits
    assert any(info.is_grouped for info in infos.values()) == is_grouped
    assert (infos["loud.weight"].bits > infos["quiet.weight"].bits) == is_grouped


def test_bits_do_not_starve_a_layer_that_is_never_reached():
    _, report = packed(WithSpare(), bits=4.5, calibration=torch.randn(50, 256))
    assert report["spare"].format == "q4_k"


def test_bits_count_named_layers_and_leave_gradients_alone():
    model, batches = tiny_models.build("gpt2"), [tiny_models.inputs("gpt2")]
    weight = model.transformer.h[0].mlp.c_fc.weight
    weight.grad = gradient = torch.ones_like(weight)
    report = packmul.quantize_model(
        model,
        pure=True,
        bits=5.5,
        calibration=batches,
        layer_formats={"lm_head": "q8_0"},
        progress=False,
    )
    assert report["lm_head"].format == "q8_0"
    values = {it.name: it.shape[0] * it.shape[1] for it in report}
    size = sum(values[it.name] * packmul.format_info(it.format).bits for it in report)
    assert 5.3 < size / sum(values.values()) <= 5.5
    assert weight.grad is gradient
    assert weight.requires_grad


GOOD = torch.ones(2, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration data is empty"),
        ({"calibration": [torch.zeros(0, 64), {}]}, "calibration data is empty"),
        ({"calibration": "some text"}, "batches of the model's inputs, not str"),
        ({"calibration": [GOOD, "text"]}, "batch 1 must be a tensor"),
        ({"calibration": [GOOD, torch.ones(2, 5)]}, "model fails on calibration batch 1"),
        ({"calibration": [GOOD, GOOD * torch.nan]}, "batch 1 gives 0.weight inputs that are NaN"),
        ({"calibration": GOOD, "method": "best"}, "no calibration method 'best'.*smoothquant"),
        ({"calibration": GOOD, "importance": {}}, "either importance or calibration"),
        ({"method": "gptq"}, "method needs calibration data"),
        ({"calibration": GOOD, "bits": 4}, "either a format or bits"),
        ({"format": None}, "either a format or bits"),
        ({"format": None, "bits": 5}, "bits needs calibration data"),
        ({"format": None, "bits": torch.nan, "calibration": GOOD}, "bits must be a positive"),
        ({"format": None, "bits": 2, "calibration": GOOD}, "takes at least 2.38$"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(options, message):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 8))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(Error, match=message):
        packmul.quantize_model(model, **{"format": "q4_0", "pure": True} | options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_an_interruption_between_passes_changes_nothing():
    model, calls = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    model[0].register_forward_hook(interrupt)
    with pytest.raises(Error, match="interrupted"):
        packmul.quantize_model(
            model, "q4_0", pure=True, calibration=GOOD, method="gptq", progress=False
        )
    assert not tiny_models.formats(model)
    assert "forward" not in vars(model[0])


def test_progress(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    packmul.quantize_model(nn.Linear(64, 8), "q4_0", pure=True, calibration=[GOOD, GOOD])
    assert "Calibrating: 100%" in capsys.readouterr().err
