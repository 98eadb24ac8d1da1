"""The device that a benchmark runs on, and the bandwidth of its memory."""

import dataclasses
import platform

import torch

import packmul
from packmul.bench import memory
from packmul.bench.device import clock, peers
from packmul.bench.timing import Contender

_CACHE_MULTIPLE = 16
_MOST_BYTES = 1 << 30
_CHECKED_VALUES = 1024


@dataclasses.dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    backend: str
    backend_reason: str
    """Why no faster back end runs there."""
    cache_bytes: int
    copy_gb_s: float
    """Counts the bytes read and the bytes written."""
    read_gb_s: float
    versions: dict[str, str]
    diffusers_missing: str | None

    @property
    def gb_s(self) -> float:
        return max(self.copy_gb_s, self.read_gb_s)


def open_device(name: str) -> torch.device:
    try:
        device = torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise packmul.Error(f"PyTorch cannot use the device {name!r}: {cause}") from None
    if device.type == "meta":
        raise packmul.Error("the meta device computes nothing, so there is nothing to time")
    return device


def survey(device: torch.device, seconds: float) -> Hardware:
    name, cache = device.type, memory.last_level_cache_bytes()
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, cache = properties.name, properties.L2_cache_size
    backend = packmul.backend(device)
    versions = {
        "packmul": packmul.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    missing = None
    try:
        versions["diffusers"] = peers.diffusers_version()
    except packmul.Error as error:
        missing = str(error)
    rates = _bandwidths(device, min(_CACHE_MULTIPLE * cache, _MOST_BYTES), seconds)
    return Hardware(
        str(device), name, str(backend), backend.reason, cache, *rates, versions, missing
    )


def _bandwidths(device: torch.device, size: int, seconds: float) -> tuple[float, float]:
    source = torch.rand(size // 4, device=device)
    target = torch.zeros_like(source)
    every = len(source) // _CHECKED_VALUES
    contenders = [
        Contender(
            "copy",
            lambda: target.copy_(source),
            source[::every].cpu(),
            0,
            values=lambda copy: copy[::every].cpu(),
        ),
        Contender("sum", source.sum, torch.tensor(len(source) / 2), 0.02, values=torch.Tensor.cpu),
    ]
    copy, read = clock.race(contenders, [1, 1], seconds, device).values()
    return 2 * size / copy.seconds / 1e9, size / read.seconds / 1e9
