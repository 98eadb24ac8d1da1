"""Gathered data that lives until FSDP2 reshards."""

from typing import Generic, TypeVar

import torch
from torch import Tensor

from packmul._native import Error

Contents = TypeVar("Contents")


class Lease(Generic[Contents]):
    """FSDP2 takes this for an inner tensor, whose storage it shrinks to nothing after each pass.

    Kernels hold addresses, which that would leave dangling. A lease only lets go of its contents.
    """

    itemsize = 1

    def __init__(self) -> None:
        self.contents: Contents | None = None

    def get(self) -> Contents:
        if self.contents is None:
            raise Error(
                "FSDP2 has resharded this weight since it was gathered. Use it within its module's "
                "forward or backward pass, or keep its clone()."
            )
        return self.contents

    def numel(self) -> int:
        return 1

    def size(self) -> int:
        return int(self.contents is not None)

    def untyped_storage(self) -> "Lease[Contents]":
        return self

    def resize_(self, size: int) -> None:
        if size == 0:
            self.contents = None


def padded(data: Tensor, size: int) -> Tensor:
    """Flat bytes, since every rank must send as many as the first."""
    flat = data.contiguous().view(-1).view(torch.uint8)
    return flat if len(flat) == size else torch.constant_pad_nd(flat, (0, size - len(flat)))
