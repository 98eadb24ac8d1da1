"""Defines the operators of `torch.ops.packmul` that run one Python function on every device."""

from collections.abc import Callable

import torch

library = torch.library.Library("packmul", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., object],
    describe: Callable[..., object] | None = None,
    *tags: torch.Tag,
) -> None:
    """`describe` gives the results' shapes, so that torch.compile can trace the operator."""
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags) if describe else ())
    library.impl(name, run, "CompositeExplicitAutograd")
    if describe is not None:
        torch.library.register_fake(f"packmul::{name}", describe, lib=library)
