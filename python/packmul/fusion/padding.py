"""Runs a padded batch through an encoder's program, without most of its padding."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packmul.fusion.programs import Batch, Stretch


class Padding:
    """One pad token on each side of a text runs, and its result stands for those beyond it.

    Zeros would cost less, but a head could then rank padding above the text.
    """

    def __init__(self, mask: NDArray[np.bool_], is_pad: NDArray[np.bool_] | None) -> None:
        """Each row of the mask has a token. Tokens that it hides run too, unless they are pads."""
        self.mask = mask
        self._batches: list[Batch] = []
        if is_pad is None:
            return
        tokens = mask.shape[1]
        needed = mask | ~is_pad
        begins = np.maximum(needed.argmax(1) - 1, 0)
        ends = np.minimum(tokens - needed[:, ::-1].argmax(1) + 1, tokens)
        lengths = ends - begins
        if lengths.sum() == mask.size:
            return
        places = np.arange(tokens) - begins[:, None]
        self._kept = torch.from_numpy(np.flatnonzero((places >= 0) & (places < lengths[:, None])))
        nearest = places.clip(0, lengths[:, None] - 1) + (lengths.cumsum() - lengths)[:, None]
        self._results = torch.from_numpy(nearest.reshape(-1))
        for row, (begin, end) in enumerate(zip(begins.tolist(), ends.tolist(), strict=True)):
            self._batches.append(Batch(end - begin, end - begin, None, mask[row, None, begin:end]))

    def run(self, stretch: Stretch, x: Tensor) -> Tensor:
        if not self._batches:
            return stretch.run(x, (), [Batch(x.shape[1], x.shape[1], None, self.mask)])
        y = stretch.run(x.flatten(0, 1).index_select(0, self._kept)[None], (), self._batches)
        return y[0].index_select(0, self._results).view(x.shape)
