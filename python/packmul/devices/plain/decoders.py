"""A decoder for each family of formats. Each device keeps its own, with their constants."""

import math

import numpy as np
import torch
from torch import Tensor

from packmul._base.internals import disable_current_modes, is_fake
from packmul._base.tensors import FLOAT_FORMATS
from packmul._native import Error, Format, layouts
from packmul.devices.plain.tiles import (
    EACH_BYTE,
    LANES,
    STEP,
    Levels,
    Unpacker,
    Window,
    by_rows,
    less,
    look_up,
    table,
)

_Flags = layouts.Flags
# Times this, the lowest bits of a word's four bytes meet in bits 24 to 27.
_GATHER_BITS = 0x01020408
_ALL_FOUR = 15
# The type of the values, and that of what a row has between its neighbours' values.
_FLOAT_TYPES = {
    layouts.Family.float16: (torch.float16, torch.int16),
    layouts.Family.bfloat16: (torch.bfloat16, torch.int32),
    layouts.Family.float32: (torch.float32, torch.int32),
}
_SCALE_TYPES = {name: dtype for dtype, name in FLOAT_FORMATS.items()}


class Decoder:
    """Reads the tiles of one format. It holds all its constants on one device."""

    #: Its temporaries for each value, in units of about 8 bytes.
    cost = 1

    def __init__(self, format: Format, device: torch.device) -> None:
        self._records = layouts.records(format)
        self._layout, self._place = self._records.layout, self._records.geometry
        #: A window starts and ends at multiples of this.
        self.record_columns = self._place.record_columns

    def __call__(self, window: Window) -> Levels:
        raise NotImplementedError


class Codes(Decoder):
    """Blocks that store each of their small codes."""

    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        records, layout = self._records, self._layout
        self._codes = Unpacker(records.codes, device)
        self._subs = Unpacker(records.subs, device) if records.subs else None
        scales = layouts.byte_scales(format)
        self._byte_scales = table(scales, np.float32, device) if scales else None
        self._pairs = _pairs_of(layout.levels, device) if layout.has_table else None

    def __call__(self, window: Window) -> Levels:
        return Levels(self._levels(window), *self._grids(window))

    def _levels(self, window: Window) -> Tensor:
        words = self._codes(window.steps(self._place))
        if self._pairs is not None:
            return look_up(self._pairs, by_rows(words).view(torch.int16)).view(torch.int8)
        if self._layout.level_step != 1:
            words = words * self._layout.level_step
        return by_rows(less(words, self._layout.code_zero)).view(torch.int8)

    def _grids(self, window: Window) -> tuple[Tensor, Tensor | None]:
        layout, place = self._layout, self._place
        groups = layout.block // layout.group
        if self._byte_scales is not None:
            scales = window.in_records(place, torch.uint8, 0, (groups, LANES))
            return look_up(self._byte_scales, by_rows(scales, torch.int32)), None

        planes = 1 if layout.offset == layouts.Offset.none else 2
        halves = window.in_records(place, torch.float16, 0, (planes, 2 * LANES))
        grids = [by_rows(plane, torch.float32) for plane in halves.unbind(2)]
        if layout.offset == layouts.Offset.subtracted:
            grids[1].neg_()
        if self._subs is not None:
            words = self._subs(window.lines(place, place.subs_at, self._subs.lines))
            for plane, quads in enumerate(words.chunk(planes, 2)):
                subs = by_rows(quads).view(torch.uint8).float()
                if plane == 0 and layout.sub_zero:
                    subs.sub_(layout.sub_zero)
                subs.view(window.rows, -1, groups).mul_(grids[plane].unsqueeze(-1))
                grids[plane] = subs
        return grids[0], grids[1] if planes == 2 else None


def _pairs_of(levels: list[int], device: torch.device) -> Tensor:
    """The levels of two codes in neighbouring bytes. That halves the look-ups."""
    pairs = np.zeros((len(levels), 256, 2), np.int8)
    pairs[:, : len(levels), 0] = levels
    pairs[:, :, 1] = np.array(levels)[:, None]
    return table(pairs.view(np.int16).reshape(-1), np.int16, device)


