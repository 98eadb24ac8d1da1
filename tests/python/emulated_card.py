"""A GPU whose memory is the host's, and whose kernels are the CUDA ones, run by the emulator."""

from importlib import import_module

import torch

from packmul.devices.cuda.card import Card


class EmulatedCard(Card):
    def __init__(self):
        super().__init__(import_module("packmul._cuda_emulated"), torch.device("cpu"))
        self.index = 0

    def launch(self, kernel, *arguments):
        kernel(*arguments, 0, 0)
