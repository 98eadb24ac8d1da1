"""The measure of the error contract."""

import torch


def error(actual, expected):
    """The relative L2 error, of tensors on any device or of arrays."""
    actual, expected = (torch.as_tensor(it).detach().cpu().double() for it in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
