"""The CUDA kernels, where this build has them and they prove right on the card."""

from functools import cache
from importlib import import_module

import torch

from packmul._native import Format
from packmul.devices.cuda.card import Card
from packmul.devices.cuda.engine import CudaEngine
from packmul.devices.cuda.trial import passes, try_products

_OLDEST_CARD = 7, 5


def engine_for(device: torch.device, format: Format) -> CudaEngine | None:
    if (card := card_of(device)) is None:
        return None
    engine = CudaEngine(card)
    return engine if passes(card, format.name, lambda: try_products(engine, format)) else None


def card_of(device: torch.device) -> Card | None:
    found = _open(_with_index(device))
    return found if isinstance(found, Card) else None


def why_not(device: torch.device) -> str | None:
    """None if the kernels run on this device."""
    found = _open(_with_index(device))
    return None if isinstance(found, Card) else found


def exceptions(device: torch.device) -> str:
    """Names the kernels that failed their check on this device so far, if any did."""
    if (card := card_of(device)) is None or not card.rejected:
        return ""
    return f"PyTorch's operators replace what failed its check here: {', '.join(card.rejected)}"


def _with_index(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


@cache
def _open(device: torch.device) -> Card | str:
    if device.type != "cuda":
        return f"packmul has no kernels for {device.type} devices"
    if torch.version.hip is not None:
        return "packmul has no kernels for AMD's GPUs"
    if not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        return "PyTorch finds no such GPU"
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CARD:
        return "the kernels need compute capability {}.{}, and this card has {}.{}".format(
            *_OLDEST_CARD, *capability
        )
    try:
        card = Card(import_module("packmul._cuda"), device)
        with torch.cuda.device(device):
            card.kernels.architecture(device.index)
    except ModuleNotFoundError:
        return "packmul was built without CUDA; install it again with nvcc on the PATH"
    except (ImportError, RuntimeError) as error:
        return str(error)
    return card
