"""Makes `Module.to` convert a packed parameter as it does a dense one, through `.data`."""

from collections.abc import Callable

from packmul import PackedTensor


def is_swapped(original: Callable[[object], bool], t: object) -> bool:
    """A swap raises while a view, a graph or a guard of torch.compile refers to the parameter."""
    return not isinstance(t, PackedTensor) and original(t)
