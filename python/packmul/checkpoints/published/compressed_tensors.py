"""compressed-tensors, which llm-compressor writes: groups of layers, each with its own scheme."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from packmul._base.counting import divided_up
from packmul._native import Error
from packmul.checkpoints.published import fp8, unpacking
from packmul.checkpoints.published.layer import INDICES, WORDS, Blocks, Codes, Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS, Bytes

_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
_STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    sparsity = settings.section("sparsity_config")
    if sparsity.get("format", default="dense") != "dense":
        raise sparsity.refusal(("format",), "packmul reads no sparse compressed-tensors layout")
    if settings.section("transform_config").get("config_groups"):
        raise Error(f"{settings.where}: packmul cannot apply the rotations of a transform_config")
    if settings.get("moe_sparsity_config"):
        raise settings.refusal(("moe_sparsity_config",), "packmul builds every layer's experts")
    listed = settings.section("config_groups")
    groups = [listed.section(name) for name in listed.values]
    for owner in (settings, *groups):
        owner.choice("format", among=_LAYOUTS, default="dense")
    targets = _Targets([group for group in groups if group.get("weights")])
    # The layers under `ignore` are those with a float weight and nothing else.
    return (
        _layer(parts, targets.groups_of(parts.module), settings)
        for parts in entries.layers_with("weight", "weight_packed", "weight_scale")
        if "weight_packed" in parts
        or "weight_scale" in parts
        or parts.witness.kind in ("I8", *fp8.FORMATS)
    )


class _Targets:
    """The layers that each group is for. A file may list every one by its name."""

    def __init__(self, groups: list[Settings]) -> None:
        self._by_name: dict[str, list[Settings]] = {}
        self._by_pattern: list[tuple[str, Settings]] = []
        self._by_class: list[Settings] = []
        for group in groups:
            if not isinstance(targets := group.get("targets"), list):
                raise group.refusal(("targets",), "it must be a list")
            for target in map(str, targets):
                self._by_name.setdefault(target, []).append(group)
                if target.startswith("re:"):
                    self._by_pattern.append((target[3:], group))
                elif target.isidentifier() and target[0].isupper():
                    self._by_class.append(group)

    def groups_of(self, module: str) -> list[Settings]:
        """A name counts before a pattern, and that before a class, which a file does not tell."""
        matching = (group for pattern, group in self._by_pattern if group.matches(pattern, module))
        return [*self._by_name.get(module, ()), *matching, *self._by_class]


def _layer(parts: Parts, groups: list[Settings], settings: Settings) -> Layer:
    """By the first group that its tensors fit."""
    errors = []
    for group in groups:
        try:
            return _layer_in(parts.anew(), group.section("weights"))
        except Error as error:
            errors.append(error)
    unlisted = Error(f"{parts.witness.where} is in none of the config_groups of {settings.where}")
    raise errors[0] if errors else unlisted


def _layer_in(parts: Parts, weights: Settings) -> Layer:
    if "weight" in parts and (codes := parts.anew().take("weight")).kind in FLOATS:
        raise Error(f"{codes.where} has scales but is {codes.kind}; save the model compressed")
    if weights.choice("type", among=("int", "float"), default="int") == "int":
        return _integer_layer(parts, weights)
    weights.choice("symmetric", among=[True], default=True)
    if weights.choice("num_bits", among=(4, 8), default=8) == 4:
        return _fp4_layer(parts, weights)
    rows, columns = parts.take("weight", fp8.FORMATS, (None, None)).shape
    _check_no_zero_point(parts)
    return fp8.layer(parts, "weight_scale", _tile(weights, rows, columns))


def _check_no_zero_point(parts: Parts) -> None:
    """Old releases stored zeros for symmetric weights."""
    if (zeros := parts.optional("weight_zero_point")) and zeros.read_bytes().any():
        raise Error(f"{zeros.where} is not zero, though the weight is symmetric")


def _tile(weights: Settings, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.choice("strategy", among=_STRATEGIES, default=implied)
    if strategy == "block":
        height, width = weights.sizes("block_structure", 2)
        return height, min(width, columns)
    if strategy in ("tensor", "channel"):
        return rows if strategy == "tensor" else 1, columns
    return 1, unpacking.group_length(weights.size("group_size"), columns)


def _fp4_layer(parts: Parts, weights: Settings) -> Layer:
    length = weights.choice("group_size", among=(16, 32))
    codes = parts.take("weight_packed", ["U8"], (None, None))
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    if columns % length:
        raise Error(f"{codes.where} has rows of {columns} values, and groups of {length}")
    kinds = ["F8_E4M3"] if length == 16 else ["U8", "F8_E8M0"]
    scales = parts.take("weight_scale", kinds, (rows, columns // length))
    _check_no_zero_point(parts)
    if length == 32:
        return parts.layer("mxfp4", (rows, columns), partial(unpacking.mxfp4, codes, scales))
    divisor = parts.take("weight_global_scale", FLOATS, (1,), ())

    def unpack() -> Blocks:
        if (value := divisor.read_floats().item()) <= 0:
            raise Error(f"{divisor.where} is {value:g}, and must be positive")
        return unpacking.nvfp4(codes, scales, 1 / value)

    return parts.layer("nvfp4", (rows, columns), unpack)


def _integer_layer(parts: Parts, weights: Settings) -> Layer:
    bits = weights.choice("num_bits", among=unpacking.BIT_WIDTHS, default=8)
    if is_packed := "weight" not in parts:
        codes = parts.take("weight_packed", WORDS, (None, None))
        rows, columns = parts.take("weight_shape", INDICES, (2,)).read_indices().tolist()
        parts.take("weight_packed", WORDS, (rows, divided_up(columns * bits, 32)))
    else:
        codes = parts.take("weight", ["I8"], (None, None))
        rows, columns = codes.shape
    height, width = _tile(weights, rows, columns)
    grid = divided_up(rows, height), divided_up(columns, width)
    shapes = [grid, (1,), ()] if grid == (1, 1) else [grid]
    scales = parts.take("weight_scale", FLOATS, *shapes)
    is_reordered = weights.get("actorder") in ("group", "dynamic", True) and width < columns
    groups = (parts.take if is_reordered else parts.optional)("weight_g_idx", INDICES, (columns,))

    zeros = None
    if weights.get("symmetric", default=True):
        _check_no_zero_point(parts)
    elif (zeros := parts.take("weight_zero_point", ["I8", *WORDS])).kind == "I8":
        parts.take("weight_zero_point", ["I8"], *shapes)
    else:
        parts.take("weight_zero_point", WORDS, (divided_up(grid[0] * bits, 32), grid[1]))
    middle = np.uint8(1 << (bits - 1))

    def read_zero_points() -> Bytes:
        if zeros is None:
            return np.full(grid, middle)
        if zeros.kind == "I8":
            return zeros.read_bytes().reshape(grid) + middle
        return unpacking.bit_fields(unpacking.transposed_words(zeros.read_bytes()), bits, grid[0]).T

    def unpack() -> Codes | Blocks:
        values, by_row = codes.read_bytes(), np.arange(rows) // height
        values = unpacking.bit_fields(values, bits, columns) if is_packed else values
        factors = scales.read_floats().reshape(grid)[by_row]
        if bits == 8 and zeros is None and width == columns:
            return unpacking.scaled_rows(values - middle if is_packed else values, factors)
        if not is_packed:
            values += middle
        zero_points = read_zero_points()[by_row]
        return unpacking.in_groups(values, factors, scales.kind, zero_points, width, groups)

    return parts.layer(f"int{bits}", (rows, columns), unpack)
