"""PyTorch's and onnxruntime's products with an int4 weight, as contenders."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import packmul
from packmul.bench.contenders import Rotation, on_huge_pages
from packmul.bench.timing import Contender, apart_from_other_threads

_GROUP_SIZES = (32, 64, 128, 256)
_TOLERANCE = 0.02
_INT8_ACTIVATIONS = 4  # onnxruntime's accuracy level


def has_onnxruntime() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


class Int4Peers:
    """The same codes, scales and zero points in each library that takes them."""

    def __init__(self, weight: packmul.PackedTensor, rotate: bool) -> None:
        self._codes, scales, zero_points = packmul.to_codes(weight)
        assert zero_points is not None
        self._scales, self._zero_points = scales.float(), zero_points
        self._group = weight._storage.format.group_values
        self._nbytes, self._rotate = weight.nbytes, rotate
        self._rotations: dict[str, Rotation] = {}

    def contenders(self, x: Tensor, reference: Tensor) -> list[Contender]:
        outputs, inputs = self._codes.shape
        if self._group not in _GROUP_SIZES or inputs % self._group:
            return []
        found = []
        for dtype in (torch.bfloat16, torch.float32) if outputs % 16 == 0 else ():
            with contextlib.suppress(AttributeError, RuntimeError):  # a private operator
                found.append(self._pytorch(x.to(dtype), reference))
        return [*found, self._onnxruntime(x, reference)] if has_onnxruntime() else found

    def _weights(self, name: str, make: Callable[[], Any], rows: int) -> Iterator[Any]:
        if name not in self._rotations:
            self._rotations[name] = Rotation(make, self._nbytes, self._rotate)
        return self._rotations[name].for_rows(rows)

    @functools.cached_property
    def _packed_by_pytorch(self) -> Tensor:
        packed: Tensor = torch.ops.aten._convert_weight_to_int4pack_for_cpu(self._codes.int(), 1)
        return packed

    def _pytorch(self, x: Tensor, reference: Tensor) -> Contender:
        """It gets activations in its own dtype, which only helps it."""
        linear, group = torch._weight_int4pack_mm_for_cpu, self._group

        def make() -> list[Tensor]:
            middles = (8 - self._zero_points.float()) * self._scales
            grids = torch.stack([self._scales.t(), middles.t()], -1).to(x.dtype)
            return [on_huge_pages(part)[0] for part in (self._packed_by_pytorch, grids)]

        name = f"PyTorch {str(x.dtype).removeprefix('torch.')}"
        weights = self._weights(name, make, len(x))

        def run() -> Tensor:
            codes, grids = next(weights)
            return linear(x, codes, group, grids)

        run()
        return Contender(name, run, reference, _TOLERANCE)

    def _onnxruntime(self, x: Tensor, reference: Tensor) -> Contender:
        """Its input and output are bound ahead."""
        model = self._onnx_model
        sessions = self._weights("onnxruntime", lambda: _session(model), len(x))
        y = np.empty(reference.shape, np.float32)

        @functools.cache
        def binding(session: Any) -> Any:
            bound = session.io_binding()
            bound.bind_cpu_input("x", x.numpy())
            bound.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
            return bound

        def run() -> Any:
            session = next(sessions)
            session.run_with_iobinding(binding(session))
            return y

        return Contender("onnxruntime", run, reference, _TOLERANCE, apart_from_other_threads)

    @functools.cached_property
    def _onnx_model(self) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        outputs, inputs = self._codes.shape
        parts = {
            "codes": _in_pairs(self._codes).view(outputs, -1, self._group // 2),
            "scales": self._scales,
            "zero_points": _in_pairs(self._zero_points),
        }
        node = helper.make_node(
            "MatMulNBits",
            ["x", *parts],
            ["y"],
            domain="com.microsoft",
            K=inputs,
            N=outputs,
            bits=4,
            block_size=self._group,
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
