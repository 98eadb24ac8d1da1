"""Decodes signed bytes with a scale for each row, dense or sparse."""

import numpy as np
import torch
from torch import Tensor

from packmul._native import Format, layouts
from packmul.devices.plain.bits import EACH_BYTE, less, table
from packmul.devices.plain.values import Decoder, Levels
from packmul.devices.plain.window import LANES, Window, by_rows


def _row_scales(window: Window) -> Tensor:
    return by_rows(window.numbers(torch.float32, layouts.row_scales_at))


class Int8(Decoder):
    def __call__(self, window: Window) -> Levels:
        levels = by_rows(less(window.steps(self._place), self._layout.code_zero)).view(torch.int8)
        return Levels(levels, _row_scales(window))


class SparseInt8(Decoder):
    """No shape may depend on the data, so each row of a chunk reads as many quads as it could have.

    Those beyond its strip count as zeros.
    """

    cost = 4

    def __init__(self, format: Format, device: torch.device) -> None:
        self.record_columns = layouts.chunk_columns
        # All by shape, in words. `slot` counts the quads of a strip, and `lane` the rows of a tile.
        height, quads, index_bytes, batch_bytes = np.transpose(layouts.strip_shapes)[..., None]
        slot, lane = np.arange(self.record_columns // 4), np.arange(LANES)
        batch_at, place = slot // quads * batch_bytes // 4, slot % quads
        is_whole = index_bytes == quads
        index_at = batch_at + place * index_bytes // quads // 4
        codes_at = batch_at + index_bytes // 4 + place * height
        self._slots = table(
            [
                slot // quads,
                index_at,
                codes_at,
                # These copy a whole quad's one index to each of its bytes.
                np.where(is_whole, place % 4 * 8, 0),
                np.where(is_whole, 255, -1) + 0 * slot,
                np.where(is_whole, EACH_BYTE, 1) + 0 * slot,
            ],
            np.int32,
            device,
        )
        lanes = [lane // height, lane % height, batch_bytes // 4 + 0 * lane]
        self._lanes = table(lanes, np.int64, device)
        self._own_slots = table(slot * EACH_BYTE, np.int32, device)

    def __call__(self, window: Window) -> Levels:
        shapes, starts, rows, batches = self._strips(window)
        slots = self._slots.index_select(1, shapes.view(-1))
        batch, index_at, codes_at, shift, mask, spread = slots.view(len(slots), *shapes.shape, -1)
        words = window.tiles[: len(window.tiles) // 4 * 4].view(torch.int32)

        def read(places: Tensor) -> Tensor:
            return words.index_select(0, places.clamp_(max=len(words) - 1).view(-1)).view(
                places.shape
            )

        is_used = batch < batches
        codes = read((starts + rows) + codes_at).mul_(is_used)
        indices = (
            read(starts + index_at).bitwise_right_shift_(shift).bitwise_and_(mask).mul_(spread)
        )
        # Spread out, so that a GPU's threads do not queue to add zeros at one place.
        indices = torch.where(is_used, indices, self._own_slots)

        quads = -1, len(self._own_slots), 4
        added = codes.view(torch.int8).view(quads).float()
        levels = torch.zeros_like(added).scatter_add_(
            1, indices.view(torch.uint8).view(quads).long(), added
        )
        return Levels(levels.view(window.rows, -1), _row_scales(window))

    def _strips(self, window: Window) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each chunk's shape, as [count, 1, chunks]. Then three of [count, lanes, chunks, 1]:

        The first word of each row's strip, the row's place in it, and its number of batches.
        """
        size, device = layouts.sparse_record_bytes, window.tiles.device
        first = window.head_bytes + window.first_column // self.record_columns * size
        chunks = window.columns // self.record_columns
        shapes = window.view(torch.int64, first + layouts.shape_at, (chunks, size))
        distances = window.view(torch.int64, first + layouts.distance_at, (chunks, size))
        counts = window.view(torch.uint8, first + layouts.batches_at, (chunks, size), (LANES, 1))
        if window.picks is None:
            tiles = torch.arange(window.first_tile, window.first_tile + window.count, device=device)
            lanes = torch.arange(LANES, device=device)
        else:
            tiles, lanes = window.picks[0], window.picks[1].view(-1, 1, 1)
            shapes, distances, counts = shapes[tiles], distances[tiles], counts[tiles]

        records = torch.arange(first, first + chunks * size, size, device=device)
        first_words = (records + distances).add_(tiles.unsqueeze(1), alpha=window.tile_bytes) >> 2
        strips, rows, batch_words = self._lanes[:, shapes.unsqueeze(-1), lanes]
        counts = counts.int()
        before = counts.cumsum(-1, dtype=torch.int32).sub_(counts).gather(-1, strips)
        starts = (before * batch_words).add_(first_words.unsqueeze(-1))
        starts, rows, batches = (
            it.transpose(1, 2).contiguous().unsqueeze(-1)
            for it in (starts, rows, counts.gather(-1, strips))
        )
        return shapes.contiguous().unsqueeze(1), starts, rows, batches
