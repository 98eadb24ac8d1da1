"""PyTorch's int8 products, dense and block-sparse, as contenders."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul.bench.memory import on_huge_pages
from packmul.bench.timing import Contender
from packmul.bench.weights import Weight

_ZERO_POINT = 64
_OUTPUT_ZERO_POINT = 128
_TOLERANCE = 0.03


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
        self._product = functools.partial(weight.product, tolerance=_TOLERANCE)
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
