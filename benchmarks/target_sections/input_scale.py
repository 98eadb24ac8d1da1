"""What a scale for each input channel adds to a product."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from packmul.bench.contenders import gaussian, pack_like, packed_rotation, random_weight
from packmul.bench.timing import Contender, race
from target_sections.section import Options, Table, Target, milliseconds

_TOLERANCE = 0.02
_ADDED_TIME = Target("Added time", "at most", 0.03, ".1%")


def added_time(options: Options) -> Iterator[Table]:
    table = Table(
        "Input scale",
        f"`F.linear` on {options.weight} in `fast`. Both round the same activations.",
        ["Format", "Rows", "Without, ms", "With, ms", _ADDED_TIME.heading],
    )
    scale = gaussian(1, options.shape[1], seed=3)[0].exp()
    for fmt in options.formats:
        plain = pack_like(random_weight(options.shape), fmt)
        weights = plain, plain.with_input_scale(scale)
        copies = [packed_rotation(weight, rotate=True) for weight in weights]
        for rows in (1, 32, 512):
            x = gaussian(rows, options.shape[1])
            product = x.double() @ plain.dequantize().double().T
            contenders = [
                _contender("without", x, copies[0].for_rows(rows), product),
                _contender("with", x * scale, copies[1].for_rows(rows), product),
            ]
            without, scaled = race(contenders, options.seconds).values()
            added = _ADDED_TIME.judge(scaled.seconds / without.seconds - 1)
            table.add(fmt, str(rows), milliseconds(without), milliseconds(scaled), added)
    yield table


def _contender(
    name: str, x: torch.Tensor, weights: Iterator[torch.Tensor], product: torch.Tensor
) -> Contender:
    return Contender(name, lambda: functional.linear(x, next(weights)), product, _TOLERANCE)
