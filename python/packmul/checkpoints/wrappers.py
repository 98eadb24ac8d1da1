"""What a file holds of a tensor subclass that only wraps another tensor."""

from functools import singledispatch

from torch import Tensor


@singledispatch
def unwrapped(tensor: Tensor) -> Tensor:
    """A wrapper's class registers what it holds."""
    return tensor
