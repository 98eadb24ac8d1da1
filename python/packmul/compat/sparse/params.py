"""The module that holds a layer's packed weight and its bias."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packmul._native import Error
from packmul.compat.sparse import checks, operators
from packmul.compat.sparse.operators import Parts, Stored, is_scripting
from packmul.devices import cpu

#: The weight, its scales, the bias, the block shape and the training flag.
_State = tuple[Stored, Tensor, Tensor | None, tuple[int, int], bool]


class ModuleWithEntries(nn.Module):
    """Has state-dict entries that are neither parameters nor buffers."""

    _version = 1

    def _entries(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_entries(self, state: Mapping[str, Any], prefix: str) -> dict[str, bool]:
        """Loads those that are there. Returns every name, and whether the entry is required."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._entries().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if (version := local_metadata.get("version")) not in (None, self._version):
            raise Error(
                f"load_state_dict: '{prefix.removesuffix('.')}' was saved in version {version!r}, "
                f"and this release of packmul reads version {self._version}."
            )
        # First, since it runs the hooks that may rename keys.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for name, is_required in self._load_entries(state_dict, prefix).items():
            key = prefix + name
            if key in unexpected_keys:
                unexpected_keys.remove(key)
            elif strict and is_required and key not in state_dict:
                missing_keys.append(key)


class LinearPackedParams(ModuleWithEntries):
    """Stands in for `torch.ao.nn.sparse.quantized.LinearPackedParams`."""

    # TorchScript cannot hold a PackedTensor. It has `_parts`, which is the same memory.
    __jit_ignored_attributes__ = ("_weight",)
    _parts: Parts
    _scales: Tensor  # as given: the packed weight has them in float32, and for each row
    _bias: Tensor | None
    _block: tuple[int, int]

    def __init__(
        self, row_block_size: int = 1, col_block_size: int = 4, dtype: torch.dtype = torch.qint8
    ) -> None:
        super().__init__()
        if dtype is not torch.qint8:
            raise NotImplementedError(f"sparse layers have torch.qint8 weights, not {dtype}.")
        self.dtype = dtype
        self._block = checks.block("LinearPackedParams", row_block_size, col_block_size)
        self._set_zeros(1, 1, has_bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x

    @torch.jit.export
    def set_weight_bias(
        self, weight: Tensor, bias: Tensor | None, row_block_size: int, col_block_size: int
    ) -> None:
        """Packs a qint8 weight whose zero points are 0, and copies the bias."""
        if is_scripting():
            packed = torch.ops.packmul.qlinear_pack(weight, bias, row_block_size, col_block_size)
        else:
            packed = operators.pack(weight, bias, row_block_size, col_block_size)
        self._hold(packed[0], packed[1], packed[2])
        self._block = int(row_block_size), int(col_block_size)

    @torch.jit.export
    def _weight_bias(self) -> tuple[Tensor, Tensor | None, int, int]:
        """Copies of the weight and the bias, and both block sizes."""
        weight = torch.ops.packmul.qlinear_unpack(*self._parts, self._scales)
        return weight, self._copy_of_bias(), self._block[0], self._block[1]

    def _copy_of_bias(self) -> Tensor | None:
        bias = self._bias
        return bias.clone() if bias is not None else None

    def _set_zeros(self, rows: int, columns: int, has_bias: bool) -> None:
        codes = torch.zeros(rows, columns, dtype=torch.int8, device="cpu")
        scales = codes.new_ones((), dtype=torch.float64)
        bias = codes.new_zeros(rows, dtype=torch.float32) if has_bias else None
        self._hold(operators.pack_codes(codes, scales, self._block), scales, bias)

    def _hold(self, parts: Parts, scales: Tensor, bias: Tensor | None) -> None:
        if not is_scripting():
            self._weight = operators.tensor_of(*parts)
        self._parts = parts
        self._scales = scales
        self._bias = bias

    def _multiply(
        self, codes: Tensor, scale: float, zero: int, output_scale: float | None, output_zero: int
    ) -> Tensor:
        # Not through packmul.uint8_linear, whose checks would double a small layer's time.
        weight = self._weight._storage.readable("forward")
        return cpu.uint8_linear(
            codes, weight, self._bias, scale, zero, output_scale, output_zero, False
        )

    def _qscheme(self) -> torch.qscheme:
        return torch.per_channel_affine if self._scales.ndim else torch.per_tensor_affine

    def _get_name(self) -> str:
        return "SparseQuantizedLinearPackedParams"

    def extra_repr(self) -> str:
        return f"weight={self._weight!r}, block={self._block}, bias={self._bias is not None}"

    # Pickle, deepcopy and torch.jit.save, none of which may see tiles

    @torch.jit.export
    def __getstate__(self) -> _State:
        stored = torch.ops.packmul.qlinear_store(*self._parts)
        return stored, self._scales, self._bias, self._block, self.training

    @torch.jit.export
    def __setstate__(self, state: _State) -> None:
        stored, scales, bias, block, training = state
        if not is_scripting():
            torch.nn.Module.__init__(self)
        self._hold(torch.ops.packmul.qlinear_restore(*stored), scales, bias)
        self._block = block
        self.dtype = torch.qint8
        self.training = training

    # The state dict

    def _entries(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "_packed_params": self._weight_bias()}

    def _load_entries(self, state: Mapping[str, Any], prefix: str) -> dict[str, bool]:
        if (arguments := read_entries(state, prefix)) is not None:
            self.set_weight_bias(*arguments)
        return {"dtype": True, "_packed_params": True}


def read_entries(
    state: Mapping[str, Any], prefix: str
) -> tuple[Tensor, Tensor | None, int, int] | None:
    """The checked arguments for `set_weight_bias`, if the state dict has them."""
    if (dtype := state.get(prefix + "dtype", torch.qint8)) is not torch.qint8:
        raise Error(f"load_state_dict: '{prefix}dtype' must be torch.qint8, not {dtype!r}.")
    if (key := prefix + "_packed_params") not in state:
        return None
    operation, entry = f"load_state_dict: '{key}'", state[key]
    if not isinstance(entry, tuple | list) or len(entry) != 4:
        raise Error(
            f"{operation} must hold a weight, a bias and two block sizes. For a dense quantized "
            "layer's weight and bias, call set_weight_bias."
        )
    weight, bias, *block = entry
    checks.weight_scales(operation, weight)
    return weight, checks.bias(operation, bias, weight.shape[0]), *checks.block(operation, *block)
