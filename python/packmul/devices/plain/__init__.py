"""Decodes tiles with plain PyTorch operators, on any device, to the bits that the CPU gives."""

from packmul.devices.engine import Engine
from packmul.devices.plain.slabs import PlainEngine

engine: Engine = PlainEngine()
