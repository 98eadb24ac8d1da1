"""`fuse`, and what it reports."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from packmul.fusion.families import FAMILIES
from packmul.models.fusing import decoders, set_fused
from packmul.models.slots import check_is_module


@dataclass(frozen=True, repr=False)
class FusionReport:
    """What runs fused as the model is now. It prints as a summary."""

    #: The names of the layers that run in the core.
    fused: list[str] = field(default_factory=list)
    #: Why each other layer, or the whole model, runs in PyTorch.
    unfused: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.unfused.items():
            by_reason[reason].append(name or "the model")
        lines = [f"{len(self.fused)} layers run fused."]
        for reason, (first, *others) in by_reason.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"Not fused: {first}{more}, because {reason}.")
        return "\n".join(lines)


def fuse(model: nn.Module) -> FusionReport:
    """Makes a packed language model run its layers in the core, with no Python between them.

    `from_pretrained`, `PackmulConfig` and `quantize_model` do that by default, and this then only
    reports. The model keeps its modules, and later changes to them take effect as usual.

    Args:
        model: a transformers model, or any module that holds some.

    Returns:
        Which layers run fused, and why the others do not.
    """
    check_is_module("fuse", model)
    set_fused(model, True)
    report = FusionReport()
    for name, decoder in decoders(model):
        from packmul.fusion.programs import programs_of  # it imports transformers

        if (programs := programs_of(decoder)) is None:
            report.unfused[name] = "it has no packed weights"
            continue
        for index in range(len(programs.windows)):
            layer = f"{name}.{programs.family.layers}.{index}".removeprefix(".")
            if index in programs.reasons:
                report.unfused[layer] = programs.reasons[index]
            else:
                report.fused.append(layer)
    if not report.fused and not report.unfused:
        report.unfused[""] = f"it holds none of {', '.join(FAMILIES)}"
    return report
