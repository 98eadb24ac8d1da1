"""Opens two models so that a tensor has the same name and row order in both."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

from packmul import Error
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.writing import scale_name_of
from packmul.converter.gguf_source import gguf_source, with_scale
from packmul.converter.inputs import is_gguf
from packmul.converter.llama_layout import llama_cpp_source
from packmul.converter.locate import find_input, read_config, weight_files
from packmul.converter.safetensors import read_safetensors
from packmul.converter.source import SourceTensor, transposed
from packmul.models.architectures.base import NoLayout
from packmul.models.language.hparams import EMBEDDING, HEAD
from packmul.models.loading.stored import DIFFUSION_PREFIX, has_diffusion_prefix

#: What the user named, and a file or subfolder of that.
Named = tuple[str, str | None]


@dataclass
class Side:
    label: str
    path: Path
    tensors: dict[str, SourceTensor]
    checkpoint: Checkpoint | None = None
    """None for safetensors."""

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].orig_shape or self.tensors[name].shape


@contextmanager
def open_sides(first: Named, second: Named) -> Iterator[tuple[Side, Side]]:
    with ExitStack() as files:
        a, b = _open(*first, "--file-a", files), _open(*second, "--file-b", files)
        for side, other in ((a, b), (b, a)):
            if side.checkpoint is None and _has_llama_cpp_names(other, unlike=side):
                _lay_out_for_llama_cpp(side, other)
            _drop_diffusion_prefix(side, other)
        _apply_scales(a, b)
        _apply_scales(b, a)
        yield a, b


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


def _has_llama_cpp_names(side: Side, unlike: Side) -> bool:
    is_gguf_file = side.checkpoint is not None
    return is_gguf_file and EMBEDDING in side.tensors and EMBEDDING not in unlike.tensors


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
        if scale.size in (1, prod(weight.shape[:-2])) and weight.size > 0:
            side.tensors[weight_name] = with_scale(weight, side.checkpoint)
            del side.tensors[name]
