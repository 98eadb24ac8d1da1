"""Which path computes on a device, and why no faster one does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from packmul import _native
from packmul._native import Error
from packmul.devices import TORCH, is_torch_forced

if TYPE_CHECKING:
    import torch


class BackendName(str):
    """Its `reason` says why no faster back end runs, and is empty for the fastest."""

    reason: str

    def __new__(cls, name: str, reason: str = "") -> BackendName:
        self = super().__new__(cls, name)
        self.reason = reason
        return self


def backend(device: torch.device | str | int | None = None) -> BackendName:
    """The back end that computes on a device, by default the CPU: "avx512", "cuda", "torch", ...

    It is the one that PACKMUL_BACKEND names, or else the fastest there.
    """
    place = None if device is None else _checked(device)
    if is_torch_forced():
        return BackendName(TORCH, _forced(TORCH))
    if place is None or place.type == "cpu":
        return _of_processor()
    from packmul.devices import cuda

    if (reason := cuda.why_not(place)) is not None:
        return BackendName(TORCH, reason)
    return BackendName(place.type, cuda.exceptions(place))


def backends() -> list[str]:
    """The back ends that this processor can run, fastest first."""
    return [*_native.backends(), TORCH]


def _of_processor() -> BackendName:
    name, statuses = _native.backend(), _native.backend_statuses()
    faster = statuses[: [status[0] for status in statuses].index(name)]
    if any(is_usable for _, _, is_usable in faster):
        return BackendName(name, _forced(name))
    return BackendName(name, "; ".join(f"{other} needs {needs}" for other, needs, _ in faster))


def _forced(name: str) -> str:
    return f"PACKMUL_BACKEND={name} forces it"


def _checked(device: torch.device | str | int) -> torch.device:
    import torch

    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise Error(f"backend: {device!r} is no device here: {error}") from None
