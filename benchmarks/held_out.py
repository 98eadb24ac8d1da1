"""Judges a language model on text that its calibration did not see."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

import packmul

WINDOW = 512


def exact_log_probabilities(model: nn.Module, windows: Tensor) -> Iterator[Tensor]:
    """With float32 activations, so that all error is the weights'. llama.cpp rounds them."""
    for window in windows[:, :-1]:
        with torch.no_grad(), packmul.precision("exact"):
            logits = model(window[None], use_cache=False).logits[0]
        yield logits.log_softmax(-1)


def losses(predicted: Tensor, window: Tensor) -> Tensor:
    return -predicted.gather(1, window[1:, None])[:, 0].double()


def compared(
    predictions: Iterable[Tensor], reference: list[Tensor], windows: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its KL divergence from the reference."""
    token_losses, divergences = [], []
    for predicted, expected, window in zip(predictions, reference, windows, strict=True):
        token_losses.append(losses(predicted, window))
        divergences.append((expected.exp() * (expected - predicted)).sum(-1))
    return torch.cat(token_losses), torch.cat(divergences)
