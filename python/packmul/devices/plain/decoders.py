"""Chooses each format's decoder, and keeps one for each device, with its constants."""

import torch
from torch import Tensor

from packmul._base.internals import disable_current_modes, is_fake
from packmul._native import Error, Format, layouts
from packmul.devices.plain.codebooks import Codebooks
from packmul.devices.plain.codes import BaseThree, Codes
from packmul.devices.plain.floats import Floats
from packmul.devices.plain.grouped import Grouped
from packmul.devices.plain.int8 import Int8, SparseInt8
from packmul.devices.plain.values import Decoder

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
    family = layouts.records(format).layout.family
    if family == layouts.Family.codes:
        return Codes(format, device)
    if family == layouts.Family.base_three:
        return BaseThree(format, device)
    if family == layouts.Family.codebook:
        return Codebooks(format, device)
    return Floats(format, device)
