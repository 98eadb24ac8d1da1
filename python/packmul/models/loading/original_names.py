"""Files of image models name their tensors as the authors did. diffusers knows its own for them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from packmul import Error
from packmul._base.internals import tree_leaves
from packmul.models.loading.stored import DIFFUSION_PREFIX, StoredTensor


def renamed_if_needed(
    model: nn.Module, sources: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The sources under a diffusers model's names, if they have others."""
    converter = _find_converter(model)
    if converter is None:
        return sources
    own = model.state_dict().keys()
    foreign = sources.keys() - own
    if not foreign or sources.keys() >= own:
        return sources
    try:
        return _converted(converter, sources)
    except Error:
        # A file that mostly has the model's own names is better judged by those.
        if 2 * len(foreign) < len(sources):
            return sources
        raise


def _find_converter(model: nn.Module) -> Callable[..., dict[str, Any]] | None:
    """What diffusers' `from_single_file` would rename a checkpoint with."""
    if "diffusers" not in sys.modules:
        return None
    loaders = importlib.import_module("diffusers.loaders.single_file_model")
    for kind in type(model).__mro__:
        entry = loaders.SINGLE_FILE_LOADABLE_CLASSES.get(kind.__name__)
        if entry is not None and kind.__module__.startswith("diffusers."):
            return partial(entry["checkpoint_mapping_fn"], config=model.config)
    return None


def _converted(
    converter: Callable[..., dict[str, Any]], sources: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Sources that the converter leaves out keep their names, and so count as unexpected."""
    stored = {name: source.read() for name, source in sources.items()}
    origins: dict[int, tuple[str, ...]] = {
        id(stored[name]): (source.stored_name,) for name, source in sources.items()
    }
    # Only the converters of U-Nets insist on the prefix.
    prefix = DIFFUSION_PREFIX if any(name.startswith("input_blocks.") for name in stored) else ""
    with _Tracing(origins):
        try:
            renamed = converter(checkpoint={prefix + name: value for name, value in stored.items()})
        except KeyError as error:
            raise Error(f"it lacks the tensor {error}") from error
        except Exception as error:
            raise Error(f"diffusers cannot convert its names to this model's: {error!r}") from error

    result, used = {}, set[str]()
    for name, value in renamed.items():
        if value is None:  # how some converters pass on a tensor that is missing
            continue
        names = origins.get(id(value), (name,))
        used.update(names)
        # Once handed over, a tensor that has to be packed or cast is not held twice.
        result[name] = StoredTensor(
            " + ".join(names), tuple(value.shape), partial(renamed.pop, name)
        )
    return {name: s for name, s in sources.items() if s.stored_name not in used} | result


class _Tracing(TorchFunctionMode):
    """Notes which of the file's tensors each of a converter's results is made of."""

    def __init__(self, origins: dict[int, tuple[str, ...]]) -> None:
        super().__init__()
        self._origins = origins
        self._results: list[Tensor] = []  # alive, so that their ids stay theirs

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _REPLACEMENTS.get(func, func)(*args, **kwargs)
        operands = tree_leaves((args, kwargs))
        names = (name for leaf in operands for name in self._origins.get(id(leaf), ()))
        origin = tuple(dict.fromkeys(names))
        for leaf in tree_leaves(result):
            if origin and isinstance(leaf, Tensor):
                self._origins[id(leaf)] = origin
                self._results.append(leaf)
        return result


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Converters wrap each part of a fused weight in this, where a view of its rows will do."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _split(tensor: Tensor, sizes: int | Sequence[int], dim: int = 0) -> Any:
    """Converters spell out the published model's widths. Another size has their proportions."""
    if not isinstance(sizes, int):
        sizes = [size * tensor.shape[dim] // sum(sizes) for size in sizes]
    return tensor.split(sizes, dim)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {torch.cat: _cat, torch.split: _split}
