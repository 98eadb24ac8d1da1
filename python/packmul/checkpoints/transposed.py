"""Weights whose blocks run down their columns, as those of GPT-2's Conv1D do, in GGUF files.

GGUF has only rows of blocks, so such a weight is stored transposed. It then gets another name:
under its own, a reader that knows nothing of this would take a square one the wrong way round.
"""

from copy import copy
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
    marked = (name for name in checkpoint if name.endswith(SUFFIX))
    has_any = any(own_name(checkpoint, name) != name for name in marked)
    return _Restored(checkpoint) if has_any else checkpoint


class _Restored(Checkpoint):
    def __init__(self, file: Checkpoint) -> None:
        self._file, self._reader, self.dtype = file, file._reader, file.dtype
        self._stored_names = {own_name(file, name): name for name in file}
        self._header = copy(file._header)
        self._header.tensors = {
            name: _as_restored(name, file.info(stored))
            for name, stored in self._stored_names.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._file[self._stored_names[name]]
        return tensor if self._stored_names[name] == name else tensor.mT

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._file.read_rows(self._stored_names[name], start, stop)

    def read_bytes(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        return self._file.read_bytes(self._stored_names[name], start, stop)


def _as_restored(name: str, info: TensorInfo) -> TensorInfo:
    if info.name == name:
        return info
    return replace(info, name=name, shape=(*info.shape[:-2], info.shape[-1], info.shape[-2]))
