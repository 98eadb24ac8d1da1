"""The sparse layers as targets of `torch.ao.quantization.convert`, beside PyTorch's own."""

import pytest
import torch
from torch import nn
from torch.ao import pruning, quantization
from torch.ao.nn.sparse.quantized.utils import LinearBlockSparsePattern
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver, QConfig
from torch.testing import assert_close

import packmul
from packmul.compat import sparse
from sparse_layers import ORIGINALS, assert_same, both_kinds, engine, without_deprecations

pytestmark = without_deprecations

# Activations of 7 bits, with which fbgemm does not saturate.
SEVEN_BITS = MinMaxObserver.with_args(quant_min=0, quant_max=120)
SYMMETRIC = quantization.default_weight_observer
WEIGHT_OBSERVERS = {
    "per_tensor": SYMMETRIC,
    "per_row": quantization.default_per_channel_weight_observer,
    "narrow": SYMMETRIC.with_args(quant_min=-8, quant_max=7),
    "fake": quantization.default_per_channel_weight_fake_quant,
}


def pruned(block=(1, 4), keep=("sparse_block_shape",), squash=True):
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 24, bias=False))
    sparsifier = pruning.WeightNormSparsifier(0.8, block, zeros_per_block=block[0] * block[1])
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}, {"tensor_fqn": "2.weight"}])
    sparsifier.step()
    if squash:
        sparsifier.squash_mask(params_to_keep=keep)
    return model.eval()


def calibrated(model, x, activation=SEVEN_BITS, weight=SYMMETRIC):
    model = quantization.QuantWrapper(model)
    model.qconfig = QConfig(activation, weight)
    quantization.prepare(model, inplace=True)
    model(x)
    return model


def converted(model, kind):
    mapping = quantization.get_default_static_quant_module_mappings() | {nn.Linear: kind}
    return quantization.convert(model, mapping)


@pytest.mark.parametrize("observer", WEIGHT_OBSERVERS)
def test_the_static_flow_equals_pytorchs(observer):
    x = torch.randn(32, 64)
    model = calibrated(pruned(), x, weight=WEIGHT_OBSERVERS[observer])
    original, name = ORIGINALS[sparse.Linear]
    with engine(name):
        theirs = converted(model, original)
        expected, state = theirs(x), theirs.state_dict()
    ours = converted(model, sparse.Linear)
    assert type(ours.module[0]) is sparse.Linear
    assert_same(ours(x), expected)
    key = "module.2._packed_params._packed_params"
    assert_same(ours.state_dict()[key], state[key])
    assert list(ours.state_dict()) == list(state)


@pytest.mark.parametrize("observer", WEIGHT_OBSERVERS)
def test_the_dynamic_flow_equals_pytorchs(observer):
    model, x = pruned(), torch.randn(8, 64)
    spec = {nn.Linear: QConfig(quantization.PlaceholderObserver, WEIGHT_OBSERVERS[observer])}
    original, name = ORIGINALS[sparse.dynamic.Linear]
    with engine(name):
        expected = quantization.quantize_dynamic(model, spec, mapping={nn.Linear: original})(x)
    ours = quantization.quantize_dynamic(model, spec, mapping={nn.Linear: sparse.dynamic.Linear})
    assert type(ours[0]) is sparse.dynamic.Linear
    assert_close(ours(x), expected, rtol=1e-5, atol=1e-6)


@both_kinds
@pytest.mark.parametrize("block", [(1, 4), (8, 1)], ids=str)
def test_the_default_engine_and_qconfig_follow_the_float_model(kind, block):
    model, x = pruned(block), torch.randn(32, 64)
    expected = model(x).detach()
    if kind is sparse.Linear:
        ours = converted(calibrated(model, x, *quantization.get_default_qconfig()), kind)
    else:
        ours = quantization.quantize_dynamic(model, {nn.Linear}, mapping={nn.Linear: kind})
    assert (ours(x) - expected).norm() < 0.08 * expected.norm()
    layers = [module for module in ours.modules() if type(module) is kind]
    assert [layer._weight_bias()[2:] for layer in layers] == [block, block]


def test_the_dynamic_layer_has_pytorchs_defaults():
    linear = nn.Linear(16, 16)
    linear.qconfig = None
    layer = sparse.dynamic.Linear.from_float(linear)
    assert layer._weight_bias()[2:] == (1, 4)
    assert_close(layer.weight().dequantize(), linear.weight.detach(), rtol=0, atol=0.002)
    with LinearBlockSparsePattern(8, 1):
        assert sparse.dynamic.Linear.from_float(linear)._weight_bias()[2:] == (8, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"squash": False}, "still has a mask.*squash_mask"),
        ({"keep": None}, r"no block shape.*squash_mask\(params_to_keep"),
        ({"keep": ("sparsity_level",)}, "no block shape"),
    ],
)
def test_a_missing_block_shape_names_the_step(options, message):
    model = calibrated(pruned(**options), torch.randn(4, 64))
    with pytest.raises(packmul.Error, match=message):
        converted(model, sparse.Linear)


def test_a_missing_observer_names_the_step():
    linear = pruned()[0]
    for kind in ORIGINALS:
        with pytest.raises(packmul.Error, match=r"Set model\.qconfig"):
            kind.from_float(linear)
    linear.qconfig = quantization.default_qconfig
    with pytest.raises(packmul.Error, match=r"no observer.*quantization\.prepare.*calibration"):
        sparse.Linear.from_float(linear)


@pytest.mark.parametrize(
    ("observers", "message"),
    [
        ({"weight": MinMaxObserver}, "qint8 weights"),
        ({"weight": PerChannelMinMaxObserver.with_args(dtype=torch.qint8)}, "zero points"),
        ({"weight": WEIGHT_OBSERVERS["per_row"].with_args(ch_axis=1)}, "each row"),
        ({"activation": MinMaxObserver.with_args(dtype=torch.qint8)}, "quint8 outputs"),
        ({"activation": quantization.default_dynamic_quant_observer}, "dynamic.Linear"),
    ],
)
def test_unsuitable_observers(observers, message):
    linear = calibrated(pruned(), torch.randn(4, 64), **observers).module[0]
    with pytest.raises(packmul.Error, match=message):
        sparse.Linear.from_float(linear)


@both_kinds
def test_unsuitable_layers(kind):
    with pytest.raises(packmul.Error, match=r"must be a Linear.*Conv1d"):
        kind.from_float(nn.Conv1d(4, 4, 1))
    linear = calibrated(pruned(), torch.randn(4, 64)).module[0]
    linear.weight.data[0, 0] = torch.nan
    with pytest.raises(packmul.Error, match="NaN"):
        kind.from_float(linear)
    linear.sparse_params["sparse_block_shape"] = 4
    with pytest.raises(packmul.Error, match="a pair"):
        kind.from_float(linear)
