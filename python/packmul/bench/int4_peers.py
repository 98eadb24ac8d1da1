"""PyTorch's and onnxruntime's products with the same int4 codes, scales and zero points."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import packmul
from packmul.bench.memory import on_huge_pages
from packmul.bench.timing import Contender, apart_from_other_threads
from packmul.bench.weights import Weight

_GROUP_SIZES = (32, 64, 128, 256)
_INT8_ACTIVATIONS = 4  # onnxruntime's accuracy level


def has_onnxruntime() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


def contenders(weight: Weight, x: Tensor) -> Iterator[Contender]:
    (outputs, inputs), group = weight.tensor.shape, packmul.format_info(weight.format).group_values
    if weight.tensor.format != "int4" or group not in _GROUP_SIZES or inputs % group:
        return
    for dtype in (torch.bfloat16, torch.float32) if outputs % 16 == 0 else ():
        with contextlib.suppress(AttributeError, RuntimeError):  # a private operator
            yield _pytorch(weight, x.to(dtype), group)
    if has_onnxruntime():
        yield _matmul_n_bits(weight, x, group)


def scales_and_zeros(weight: packmul.PackedTensor) -> Tensor:
    """As PyTorch takes them: for each group and output, the scale and the value of code 8."""
    _, scales, zero_points = packmul.to_codes(weight)
    assert zero_points is not None
    return torch.stack([scales.float().t(), ((8 - zero_points.float()) * scales.float()).t()], -1)


def _pytorch(weight: Weight, x: Tensor, group: int) -> Contender:
    """It gets activations in its own dtype, which only helps it."""
    linear, pack = torch._weight_int4pack_mm_for_cpu, torch._convert_weight_to_int4pack_for_cpu

    @functools.cache
    def parts() -> tuple[Tensor, Tensor]:
        codes = packmul.to_codes(weight.tensor)[0].int()
        return pack(codes, 1), scales_and_zeros(weight.tensor).to(x.dtype)

    contender = weight.product(
        f"int4_peers PyTorch {str(x.dtype).removeprefix('torch.')}",
        x,
        lambda x, packed: linear(x, packed[0], group, packed[1]),
        lambda: [on_huge_pages(part)[0] for part in parts()],
    )
    contender.run()
    return contender


def _matmul_n_bits(weight: Weight, x: Tensor, group: int) -> Contender:
    """Its input and output are bound ahead."""
    model = weight.kept("onnx", lambda: _onnx_model(weight.tensor, group))
    y = np.empty((len(x), len(weight.tensor)), np.float32)

    @functools.cache
    def binding(session: Any) -> Any:
        bound = session.io_binding()
        bound.bind_cpu_input("x", x.numpy())
        bound.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return bound

    def run(_: Tensor, session: Any) -> Any:
        session.run_with_iobinding(binding(session))
        return y

    name = "int4_peers onnxruntime"
    return weight.product(name, x, run, lambda: _session(model), context=apart_from_other_threads)


def _onnx_model(weight: packmul.PackedTensor, group: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    codes, scales, zero_points = packmul.to_codes(weight)
    assert zero_points is not None
    outputs, inputs = codes.shape
    parts = {
        "codes": _in_pairs(codes).view(outputs, -1, group // 2),
        "scales": scales.float(),
        "zero_points": _in_pairs(zero_points),
    }
    node = helper.make_node(
        "MatMulNBits",
        ["x", *parts],
        ["y"],
        domain="com.microsoft",
        K=inputs,
        N=outputs,
        bits=4,
        block_size=group,
        accuracy_level=_INT8_ACTIVATIONS,
    )
    graph = helper.make_graph(
        [node],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", inputs])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", outputs])],
        [numpy_helper.from_array(part.numpy(), name) for name, part in parts.items()],
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=8)
    return bytes(model.SerializeToString())


def _in_pairs(nibbles: Tensor) -> Tensor:
    even = torch.constant_pad_nd(nibbles, (0, nibbles.shape[1] % 2))
    return even[:, ::2] | even[:, 1::2] << 4


@functools.cache
def _onnxruntime() -> Any:
    """All sessions share one pool, since each idle pool would spin on the others' cores."""
    import onnxruntime

    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    return onnxruntime


def _session(model: bytes) -> Any:
    options = _onnxruntime().SessionOptions()
    options.use_per_session_threads = False
    return _onnxruntime().InferenceSession(model, options, providers=["CPUExecutionProvider"])
