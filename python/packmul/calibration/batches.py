"""The user's calibration data, and how a model is run on it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packmul import Error
from packmul._base.internals import tree_leaves, tree_map_only

_TEXTS_IN_A_BATCH = 16


@dataclass(frozen=True, eq=False)
class Batch:
    index: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        # A model may write to its input, and every pass must see the same.
        args, kwargs = copied((self.args, self.kwargs))
        args, kwargs = _on_device_of(model, (args, kwargs))
        try:
            return model(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            raise Error(f"the model fails on calibration batch {self.index}: {error!r}") from error

    @property
    def mask(self) -> object:
        return self.kwargs.get("attention_mask")

    @property
    def unpadded(self) -> Tensor | None:
        """Which of its tokens are not padding, if some are."""
        mask = self.mask
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.is_floating_point():
            return None
        return None if mask.all() else mask.flatten() != 0

    @property
    def is_empty(self) -> bool:
        leaves = tree_leaves((self.args, self.kwargs))
        if self.unpadded is not None and not self.unpadded.any():
            return True
        return all(isinstance(leaf, Tensor) and leaf.numel() == 0 for leaf in leaves)


class _Features(Batch):
    """Of sentence-transformers, whose modules take one dict and add their results to it."""

    def run(self, model: nn.Module) -> Any:
        features = super().run(model)
        return features.get("sentence_embedding", features.get("scores", features))

    @property
    def mask(self) -> object:
        return self.args[0].get("attention_mask")


def checked_batches(calibration: object, model: nn.Module | None = None) -> list[Batch]:
    """Reads the data once, so that a generator serves for several passes."""
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise Error(
            f"calibration must be batches of the model's inputs, not {type(calibration).__name__}"
        )
    items = list(calibration)
    if _reads_texts(model) and any(map(_is_text, items)):
        batches = _batches_of_texts(model, items)
    else:
        batches = [_batch(index, item) for index, item in enumerate(items)]
    if not (batches := [batch for batch in batches if not batch.is_empty]):
        raise Error("the calibration data is empty")
    return batches


def _batch(index: int, item: object) -> Batch:
    if isinstance(item, Tensor):
        return Batch(index, (item,), {})
    if isinstance(item, Mapping):
        return Batch(index, (), dict(item))
    if isinstance(item, tuple | list):
        return Batch(index, tuple(item), {})
    raise Error(
        f"calibration batch {index} must be a tensor, a tuple of arguments or a dict of keyword "
        f"arguments, not {type(item).__name__}"
    )


def _reads_texts(model: object) -> bool:
    homes = (it.__module__ for it in type(model).__mro__)
    return hasattr(model, "prompts") and any(
        it.startswith("sentence_transformers.") for it in homes
    )


def _is_text(item: object) -> bool:
    """A pair counts too."""
    parts = item if isinstance(item, tuple | list) and len(item) == 2 else [item]
    return all(isinstance(it, str) for it in parts)


def _batches_of_texts(model: Any, texts: list[Any]) -> list[Batch]:
    """As the model's `encode` or `predict` would make them."""
    takes_pairs = hasattr(model, "predict")
    for index, text in enumerate(texts):
        if not _is_text(text) or isinstance(text, str) == takes_pairs:
            kind = "a pair of texts" if takes_pairs else "one text"
            raise Error(f"calibration item {index} must be {kind}, not {reprlib.repr(text)}")
    texts.sort(key=lambda it: len("".join(it)))  # so that a batch has little padding
    prompt = model.prompts.get(model.default_prompt_name)
    parts = (texts[i : i + _TEXTS_IN_A_BATCH] for i in range(0, len(texts), _TEXTS_IN_A_BATCH))
    features = (dict(model.preprocess(it, prompt=prompt)) for it in parts)
    return [_Features(index, (it,), {}) for index, it in enumerate(features)]


def _on_device_of(model: nn.Module, inputs: Any) -> Any:
    """Inputs that are all on the CPU go to the model, if it is on one device."""
    devices = {parameter.device for parameter in model.parameters()} - {torch.device("meta")}
    tensors = (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor))
    if len(devices) != 1 or not all(tensor.is_cpu for tensor in tensors):
        return inputs
    return tree_map_only(Tensor, lambda tensor: tensor.to(*devices), inputs)


def copied(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


@contextmanager
def evaluating(model: nn.Module, *, gradients: bool = False) -> Iterator[None]:
    """No dropout, no change to running statistics, and no fused attention that hides products."""
    modes = [(module, module.training) for module in model.modules()]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for module, _ in modes:
            module.training = False
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for module, was_training in modes:
            module.training = was_training
