"""A safetensors header in which each quantized layer's tensors count as one weight."""

import re
from collections.abc import Sequence
from math import prod
from pathlib import Path

from packmul._native import Error
from packmul.checkpoints.header import TensorInfo
from packmul.checkpoints.published import schemes
from packmul.checkpoints.published.layer import Entries, Layer
from packmul.checkpoints.published.settings import check_not_rotated, read_config, read_quantization
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.checkpoints.safetensors.table import FLOATS, natural_order

# They tell a GPU how to round activations, and are no part of any weight.
_ACTIVATION_SCALE = re.compile(
    r"(.*)((input|output)_(scale|zero_point|global_scale|scale_ub)|scale_input"
    r"|activation_scale|activation_global_scale_bits)"
)
_CACHE_SCALE_OR_MARKER = re.compile(r"(q|k|v|kv|prob)_(scale|zero_point)|scaled_fp8|comfy_quant")
_UNQUANTIZED = (*FLOATS, "F64", "I64", "BOOL")


class PublishedHeader(SafetensorsHeader):
    """Of any other safetensors file, it is the ordinary header."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        check_not_rotated(paths[0].parent)
        self.scheme: str | None = None
        self.transposes_conv1d = False
        self.layers: dict[str, Layer] = {}
        self.set_aside: list[str] = []
        #: The name of the type that the model's configuration says it computes in.
        self.dtype_name: object = None
        is_own = self.stored.keys() != self.entries.keys()
        # An adapter may lie in a quantized model's folder.
        if not is_own and any(it.kind not in _UNQUANTIZED for it in self.entries.values()):
            self._find_layers(paths[0])

    def is_packed(self, name: str) -> bool:
        return name in self.layers or super().is_packed(name)

    def _find_layers(self, path: Path) -> None:
        config, entries = read_config(path.parent), Entries(self.entries)
        settings = read_quantization(path.parent, config)
        if settings is None or settings.get("quant_method") == layout.METHOD:
            scheme = schemes.shown_by(entries, self.metadata, str(path))
        else:
            scheme = schemes.named_by(settings)
        if scheme is None:
            return
        self.scheme, self.dtype_name = scheme.name, config.get("dtype", "torch_dtype")
        self.transposes_conv1d = scheme.transposes_conv1d
        self.layers = {layer.name: layer for layer in scheme.find_layers(entries)}
        used = {part.key for layer in self.layers.values() for part in layer.parts}
        self.set_aside = [key for key in self.tensors if key not in used and self._is_hint(key)]
        used.update(self.set_aside)
        left = Entries({key: entry for key, entry in entries.items() if key not in used})
        schemes.check_all_are_read(left, self.layers, scheme)
        for name in left.keys() & self.layers.keys():
            raise Error(f"{left[name].where} is there a second time, quantized")

        tensors = {key: self.tensors[key] for key in left}
        for name, layer in self.layers.items():
            size = sum(part.nbytes for part in layer.parts)
            tensors[name] = TensorInfo(name, layer.format, layer.shape, layer.shape, size)
        self.tensors = {name: tensors[name] for name in sorted(tensors, key=natural_order)}

    def _is_hint(self, key: str) -> bool:
        if (match := _ACTIVATION_SCALE.fullmatch(key)) is not None:
            owners = f"{match[1]}weight", match[1].removesuffix("_")
            weights = (self.layers.get(name) or self.entries.get(name) for name in owners)
            # One for each input smooths it, and that does change the product.
            count = prod(self.entries[key].shape)
            return any(it and not (count > 1 and it.shape[1:] == (count,)) for it in weights)
        is_small = self.entries[key].nbytes <= 16 or key.endswith("comfy_quant")
        return is_small and bool(_CACHE_SCALE_OR_MARKER.fullmatch(key.rpartition(".")[2]))
