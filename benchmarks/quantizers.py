"""Each quantizer's weighted error and time beside ggml's, on one thread, as Markdown.

python benchmarks/quantizers.py
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul.bench import ggml

SHAPE = 256, 1024


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The quickest of three, so that ggml's building of its tables does not count."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, min(times)


def cells(values: Tensor, format: str, importance: Tensor | None) -> list[str]:
    weights = None if importance is None else importance.numpy()
    ours, our_time = timed(partial(packmul.quantize, values, format, importance=importance))
    blocks, their_time = timed(partial(ggml.quantize, values.numpy(), format, weights))
    errors = [
        ((it.dequantize() - values).square() * (1 if importance is None else importance)).sum()
        for it in (ours, packmul.from_blocks(blocks, format, SHAPE))
    ]
    return [f"{errors[0] / errors[1]:.2f}", f"{our_time / their_time:.2f}"]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    values, importance = 0.02 * torch.randn(SHAPE), (1.5 * torch.randn(SHAPE[1])).exp()
    print("| Format | Error | Time | With importance: error | Time |\n|---|--:|--:|--:|--:|")
    for format in packmul.formats():
        if ggml.has_format(format) and packmul.format_info(format).block_values > 1:
            row = [format, *cells(values, format, None), *cells(values, format, importance)]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
