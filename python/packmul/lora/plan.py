"""Works out, without changing the model, what a LoRA adds to each of its weights."""

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packmul import Error
from packmul.lora import weights
from packmul.lora.factors import Factors, Settings, by_component, group_by_layer, paired
from packmul.lora.files import Contents
from packmul.lora.layers import PEFT_PREFIX, Layers, denoiser_of, has_swapped_halves, split_prefix
from packmul.lora.problems import LoraWarning, Refusals
from packmul.models.loading.fitting import shapes_agree
from packmul.models.slots import Slot

_MOST_HINTS = 4  # each costs a pass over the model's names


@dataclass
class Change:
    """The products for one weight. It has several where it fuses layers that have one each."""

    slot: Slot
    downs: list[Tensor] = field(default_factory=list)
    ups: list[Tensor] = field(default_factory=list)

    def add(self, down: Tensor, up: Tensor, first_row: int = 0) -> None:
        rows_after = weights.matrix_shape(self.slot)[0] - first_row - len(up)
        self.downs.append(down)
        self.ups.append(nn.functional.pad(up, (0, 0, first_row, rows_after)))

    def factors(self) -> tuple[Tensor, Tensor]:
        """One down and one up factor for the weight as [out, in]."""
        return torch.cat(self.downs), torch.cat(self.ups, dim=1)


def plan(
    contents: Contents,
    models: Mapping[str, Layers],
    component: str | None,
    *,
    needs_values: bool = True,
) -> list[Change]:
    """Raises an error that names all that cannot be applied.

    Without `needs_values`, the models may be on the meta device.
    """
    refusals = Refusals()
    known = [name for name in (*models, component) if name]
    tensors = {
        key: value
        for key, value in contents.tensors.items()
        if component is None or split_prefix(str(key), known)[0] in ("", component)
    }
    if not tensors:
        raise Error("it has no tensors" + (f" for {component!r}" if component else ""))
    fields = by_component(contents.settings, known)
    layers = group_by_layer(tensors, refusals)
    routes = {layer: _route(layer, models, known, component) for layer in layers}
    prefixes = sorted({prefix for prefix, _ in routes.values()})
    if "" in models and len([prefix for prefix in prefixes if prefix]) > 1:
        raise Error(
            f"it has parts for {' and '.join(filter(None, prefixes))}; give the whole pipeline, or "
            "choose one with component="
        )
    settings = {it: Settings(fields[""] | fields.get(it, {})) for it in {*prefixes, ""}}
    refusals.check()

    planner = _Planner(refusals, needs_values)
    for layer, (prefix, name) in routes.items():
        model = models.get("") or models.get(prefix or component or denoiser_of(models))
        if model is None:
            refusals.add("the pipeline lacks their component (see component=)", layer)
        elif (factors := paired(layer, layers[layer], refusals)) is not None:
            gain = settings[prefix].gain(name, len(factors.down), factors.alpha)
            planner.place(model, name, factors, gain)
    refusals.check()
    if not planner.changes:
        raise Error("it has no LoRA factors")
    if not contents.settings and any(_lacks_peft_alpha(*it) for it in layers.items()):
        warnings.warn(
            "This LoRA has PEFT's names but not its adapter_config.json, so lora_alpha is "
            "taken to be the rank. Pass config={'lora_alpha': ...} to say what it was.",
            LoraWarning,
            stacklevel=3,
        )
    return list(planner.changes.values())


def _route(
    layer: str, models: Mapping[str, Layers], known: list[str], component: str | None
) -> tuple[str, str]:
    """The component that a layer's name gives, if any, and its name within that."""
    whole = layer.removeprefix(PEFT_PREFIX)
    # GPT-2's own names start with "transformer." too.
    if "" in models and component is None and models[""].find(whole):
        return "", whole
    return split_prefix(layer, known)


def _lacks_peft_alpha(layer: str, values: Mapping[str, Any]) -> bool:
    return layer.startswith(PEFT_PREFIX) and "alpha" not in values


class _Planner:
    def __init__(self, refusals: Refusals, needs_values: bool) -> None:
        self.changes: dict[nn.Module, Change] = {}
        self._refusals = refusals
        self._needs_values = needs_values
        self._named: set[nn.Module] = set()
        self._hints_left = _MOST_HINTS

    def place(self, model: Layers, name: str, factors: Factors, gain: float) -> None:
        parts = self._slots(model, name, factors)
        if not parts:
            return
        down, up = factors.down, factors.up * gain
        if factors.is_embedding:
            down, up = up.t(), down.flatten(1).t()
        if has_swapped_halves(name):
            up = up.roll(len(up) // 2, dims=0)
        rows = [weights.matrix_shape(slot)[0] for slot in parts]
        if sum(rows) != len(up) or not all(_takes_columns(slot, down) for slot in parts):
            wanted = [sum(rows), *parts[0].matrix.shape[1:]]
            detail = f"makes {[len(up), *down.shape[1:]]} for a weight of {wanted}"
            self._refusals.add("the shapes are another model's", factors.layer, detail)
            return
        if factors.base is not None and not weights.stands_for(parts[0], factors.base):
            cause = "it was saved with base weights that differ from the model's"
            self._refusals.add(cause, factors.layer)
            return
        for slot, part in zip(parts, up.split(rows), strict=True):
            self._change(slot).add(down.flatten(1), part)
            for fused, first_row in model.fused_copies(slot.layer):
                if (obstacle := weights.obstacle(model.modules[fused])) is not None:
                    raise Error(f"{obstacle}: {fused!r}")
                copy = weights.slot_of(fused, model.modules[fused])
                self._change(copy).add(down.flatten(1), part, first_row)

    def _slots(self, model: Layers, name: str, factors: Factors) -> list[Slot]:
        """The weights that the name stands for, or none if it is refused."""
        found = model.find(name)
        if not found:
            hint = self._hint(model, name)
            self._refusals.add("the model has no such layer", factors.layer, hint)
        for module in (model.modules[layer] for layer in found):
            cause = weights.obstacle(module, needs_values=self._needs_values)
            if factors.is_embedding and not isinstance(module, nn.Embedding):
                cause = "an embedding's factors are for a layer of another kind"
            if module in self._named:
                cause = "a layer is adapted under two names"
            self._named.add(module)
            if cause is not None:
                self._refusals.add(cause, factors.layer)
                return []
        return [weights.slot_of(layer, model.modules[layer]) for layer in found]

    def _change(self, slot: Slot) -> Change:
        return self.changes.setdefault(slot.module, Change(slot))

    def _hint(self, model: Layers, name: str) -> str:
        self._hints_left -= 1
        if self._hints_left < 0:
            return ""
        nearest = difflib.get_close_matches(name[:200], model.modules, n=1)
        return f"the nearest is {nearest[0]!r}" if nearest else ""


def _takes_columns(slot: Slot, down: Tensor) -> bool:
    """A 1 x 1 convolution and a Linear take each other's factors."""
    return shapes_agree(slot.matrix.shape[1:], down.shape[1:])
