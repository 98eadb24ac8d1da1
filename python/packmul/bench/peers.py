"""PyTorch's and onnxruntime's int4, int8 and FP8 products, as contenders."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import packmul
from packmul.bench.grid import Grid
from packmul.bench.memory import on_huge_pages
from packmul.bench.timing import Contender, apart_from_other_threads
from packmul.bench.weights import Weight

_INT4_GROUPS = (32, 64, 128, 256)
_INT8_ACTIVATIONS = 4  # onnxruntime's accuracy level

_ZERO_POINT = 64
_OUTPUT_ZERO_POINT = 128
_INT8_TOLERANCE = 0.03

_CUDA_INT4_GROUP = 128
_INT4_INNER_TILES = 8
# From here on decoding for a dense product is several times as fast as the int4 kernel.
_MOST_INT4_ROWS = 512
_FEWEST_INT8_ROWS = 17
_OLDEST_FP8_CARD = 8, 9


def has_onnxruntime() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


def int4_products(weight: Weight, x: Tensor) -> Iterator[Contender]:
    """On the CPU, with the same codes, scales and zero points."""
    (outputs, inputs), group = weight.tensor.shape, packmul.format_info(weight.format).group_values
    if weight.tensor.format != "int4" or group not in _INT4_GROUPS or inputs % group:
        return
    for dtype in (torch.bfloat16, torch.float32) if outputs % 16 == 0 else ():
        with contextlib.suppress(AttributeError, RuntimeError):  # a private operator
            yield _pytorch_int4(weight, x.to(dtype), group)
    if has_onnxruntime():
        yield _matmul_n_bits(weight, x, group)


def _scales_and_zeros(weight: packmul.PackedTensor) -> Tensor:
    """As PyTorch takes them: for each group and output, the scale and the value of code 8."""
    _, scales, zero_points = packmul.to_codes(weight)
    assert zero_points is not None
    return torch.stack([scales.float().t(), ((8 - zero_points.float()) * scales.float()).t()], -1)


def _pytorch_int4(weight: Weight, x: Tensor, group: int) -> Contender:
    """It gets activations in its own dtype, which only helps it."""
    linear, pack = torch._weight_int4pack_mm_for_cpu, torch._convert_weight_to_int4pack_for_cpu

    @functools.cache
    def parts() -> tuple[Tensor, Tensor]:
        codes = packmul.to_codes(weight.tensor)[0].int()
        return pack(codes, 1), _scales_and_zeros(weight.tensor).to(x.dtype)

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
    from onnx import numpy_helper, parser

    codes, scales, zero_points = packmul.to_codes(weight)
    assert zero_points is not None
    outputs, inputs = codes.shape
    parts = {
        "codes": _in_pairs(codes).view(outputs, -1, group // 2),
        "scales": scales.float(),
        "zero_points": _in_pairs(zero_points),
    }
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        linear (float[rows, {inputs}] x) => (float[rows, {outputs}] y) {{
            y = com.microsoft.MatMulNBits <
                K={inputs}, N={outputs}, bits=4, block_size={group},
                accuracy_level={_INT8_ACTIVATIONS}
            > (x, codes, scales, zero_points)
        }}""")
    for name, part in parts.items():
        model.graph.initializer.append(numpy_helper.from_array(part.numpy(), name))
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


