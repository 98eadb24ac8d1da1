"""`fuse`, and what it reports."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from packmul.fusion.marks import fusion_of
from packmul.models.fusing import fusable_parts, set_fused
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
    """Makes a packed model run its layers in the core, with no Python between them.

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
    for name, part in fusable_parts(model):
        from packmul.fusion.kinds import kind_of  # it imports transformers

        fusion = fusion_of(part, kind_of(part))
        outcomes = {"": "it has no packed weights"} if fusion is None else fusion.outcomes()
        for path, reason in outcomes.items():
            layer = f"{name}.{path}".strip(".")
            if reason is None:
                report.fused.append(layer)
            else:
                report.unfused[layer] = reason
    if not report.fused and not report.unfused:
        report.unfused[""] = "it holds no family that packmul fuses"
    return report
