"""The static layer, with quint8 in and out, and what the dynamic one shares with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packmul._native import Error
from packmul.compat.sparse import checks, float_modules
from packmul.compat.sparse.operators import is_scripting, is_tracing, static
from packmul.compat.sparse.params import LinearPackedParams, ModuleWithEntries, read_entries

__all__ = ["Linear", "LinearPackedParams"]


class Layer(ModuleWithEntries):
    _FLOAT_MODULE = nn.Linear
    _NAME = ""  # in reprs

    def __init__(
        self,
        in_features: int,
        out_features: int,
        row_block_size: int,
        col_block_size: int,
        bias: bool = True,
        dtype: torch.dtype = torch.qint8,
    ) -> None:
        super().__init__()
        self._packed_params = LinearPackedParams(row_block_size, col_block_size, dtype)
        self.in_features = checks.integer("Linear", "in_features", in_features, 0)
        self.out_features = checks.integer("Linear", "out_features", out_features, 0)
        self._packed_params._set_zeros(self.out_features, self.in_features, bias)

    def weight(self) -> Tensor:
        """A new qint8 tensor with the codes and scales that were set."""
        return self._weight_bias()[0]

    def bias(self) -> Tensor | None:
        """A copy of the bias."""
        return self._packed_params._copy_of_bias()

    def _weight_bias(self) -> tuple[Tensor, Tensor | None, int, int]:
        return self._packed_params._weight_bias()

    def set_weight_bias(
        self, w: Tensor, b: Tensor | None, row_block_size: int, col_block_size: int
    ) -> None:
        """Packs a qint8 weight whose zero points are 0. The layer takes on its shape."""
        self._packed_params.set_weight_bias(w, b, row_block_size, col_block_size)
        self.out_features, self.in_features = w.shape

    def _check_weight_in(self, state: Mapping[str, Any], prefix: str) -> None:
        """The child loads it later, when a refusal would leave this layer half loaded."""
        arguments = read_entries(state, prefix + "_packed_params.")
        shape = [self.out_features, self.in_features]
        if arguments is not None and list(arguments[0].shape) != shape:
            raise Error(
                f"load_state_dict: '{prefix}_packed_params._packed_params' has a weight of shape "
                f"{list(arguments[0].shape)}, but the layer's is {shape}."
            )

    def _get_name(self) -> str:
        return self._NAME

    def __repr__(self) -> str:
        return f"{self._NAME}({self.extra_repr()})"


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
