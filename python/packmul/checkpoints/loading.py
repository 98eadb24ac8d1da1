"""`load`: finds a file, and opens it as the kind that it is."""

from typing import Any

import torch

from packmul._base.tensors import check_dtype
from packmul.checkpoints.published.header import PublishedHeader
from packmul.checkpoints.published.reading import PublishedCheckpoint
from packmul.checkpoints.reading import Checkpoint
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.checkpoints.shards import shards_of
from packmul.checkpoints.source import PathLike, is_safetensors, locate
from packmul.checkpoints.transposed import restored


def load(
    source: PathLike,
    filename: PathLike | None = None,
    *,
    dtype: torch.dtype | None = None,
    subfolder: PathLike | None = None,
    revision: str | None = None,
    **hub_options: Any,
) -> Checkpoint:
    """Opens a GGUF or safetensors file as a mapping from names to tensors.

    `source` is a file, any part of a split model, a folder, or a repository on the Hugging Face
    Hub. `subfolder` and `filename` choose among a folder's or a repository's models. Quantized
    tensors stay packed and compute in `dtype`: by default in the one they were saved with, and
    from a GGUF in float32. The others keep their own dtype. `revision`, `token`, `cache_dir`,
    `local_files_only` and `force_download` go to the Hub.

    Of another tool's checkpoint (AWQ, GPTQ, compressed-tensors, FP8, bitsandbytes, gpt-oss), each
    quantized layer is one packed weight, by default in the dtype of the `config.json` beside it.
    """
    if dtype is not None:
        check_dtype("load", "the dtype", dtype)
    path = locate(source, filename, subfolder=subfolder, revision=revision, **hub_options)
    if is_safetensors(path):
        header = PublishedHeader(shards_of(path))
        return (PublishedCheckpoint if header.scheme else SafetensorsCheckpoint)(header, dtype)
    return restored(Checkpoint(path, dtype))
