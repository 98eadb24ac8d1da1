"""Streams tensors into a GGUF file."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import singledispatch
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor

from packmul import _native
from packmul._base.errors import prefixed
from packmul._base.formats import has_own_rows
from packmul._base.tensors import cpu_values
from packmul._native import Error
from packmul.blocks import to_blocks
from packmul.checkpoints import transposed
from packmul.checkpoints.metadata import encode
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.source import PathLike, checked_path
from packmul.tensor import PackedTensor

#: For each tensor its shape and format, and perhaps the shape that the file is to list.
Plan = Mapping[str, tuple[Sequence[int], str] | tuple[Sequence[int], str, Sequence[int]]]
ByteOrder = Literal["little", "big"]

_PLAIN_FORMATS = {dtype: format for format, dtype in PLAIN_DTYPES.items()}
# Between two pieces, Ctrl-C gets its turn.
_PIECE_BYTES = 16 << 20


class GGUFWriter:
    """Streams tensors into a file, which replaces `path` when the `with` block ends without error.

    `plan` maps each name to `(shape, format)`. Tensors come in its order, each in one `write` or in
    several of whole rows. `general.alignment` in `metadata` sets the alignment. With `split_bytes`,
    a model with more data than that becomes `NAME-00001-of-00003.gguf` and so on.
    """

    def __init__(
        self,
        path: PathLike,
        plan: Plan,
        metadata: Mapping[str, Any] | None = None,
        *,
        version: int = 3,
        byte_order: ByteOrder = "little",
        split_bytes: int | None = None,
    ) -> None:
        self.path = checked_path("save", path)
        #: The files written, once they are in place.
        self.paths: list[Path] = []
        with writing(self.path):
            _check_options(self.path, version, byte_order, split_bytes)
            entries = [_entry(*it) for it in metadata_items({} if metadata is None else metadata)]
            self._plan = {name: _planned(name, *fields) for name, fields in plan.items()}
        try:
            self._writer = _native.GGUFWriter(
                os.fsencode(self.path),
                entries,
                [(name, *fields) for name, fields in self._plan.items()],
                version,
                byte_order == "big",
                min(split_bytes or 0, 2**63),
            )
        except UnicodeEncodeError as error:
            text = error.object[: error.end][-60:]
            raise Error(
                f"cannot write {str(self.path)!r}: {text!r} is not valid Unicode."
            ) from None

    def write(self, name: str, tensor: Tensor) -> None:
        """Appends rows: packed or plain in the planned format, or the format's bytes as uint8."""
        with writing(self.path):
            blocks = self._blocks(name, unwrapped(tensor)).numpy()
        for start, stop in pieces(blocks.size, self._plan[name][0]):
            self._writer.write(name, blocks[start:stop])

    def commit(self) -> list[Path]:
        """Puts the file in place. Leaving the `with` block does this."""
        try:
            self.paths = self.paths or [Path(os.fsdecode(it)) for it in self._writer.commit()]
        finally:
            self._writer.discard()
        return self.paths

    def __enter__(self) -> "GGUFWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.commit()
        self._writer.discard()

    def _blocks(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._plan:
            raise Error(f"tensor {name!r} is not in the plan.")
        format, shape, stored_shape = self._plan[name]
        if not (isinstance(tensor, Tensor) and tensor.dtype == torch.uint8):
            if (given := format_of(name, tensor)) != format:
                raise Error(f"tensor {name!r} is planned as {format}, but came as {given}.")
            has_stored_rows = list(tensor.shape[-1:]) == stored_shape[-1:]
            if not (_fits(tensor.shape, shape, format) or has_stored_rows):
                raise Error(
                    f"tensor {name!r} is planned as {shape}, but came as {list(tensor.shape)}."
                )
        if scale_of(tensor) != 1:
            scale_name = scale_name_of(name.removesuffix(transposed.SUFFIX))
            if scale_name not in self._plan:
                raise Error(f"tensor {name!r} has a scale, so the plan needs {scale_name!r}.")
        with prefixed(f"tensor {name!r}: "):
            if tensor.is_meta:
                raise Error("it is on meta, and has no data.")
            if isinstance(tensor, PackedTensor):
                return to_blocks(cast(PackedTensor, tensor.cpu())).reshape(-1)
            return bytes_of(tensor)


def writing(path: Path) -> AbstractContextManager[None]:
    return prefixed(f"cannot write {str(path)!r}: ")


@singledispatch
def unwrapped(tensor: Tensor) -> Tensor:
    """What a file holds of it. A subclass that only wraps another tensor registers that."""
    return tensor


def bytes_of(tensor: Tensor) -> Tensor:
    """A plain tensor's values on the CPU, as flat uint8."""
    values = cpu_values("save", "it", tensor.cpu()).resolve_conj().contiguous()
    # A contiguous tensor of one value may have any stride.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def pieces(size: int, format: str) -> Iterator[tuple[int, int]]:
    _, block_bytes = _native.gguf_block(format)
    step = _PIECE_BYTES // block_bytes * block_bytes
    return ((start, min(start + step, size)) for start in range(0, size, step))


def _check_options(path: Path, version: object, byte_order: object, split_bytes: object) -> None:
    if path.suffix.lower() == ".safetensors":
        raise Error("this writes GGUF, not safetensors. Give a name that ends in .gguf.")
    if not isinstance(version, int) or version not in (2, 3):
        raise Error(f"the version is 2 or 3, not {version!r}.")
    if byte_order not in ("little", "big"):
        raise Error(f"the byte order is 'little' or 'big', not {byte_order!r}.")
    if split_bytes is not None and not (isinstance(split_bytes, int) and split_bytes > 0):
        raise Error(f"split_bytes must be a positive integer, not {split_bytes!r}.")


def metadata_items(metadata: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if not isinstance(metadata, Mapping):
        raise Error(f"the metadata must be a mapping, not {type(metadata).__name__}.")
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise Error(f"a key must be a string, not {key!r}.")
        yield key, value


def _entry(key: str, value: Any) -> tuple[str, int, Any]:
    try:
        return key, *encode(value)
    except Error as error:
        raise Error(f"key {key!r}: {error}.") from None


def _planned(
    name: str, shape: Sequence[int], format: str, stored_shape: Sequence[int] = ()
) -> tuple[str, list[int], list[int]]:
    if not isinstance(name, str):
        raise Error(f"a tensor's name must be a string, not {name!r}.")
    sizes, stored = ([operator.index(size) for size in it] for it in (shape, stored_shape))
    if any(abs(size) >= 2**63 for size in sizes + stored):
        raise Error(f"tensor {name!r} has the shape {sizes}, whose size overflows.")
    return str(format).lower(), sizes, stored


def _fits(given: Sequence[int], planned: Sequence[int], format: str) -> bool:
    """Whether these could be rows of the planned tensor, and not its transpose, say."""
    if len(given) != len(planned) or len(planned) < 2:
        return True
    return given[-1] == planned[-1] or planned[-1] % _native.gguf_block(format)[0] != 0


def format_of(name: str, tensor: object) -> str:
    if isinstance(tensor, PackedTensor):
        if (obstacle := _obstacle(tensor)) is not None:
            name, (cause, remedy) = name.removesuffix(transposed.SUFFIX), obstacle
            raise Error(f"tensor {name!r} {cause}. Save to .safetensors, or {remedy}.")
        return tensor.format
    if not isinstance(tensor, Tensor):
        raise Error(f"{name!r} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in _PLAIN_FORMATS:
        kinds = ", ".join(str(it).removeprefix("torch.") for it in _PLAIN_FORMATS)
        raise Error(f"tensor {name!r} is {tensor.dtype}, which GGUF lacks. It has {kinds}.")
    return _PLAIN_FORMATS[tensor.dtype]


def _obstacle(weight: PackedTensor) -> tuple[str, str] | None:
    """Why GGUF cannot hold it, and what would help."""
    if weight.adapters or weight.delta is not None:
        return "has a delta or adapters, which GGUF cannot hold", "call packmul.bake_lora first"
    if weight._storage.input_scale is not None:
        return "has an input scale, which GGUF cannot hold", "fold the scale into the layer before"
    if weight._storage.input_order is not None:
        return "has an input order, which GGUF cannot hold", "quantize it again"
    if has_own_rows(format := weight._storage.format):
        return f"is in {format.name}, which GGUF lacks", "quantize it to q8_0"
    return None


def scale_of(tensor: object) -> float:
    return tensor.scale if isinstance(tensor, PackedTensor) else 1.0


def scale_name_of(name: str) -> str:
    """`X.scale` for `X.weight`, as in llama.cpp, and for a bare parameter `X`."""
    is_weight = name.rpartition(".")[2] == "weight"
    return name.removesuffix("weight") + "scale" if is_weight else f"{name}.scale"
