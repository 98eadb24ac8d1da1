"""PyTorch's own operator samples, on packed tensors against their dense values.

Each operator gets a seeded choice of its samples. PACKMUL_SWEEP=all runs every one.
"""

import os
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import packmul
from packmul import PackedTensor

with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
# Importing them freezes these flags for the whole process.
torch.backends.__allow_nonbracketed_mutation_flag = True

SAMPLES = None if os.environ.get("PACKMUL_SWEEP") == "all" else 4
OPERATORS = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided"}
UNINITIALIZED |= {"new_empty", "new_empty_strided"}
# Its softmax magnifies float32's rounding so much that the dense result is no reference.
ILL_CONDITIONED = {"nn.functional.multi_head_attention_forward"}
# A packed tensor's shape is fixed, and in inference mode its bits have no view.
REFUSING = {"resize_", "resize_as_", "view_as_complex"}
RESHAPING = {"addbmm", "as_strided", "nn.functional.dropout3d", "squeeze", "t"}
RESHAPING |= {"transpose", "unsqueeze"}

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("ignore")]


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def is_packable(value):
    is_float = type(value) is torch.Tensor and value.dtype == torch.float32
    return is_float and value.layout == torch.strided


def pack(values, format):
    """Blocks need not fit the shape. f32 holds any value, in rows that the kernels take."""
    if format == "f32" or not values.isfinite().all() or (values.abs() > 1e6).any():
        raw = values.contiguous().view(-1).numpy().tobytes()
        return packmul.from_blocks(raw, "f32", values.shape or (1,)).view(values.shape)
    flat = F.pad(values.flatten(), (0, -values.numel() % 32))
    return packmul.quantize(flat, format)[: values.numel()].view(values.shape)


def unpacked(tree):
    return tree_map_only(PackedTensor, PackedTensor.dequantize, tree)


def cases(op):
    """Each sample's arguments with some floats packed, and the same with their dense values."""
    chooser = random.Random(name_of(op))
    samples = list(op.sample_inputs("cpu", torch.float32))
    if SAMPLES is not None:
        samples = chooser.sample(samples, min(SAMPLES, len(samples)))
    for number, sample in enumerate(samples):
        arguments = (sample.input, *sample.args), sample.kwargs
        floats = [leaf for leaf in tree_leaves(arguments) if is_packable(leaf)]
        if not floats:
            continue
        chosen = [floats[:1], [chooser.choice(floats)], floats][number % 3]
        format = chooser.choice(["f32", "q8_0"])

        def convert(leaf, chosen=chosen, format=format):
            return pack(leaf, format) if any(leaf is one for one in chosen) else leaf

        packed = tree_map(convert, arguments)
        dense = tree_map_only(torch.Tensor, torch.clone, unpacked(packed))
        yield packed, dense, torch.inference_mode if number % 2 else nullcontext


def call(function, arguments, mode):
    torch.manual_seed(0)
    with mode():
        return function(*arguments[0], **arguments[1])


def assert_same(actual, expected):
    actual, expected = tree_leaves(unpacked(actual)), tree_leaves(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor | float):
            assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-3)
        else:
            assert ours == theirs


def widened(tree):
    return tree_map(lambda leaf: leaf.double() if is_packable(leaf) else leaf, tree)


def assert_as_accurate(actual, dense, in_float64):
    """Within the error contract of `exact`, or twice the dense result's own error."""
    for ours, theirs, true in zip(*map(tree_leaves, (actual, dense, in_float64)), strict=True):
        if true is None:
            assert ours is None
            continue
        assert torch.equal(ours.isnan(), theirs.isnan())
        our_error, their_error, size = (
            it.nan_to_num().norm() for it in (ours - true, theirs - true, true)
        )
        assert our_error <= max(1e-5 * size, 2 * their_error)


def sweep(op, function, may_refuse):
    for packed, dense, mode in cases(op):
        before = unpacked(packed)
        try:
            expected = call(function, dense, mode)
        except Exception:  # rounding has spoilt the sample, or it does not work in place
            continue
        try:
            actual = call(function, packed, mode)
        except packmul.Error:
            if not may_refuse:
                raise
            is_packed = [isinstance(leaf, PackedTensor) for leaf in tree_leaves(packed)]
            for flag, now, then in zip(is_packed, *map(tree_leaves, (packed, before)), strict=True):
                if flag:
                    assert_same(now, then)
            continue
        if op.name in UNINITIALIZED:
            actual, expected = torch.zeros_like(actual), torch.zeros_like(expected)
        if op.name in ILL_CONDITIONED:
            assert_as_accurate(actual, expected, call(function, widened(dense), mode))
        else:
            assert_same(actual, expected)
        assert_same(packed, dense)  # a write is never lost


@pytest.mark.parametrize("op", OPERATORS, ids=name_of)
def test_an_operator_gives_the_dense_values(op):
    sweep(op, op.op, may_refuse=op.name in REFUSING)


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.inplace_variant], ids=name_of)
def test_a_write_takes_effect_or_raises(op):
    sweep(op, op.inplace_variant, may_refuse=op.name in REFUSING | RESHAPING)


def test_the_sweep_is_not_empty():
    assert len(OPERATORS) > 600
    for op in OPERATORS:
        if op.name in ("addmm", "cat", "nn.functional.linear"):
            kinds = [set(map(type, tree_leaves(packed))) for packed, _, _ in cases(op)]
            assert kinds
            assert all(PackedTensor in some for some in kinds)
