"""What computes on tiles: the CPU's kernels, CUDA's, or PyTorch's operators on any device."""

import os
from functools import cache

#: The name of the back end that is made of PyTorch's operators.
TORCH = "torch"


@cache
def is_torch_forced() -> bool:
    return os.environ.get("PACKMUL_BACKEND", "").lower() == TORCH
