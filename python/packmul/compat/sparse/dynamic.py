"""The dynamic layer: float in and out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packmul._native import Error
from packmul.compat.sparse import float_modules
from packmul.compat.sparse.linear import Layer
from packmul.compat.sparse.operators import dynamic, is_scripting, is_tracing

__all__ = ["Linear"]


class Linear(Layer):
    """Stands in for `torch.ao.nn.sparse.quantized.dynamic.Linear`.

    Each call quantizes its input to 8 bits, with one range for all of its rows.
    """

    _NAME = "SparseQuantizedDynamicLinear"
    _op_type = "sparse_dynamic"

    def forward(self, x: Tensor) -> Tensor:
        params = self._packed_params
        if is_scripting() or is_tracing():
            y: Tensor = torch.ops.packmul.qlinear_dynamic(*params._parts, params._bias, x.detach())
            return y
        return dynamic(params._multiply, x)

    @classmethod
    def from_float(cls, mod: nn.Module, use_precomputed_fake_quant: bool = False) -> "Linear":
        """Converts a pruned `nn.Linear` that has a `qconfig`. It needs no calibration."""
        linear = float_modules.checked(mod, cls._FLOAT_MODULE)
        block = float_modules.block_shape(linear, float_modules.ambient_block_shape())
        observer = float_modules.weight_observer(linear, has_default=True)
        layer = cls(linear.in_features, linear.out_features, *block)
        layer.set_weight_bias(float_modules.quantized_weight(linear, observer), linear.bias, *block)
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"qscheme={self._packed_params._qscheme()}"
        )

    def _entries(self) -> dict[str, Any]:
        return {"op_type": self._op_type}

    def _load_entries(self, state: Mapping[str, Any], prefix: str) -> dict[str, bool]:
        self._check_weight_in(state, prefix)
        # PyTorch's class writes the first and asks for the second.
        if (kind := state.get(prefix + "op_type", self._op_type)) not in (self._op_type, "sparse"):
            raise Error(
                f"load_state_dict: '{prefix}op_type' must be {self._op_type!r}, not {kind!r}."
            )
        return {"op_type": False}
