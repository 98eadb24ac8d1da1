"""What a storage's tensors do not say about themselves, as the text that traced graphs hold."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from packmul._native import Error, Format, tile_layout_version
from packmul._storage.additions import Additions, Terms
from packmul._storage.geometry import Geometry
from packmul._storage.picks import PickedStorage
from packmul._storage.storage import Header, Storage


class Signature(NamedTuple):
    parts: tuple[str, ...]
    header: Header
    terms: Terms
    stack: tuple[int, ...]  # the view that the picks choose from, if there are any

    @staticmethod
    def of(storage: Storage) -> "Signature":
        parts = tuple(storage.parts())
        if isinstance(storage, PickedStorage) and storage.stack is not None:
            return Signature(
                parts, storage.stack.header, (), tuple(map(int, storage.view.numbers()))
            )
        return Signature(parts, storage.header, storage.terms, ())

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> "Signature":
        version, *fields = json.loads(text)
        if version != tile_layout_version:
            raise Error(
                f"these tiles are in layout {version}, and this release of packmul uses layout "
                f"{tile_layout_version}. Pack the weight and export the program again."
            )
        parts, (format, rows, columns, scale), terms, stack = fields
        header = Format(format), rows, columns, scale
        return Signature(tuple(parts), header, tuple(map(tuple, terms)), tuple(stack))

    @lru_cache(maxsize=4096)  # noqa: B019 (a signature holds no tensor)
    def text(self) -> str:
        header = self.header[0].name, *self.header[1:]
        return json.dumps([tile_layout_version, self.parts, header, self.terms, self.stack])

    def storage(self, tensors: Sequence[Tensor], base: Storage | None = None) -> Storage:
        """`base` holds the first of the tensors already."""
        base = base or Storage.of_tiles(tensors[0], self.header)
        parts = dict(zip(self.parts, tensors, strict=True))
        additions = Additions.of_parts(parts, self.terms)
        storage = Storage(base.tiles, self.header, base.weight, additions)
        if not self.stack:
            return storage
        return PickedStorage(storage, Geometry.of_numbers(self.stack), parts["picks"])


@lru_cache(maxsize=4096)
def plain_context(header: Header, view: Geometry) -> tuple[str, tuple[int, ...]]:
    """The signature's text and the view's numbers, for tiles without additions."""
    return Signature(("tiles",), header, (), ()).text(), tuple(view.numbers())
