"""`load`: finds a file, and opens it as the kind that it is."""

from typing import Any

import torch

from packmul import _kernels
from packmul.checkpoints.reading import Checkpoint
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.checkpoints.source import PathLike, is_safetensors, locate, shards_of
from packmul.checkpoints.transposed import restored


def load(
    source: PathLike,
    filename: PathLike | None = None,
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    **hub_options: Any,
) -> Checkpoint:
    """Opens a GGUF or safetensors file as a mapping from names to tensors.

    `source` is a file, any part of a split model, a folder, or a repository on the Hugging Face
    Hub. `filename` chooses among a folder's or a repository's models. Quantized tensors stay
    packed and compute in `dtype`: by default in the one they were saved with, and from a GGUF in
    float32. The others keep their own dtype. `revision`, `token`, `cache_dir`, `local_files_only`
    and `force_download` go to the Hub.
    """
    if dtype is not None:
        _kernels.check_dtype("load", "the dtype", dtype)
    path = locate(source, filename, revision=revision, **hub_options)
    if is_safetensors(path):
        return SafetensorsCheckpoint(SafetensorsHeader(shards_of(path)), dtype)
    return restored(Checkpoint(path, dtype))
