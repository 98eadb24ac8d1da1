"""What users do today: diffusers decodes public blocks with PyTorch operators, then multiplies."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import packmul
from packmul.bench.timing import Contender
from packmul.bench.weights import Weight


def why_missing() -> list[str]:
    advice = "To add it: pip install diffusers gguf"
    return [f"diffusers: not measured ({_load()[1]}). {advice}"] if not has_format("q4_0") else []


def has_format(name: str) -> bool:
    return name in _load()[0]


def contenders(weight: Weight, x: Tensor) -> Iterator[Contender]:
    """It decodes in float16, or straight to the type of x."""
    constants = KeptConstants() if x.is_cuda else contextlib.nullcontext()
    for dtype in (None, x.dtype) if has_format(weight.format) else ():
        yield weight.product(
            f"diffusers {dtype or torch.float16}",
            x,
            functools.partial(linear, name=weight.format, dtype=dtype),
            lambda: weight.blocks.to(x.device, copy=True),
            key="diffusers",
            context=lambda: constants,
        )


def linear(
    x: Tensor, blocks: Tensor, bias: Tensor | None = None, *, name: str, dtype: torch.dtype | None
) -> Tensor:
    """diffusers itself decodes in float16. ComfyUI can ask the same functions for another dtype."""
    info = packmul.format_info(name)
    flat = blocks.view(-1, info.block_bytes)
    values = _load()[0][name](flat, info.block_values, info.block_bytes, dtype)
    return functional.linear(x, values.view(len(blocks), -1).to(x.dtype), bias)


class KeptConstants(TorchFunctionMode):
    """diffusers uploads small constants in each call, which no CUDA graph can capture."""

    def __init__(self) -> None:
        super().__init__()
        self._constants: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.tensor:
            return func(*args, **(kwargs or {}))
        if (key := repr((args, kwargs))) not in self._constants:
            self._constants[key] = func(*args, **(kwargs or {}))
        return self._constants[key]


@functools.cache
def _load() -> tuple[dict[str, Callable[..., Tensor]], str]:
    """The decoders by format, or else why there are none."""
    try:
        from diffusers.quantizers.gguf.utils import dequantize_functions
    except (ImportError, RuntimeError) as error:
        return {}, str(error).strip().partition("\n")[0]
    return {kind.name.lower(): it for kind, it in dequantize_functions.items()}, ""
