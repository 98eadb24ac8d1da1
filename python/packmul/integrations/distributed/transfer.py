"""One all-gather of the quantized copies of several weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packmul.integrations.distributed.shares import Share
from packmul.operands import Operand


class Transfer:
    """It starts at once, and runs in the background until somebody needs a copy."""

    def __init__(self, parts: Sequence[tuple[Share, Tensor, int | None]], group: Any) -> None:
        """Each part has a share, its rows and its seed."""
        own_peaks = [share.peaks(rows) for share, rows, _ in parts]
        peaks = torch.cat(own_peaks)
        if len(peaks):
            dist.all_reduce(peaks, dist.ReduceOp.MAX, group)
        agreed = peaks.split([len(own) for own in own_peaks])
        messages = [
            share.message(rows, own, seed)
            for (share, rows, seed), own in zip(parts, agreed, strict=True)
        ]
        sent = torch.cat(messages)
        received = sent.new_empty(group.size(), len(sent))
        self._shares = [share for share, _, _ in parts]
        self._messages = received.split([len(message) for message in messages], 1)
        self._work = dist.all_gather_into_tensor(received.view(-1), sent, group, async_op=True)
        self._copies: list[Operand] = []

    def copies(self) -> list[Operand]:
        if self._work is not None:
            self._work.wait()
            pairs = zip(self._shares, self._messages, strict=True)
            self._copies = [share.joined(messages) for share, messages in pairs]
            self._work, self._messages = None, ()
        return self._copies
