"""The layers' steps as operators, since TorchScript and tracers cannot call Python otherwise.

Saved TorchScript files name them, so their names and signatures must stay.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from packmul._base.internals import is_jit_tracing, len_torch_dispatch_stack
from packmul.compat.sparse import products, weights

_WEIGHT = "Tensor[] weight, str layout, SymInt[] view"
_PARTS = "(Tensor[], str, int[])"

_library = torch.library.Library("packmul", "FRAGMENT")

is_scripting: Callable[[], bool] = torch.jit.is_scripting  # type: ignore[attr-defined]


@torch.jit.unused
def is_tracing() -> bool:
    """Whether a graph is being recorded, which would miss a direct call of the kernels."""
    return is_compiling() or is_jit_tracing() or len_torch_dispatch_stack() > 0


def _define(schema: str, run: Callable[..., Any]) -> None:
    _library.define(schema)
    _library.impl(schema.partition("(")[0], run, "CompositeExplicitAutograd")


def _define_product(name: str, arguments: str, product: Callable[..., Tensor]) -> None:
    def run(
        weight: list[Tensor], layout: str, view: list[int], bias: Tensor | None, *rest: object
    ) -> Tensor:
        def multiply(codes: Tensor, *ranges: object) -> Tensor:
            operator = torch.ops.packmul.uint8_linear.default
            y: Tensor = operator(weight, layout, view, codes, bias, *ranges, False)
            return y

        return product(multiply, *rest)

    _define(f"{name}({_WEIGHT}, Tensor? bias, {arguments}) -> Tensor", run)


_define_product("qlinear", "Tensor input, float scale, int zero_point", products.static)
_define_product("qlinear_dynamic", "Tensor input", products.dynamic)
torch.library.register_fake(
    "packmul::qlinear_dynamic",
    lambda weight, layout, view, bias, x: x.new_empty(*x.shape[:-1], view[0]),
    lib=_library,
)
_define(
    "qlinear_pack(Tensor weight, Tensor? bias, int block_rows, int block_columns)"
    f" -> ({_PARTS}, Tensor, Tensor?)",
    weights.pack,
)
_define(f"qlinear_unpack({_WEIGHT}, Tensor scales) -> Tensor", weights.unpack)
_define(f"qlinear_store({_WEIGHT}) -> (int, str, int[], Tensor)", weights.store)
_define(
    "qlinear_restore(int version, str format, int[] shape, Tensor blocks)"
    " -> (Tensor[], str, int[])",
    weights.restore,
)
