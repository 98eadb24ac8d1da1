"""Weights whose blocks run down their columns, as those of GPT-2's Conv1D do, in GGUF files.

GGUF has only rows of blocks, so such a weight is stored transposed. It then gets another name:
under its own, a reader that knows nothing of this would take a square one the wrong way round.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from packmul.checkpoints.header import TensorInfo
from packmul.checkpoints.reading import Checkpoint
from packmul.tensor import PackedTensor

SUFFIX = ".packmul.T"


def as_stored(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    is_transposed = isinstance(tensor, PackedTensor) and tensor._geometry.is_transposed()
    if is_transposed and isinstance(name, str):
        return name + SUFFIX, tensor.mT
    return name, tensor


def own_name(checkpoint: Checkpoint, stored_name: str) -> str:
    own = stored_name.removesuffix(SUFFIX)
    is_transposed = own not in checkpoint and len(checkpoint.info(stored_name).shape) > 1
    return own if is_transposed else stored_name


def restored(checkpoint: Checkpoint) -> Checkpoint:
    """The file with its transposed weights under their own names and shapes."""
    names = {name: own_name(checkpoint, name) for name in checkpoint}
    if all(stored == own for stored, own in names.items()):
        return checkpoint
    return _Restored(checkpoint, {own: stored for stored, own in names.items()})


class _Restored(Checkpoint):
    def __init__(self, file: Checkpoint, stored_names: dict[str, str]) -> None:
        self._reader, self._header, self.dtype = file._reader, file._header, file.dtype
        self._file = file
        self._stored_names = stored_names

    def info(self, name: str) -> TensorInfo:
        info = self._file.info(self._stored_names[name])
        if info.name == name:
            return info
        return replace(info, name=name, shape=(*info.shape[:-2], info.shape[-1], info.shape[-2]))

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._file[self._stored_names[name]]
        return tensor if self._stored_names[name] == name else tensor.mT

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._file.read_rows(self._stored_names[name], start, stop)

    def read_bytes(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        return self._file.read_bytes(self._stored_names[name], start, stop)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __contains__(self, name: object) -> bool:
        return name in self._stored_names
