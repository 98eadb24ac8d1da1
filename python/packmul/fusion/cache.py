"""Lets the layers of a transformers `DynamicCache` keep their tokens in the core's pages.

A paged layer turns back into the plain one as soon as anything asks for its tensors.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from packmul._base.tensors import DTYPES, is_plain, native_matrix
from packmul._native import BatchCache, Precision


def _plain_attribute(name: str) -> property:
    return property(
        lambda layer: getattr(layer.unpaged(), name),
        lambda layer, value: setattr(layer.unpaged(), name, value),
    )


class PagedLayer(DynamicLayer):
    plain: type = DynamicLayer
    pages: BatchCache
    paged_dtype: torch.dtype
    keys: Any = _plain_attribute("keys")
    values: Any = _plain_attribute("values")

    def get_seq_length(self) -> int:
        return self.pages.tokens

    def crop(self, tokens_to_remove: int) -> None:
        left = self.pages.tokens + tokens_to_remove
        if tokens_to_remove <= 0 and left > 0 and self.first_needed(left) >= self.pages.first_token:
            self.pages.truncate(left)
        else:
            self.unpaged().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.pages = self.pages.selected(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        if sequences := torch.arange(self.pages.batch, device="cpu")[indices].tolist():
            self.pages = self.pages.selected(sequences)
        else:
            self.unpaged().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.pages.batch).repeat_interleave(repeats))

    def first_needed(self, tokens: int) -> int:
        """The first token that the one after so many sees."""
        return 0

    def first_kept(self) -> int:
        return 0

    def unpaged(self) -> Any:
        pages, first, state = self.pages, self.first_kept(), vars(self)
        shape = pages.batch, pages.tokens - first, pages.heads * pages.head_size
        keys, values = (torch.empty(shape, dtype=self.paged_dtype, device="cpu") for _ in range(2))
        for i in range(pages.batch):
            pages.read(i, first, native_matrix(keys[i]), native_matrix(values[i]))
        for name, rows in ("keys", keys), ("values", values):
            state[name] = rows.unflatten(2, (pages.heads, pages.head_size)).transpose(1, 2)
        if self.is_sliding:
            state["cumulative_length"] = pages.tokens
        del state["pages"], state["paged_dtype"]
        self.__class__ = self.plain
        return self

    def __copy__(self) -> "PagedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), pages=self.pages.selected(list(range(self.pages.batch))))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        return copy.copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = copy.copy(self).unpaged()
        return object.__new__, (self.plain,), vars(plain)


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    plain = DynamicSlidingWindowLayer
    cumulative_length: Any = property(
        lambda layer: layer.pages.tokens, _plain_attribute("cumulative_length").fset
    )

    def first_needed(self, tokens: int) -> int:
        return max(0, tokens + 1 - int(self.sliding_window))

    def first_kept(self) -> int:
        is_recording = getattr(self, "record_past", False)
        return self.pages.first_token if is_recording else self.first_needed(self.pages.tokens)


_PAGED: dict[type, type[PagedLayer]] = {it.plain: it for it in (PagedLayer, PagedSlidingLayer)}


def can_page(cache: Any, windows: Iterable[int]) -> bool:
    """Whether layers that attend within these windows can keep their tokens there."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(map(_can_page, cache.layers, windows))


def can_page_both(cache: Any, layers: int, source: Tensor) -> bool:
    """The same for a decoder of so many layers, each of which has all of this source or none."""
    if type(cache) is not EncoderDecoderCache:
        return False
    cross, windows = cache.cross_attention_cache, [0] * layers
    if not (can_page(cache.self_attention_cache, windows) and can_page(cross, windows)):
        return False
    return all(
        cross.get_seq_length(index) == (source.shape[1] if cache.is_updated.get(index) else 0)
        for index in range(layers)
    )


def _can_page(layer: Any, window: int) -> bool:
    if getattr(layer, "is_sliding", False) and layer.sliding_window != window:
        return False
    if type(layer) in (PagedLayer, PagedSlidingLayer):
        return True
    if type(layer) not in _PAGED:
        return False
    if layer.get_seq_length() == 0:
        return True
    has_gradient = torch.is_grad_enabled() and any(
        it.requires_grad for it in (layer.keys, layer.values)
    )
    return is_plain(layer.keys) and layer.keys.dtype in DTYPES and not has_gradient


def pages_of(
    cache: Any, shapes: dict[int, tuple[int, int]], x: Tensor, precision: Precision
) -> list[BatchCache]:
    """For the tokens of x in the layers of these indices, each with so many heads of that size."""
    if cache is None:
        return [BatchCache(len(x), *it, precision) for it in shapes.values()]
    cache.layers.extend(DynamicLayer() for _ in range(len(cache.layers), max(shapes) + 1))
    found = []
    # Initializing each layer by itself would take longer than all else here.
    (blank := DynamicLayer()).lazy_initialization(x, x)
    for index, shape in shapes.items():
        layer = cache.layers[index]
        if type(layer) in _PAGED:
            _page(layer, blank, shape, x, precision)
        elif layer.pages.precision is not precision or layer.pages.tokens == 0:
            _page(layer.unpaged(), blank, shape, x, precision)
        if layer.is_sliding:
            layer.pages.forget_before(layer.first_kept())
        found.append(layer.pages)
    return found


def cross_pages_of(
    cache: Any,
    shapes: dict[int, tuple[int, int]],
    x: Tensor,
    precision: Precision,
    filled: Callable[[int], BatchCache],
) -> list[BatchCache]:
    """The same for their cross-attention. `filled` gives those of a layer that has none yet."""
    if cache is None:
        return list(map(filled, shapes))
    found = pages_of(cross := cache.cross_attention_cache, shapes, x, precision)
    for place, index in enumerate(shapes):
        if not cache.is_updated.get(index):
            found[place] = cross.layers[index].pages = filled(index)
            cache.is_updated[index] = True
    return found


def _page(layer: Any, blank: Any, shape: tuple[int, int], x: Tensor, precision: Precision) -> None:
    tokens = layer.get_seq_length()
    pages = BatchCache(len(layer.keys if tokens else x), *shape, precision)
    if tokens:
        pages.forget_before(tokens - layer.keys.shape[2])
        for i, both in enumerate(zip(layer.keys, layer.values, strict=True)):
            keys, values = (it.transpose(0, 1).flatten(1) for it in both)
            pages.append(i, native_matrix(keys), native_matrix(values), torch.get_num_threads())
    else:
        vars(layer).update(vars(blank))
    vars(layer).update(keys=None, values=None, pages=pages, paged_dtype=x.dtype)
    layer.__class__ = _PAGED[type(layer)]
