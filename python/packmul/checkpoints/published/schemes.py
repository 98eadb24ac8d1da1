"""Tells which scheme a checkpoint has, by its settings or else by its tensors."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from packmul._native import Error
from packmul.checkpoints.json_files import parse_json
from packmul.checkpoints.published import (
    awq,
    bitsandbytes,
    comfy,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
)
from packmul.checkpoints.published.layer import Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS

_Finder = Callable[[Entries, Settings], Iterable[Layer]]
#: By `quant_method`. A finder checks the settings also where there are no tensors.
_FINDERS: dict[str, _Finder] = {
    "awq": awq.find_layers,
    "bitsandbytes": bitsandbytes.find_layers,
    "compressed-tensors": compressed_tensors.find_layers,
    "fbgemm_fp8": fp8.find_layers,
    "fp8": fp8.find_layers,
    "gptq": gptq.find_layers,
    "mxfp4": gpt_oss.find_layers,
}
_COMFY = "ComfyUI"
#: These tensors have several meanings, of which only settings tell the right one.
_AMBIGUOUS = ("qweight", "weight_packed", "weight_scale_2")
#: Beside a quantized weight, such a tensor is part of its arithmetic. `scale` is read as a factor.
_PART = re.compile(r"(?!scale$)\w*(weight|scale|zero|smooth|rot|had|perm|codebook|g_idx)\w*")


@dataclass(frozen=True)
class Scheme:
    name: str
    settings: Settings

    @property
    def transposes_conv1d(self) -> bool:
        """Whether it stores GPT-2's layers, which are [in, out], as linear ones."""
        return self.name in ("awq", "bitsandbytes", "gptq") or fp8.is_from_gptqmodel(self.settings)

    def find_layers(self, entries: Entries) -> list[Layer]:
        self.settings.check_is_plain_product()
        find = comfy.find_layers if self.name == _COMFY else _FINDERS[self.name]
        return [_with_smoothing(layer, entries) for layer in find(entries, self.settings)]


def named_by(settings: Settings) -> Scheme:
    """Refuses what the settings alone show to be unreadable."""
    scheme = Scheme(settings.choice("quant_method", among=_FINDERS), settings)
    scheme.find_layers(Entries())
    return scheme


def shown_by(entries: Entries, metadata: Mapping[str, Any], where: str) -> Scheme | None:
    if comfy.METADATA_KEY in metadata or entries.layers_with(*comfy.MARKS):
        where = f"{where}: {comfy.METADATA_KEY}"
        listed = parse_json(str(metadata.get(comfy.METADATA_KEY, "{}")), where)
        if listed or any(it.kind not in FLOATS for it in entries.values()):
            return Scheme(_COMFY, Settings(where, listed))
    for parts in entries.layers_with(*_AMBIGUOUS):
        if parts.witness.kind not in FLOATS or f"{parts.prefix}weight_scale" in entries:
            raise _unexplained(parts.witness.where)
    for name, marks in (("bitsandbytes", bitsandbytes.MARKS), ("mxfp4", gpt_oss.MARKS)):
        if entries.layers_with(*marks):
            return Scheme(name, Settings(where, {}))
    for parts in entries.layers_with(*fp8.MARKS):
        weight = entries.get(parts.witness.key.rpartition("_scale")[0])
        if weight is not None and weight.kind.startswith("F8"):
            return Scheme("fp8", Settings(where, {}))
        if weight is not None and weight.kind not in FLOATS:
            raise _unexplained(weight.where)
    return None


def check_all_are_read(left: Entries, layers: Mapping[str, Layer], scheme: Scheme) -> None:
    """Codes that stayed apart from their scales would load without complaint, as noise."""
    marks = (*_AMBIGUOUS, *fp8.MARKS, *gpt_oss.MARKS, *bitsandbytes.MARKS, "weight_zero_point")
    strays = [parts.witness for parts in left.layers_with(*marks)]
    weights = (parts.witness for parts in left.layers_with("weight"))
    strays += [it for it in weights if it.kind in ("I8", "U8", "I32", "U32")]
    for key, entry in left.items():
        role = key.rpartition(".")[2]
        if (
            f"{key.removesuffix(role)}weight" in layers
            and role != "weight"
            and _PART.fullmatch(role)
        ):
            strays.append(entry)
    if strays:
        raise Error(f"{strays[0].where} ({strays[0].kind}) has no place in {scheme.name}'s layout")


def _with_smoothing(layer: Layer, entries: Entries) -> Layer:
    """ModelOpt and ComfyUI may multiply a linear layer's inputs by a vector first."""
    parts = Parts(entries, layer.name.removesuffix("weight"), layer.parts[0])
    if len(layer.shape) != 2 or "pre_quant_scale" not in parts:
        return layer
    scale = parts.take("pre_quant_scale", FLOATS, layer.shape[1:], (1, layer.shape[1]))
    return replace(layer, parts=(*layer.parts, scale), input_scale=scale)


def _unexplained(where: str) -> Error:
    return Error(
        f"{where} is part of a quantized weight, and no config.json or quantize_config.json "
        "beside the file names the scheme"
    )
