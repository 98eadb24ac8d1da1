"""Block-sparse qint8 weights, layers that hold them, and their results in int64 and float64."""

from contextlib import contextmanager

import pytest
import torch
from torch.ao.nn.sparse import quantized as original

from packmul.compat import sparse

#: PyTorch's classes, and the one engine under which each of them runs.
ORIGINALS = {
    sparse.Linear: (original.Linear, "fbgemm"),
    sparse.dynamic.Linear: (original.dynamic.Linear, "qnnpack"),
}

both_kinds = pytest.mark.parametrize("kind", ORIGINALS, ids=["static", "dynamic"])
both_schemes = pytest.mark.parametrize("per_row", [False, True], ids=["per_tensor", "per_row"])
without_deprecations = pytest.mark.filterwarnings(
    "ignore:.*deprecated", "ignore:.*(quant_min and quant_max|reduce_range)"
)


@contextmanager
def engine(name):
    before = torch.backends.quantized.engine
    torch.backends.quantized.engine = name
    try:
        yield
    finally:
        torch.backends.quantized.engine = before


def random_weight(rows=40, columns=64, block=(1, 4), zeros=0.8, per_row=True):
    kept = torch.rand(-(-rows // block[0]), -(-columns // block[1])) >= zeros
    mask = kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    codes = torch.randint(-128, 128, (rows, columns), dtype=torch.int8) * mask
    if not per_row:
        return torch._make_per_tensor_quantized_tensor(codes, 0.013, 0)
    scales = 0.005 + 0.01 * torch.rand(rows, dtype=torch.float64)
    return torch._make_per_channel_quantized_tensor(codes, scales, torch.zeros(rows).long(), 0)


def layer_of(kind, weight, bias=None, block=(1, 4)):
    layer = kind(weight.shape[1], weight.shape[0], *block)
    layer.set_weight_bias(weight, bias, *block)
    if hasattr(layer, "scale"):
        layer.scale, layer.zero_point = 0.25, 120
    return layer


def random_layer(kind, per_row=True, zeros=0.8):
    return layer_of(kind, random_weight(per_row=per_row, zeros=zeros), torch.randn(40))


def quint8(*shape, most=255):
    codes = torch.randint(0, most + 1, shape, dtype=torch.uint8)
    return torch._make_per_tensor_quantized_tensor(codes, 0.02, most // 3)


def input_for(kind, rows=5):
    """With codes up to 127, where fbgemm does not saturate."""
    return quint8(rows, 64, most=127) if kind is sparse.Linear else torch.randn(rows, 64)


def reference(codes, scale, zero_point, weight, bias):
    sums = (codes.long() - zero_point) @ weight.int_repr().long().T
    is_per_row = weight.qscheme() == torch.per_channel_affine
    y = sums.double() * scale * (weight.q_per_channel_scales() if is_per_row else weight.q_scale())
    return y if bias is None else y + bias.double()


def assert_same(ours, theirs):
    """Tensors, quantized ones too, and containers of them."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, tuple | list):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif not isinstance(ours, torch.Tensor):
        assert ours == theirs
    elif ours.is_quantized:
        assert (ours.dtype, ours.qscheme()) == (theirs.dtype, theirs.qscheme())
        assert_same(ours.int_repr(), theirs.int_repr())
        assert_same(_ranges(ours), _ranges(theirs))
    else:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def _ranges(tensor):
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    return tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
