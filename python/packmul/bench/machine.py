"""What a benchmark runs on: the processor or device, its limits and the libraries."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from pathlib import Path

import torch

import packmul
from packmul import _native
from packmul.bench import memory
from packmul.bench.timing import Contender, race

_PEERS = "llama-cpp-python onnxruntime torchao diffusers openvino nncf ctranslate2"
_LIMITS = {
    "copy_gb_s": "copy {:.1f} GB/s",
    "read_gb_s": "read {:.1f} GB/s",
    "int8_gop_s": "int8 {:.0f} Gop/s",
    "bf16_gop_s": "bf16 {:.0f} Gop/s",
    "f32_gop_s": "float32 {:.0f} Gop/s",
}
_CACHE_MULTIPLE = 16
_MOST_BYTES = 1 << 30
_CHECKED_VALUES = 1024


@dataclasses.dataclass(frozen=True)
class Machine:
    device: str
    processor: str
    backend: str
    backend_reason: str
    """Why no faster back end runs there."""
    threads: int
    last_level_cache_bytes: int
    limits: dict[str, float]
    """A rate is 0 if unsupported. A copy counts the bytes read and the bytes written."""
    versions: dict[str, str]

    @property
    def gb_s(self) -> float:
        return max(self.limits["read_gb_s"], self.limits.get("copy_gb_s", 0))

    def describe(self) -> list[str]:
        """As a list in Markdown."""
        runs = f"{self.processor}, {self.backend} back end"
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        is_host = self.device == "cpu"
        limits = (_LIMITS[name].format(rate) for name, rate in self.limits.items() if rate)
        return [
            f"- Processor: {runs}, {threads}" if is_host else f"- Device {self.device}: {runs}",
            *([f"- No faster back end: {self.backend_reason}"] if self.backend_reason else []),
            f"- Limits: {', '.join(limits)}",
            f"- Versions: {', '.join(f'{name} {it}' for name, it in self.versions.items())}",
        ]


def survey(name: str | None = None, seconds: float = 0.04) -> Machine:
    """Measures the limits of PyTorch's threads or, with its operators, those of a named device."""
    device, threads = _open_device("cpu" if name is None else name), torch.get_num_threads()
    processor = _processor() if device.type == "cpu" else device.type
    cache = memory.last_level_cache_bytes()
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        processor, cache = properties.name, properties.L2_cache_size
    limits = _bandwidths(device, cache, seconds) if name else _native.measure_limits(threads)
    versions = {
        "packmul": packmul.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    for peer in _PEERS.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[peer] = importlib.metadata.version(peer)
    backend = packmul.backend(device)
    return Machine(
        str(device), processor, str(backend), backend.reason, threads, cache, limits, versions
    )


def _open_device(name: str) -> torch.device:
    try:
        device = torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise packmul.Error(f"PyTorch cannot use the device {name!r}: {cause}") from None
    if device.type == "meta":
        raise packmul.Error("the meta device computes nothing, so there is nothing to time")
    return device


def _bandwidths(device: torch.device, cache_bytes: int, seconds: float) -> dict[str, float]:
    size = min(_CACHE_MULTIPLE * cache_bytes, _MOST_BYTES)
    source = torch.rand(size // 4, device=device)
    target = torch.zeros_like(source)
    every = len(source) // _CHECKED_VALUES

    def some(values: torch.Tensor) -> torch.Tensor:
        return values[::every].cpu()

    contenders = [
        Contender("copy", lambda: target.copy_(source), some(source), 0, values=some),
        Contender("sum", source.sum, torch.tensor(len(source) / 2), 0.02, values=torch.Tensor.cpu),
    ]
    copy, read = race(contenders, seconds, device=device).values()
    return {"copy_gb_s": 2 * size / copy.seconds / 1e9, "read_gb_s": size / read.seconds / 1e9}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (it.partition(":") for it in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often give a name that fits several generations.
    if "cpu family" in fields and "model" in fields:
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    # Linux gives Arm cores no name.
    if "CPU implementer" in fields and "CPU part" in fields:
        return f"{name} (implementer {fields['CPU implementer']}, part {fields['CPU part']})"
    return name
