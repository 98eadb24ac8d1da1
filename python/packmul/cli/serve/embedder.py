"""Loads a sentence-transformers model, and embeds the texts of many requests in shared batches."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul import Error
from packmul._base.imports import import_optional
from packmul.checkpoints.folder import Folder
from packmul.checkpoints.json_files import read_json
from packmul.cli.serve.jobs import JobQueue, fail
from packmul.models import hub

#: At 4 bits, a small embedder's vectors are more than a tenth off.
_DEFAULT_FORMAT = "q8_0"
#: A request that has just come waits for a pass, and smaller ones multiply less efficiently.
PASS_TOKENS = 2048


def is_embedder(arguments: argparse.Namespace) -> bool:
    if hub.is_gguf(arguments.model, {"gguf_file": arguments.gguf_file}):
        return False
    try:
        return hub.folder_of(arguments.model, {}).find("modules.json") is not None
    except Error:  # a language model may be in the cache, and else its loader gives the cause
        return False


def load_embedder(arguments: argparse.Namespace, device: torch.device) -> Any:
    library = import_optional("sentence_transformers", "serving an embedding model")
    name, folder = hub.checked_source(arguments.model), hub.folder_of(arguments.model, {})
    _check_modules(name, folder)
    options: dict[str, Any] = {"dtype": torch.float32}
    if "quantization_config" not in _settings(folder, "config.json"):
        options["quantization_config"] = packmul.PackmulConfig(
            arguments.format or _DEFAULT_FORMAT,
            pure=arguments.pure,
            layer_formats=arguments.layer_format or None,
        )
    elif arguments.format or arguments.pure or arguments.layer_format:
        raise Error(f"{name!r} is quantized already, so the options that pick formats do not apply")
    with hub.loading("the embedding model", name):
        return library.SentenceTransformer(name, device="cpu", model_kwargs=options).to(device)


def _check_modules(name: str, folder: Folder) -> None:
    # The library would put a new pooling in place of another kind's modules.
    kind = _settings(folder, "config_sentence_transformers.json").get("model_type")
    if kind not in (None, "SentenceTransformer"):
        raise Error(f"{name!r} is a {kind}; only a SentenceTransformer gives embeddings")
    with hub.loading("the modules of", name):
        classes = [str(it["type"]) for it in json.loads(folder.fetch("modules.json").read_bytes())]
    for it in classes:
        if not it.startswith("sentence_transformers."):
            raise Error(f"{name!r} needs code of its own for {it!r}, which the server does not run")


def _settings(folder: Folder, name: str) -> dict[str, Any]:
    return {} if (path := folder.find(name)) is None else read_json(path)


@dataclass(eq=False)
class EmbeddingJob:
    texts: list[str]
    #: Of each text, in tokens.
    lengths: list[int]
    #: It is called in the model's thread, with a row for each text or with the reason of a failure.
    deliver: Callable[[Tensor | str], object]
    is_over: bool = False
    _rows: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: The texts that no pass has taken, by length, so that a batch has little padding.
        self.left = sorted(range(len(self.texts)), key=self.lengths.__getitem__)

    def add(self, index: int, row: Tensor) -> None:
        self._rows[index] = row
        if len(self._rows) < len(self.texts):
            return
        rows = torch.stack([self._rows[i] for i in range(len(self.texts))])
        self.is_over = True
        self.deliver(rows if rows.isfinite().all() else "the model gave NaN or infinite values")

    def fail(self, reason: str) -> None:
        self.is_over = True
        self.deliver(reason)


class Embedder(JobQueue[EmbeddingJob]):
    def _step(self, running: list[EmbeddingJob]) -> None:
        taken, tokens = list[tuple[EmbeddingJob, int]](), 0
        # Requests take turns, so that a long one does not hold up a short one.
        while tokens < PASS_TOKENS and (unfinished := [it for it in running if it.left]):
            for job in unfinished:
                taken.append((job, index := job.left.pop()))
                tokens += job.lengths[index]
        try:
            texts = [job.texts[index] for job, index in taken]
            rows = self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False)
            for (job, index), row in zip(taken, rows.float().cpu(), strict=True):
                job.add(index, row)
        except Exception as error:
            fail(running, "embedding", error)