class BaseThree(Decoder):
    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        places = sorted(
            (first_code + digit * count + i, (first_byte + i) // 4, 3**digit)
            for first_byte, count, first_code, digits in layouts.digit_runs
            for digit in range(digits)
            for i in range(0, count, 4)
        )
        self._lines = 1 + max(line for _, line, _ in places)
        self._sources = table([line for _, line, _ in places], np.int64, device)
        self._powers = table([[power] * 4 for _, _, power in places], np.uint8, device).view(-1)

    def __call__(self, window: Window) -> Levels:
        place = self._place
        words = window.lines(place, place.steps_at, self._lines).index_select(2, self._sources)
        fractions = (
            by_rows(words).view(torch.uint8).view(-1, self.record_columns).mul_(self._powers)
        )
        levels = (
            fractions.to(torch.int16).mul_(3).bitwise_right_shift_(8).sub_(self._layout.code_zero)
        )
        scales = by_rows(window.in_records(place, torch.float16, 0), torch.float32)
        return Levels(levels.view(window.rows, -1), scales)


class Codebooks(Decoder):
    """One look-up for each quad: by its index and its four flags."""

    cost = 2

    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        records, layout = self._records, self._layout
        self._subs, self._high_indices, self._flags = (
            Unpacker(it, device) if it else None
            for it in (records.subs, records.high_indices, records.flags)
        )
        # A flag picks the other half of the levels.
        flagged = (np.arange(16)[:, None] >> np.arange(4) & 1) * (len(layout.levels) // 2)
        codes = np.reshape(records.codebook, (-1, 1, 4)) + flagged
        quads = np.array(layout.levels, np.int8)[codes].view(np.int32)
        self._quads = table(quads.reshape(-1), np.int32, device)
        each = np.arange(STEP // 4)
        self._entry_quads = layout.entry_values // 4
        self._quad_keys = table(each[:, None] % self._entry_quads * 16, np.int32, device)
        self._flag_shifts = table((each // 2 + each % 2 * 4)[:, None], np.int32, device)

    def __call__(self, window: Window) -> Levels:
        layout, place = self._layout, self._place
        steps = window.steps(place)
        subs = None
        if self._subs is not None:
            subs = _bytes_of(self._subs(window.lines(place, place.subs_at, self._subs.lines)))

        if self._flags is not None:
            eights = _bytes_of(self._flags(window.lines(place, place.flags_at, self._flags.lines)))
            flags = eights.mul_(_ALL_FOUR).repeat_interleave(2, 2)
        elif layout.flags == _Flags.each_group:
            assert subs is not None
            flags = (
                (subs >> layout.sub_bits).mul_(_ALL_FOUR).repeat_interleave(layout.group // 4, 2)
            )
        else:
            line = steps[:, :, :, -1:]
            if layout.flags == _Flags.seven_of_eight:
                hidden = _xor_of_nibbles(line)
                line = line ^ hidden
                subs = hidden if subs is None else torch.cat([hidden, subs.unsqueeze(3)], 3)
            flags = (line >> self._flag_shifts).bitwise_and_(EACH_BYTE).mul_(_GATHER_BITS)
            flags.bitwise_right_shift_(24)

        keys = flags.view(*steps.shape[:3], STEP // 4, -1).add_(self._quad_keys)
        indices = self._indices(window, steps).unsqueeze(-2)
        keys.view(*indices.shape[:3], self._entry_quads, -1).add_(
            indices, alpha=16 * self._entry_quads
        )
        assert subs is not None
        scales = by_rows(subs & (1 << layout.sub_bits) - 1, torch.float32).mul_(2).add_(1)
        units = by_rows(window.in_records(place, torch.float16, 0), torch.float32)
        scales.view(*units.shape, -1).mul_(units.div_(layout.scale_divisor).unsqueeze(-1))
        return Levels(look_up(self._quads, by_rows(keys)).view(torch.int8), scales)

    def _indices(self, window: Window, steps: Tensor) -> Tensor:
        """[count, records, entries, lanes]."""
        low = steps[:, :, :, : STEP // self._layout.entry_values // 4]
        indices = _bytes_of(low)
        if self._high_indices is not None:
            lines = window.lines(self._place, self._place.high_indices_at, self._high_indices.lines)
            indices.add_(_bytes_of(self._high_indices(lines)), alpha=256)
        return indices


def _bytes_of(quads: Tensor) -> Tensor:
    """[count, records, numbers, lanes] in int32, from [count, records, ..., lanes] words."""
    numbers = torch.unflatten(quads.view(torch.uint8), -1, (-1, 4)).transpose(-1, -2)
    return numbers.to(torch.int32, memory_format=torch.contiguous_format).flatten(2, -2)


def _xor_of_nibbles(words: Tensor) -> Tensor:
    for shift in 16, 8, 4:
        words = (words >> shift).bitwise_xor_(words)
    return words.bitwise_and_(15)


class Floats(Decoder):
    """Plain floats, which tiles keep column by column."""

    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        self._type, self._unit = _FLOAT_TYPES[self._layout.family]

    def __call__(self, window: Window) -> Levels:
        return Levels(by_rows(self._units(window)).view(self._type))

    def can_copy(self, window: Window, out: Tensor) -> bool:
        """Whether `copy` can fill it, which saves one pass of two."""
        fits = out.dtype == self._type and out.shape == (window.rows, window.columns)
        return fits and out.is_contiguous() and not out.storage_offset() % 2

    def copy(self, window: Window, out: Tensor) -> None:
        units = self._units(window).movedim(-1, 1)
        out.view(self._unit).view(units.shape).copy_(units)

    def _units(self, window: Window) -> Tensor:
        stride = LANES * self._unit.itemsize
        units = self._place.record_bytes // stride, stride
        return window.in_records(self._place, self._unit, 0, units)


class Grouped(Decoder):
    """Formats whose size of groups and type of scales are options."""

    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        self._group = format.group_values
        self._head = layouts.grouped_head(format)
        self._codes = Unpacker(self._records.codes, device)
        values = layouts.code_values(format)
        self._values = None if self._layout.holds_integers else table(values, np.float32, device)
        self._scale_type = _SCALE_TYPES.get(format.scale_type, torch.uint8)
        self._byte_scales = None
        if scales := layouts.byte_scales(format):
            # Integers count in a power of two, which such scales can take on exactly.
            unit = values[1] if self._layout.holds_integers else 1
            self._byte_scales = table(np.multiply(scales, unit), np.float32, device)

    def __call__(self, window: Window) -> Levels:
        if self._byte_scales is None:
            scales = self._of_groups(window, self._scale_type, 0, torch.float32)
        else:
            scales = look_up(
                self._byte_scales, self._of_groups(window, torch.uint8, 0, torch.int32)
            )
        return Levels(self._levels(window), scales)

    def _levels(self, window: Window) -> Tensor:
        if self._values is not None:
            return look_up(self._values, self._keys(window))
        words = self._codes(window.steps(self._place))
        if not self._head.zero_points_at:
            return by_rows(less(words, self._layout.code_zero)).view(torch.int8)
        levels = by_rows(words).view(torch.uint8).float()
        zeros = self._of_groups(window, torch.uint8, self._head.zero_points_at, torch.float32)
        levels.view(*zeros.shape, -1).sub_(zeros.unsqueeze(-1))
        return levels

    def _keys(self, window: Window) -> Tensor:
        if not self._layout.holds_small_floats:
            return by_rows(self._codes(window.steps(self._place))).view(torch.uint8)
        # Their lines are four columns of a byte for each row, which unpack as any other bytes do.
        columns = window.in_records(self._place, torch.uint8, 0, (4 * self._codes.lines, LANES))
        *records, _, lanes = columns.shape
        words = columns.view(*records, -1, 4 * lanes).view(torch.int32)
        codes = self._codes(words).view(torch.uint8).unflatten(-1, (4, lanes))
        return by_rows(codes, torch.int32)

    def _of_groups(
        self, window: Window, stored: torch.dtype, at: int, dtype: torch.dtype
    ) -> Tensor:
        """A number from the head for each of some equal runs of columns within groups."""
        group, entry = self._group, self._head.entry_bytes
        first, begin = divmod(window.first_column, group)
        end = begin + window.columns
        count = -(-end // group)
        numbers = by_rows(window.numbers(stored, first * entry + at, (count, entry)), dtype)
        run = math.gcd(group, begin, end)
        if count == 1 or run == group:
            return numbers
        starts = torch.arange(begin, end, run, device=numbers.device)
        return numbers.index_select(1, starts.floor_divide_(group))


def _row_scales(window: Window) -> Tensor:
    return by_rows(window.numbers(torch.float32, layouts.row_scales_at))


class Int8(Decoder):
    """Signed bytes with a scale for each row."""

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


# None is ever dropped: a CUDA graph may hold the addresses of its constants.
_decoders: dict[tuple[Format, torch.device], Decoder] = {}


def decoder_for(format: Format, tiles: Tensor) -> Decoder:
    device = tiles.device
    if type(tiles) is not Tensor and is_fake(tiles):
        return _new_decoder(format, device)
    if (decoder := _decoders.get((format, device))) is None:
        if tiles.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Error(
                f"the tables of {format.name} cannot reach {device} while a CUDA graph is being "
                "captured. Run the same call once before the capture."
            )
        with disable_current_modes(), torch.inference_mode(False):
            decoder = _decoders.setdefault((format, device), _new_decoder(format, device))
    return decoder


def _new_decoder(format: Format, device: torch.device) -> Decoder:
    if format.has_row_scales:
        return SparseInt8(format, device) if format.is_sparse else Int8(format, device)
    if format.is_grouped:
        return Grouped(format, device)
    families = layouts.Family
    decoders = {families.codes: Codes, families.base_three: BaseThree, families.codebook: Codebooks}
    return decoders.get(layouts.records(format).layout.family, Floats)(format, device)
