"""The static layer: quint8 in and out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packmul.compat.sparse import checks, float_modules
from packmul.compat.sparse.layer import Layer
from packmul.compat.sparse.operators import is_scripting, is_tracing, static
from packmul.compat.sparse.params import LinearPackedParams

__all__ = ["Linear", "LinearPackedParams"]


class Linear(Layer):
    """Stands in for `torch.ao.nn.sparse.quantized.Linear`.

    `scale` and `zero_point` are the output's.
    """

    _NAME = "SparseQuantizedLinear"
    scale: float
    zero_point: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        row_block_size: int,
        col_block_size: int,
        bias: bool = True,
        dtype: torch.dtype = torch.qint8,
    ) -> None:
        super().__init__(in_features, out_features, row_block_size, col_block_size, bias, dtype)
        self.scale = 1.0
        self.zero_point = 0

    def forward(self, x: Tensor) -> Tensor:
        params, scale, zero_point = self._packed_params, self.scale, self.zero_point
        if is_scripting() or is_tracing():
            y: Tensor = torch.ops.packmul.qlinear(
                *params._parts, params._bias, x, scale, zero_point
            )
            return y
        return static(params._multiply, x, scale, zero_point)

    @classmethod
    def from_float(cls, mod: nn.Module, use_precomputed_fake_quant: bool = False) -> "Linear":
        """Converts an `nn.Linear` that has been pruned, prepared and calibrated."""
        linear = float_modules.checked(mod, cls._FLOAT_MODULE)
        block = float_modules.block_shape(linear)
        observer = float_modules.weight_observer(linear)
        scale, zero_point = float_modules.output_range(linear)
        layer = cls(linear.in_features, linear.out_features, *block)
        layer.set_weight_bias(float_modules.quantized_weight(linear, observer), linear.bias, *block)
        layer.scale, layer.zero_point = scale, zero_point
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"scale={self.scale}, zero_point={self.zero_point}, "
            f"qscheme={self._packed_params._qscheme()}"
        )

    def _entries(self) -> dict[str, Any]:
        return {
            "scale": torch.tensor(float(self.scale), dtype=torch.float32, device="cpu"),
            "zero_point": torch.tensor(int(self.zero_point), device="cpu"),
        }

    def _load_entries(self, state: Mapping[str, Any], prefix: str) -> dict[str, bool]:
        self._check_weight_in(state, prefix)
        self.scale, self.zero_point = checks.output_range(
            f"load_state_dict: '{prefix}scale' and '{prefix}zero_point'",
            state.get(prefix + "scale", self.scale),
            state.get(prefix + "zero_point", self.zero_point),
        )
        # PyTorch's class demands an op_type that it neither writes nor reads, so users add any.
        return {"scale": True, "zero_point": True, "op_type": False}
