"""What the static and the dynamic layer have in common."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packmul._native import Error
from packmul.compat.sparse import checks
from packmul.compat.sparse.params import LinearPackedParams, ModuleWithEntries, read_entries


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
