"""Finds and loads the language model that the options of `run`, `chat` or `serve` name."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import packmul
from packmul import Error
from packmul.bench.language import context_length
from packmul.models import hub, load_tokenizer, prequantized
from packmul.models.language.configs import build_config
from packmul.models.language.hparams import Hyperparameters
from packmul.models.loading.into import naming_file
from packmul.models.placing import checked_device
from packmul.pretrained import from_pretrained

_CONTEXT_IF_UNSTATED = 4096


@dataclass(frozen=True)
class ModelSource:
    """All but the weights, so that a command can check its input before they are loaded."""

    name: str
    config: Any
    tokenizer: Any
    is_quantized: bool
    format: str | None
    device: torch.device
    arguments: argparse.Namespace

    def load(self) -> Any:
        # Every processor is quick at float32, and packed weights are no larger for it.
        model, info = from_pretrained(
            self.name,
            self.format,
            pure=self.arguments.pure,
            layer_formats=self.arguments.layer_format or None,
            dtype=torch.float32,
            output_loading_info=True,
        )
        if missing := sorted(info["missing_keys"]):
            raise Error(f"{self.name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
        return model.to(self.device)

    def context(self, wanted: int | None) -> int:
        """The most tokens of a prompt and its answer together."""
        return chosen_context(wanted, context_length(self.config))


def chosen_context(wanted: int | None, limit: int | None) -> int:
    if wanted and limit and wanted > limit:
        raise Error(f"--context is {wanted}, and the model's context holds {limit}")
    return wanted or limit or _CONTEXT_IF_UNSTATED


@contextmanager
def computing(arguments: argparse.Namespace) -> Iterator[torch.device]:
    """The block runs with the threads and the precision that the options ask for."""
    device = checked_device("--device", arguments.device)
    if device.type == "meta":
        raise Error("--device: meta has no values to compute with")
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)
    with _quiet_transformers(), packmul.precision(arguments.precision):
        yield device


@contextmanager
def open_model(arguments: argparse.Namespace, *, decoder_only: bool) -> Iterator[ModelSource]:
    """The block runs as that of `computing` does."""
    with computing(arguments) as device:
        is_gguf = hub.is_gguf(arguments.model, {"gguf_file": arguments.gguf_file})
        _format(arguments, is_gguf)  # to refuse bad options before a download
        name, config = _open_gguf(arguments) if is_gguf else _open_checkpoint(arguments)
        if decoder_only and config.is_encoder_decoder:
            raise Error(f"{name!r} has an encoder; this command needs a causal language model")
        is_quantized = is_gguf or prequantized.is_published(name, config, {})
        format = _format(arguments, is_quantized)
        tokenizer = load_tokenizer(name)
        yield ModelSource(name, config, tokenizer, is_quantized, format, device, arguments)


def _format(arguments: argparse.Namespace, is_quantized: bool) -> str | None:
    if arguments.format is not None:
        return str(arguments.format)
    if is_quantized and (arguments.layer_format or arguments.pure):
        option = "--pure" if arguments.pure else "--layer-format"
        raise Error(f"with a GGUF or a quantized checkpoint, {option} needs --format")
    return None if is_quantized else arguments.default_format


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silences advice meant for programmers. Downloads still show their progress on a terminal."""
    logging = hub.import_transformers().logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()


def _open_gguf(arguments: argparse.Namespace) -> tuple[str, Any]:
    """The file's path on this machine, and its configuration."""
    with hub.open_gguf(arguments.model, {"gguf_file": arguments.gguf_file}) as tensors:
        with naming_file(tensors):
            config = build_config(Hyperparameters(tensors), {})
        source = str(tensors.path)
    loader = hub.model_class(config)
    if not loader.can_generate():
        raise Error(f"{source!r} is a {loader.__name__}, which cannot generate text")
    return source, config


def _open_checkpoint(arguments: argparse.Namespace) -> tuple[str, Any]:
    source = hub.checked_source(arguments.model)
    config = hub.load_config(source)
    loader = hub.model_class(config)
    generates = issubclass(loader, hub.import_transformers().GenerationMixin)
    if not generates or config.is_encoder_decoder:
        raise Error(
            f"{source!r} is a {loader.__name__}; this command needs a causal language model"
        )
    return source, config