class Int8Products:
    """Activations as codes and as floats, and every int8 product of them with one weight."""

    def __init__(self, weight: Weight, x: Tensor) -> None:
        """Codes have 7 bits, as PyTorch's kernels saturate on more. That changes no time."""
        scale = float(x.abs().max()) / (_ZERO_POINT - 1)
        self._levels = (x / scale).round()
        self._x, self._codes = self._levels * scale, (self._levels + _ZERO_POINT).to(torch.uint8)
        largest = float((self._x @ weight.tensor.dequantize().T).abs().max())
        self._input = scale, _ZERO_POINT
        self._output = max(largest, 1e-9) / 127, _OUTPUT_ZERO_POINT
        self._product = functools.partial(weight.product, tolerance=_INT8_TOLERANCE)
        self._weight_codes, self._scales = packmul.int8_codes(weight.tensor)

    def ours(self) -> list[Contender]:
        linear, codes = packmul.uint8_linear, self._codes
        (scale, zero_point), (output_scale, output_zero_point) = self._input, self._output

        def multiply(_: Tensor, weight: packmul.PackedTensor) -> Tensor:
            return linear(
                codes,
                weight,
                input_scale=scale,
                input_zero_point=zero_point,
                output_scale=output_scale,
                output_zero_point=output_zero_point,
            )

        return [self._product("packmul", self._x), self._giving_codes("uint8", multiply)]

    def dense(self) -> list[Contender]:
        makers = self._fbgemm, self._fbgemm_dynamic, self._onednn, self._int_mm, self._weight_only
        return _that_run(*makers)

    def sparse(self) -> list[Contender]:
        return _that_run(self._fbgemm_sparse)

    def _giving_codes(self, name: str, *how: Any, **options: Any) -> Contender:
        def values(y: Tensor) -> Tensor:
            codes = y.int_repr() if y.is_quantized else y
            return (codes.double() - _OUTPUT_ZERO_POINT) * self._output[0]

        return self._product(name, self._x, *how, values=values, **options)

    def _quantized_weight(self) -> Tensor:
        zeros = torch.zeros(len(self._scales), dtype=torch.int64)
        return torch._make_per_channel_quantized_tensor(
            self._weight_codes, self._scales.double(), zeros, 0
        )

    def _fbgemm_weight(self) -> Any:
        return torch.ops.quantized.linear_prepack(self._quantized_weight(), None)

    def _plain_weight(self) -> Tensor:
        return on_huge_pages(self._weight_codes)[0]

    def _static(self, linear: Any) -> Callable[..., Any]:
        x, output = torch._make_per_tensor_quantized_tensor(self._codes, *self._input), self._output
        return lambda _, weight: linear(x, weight, *output)

    def _fbgemm(self) -> Contender:
        multiply = self._static(torch.ops.quantized.linear)
        return self._giving_codes("dense fbgemm", multiply, self._fbgemm_weight, key="fbgemm")

    def _fbgemm_sparse(self) -> Contender:
        ops, codes = torch.ops.sparse, self._weight_codes
        return self._giving_codes(
            "fbgemm_sparse",
            self._static(ops.qlinear),
            lambda: ops.qlinear_prepack(self._quantized_weight(), None, 1, 4),
            nbytes=max(2 * int(codes.count_nonzero()), codes.nbytes // 16),
        )

    def _fbgemm_dynamic(self) -> Contender:
        name, linear = "dense fbgemm dynamic", torch.ops.quantized.linear_dynamic
        return self._product(
            name, self._x, lambda x, it: linear(x, it, True), self._fbgemm_weight, key="fbgemm"
        )

    def _onednn(self) -> Contender:
        ops, x = torch.ops.onednn, (self._codes, *self._input)
        zeros = torch.zeros(len(self._scales), dtype=torch.int32)
        rest: Any = self._scales, zeros, None, *self._output, None, "none", [], ""
        linear = ops.qlinear_pointwise.default
        return self._giving_codes(
            "dense oneDNN",
            lambda _, weight: linear(*x, weight, *rest),
            lambda: ops.qlinear_prepack(self._weight_codes, self._codes.shape),
            key=("oneDNN", len(self._codes)),
        )

    def _int_mm(self) -> Contender:
        """It leaves out scaling, which only helps it."""
        x = self._levels.to(torch.int8)
        return self._product(
            "dense _int_mm",
            self._x,
            lambda _, weight: torch._int_mm(x, weight.t()),
            self._plain_weight,
            values=lambda sums: sums * (self._scales * self._input[0]),
        )

    def _weight_only(self) -> Contender:
        name, x, scales = "dense int8pack_mm", self._x.bfloat16(), self._scales.bfloat16()
        if x.shape[1] % 16:  # it reads past shorter rows
            raise NotImplementedError
        return self._product(
            name, x, lambda x, it: torch._weight_int8pack_mm(x, it, scales), self._plain_weight
        )


def _that_run(*makers: Callable[[], Contender]) -> list[Contender]:
    """Most of these are deprecated or private, so a PyTorch may lack any."""
    contenders = []
    for make in makers:
        with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
            contender = make()
            contender.run()
            contenders.append(contender)
    return contenders


@contextlib.contextmanager
def deprecated_kernels() -> Iterator[None]:
    """The context in which to make and run these peers."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", ".*deprecat")
        backend: Any = getattr(torch.backends, "quantized", None)
        if "fbgemm" in getattr(backend, "supported_engines", ()):
            stack.callback(setattr, backend, "engine", backend.engine)
            backend.engine = "fbgemm"
        yield


class CudaPeers:
    """Bare products: they add no bias, and 8-bit activations are rounded before the timing."""

    def __init__(self, grid: Grid) -> None:
        outputs, inputs = grid.shape
        is_cuda = grid.machine.device.startswith("cuda") and not torch.version.hip
        self._capability = 0, 0
        if is_cuda and outputs % 16 == 0 and inputs % _CUDA_INT4_GROUP == 0:
            self._capability = torch.cuda.get_device_capability(grid.machine.device)
            self._int4 = grid.packed(f"int4_g{_CUDA_INT4_GROUP}")
            self._int8 = grid.drawn("int8", _in_int8(grid.distinct))
            self._fp8 = grid.drawn("fp8", _in_fp8(grid.distinct))

    def contenders(self, x: Tensor) -> Iterator[Contender]:
        """Those that this card and shape allow."""
        if self._capability[0] >= 8 and len(x) <= _MOST_INT4_ROWS:
            yield self._int4.product("pytorch int4", x, _int4_mm, lambda: self._prepack(x.device))
        if self._capability[0] >= 8 and len(x) >= _FEWEST_INT8_ROWS:
            yield self._int8.product("pytorch int8", _in_int8(x), _int8_mm)
        if self._capability >= _OLDEST_FP8_CARD:
            one = torch.ones((), device=x.device)

            def multiply(x: Tensor, weight: Tensor) -> Tensor:
                return torch._scaled_mm(
                    x, weight.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
                )

            yield self._fp8.product("pytorch fp8", _in_fp8(x), multiply)

    def _prepack(self, device: torch.device) -> tuple[Tensor, Tensor]:
        few, order = self._int4.distinct, self._int4.order
        codes = packmul.to_codes(few)[0].to(device, torch.uint8)
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2])[order]
        grids = _scales_and_zeros(few)[:, order].bfloat16().contiguous()
        return torch._convert_weight_to_int4pack(pairs, _INT4_INNER_TILES), grids.to(device)


def _int4_mm(x: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
    return torch._weight_int4pack_mm(x, weight[0], _CUDA_INT4_GROUP, weight[1])


def _int8_mm(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x, weight.t())


def _in_int8(values: Tensor) -> Tensor:
    return (values.float() * (127 / values.abs().max().float())).round().to(torch.int8)


def _in_fp8(values: Tensor) -> Tensor:
    return (values.float() / values.float().std()).to(torch.float8_e4m3fn)
