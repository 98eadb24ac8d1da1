"""What users do today: diffusers decodes public blocks with PyTorch operators, then multiplies."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import packmul


def diffusers_version() -> str:
    return _load()[0]


def has_format(name: str) -> bool:
    return name in _load()[1]


def linear(
    x: Tensor, blocks: Tensor, bias: Tensor | None, name: str, dtype: torch.dtype | None
) -> Tensor:
    """diffusers itself decodes in float16. ComfyUI can ask the same functions for another dtype."""
    info = packmul.format_info(name)
    flat = blocks.view(-1, info.block_bytes)
    values = _load()[1][name](flat, info.block_values, info.block_bytes, dtype)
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
def _load() -> tuple[str, dict[str, Callable[..., Tensor]]]:
    try:
        import diffusers
        from diffusers.quantizers.gguf.utils import dequantize_functions
    except (ImportError, RuntimeError) as error:
        raise packmul.Error(str(error).strip().partition("\n")[0]) from None
    return diffusers.__version__, {
        kind.name.lower(): it for kind, it in dequantize_functions.items()
    }
