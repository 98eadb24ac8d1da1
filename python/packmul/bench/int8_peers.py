"""PyTorch's int8 products, dense and block-sparse, as contenders."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from packmul.bench.contenders import Rotation, on_huge_pages
from packmul.bench.timing import Contender

_ZERO_POINT = 64
_OUTPUT_ZERO_POINT = 128
_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True)
class Problem:
    """Activations as codes and as floats, and their product with a weight."""

    codes: Tensor
    scale: float
    zero_point: int
    floats: Tensor
    product: Tensor
    output_scale: float
    output_zero_point: int

    @staticmethod
    def of(x: Tensor, weight: Tensor) -> "Problem":
        """Codes have 7 bits, as PyTorch's kernels saturate on more. That changes no time."""
        scale = float(x.abs().max()) / (_ZERO_POINT - 1)
        levels = (x / scale).round()
        product = (levels * scale).double() @ weight.double().T
        output_scale = max(float(product.abs().max()), 1e-9) / 127
        codes = (levels + _ZERO_POINT).to(torch.uint8)
        return Problem(
            codes, scale, _ZERO_POINT, levels * scale, product, output_scale, _OUTPUT_ZERO_POINT
        )

    def giving_floats(self, name: str, run: Callable[[], Any]) -> Contender:
        return Contender(name, run, self.product, _TOLERANCE)

    def giving_codes(self, name: str, run: Callable[[], Any]) -> Contender:
        def values(y: Tensor) -> Tensor:
            codes = y.int_repr() if y.is_quantized else y
            return (codes.double() - self.output_zero_point) * self.output_scale

        return Contender(name, run, self.product, _TOLERANCE, values=values)


class Int8Peers:
    """Every int8 product that this PyTorch has for a weight."""

    def __init__(self, codes: Tensor, scales: Tensor, rotate: bool) -> None:
        self._codes, self._scales, self._rotate = codes, scales, rotate
        self._rotations: dict[str, Rotation] = {}

    def dense(self, problem: Problem) -> list[Contender]:
        makers = self._fbgemm, self._fbgemm_dynamic, self._onednn, self._int_mm, self._weight_only
        return _that_run(problem, *makers)

    def sparse(self, problem: Problem) -> list[Contender]:
        return _that_run(problem, self._fbgemm_sparse)

    def _weights(
        self, name: str, make: Callable[[], Any], problem: Problem, nbytes: int | None = None
    ) -> Iterator[Any]:
        if name not in self._rotations:
            self._rotations[name] = Rotation(make, nbytes or self._codes.nbytes, self._rotate)
        return self._rotations[name].for_rows(len(problem.codes))

    def _quantized_weight(self) -> Tensor:
        zeros = torch.zeros(len(self._codes), dtype=torch.int64)
        return torch._make_per_channel_quantized_tensor(
            self._codes, self._scales.double(), zeros, 0
        )

    def _fbgemm_weights(self, problem: Problem) -> Iterator[Any]:
        prepack = torch.ops.quantized.linear_prepack
        return self._weights("fbgemm", lambda: prepack(self._quantized_weight(), None), problem)

    def _plain_weights(self, problem: Problem) -> Iterator[Any]:
        return self._weights("plain", lambda: on_huge_pages(self._codes)[0], problem)

    def _fbgemm(self, problem: Problem) -> Contender:
        return _static("fbgemm", torch.ops.quantized.linear, self._fbgemm_weights(problem), problem)

    def _fbgemm_sparse(self, problem: Problem) -> Contender:
        def prepack() -> Any:
            return torch.ops.sparse.qlinear_prepack(self._quantized_weight(), None, 1, 4)

        nbytes = max(2 * int(self._codes.count_nonzero()), self._codes.nbytes // 16)
        weights = self._weights("sparse", prepack, problem, nbytes)
        return _static("fbgemm sparse", torch.ops.sparse.qlinear, weights, problem)

    def _fbgemm_dynamic(self, problem: Problem) -> Contender:
        linear, weights = torch.ops.quantized.linear_dynamic, self._fbgemm_weights(problem)
        return problem.giving_floats(
            "fbgemm dynamic", lambda: linear(problem.floats, next(weights), True)
        )

    def _onednn(self, problem: Problem) -> Contender:
        ops, (rows, _) = torch.ops.onednn, problem.codes.shape

        def prepack() -> Any:
            return ops.qlinear_prepack(self._codes, problem.codes.shape)

        weights = self._weights(f"onednn {rows}", prepack, problem)
        x = problem.codes, problem.scale, problem.zero_point
        rest = self._scales, torch.zeros(len(self._codes), dtype=torch.int32), None
        output: Any = problem.output_scale, problem.output_zero_point, None, "none", [], ""
        linear = ops.qlinear_pointwise.default
        return problem.giving_codes("oneDNN", lambda: linear(*x, next(weights), *rest, *output))

    def _int_mm(self, problem: Problem) -> Contender:
        """It leaves out scaling, which only helps it."""
        x = (problem.codes.int() - problem.zero_point).to(torch.int8)
        weights = self._plain_weights(problem)
        return dataclasses.replace(
            problem.giving_floats("_int_mm", lambda: torch._int_mm(x, next(weights).t())),
            values=lambda sums: sums * (self._scales * problem.scale),
        )

    def _weight_only(self, problem: Problem) -> Contender:
        x, scales = problem.floats.bfloat16(), self._scales.bfloat16()
        weights = self._plain_weights(problem)
        if x.shape[1] % 16:  # it reads past shorter rows
            raise NotImplementedError
        return problem.giving_floats(
            "int8pack_mm", lambda: torch._weight_int8pack_mm(x, next(weights), scales)
        )


def _static(name: str, linear: Any, weights: Iterator[Any], problem: Problem) -> Contender:
    x = torch._make_per_tensor_quantized_tensor(problem.codes, problem.scale, problem.zero_point)
    output = problem.output_scale, problem.output_zero_point
    return problem.giving_codes(name, lambda: linear(x, next(weights), *output))


def _that_run(problem: Problem, *makers: Callable[[Problem], Contender]) -> list[Contender]:
    """Most of these are deprecated or private, so a PyTorch may lack any."""
    contenders = []
    for make in makers:
        with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
            contender = make(problem)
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
