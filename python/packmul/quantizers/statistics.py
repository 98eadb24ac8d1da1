"""Checks what calibration has measured of a weight's inputs."""

from math import prod

from torch import Tensor

from packmul._base.tensors import as_numbers
from packmul._native import Error


def checked_importance(importance: object, shape: tuple[int, ...]) -> Tensor:
    """A row for each matrix of a weight of this shape, or one for all."""
    return _checked("the importance", importance, shape, shape[-1:])


def checked_hessians(hessian: object, shape: tuple[int, ...]) -> Tensor:
    hessians = _checked("the hessian", hessian, shape, shape[-1:] * 2)
    if not hessians.isfinite().all() or (hessians.diagonal(0, 1, 2) < 0).any():
        raise Error("quantize: the hessian must be finite, with a diagonal that is not negative.")
    return hessians


def _checked(what: str, given: object, shape: tuple[int, ...], each: tuple[int, ...]) -> Tensor:
    tensor = as_numbers("quantize", what, given)
    allowed = dict.fromkeys([each, (*shape[:-2], *each)])
    if tensor.is_complex() or tuple(tensor.shape) not in (*allowed, (1, *each)):
        shapes = " or ".join(str(list(it)) for it in allowed)
        raise Error(
            f"quantize: {what} of a weight of shape {list(shape)} is real and of shape {shapes}, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}."
        )
    count = prod(tensor.shape[: -len(each)])
    return tensor.float().reshape(count, *each)
