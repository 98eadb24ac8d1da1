"""Packed layers of every kind, and ways to compare their shards with the whole."""

import contextlib
import re

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import packmul


def packer(format, **options):
    return lambda values: packmul.quantize(values, format, **options)


def with_input_scale(values):
    return packmul.quantize(values, "q4_0", input_scale=torch.rand(values.shape[-1]) + 0.5)


def with_input_order(values):
    return packmul.quantize(values, "int4").with_input_order(torch.randperm(values.shape[-1]))


KINDS = {
    "q4_k": packer("q4_k"),
    "q8_0": packer("q8_0"),
    "bf16": packer("bf16"),
    "int8": packer("int8"),
    "int4": packer("int4", group_size=96),
    "int3_row": packer("int3", scaling="row"),
    "fp8_block": packer("fp8", scaling="block"),
    "mxfp6": packer("mxfp6"),
    "sparse": lambda values: packmul.sparsify(values, block=(1, 4), sparsity=0.8),
    "scaled": lambda values: packmul.quantize(values, "nvfp4").scaled(torch.rand(()) + 0.5),
    "input_scale": with_input_scale,
    "input_order": with_input_order,
}


def packed_linear(pack, outputs, inputs=512):
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    layer.weight = nn.Parameter(pack(torch.randn(outputs, inputs) / inputs**0.5), False)
    return layer


def column_wise(layer, mesh, **options):
    return parallelize_module(layer, mesh, ColwiseParallel(use_local_output=False), **options)


def row_wise(layer, mesh, **options):
    return parallelize_module(layer, mesh, RowwiseParallel(use_local_output=False), **options)


def fsdp(layer, mesh, **options):
    return fully_shard(layer, mesh=mesh, reshard_after_forward=True, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def held_bytes(weight):
    """What the tensor keeps alive, whatever it says of itself."""
    local = weight.to_local() if isinstance(weight, DTensor) else weight
    return local._storage.tiles.numel()


def assert_same_weight(found, expected):
    found = whole(found)
    assert (found.format, found.format_options) == (expected.format, expected.format_options)
    assert torch.equal(found.dequantize(), expected.dequantize())


@contextlib.contextmanager
def case(*facts):
    try:
        yield
    except BaseException as error:  # a checkpoint's is no Exception
        raise AssertionError(f"in the case {facts}") from error


@contextlib.contextmanager
def refused(pattern):
    """Also where a checkpoint wraps the ranks' errors in its own."""
    try:
        yield
    except (packmul.Error, torch.distributed.checkpoint.CheckpointException) as error:
        message = str(error)
    else:
        message = "nothing was refused"
    assert re.search(pattern, message), message
