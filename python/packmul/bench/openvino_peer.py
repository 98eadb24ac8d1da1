"""A PyTorch model in OpenVINO: in its default precision, and in int8 after calibration."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from packmul._base.imports import import_optional
from packmul.bench.peer_models import kept
from packmul.bench.timing import apart_from_other_threads

Inputs = Mapping[str, Tensor]
Engine = Callable[[Inputs], Tensor]

_FLOAT_NAMES = {"f32": "float32", "f16": "float16"}


def engines(
    model: nn.Module, calibration: Sequence[Inputs], folder: Path, is_int8: bool
) -> dict[str, Engine]:
    """By contender's name. The shapes are static if all the batches of `calibration` agree."""
    openvino = _import("openvino")
    sources = [*model.state_dict().values(), *(x for it in calibration for x in it.values())]
    name = f"{type(model).__name__}-openvino-{openvino.__version__.partition('-')[0]}"
    path = kept(folder, name, sources, partial(_convert, model, calibration))
    usual = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    if not is_int8:
        return {f"openvino-{_FLOAT_NAMES.get(usual, usual)}": _compile(path, usual)}
    is_transformer = hasattr(model.config, "num_attention_heads")
    name += f"-nncf-{_import('nncf').__version__}"
    path = kept(folder, name, sources, partial(_quantize, path, calibration, is_transformer))
    # What is left in float can be faster in either precision.
    return {f"openvino-int8 with {it}": _compile(path, it) for it in sorted({usual, "f32"})}


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """PyTorch's threads would spin beside OpenVINO's after any operator, such as a pooling."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with apart_from_other_threads():
            yield
    finally:
        torch.set_num_threads(threads)


def _import(package: str) -> Any:
    # Both packages report through this module from their import on, and do without it if it fails
    # to import. Its own way to opt out writes to the user's home.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_optional(package, "timing OpenVINO")


class _FirstOutput(nn.Module):
    """An exported program takes tensors by position, and gives tensors."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _convert(model: nn.Module, batches: Sequence[Inputs], folder: Path) -> None:
    openvino, example = _import("openvino"), batches[0]
    is_static = all(it[name].shape == x.shape for it in batches for name, x in example.items())
    inputs = tuple(example.values())
    free = tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs)
    with torch.no_grad():
        program = torch.export.export(
            _FirstOutput(model, [*example]), inputs, dynamic_shapes=None if is_static else (free,)
        )
        shapes = [list(x.shape) if is_static else [-1] * x.ndim for x in inputs]
        converted = openvino.convert_model(program, input=shapes)
    for port, name in zip(converted.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)


def _quantize(source: Path, batches: Sequence[Inputs], is_transformer: bool, folder: Path) -> None:
    openvino, nncf = _import("openvino"), _import("nncf")
    nncf.set_log_level(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):  # its progress bars
        quantized = nncf.quantize(
            openvino.Core().read_model(source / "model.xml"),
            nncf.Dataset([{name: x.numpy() for name, x in it.items()} for it in batches]),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            subset_size=len(batches),
        )
    openvino.save_model(quantized, folder / "model.xml", compress_to_fp16=False)


def _compile(folder: Path, precision: str) -> Engine:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or else it may take fewer threads than it is given
    }
    compiled = _import("openvino").Core().compile_model(folder / "model.xml", "CPU", settings)
    request, names = compiled.create_infer_request(), [it.any_name for it in compiled.inputs]

    def run(inputs: Inputs) -> Tensor:
        arrays = [inputs[name].numpy() for name in names]
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return run
