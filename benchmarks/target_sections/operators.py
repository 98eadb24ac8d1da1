"""The path in plain PyTorch operators, which any device can take, beside diffusers' decoders."""

import itertools
from collections.abc import Iterator

import torch

from packmul.bench.contenders import gaussian
from packmul.bench.device import grid, peers
from packmul.bench.device.weights import OnDevice, Quantized
from target_sections.section import Options, Table, Target, milliseconds

_SPEED = Target("Speed over diffusers", "at least", 1)


def against_diffusers(options: Options) -> Iterator[Table]:
    table = Table(
        "PyTorch operators",
        f"A product with {options.weight} on CPU tensors, as under `PACKMUL_BACKEND=torch`. "
        "diffusers decodes public blocks in float16 or in the input's type, whichever is faster.",
        ["Format", "Input", "Rows", "packmul, ms", "diffusers, ms", _SPEED.heading],
    )
    cpu = torch.device("cpu")
    source = OnDevice(options.shape, cpu, options.machine.last_level_cache_bytes)
    for name in filter(peers.has_format, options.formats):
        weight = Quantized(source, name)
        for dtype, rows in itertools.product(("bfloat16", "float32"), (1, 512)):
            x = gaussian(rows, options.shape[1]).to(getattr(torch, dtype))
            entries = [weight.plain_entry(x), *weight.diffusers_entries(x)]
            named = {entry[0].name: entry for entry in entries}
            ours, *others = grid.race(named, options.seconds, cpu).values()
            theirs = min(others, key=lambda it: it.seconds)
            speed = _SPEED.judge(theirs.seconds / ours.seconds)
            table.add(name, dtype, str(rows), milliseconds(ours), milliseconds(theirs), speed)
    yield table
