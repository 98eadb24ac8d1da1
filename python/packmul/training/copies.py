"""A weight's quantized copies, kept from one call of its layer to the next."""

import torch
from torch import Tensor, nn

from packmul._base.internals import version_of
from packmul.training.products import WeightCopies, quantize_weight
from packmul.training.recipe import Recipe


class ReusedCopies:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._copies: WeightCopies | None = None
        self._weight: Tensor | None = None
        self._stamp = 0, 0

    def of(
        self, weight: Tensor, recipe: Recipe, seeds: Tensor | None, transposed: bool
    ) -> WeightCopies | None:
        """None if the layer must quantize for itself."""
        # A graph can neither read a version counter nor, inside a checkpoint, keep anything.
        if torch.compiler.is_compiling():
            return self._copies if weight is self._weight else None
        if type(weight) not in (nn.Parameter, Tensor) or weight.is_inference():
            return None
        stamp = version_of(weight), weight.data_ptr()
        if weight is not self._weight or stamp != self._stamp:
            self.forget()
            with torch.inference_mode(False):  # autograd will not save an inference tensor
                self._copies = quantize_weight(weight, recipe, seeds, transposed, backward=True)
            self._weight, self._stamp = weight, stamp
        return self._copies
