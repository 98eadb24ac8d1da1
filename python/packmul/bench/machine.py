"""What a benchmark ran on: the processor, its limits and the libraries."""

import dataclasses
import importlib.metadata
import platform
from importlib.util import find_spec
from pathlib import Path

import torch

import packmul
from packmul import _native
from packmul.bench import ggml_library
from packmul.bench.memory import last_level_cache_bytes


@dataclasses.dataclass(frozen=True)
class Limits:
    """The fastest that the threads can read memory and multiply-add. A rate is 0 if unsupported."""

    read_gb_s: float
    int8_gop_s: float
    bf16_gop_s: float
    f32_gop_s: float


@dataclasses.dataclass(frozen=True)
class Machine:
    processor: str
    backend: str
    threads: int
    last_level_cache_bytes: int
    limits: Limits
    versions: dict[str, str]
    ggml_features: list[str]
    ggml_missing: str | None
    """Why there is no ggml peer, if there is none."""


def survey() -> Machine:
    """Describes this machine and measures its limits on as many threads as PyTorch uses."""
    versions = {
        "packmul": _installed_version("packmul"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    peers = ("onnxruntime", "torchao")
    versions |= {name: _installed_version(name) for name in peers if find_spec(name)}
    features, missing = [], None
    try:
        features = ggml_library.features()
        versions["ggml"] = ggml_library.load().ggml_version().decode()
        versions["llama-cpp-python"] = _installed_version("llama-cpp-python")
    except packmul.Error as error:
        missing = str(error)
    threads = torch.get_num_threads()
    measured = _native.measure_limits(threads)
    return Machine(
        processor=_processor(),
        backend=packmul.backend(),
        threads=threads,
        last_level_cache_bytes=last_level_cache_bytes(),
        limits=Limits(*(measured[field.name] for field in dataclasses.fields(Limits))),
        versions=versions,
        ggml_features=features,
        ggml_missing=missing,
    )


def _installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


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
