"""Tensors as files hold them: any shape, blocks that span rows, scales, and rows rearranged."""

import copy
import math
import pickle
import random

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import packmul
from ggml_reference import GGML_FORMATS
from packmul import Error, PackedTensor
from packmul.devices import cpu

MATRICES = [(320, 320), (256, 33), (48, 320), (4, 320), (256, 257), (3, 1024), (96, 8), (1, 256)]
OTHERS = [(768,), (4, 48, 320), (32, 32, 3, 3), (64, 320, 1, 1), (8, 16, 3, 2, 2), (0, 320), (5, 0)]


def random_blocks(shape, format="q4_k"):
    """Public bytes, and the values that the gguf package reads in them."""
    raw = packmul.quantize(torch.randn(math.prod(shape) // 256, 256), format).to_blocks()
    if raw.numel() == 0:
        return raw, torch.empty(shape)
    values = gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[format.upper()])
    return raw, torch.from_numpy(values).reshape(shape)


def packed_and_dense(shape, format="q4_k", scale=1.0):
    raw, values = random_blocks(shape, format)
    return packmul.from_blocks(raw, format, shape, scale=scale), values * scale


def assert_holds(packed, dense):
    assert type(packed) is PackedTensor
    assert_close(packed.dequantize(), dense, rtol=0, atol=0)


def assert_multiplies_as(packed, dense):
    x, bias = torch.randn(2, 3, dense.shape[1]), torch.randn(2 * len(dense))[::2]
    with packmul.precision("exact"):
        assert_close(F.linear(x, packed, bias), F.linear(x, dense, bias), rtol=1e-4, atol=1e-3)


def tile_bytes(packed):
    names, _ = packed.__tensor_flatten__()
    return sum(getattr(packed, name).nbytes for name in names)


@pytest.fixture
def decoded(monkeypatch):
    """The number of values in each dense piece that was made of any weight."""
    sizes, dequantize = [], cpu.dequantize

    def record(weight, dtype):
        sizes.append(weight.rows * weight.columns)
        return dequantize(weight, dtype)

    monkeypatch.setattr(cpu, "dequantize", record)
    return sizes


# Shapes


@pytest.mark.parametrize("name", ["q4_k", "q8_0", "f16"])
@pytest.mark.parametrize("shape", MATRICES + OTHERS, ids=str)
def test_any_shape_keeps_its_values_and_bytes(shape, name):
    raw, dense = random_blocks(shape, name)
    weight = packmul.from_blocks(raw, name, shape)
    for same in (weight, weight.clone(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert_holds(same, dense)
        assert torch.equal(same.to_blocks().flatten(), raw.flatten())
        assert same.nbytes == raw.nbytes


def test_blocks_come_a_row_of_values_or_else_a_block_to_the_row():
    assert packed_and_dense((2, 3, 512))[0].to_blocks().shape == (2, 3, 288)
    spanning, _ = packed_and_dense((320, 320))
    assert spanning.to_blocks().shape == (400, 144)
    assert torch.equal(spanning[4:12].to_blocks(), spanning.to_blocks()[5:15])
    with pytest.raises(Error, match="cut through"):
        spanning[1:5].to_blocks()


@pytest.mark.parametrize(
    "shape",
    [(320, 320, 3, 3), (4, 320, 3, 3), (1280, 3420), (256, 257), (4096, 16), (2, 8192), (65536,)],
    ids=str,
)
@pytest.mark.parametrize("format", GGML_FORMATS)
def test_tiles_stay_near_the_public_size(format, shape):
    info = packmul.format_info(format)
    raw = bytes(math.prod(shape) // info.block_values * info.block_bytes)
    assert tile_bytes(packmul.from_blocks(raw, format, shape)) <= 1.3 * len(raw)


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_every_format_multiplies_blocks_that_span_rows(format):
    info = packmul.format_info(format)
    # Bytes this small keep every kind of scale finite.
    raw = torch.randint(32, 60, (256 * 328 // info.block_values * info.block_bytes,)).byte()
    dense = packmul.from_blocks(raw, format, (328, 256)).dequantize().view(256, 328).double()
    weight, x = packmul.from_blocks(raw, format, (256, 328)), torch.randn(19, 328)
    reference = F.linear(x.double(), dense)
    for mode, bound in (("exact", 1e-5), ("fast", 0.012)):
        with packmul.precision(mode):
            assert (F.linear(x, weight) - reference).norm() <= bound * reference.norm()


@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_random_ranges_of_rows_and_columns(shape, grad_mode):
    weight, dense = packed_and_dense(shape)
    chance = random.Random(0)
    for _ in range(6):
        part = tuple(slice(*sorted(chance.sample(range(size + 1), 2))) for size in shape)
        indices = torch.randint(len(dense[part]), (2, 3))
        with grad_mode():
            assert_multiplies_as(weight[part], dense[part])
            assert torch.equal(F.embedding(indices, weight[part]), dense[part][indices])
            assert_holds(pickle.loads(pickle.dumps(weight[part])), dense[part])


@pytest.mark.parametrize("shape", [(320, 320), (640, 640), (8, 160, 320), (64, 64, 3, 3)], ids=str)
def test_the_kernels_take_rows_that_share_blocks(shape, dtype, decoded):
    weight, dense = (w[3] if w.ndim == 3 else w.flatten(1) for w in packed_and_dense(shape))
    x = torch.randn(5, dense.shape[1]).to(dtype)
    for y in (F.linear(x, weight[1:]), x @ weight[1:].t()):
        reference = F.linear(x.float(), dense[1:])
        assert y.dtype == dtype
        assert (y - reference).norm() < 0.012 * reference.norm()
    assert decoded == []


def test_other_products_decode_a_slab_at_a_time(decoded):
    weight, dense = packed_and_dense((1280, 3420))
    assert_multiplies_as(weight, dense)
    assert_multiplies_as(weight.t(), dense.t())
    assert max(decoded) < dense.numel() / 8


def test_a_copy_of_no_columns_gives_the_bias():
    weight, dense = packed_and_dense((320, 320))
    assert_multiplies_as(weight[:, :0].clone(), dense[:, :0])


def test_the_input_of_a_spanning_weight_gets_its_gradient(exact):
    weight, dense = packed_and_dense((320, 320))
    x = torch.randn(320, requires_grad=True)
    F.linear(x, weight).sum().backward()
    assert_close(x.grad, dense.sum(0), rtol=1e-4, atol=1e-3)


def test_a_convolution_runs():
    weight, dense = packed_and_dense((32, 32, 3, 3))
    x = torch.randn(1, 32, 5, 5)
    assert_close(F.conv2d(x, weight), F.conv2d(x, dense), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("index", [-1, 320])
def test_a_lookup_beyond_a_spanning_weight(index):
    with pytest.raises(Error, match=f"index {index} is out of range"):
        F.embedding(torch.tensor([index]), packed_and_dense((320, 320))[0])


def test_a_layer_takes_a_state_dict_whose_blocks_lie_otherwise():
    layer = nn.Linear(320, 320, bias=False)
    layer.weight = nn.Parameter(packmul.quantize(layer.weight, "q8_0"), requires_grad=False)
    rows = layer.weight[3:50]
    assert_multiplies_as(rows, rows.dequantize())
    source, dense = packed_and_dense((640, 320), scale=0.5)
    layer.load_state_dict({"weight": source[320:]})
    assert (layer.weight.format, layer.weight.scale) == ("q4_k", 0.5)
    assert_multiplies_as(rows, dense[323:370])
    layer.load_state_dict({"weight": dense[:320]})
    assert (layer.weight.dequantize() - dense[:320]).norm() < 0.05 * dense[:320].norm()


# Scales

KEEPS_THE_SCALE = {
    "itself": lambda w: w,
    "view": lambda w: w.t()[:, 4:].t(),
    "clone": lambda w: w[4:].clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "cast": lambda w: w.to(torch.float32, copy=True),
    "parameter": nn.Parameter,
    "gather": lambda w: w[[5, 1, 1]],
    "cat": lambda w: torch.cat([w[8:], w[:8]]),
}


@pytest.mark.parametrize("name", KEEPS_THE_SCALE)
def test_the_scale_follows_the_weight(name):
    weight, dense = map(KEEPS_THE_SCALE[name], packed_and_dense((48, 512), scale=-0.375))
    assert weight.scale == weight.half().scale == weight.to("meta").scale == -0.375
    assert_holds(weight, dense)
    assert_multiplies_as(weight, dense)
    assert torch.equal(F.embedding(torch.tensor([2]), weight), dense[2:3])


def test_scaled_shares_the_bytes_and_survives_flattening():
    weight, dense = packed_and_dense((48, 512), scale=2.0)
    scaled = weight.scaled(torch.tensor([4.0]))
    assert (weight.scale, scaled.scale, scaled.data_ptr()) == (2, 8, weight.data_ptr())
    assert "scale=8" in repr(scaled)
    names, context = scaled.__tensor_flatten__()
    inner = {name: getattr(scaled, name) for name in names}
    assert_holds(PackedTensor.__tensor_unflatten__(inner, context, None, None), dense * 4)
    assert [w.scale for w in pickle.loads(pickle.dumps([weight, scaled]))] == [2, 8]


@pytest.mark.parametrize("scale", [math.nan, math.inf, 1e39, "2", None, np.ones(2), torch.ones(2)])
def test_a_scale_that_is_no_finite_number(scale):
    with pytest.raises(Error, match="one finite float32 number"):
        packmul.from_blocks(bytes(18), "q4_0", (1, 32), scale=scale)


# Rearranging rows

REARRANGEMENTS = {
    "permutation": lambda w: w[torch.arange(96).view(3, 16, 2).transpose(1, 2).flatten()],
    "permutation by reshape": lambda w: w.view(3, 16, 2, 512).transpose(1, 2).reshape(w.shape),
    "few rows": lambda w: w[[-1, 7, 7]],
    "mask": lambda w: w[torch.arange(96) % 3 == 0],
    "index_select": lambda w: w.index_select(0, torch.arange(90, 3, -2)),
    "every other row": lambda w: w[1::2].contiguous(),
    "split": lambda w: w.split([64, 16, 16])[1],
    "swapped halves": lambda w: torch.cat(w.chunk(2)[::-1]),
    "swapped columns": lambda w: torch.cat(w.chunk(2, 1)[::-1], dim=-1),
    "expert": lambda w: w.view(4, 24, 512)[2],
    "chosen experts": lambda w: w.view(4, 24, 512)[torch.tensor([[3, 0]])][0, 1],
    "rows of experts": lambda w: w.view(4, 24, 512)[:, torch.arange(23, 3, -1)][1],
    "fused experts": lambda w: torch.cat(w.view(2, 4, 12, 512).unbind(), dim=1)[3],
    "stack": lambda w: torch.stack([w[48:], w[:48]])[0],
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearranged_rows_stay_packed(name, grad_mode, decoded):
    weight, dense = packed_and_dense((96, 512))
    with grad_mode():
        weight, dense = REARRANGEMENTS[name](weight), REARRANGEMENTS[name](dense)
        assert decoded == []
        assert_multiplies_as(weight, dense)
    assert_holds(weight, dense)


def test_a_few_rows_of_a_large_table():
    weight, dense = packed_and_dense((2048, 256), "q8_0")
    indices = torch.tensor([[2047, 3], [-2, 3]])
    assert_holds(weight[indices], dense[indices])
    with pytest.raises(IndexError, match="2048"):
        weight[torch.tensor([2048])]


def test_halves_of_a_spanning_weight_swap():
    weight, dense = packed_and_dense((640, 320))
    assert_holds(torch.cat(weight.chunk(2)[::-1]), torch.cat(dense.chunk(2)[::-1]))


NOT_WHOLE_BLOCKS = {
    "rows that share blocks": lambda w, v: w.view(-1, 320)[[3, 1]],
    "columns": lambda w, v: w[:, [3, 1]],
    "elements": lambda w, v: w[w > 0],
    "no rows": lambda w, v: w[torch.tensor([], dtype=torch.int64)],
    "cut blocks": lambda w, v: torch.cat([w[:, :100], w[:, 100:]], dim=1),
    "two scales": lambda w, v: torch.cat([w, v]),
    "dense part": lambda w, v: torch.cat([w, torch.ones(1, 512)]),
    "stack on the last": lambda w, v: torch.stack([w, w], dim=-1),
}


@pytest.mark.parametrize("name", NOT_WHOLE_BLOCKS)
def test_what_blocks_cannot_hold_comes_dense(name):
    weight, dense = packed_and_dense((80, 512))
    result = NOT_WHOLE_BLOCKS[name](weight, weight.scaled(2))
    assert type(result) is torch.Tensor
    assert torch.equal(result, NOT_WHOLE_BLOCKS[name](dense, dense * 2))
