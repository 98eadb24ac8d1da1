"""Matches two models' tensors by name and row order, and measures them a piece at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from packmul import Error, PackedTensor
from packmul._base.progress import progress_bar
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.writing import scale_name_of
from packmul.cli.compare.report import Comparison, Difference
from packmul.converter.gguf_source import gguf_source, with_scale
from packmul.converter.inputs import is_gguf
from packmul.converter.llama_layout import llama_cpp_source
from packmul.converter.locate import find_input, read_config, weight_files
from packmul.converter.safetensors import read_safetensors
from packmul.converter.source import SourceTensor, transposed
from packmul.models.architectures.base import NoLayout
from packmul.models.language.hparams import EMBEDDING, HEAD
from packmul.models.loading.fitting import shapes_agree
from packmul.models.loading.stored import DIFFUSION_PREFIX, has_diffusion_prefix

#: What the user named, and a file or subfolder of that.
Named = tuple[str, str | None]

# PyTorch does not wake its threads for so few, and in float64 they stay in the cache.
_PIECE_VALUES = 1 << 15


@dataclass
class Side:
    label: str
    path: Path
    tensors: dict[str, SourceTensor]
    checkpoint: Checkpoint | None = None
    """None for safetensors."""


def compare(first: Named, second: Named, *, progress: bool) -> Comparison:
    with ExitStack() as files:
        a, b = _open(*first, "--file-a", files), _open(*second, "--file-b", files)
        for side, other in ((a, b), (b, a)):
            is_for_llama_cpp = other.checkpoint is not None and EMBEDDING in other.tensors
            if is_for_llama_cpp and side.checkpoint is None and EMBEDDING not in side.tensors:
                _lay_out_for_llama_cpp(side, other)
            _drop_diffusion_prefix(side, other)
        _apply_scales(a, b)
        _apply_scales(b, a)
        return _measure(a, b, progress)


def _open(source: str, filename: str | None, option: str, files: ExitStack) -> Side:
    label = source if filename is None else f"{source.rstrip('/')}/{filename}"
    checkpoint = None
    try:
        path = find_input(source, filename, revision=None)
        if is_gguf(path):
            checkpoint = files.enter_context(Checkpoint(path))
            tensors = gguf_source(checkpoint).tensors
            tensors = [transposed(it) if it.is_transposed else it for it in tensors]
        else:
            tensors = read_safetensors(weight_files(path) if path.is_dir() else [path])
    except Error as error:
        # The advice is worded for `convert`.
        advice = re.sub(r"(?<= )--file\b", option, str(error))
        advice = advice.replace("; convert the float", "; give the float")
        raise Error(advice.removeprefix("convert: ")) from error
    return Side(label, path, {tensor.name: tensor for tensor in tensors}, checkpoint)


def _lay_out_for_llama_cpp(side: Side, other: Side) -> None:
    folder = side.path if side.path.is_dir() else side.path.parent
    try:
        if (config := read_config(folder)) is None:
            raise NoLayout(f"there is no config.json in {str(folder)!r}")
        stored = list(side.tensors.values())
        tensors = llama_cpp_source(folder, config.get("model_type"), stored).tensors
    except NoLayout as cause:
        raise Error(
            f"cannot match the tensors of {side.label!r} to llama.cpp's in {other.label!r}: "
            f"{cause}. Compare with the model's f16 or bf16 GGUF instead."
        ) from cause
    side.tensors = {tensor.name: tensor for tensor in tensors}
    if HEAD in other.tensors:
        # Some files hold a tied head a second time.
        side.tensors.setdefault(HEAD, side.tensors[EMBEDDING])


def _drop_diffusion_prefix(side: Side, other: Side) -> None:
    if not has_diffusion_prefix(other.tensors):
        short = {name.removeprefix(DIFFUSION_PREFIX): t for name, t in side.tensors.items()}
        side.tensors = short if len(short) == len(side.tensors) else side.tensors


def _apply_scales(side: Side, other: Side) -> None:
    """`X.scale` is a factor on `X.weight`, unless the float model has a parameter of that name."""
    if side.checkpoint is None:
        return
    for weight_name, weight in list(side.tensors.items()):
        scale = side.tensors.get(name := scale_name_of(weight_name))
        is_parameter = other.checkpoint is None and name in other.tensors
        if scale is None or len(weight.shape) < 2 or is_parameter:
            continue
        if scale.size in (1, math.prod(weight.shape[:-2])) and weight.size > 0:
            side.tensors[weight_name] = with_scale(weight, side.checkpoint)
            del side.tensors[name]


def _measure(a: Side, b: Side, progress: bool) -> Comparison:
    result = Comparison(a.label, b.label)
    result.only_in_a = [name for name in a.tensors if name not in b.tensors]
    result.only_in_b = [name for name in b.tensors if name not in a.tensors]
    if len(result.only_in_a) == len(a.tensors):
        raise Error(f"the models have no tensor name in common: {_example(a)}, and {_example(b)}")
    pairs = {}
    for name in (name for name in a.tensors if name in b.tensors):
        first, second = a.tensors[name], b.tensors[name]
        if shapes_agree(first.own_shape, second.own_shape):
            pairs[name] = first, second
        else:
            result.different_shapes[name] = first.own_shape, second.own_shape
    with progress_bar("Comparing", sum(a.tensors[name].size for name in pairs), progress) as bar:
        for name, (first, second) in pairs.items():
            formats = first.stored_format, second.stored_format
            difference = Difference(name, first.own_shape, *formats)
            for pieces in _paired_pieces(first, second):
                _add(difference, *pieces)
                bar.update(len(pieces[0]))
            result.tensors.append(difference)
    result.tensors.sort(key=lambda it: (0, 0) if math.isnan(it.error) else (1, -it.error))
    return result


def _paired_pieces(a: SourceTensor, b: SourceTensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The same places of both tensors, whose slabs may end at different ones."""
    slabs, rest = _flat_slabs(b), torch.empty(0)
    for slab in _flat_slabs(a):
        while len(slab):
            rest = rest if len(rest) else next(slabs)
            count = min(len(slab), len(rest), _PIECE_VALUES)
            yield slab[:count].double(), rest[:count].double()
            slab, rest = slab[count:], rest[count:]


def _flat_slabs(tensor: SourceTensor) -> Iterator[Tensor]:
    for slab in tensor.slabs():
        yield (slab.dequantize() if isinstance(slab, PackedTensor) else slab).reshape(-1)


def _add(total: Difference, a: Tensor, b: Tensor) -> None:
    difference = b - a
    largest = difference.abs().max().item()
    if not math.isfinite(largest):
        total.non_finite_a += int((~a.isfinite()).sum())
        total.non_finite_b += int((~b.isfinite()).sum())
        is_finite = a.isfinite() & b.isfinite()
        is_same = (a == b) | (a.isnan() & b.isnan())
        total.non_finite_differ |= not (is_finite | is_same).all()
        a, difference = a.where(is_finite, 0), difference.where(is_finite, 0)
        largest = difference.abs().max().item()
    total.max_difference = max(total.max_difference, largest)
    total.squared_difference += difference.square().sum().item()
    total.squared_reference += a.square().sum().item()


def _example(side: Side) -> str:
    name = next(iter(side.tensors), None)
    return f"{side.label!r} has " + ("no tensors" if name is None else f"names like {name!r}")
