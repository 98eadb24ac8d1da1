"""ComfyUI's scaled FP8. The old form has a marker tensor, and the new names each layer's format."""

from collections.abc import Iterator

from packmul.checkpoints.published import fp8
from packmul.checkpoints.published.layer import Blocks, Entries, Layer, Parts
from packmul.checkpoints.published.settings import Settings
from packmul.checkpoints.safetensors.table import FLOATS

MARKS = ("scaled_fp8", "scale_weight", "comfy_quant")
METADATA_KEY = "_quantization_metadata"
_FORMATS = {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8_e5m2"}


def find_layers(entries: Entries, settings: Settings) -> Iterator[Layer]:
    """`settings` are those in the file's metadata."""
    listed = settings.section("layers")
    for parts in entries.layers_with("weight", "scale_weight", "weight_scale", "comfy_quant"):
        # The metadata may name a layer without the model's prefix.
        names = (parts.module.split(".", dots)[-1] for dots in range(3))
        own = next((listed.section(name) for name in names if name in listed.values), None)
        if "comfy_quant" in parts:
            own = parts.anew().settings("comfy_quant")
        if own is not None:
            own.check_is_plain_product()
            own.section("params").check_is_plain_product()
        format = None if own is None else _FORMATS[own.choice("format", among=_FORMATS)]
        scale = "scale_weight" if "scale_weight" in parts else "weight_scale"
        if format or scale in parts:
            yield _float_layer(parts, scale) or fp8.layer(parts, scale, format=format)


def _float_layer(parts: Parts, scale_role: str) -> Layer | None:
    """Some writers give a scale also to the layers that they leave in float."""
    weight = parts.take("weight")
    if weight.kind not in FLOATS or not weight.shape:
        return None
    scale = parts.take(scale_role, FLOATS, (), (1,))

    def unpack() -> Blocks:
        return Blocks(weight.read_bytes(), weight.shape, scale.read_floats().item())

    return parts.layer(weight.kind.lower(), weight.shape, unpack)
