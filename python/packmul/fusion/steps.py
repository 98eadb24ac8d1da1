"""The steps of a generation, with no operator of PyTorch in the usual case.

Each step streams the weights through the cache, so all other code and data come from memory. A
call that takes a microsecond in a loop then takes thirty.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from packmul import _native
from packmul._base.internals import modules_of, parameters_of
from packmul._base.precision import current_precision
from packmul._base.tensors import NativeMatrix, native_matrix
from packmul._native import Error, Weight
from packmul.fusion.builder import Builder, Reader, UnfusableError
from packmul.fusion.cache import can_page, pages_of
from packmul.fusion.calls import is_observed, is_unchanged
from packmul.fusion.families import decoder_of, has_fixed_frequencies, path_to_decoder
from packmul.fusion.forward import cache_name
from packmul.fusion.programs import Programs, programs_of
from packmul.fusion.watch import Watch
from packmul.tensor import PackedTensor

#: The most rows whose bits do not depend on each other.
INDEPENDENT_ROWS = 16
_TOKENS_AHEAD = 256


class Steps:
    """Continues a batch whose tokens so far are in the cache: in the core if it can, and else
    by calls to the model."""

    def __init__(self, model: Any, cache: Any, positions: Tensor, mask: Tensor | None) -> None:
        """`positions` has a row with the position of each sequence's next token."""
        self.model, self.cache, self._start = model, cache, cache.get_seq_length()
        self._positions, self._mask = positions, mask
        self.fed, self.vocabulary = 0, range(model.config.get_text_config().vocab_size)
        self._core: CoreSteps | None = None
        self._logits = torch.empty(0)

    def prepare(self, *, may_have_changed: bool) -> bool:
        """Returns whether the next step runs in the core, and so takes several tokens."""
        is_ready = self._core is not None and self.fed in self._core.starts
        if not is_ready or (may_have_changed and not self.is_current()):
            self._core = CoreSteps.of(self)
        return self._core is not None

    def is_current(self) -> bool:
        return self._core is not None and self._core.is_current()

    def run(self, tokens: list[int]) -> None:
        """One token for each sequence, or several for the only one."""
        count = len(tokens) // len(self._positions)
        if self._core is not None:
            self._core.run(tokens, count, self.fed)
        else:
            self._logits = self._call(tokens, count, kept=count)
        self.fed += count

    def read(self, tokens: list[int]) -> None:
        """Any number for the only sequence, without their logits."""
        self._call(tokens, len(tokens), kept=1)
        self.fed += len(tokens)

    def logits(self, first: int, count: int) -> Tensor:
        rows = self._logits if self._core is None else self._core.logits
        return rows[first : first + count].to(torch.float32, copy=True)

    def native_logits(self, first: int, count: int) -> NativeMatrix:
        """They are not copied, and last until the next step."""
        if self._core is not None:
            return _rows(self._core.logit_fields, first, count)
        self._logits = self._logits.float()
        return _rows(native_matrix(self._logits), first, count)

    def take_back(self, count: int) -> None:
        if count:
            self.cache.crop(-count)
            self.fed -= count

    def positions(self, count: int) -> Tensor:
        return self._positions + torch.arange(self.fed, self.fed + count)

    def mask(self, count: int) -> Tensor | None:
        """Up to so many more tokens."""
        if self._mask is None:
            return None
        return nn.functional.pad(self._mask, (0, self.fed + count), value=1)

    def length(self) -> int:
        return int(self._start + self.fed)

    def _call(self, tokens: list[int], count: int, kept: int) -> Tensor:
        model = self.model
        output = model(
            input_ids=torch.tensor(tokens, device=model.device).view(-1, count),
            attention_mask=self.mask(count),
            position_ids=self.positions(count).to(model.device),
            use_cache=True,
            logits_to_keep=kept,
            return_dict=True,
            **{cache_name(type(model).forward): self.cache},
        )
        logits: Tensor = output.logits.flatten(0, 1).cpu()
        return logits


def _rows(matrix: NativeMatrix, first: int, count: int) -> NativeMatrix:
    address, _, columns, dtype, stride, step = matrix
    size = 4 if dtype is _native.DType.float32 else 2
    return address + first * stride * size, count, columns, dtype, stride, step


class CoreSteps:
    """Buffers and tables for some steps, which give the bits that calls to the model give."""

    @staticmethod
    def of(steps: Steps) -> "CoreSteps | None":
        decoder = decoder_of(steps.model)
        programs = None if decoder is None or is_observed() else programs_of(decoder)
        if programs is None or programs.whole is None or not has_fixed_frequencies(decoder):
            return None
        if not can_page(steps.cache, programs.windows):
            return None
        try:
            return CoreSteps(steps, programs)
        except (UnfusableError, Error):
            return None

    def __init__(self, steps: Steps, programs: Programs) -> None:
        self._programs, self._watch = programs, Watch()
        model, self._decoder = steps.model, decoder_of(steps.model)
        self._head, self._table = self._read_ends(model)
        config = self._decoder.config
        caps_logits = programs.family.caps_logits and model.base_model is self._decoder
        self._cap = model.config.final_logit_softcapping if caps_logits else None
        self._precision, self._threads = current_precision(), torch.get_num_threads()

        self.starts = range(steps.fed, steps.fed + _TOKENS_AHEAD - INDEPENDENT_ROWS)
        self._positions, self._length = steps.positions(_TOKENS_AHEAD), steps.length()
        self._batch, mask = len(self._positions), steps.mask(_TOKENS_AHEAD)
        self._mask = None if mask is None else mask.bool().numpy()
        rows = self._batch if self._batch > 1 else INDEPENDENT_ROWS
        self._x = torch.empty(rows, config.hidden_size, dtype=self._decoder.dtype)
        self._y, self.logits = torch.empty_like(self._x), self._x.new_empty(rows, self._head.rows)
        self._x_fields, self._y_fields = native_matrix(self._x), native_matrix(self._y)
        self.logit_fields = native_matrix(self.logits)

        assert programs.whole is not None
        self._whole, x = programs.whole, self._x[: self._batch, None]
        tables = programs.tables(self._whole, self._decoder, x, self._positions)
        # Rows are by token, then by sequence.
        self._tables = [it.transpose(0, 1).flatten(0, 1).chunk(2, -1)[0] for it in tables]
        self._table_fields = list(map(native_matrix, self._tables))
        self._pages = pages_of(steps.cache, self._whole.caches, x, self._precision)
        for layer in steps.cache.layers:
            self._watch.item(vars(layer), "pages")

    def _read_ends(self, model: Any) -> tuple[Weight, Weight | None]:
        """The head, and the embedding if looking up rows is all that it does."""
        path = [Reader(it, "", self._watch) for it in (model, *path_to_decoder(model))]
        outer, decoder = path[0], path[-1]
        around = [*path, *map(decoder.child, modules_of(self._decoder))]
        if any(it.is_intercepted() or it.has_hooks() for it in around):
            raise UnfusableError
        if not all(is_unchanged(self._watch.attribute(type(it.module), "forward")) for it in path):
            raise UnfusableError
        # A draft may repeat an image's token, which only the model's own code can then embed.
        if len(path) > 2 and model.config.image_token_id >= self._decoder.config.vocab_size:
            raise UnfusableError
        build = Builder()
        head = build.enter(outer.child("lm_head"), "Linear")
        if self._watch.item(parameters_of(head.module), "bias") is not None:
            raise UnfusableError
        table = Reader(self._decoder.get_input_embeddings(), "", self._watch)
        is_plain = type(table.module) is nn.Embedding and table.setting("max_norm") is None
        is_plain &= isinstance(table.module.weight, PackedTensor)
        return build.matrix(head), build.matrix(table) if is_plain else None

    def is_current(self) -> bool:
        return (
            self._watch.holds()
            and self._programs.are_current(self._decoder)
            and current_precision() is self._precision
            and not is_observed()
        )

    def run(self, tokens: list[int], count: int, fed: int) -> None:
        rows, done, family = len(tokens), fed - self.starts.start, self._programs.family
        x, y = _rows(self._x_fields, 0, rows), _rows(self._y_fields, 0, rows)
        if self._table is not None:
            self._table.dequantize_rows(np.array(tokens), x, 1)
        else:
            self._x[:rows] = self._decoder.get_input_embeddings()(torch.tensor(tokens))
        if not self._tables:
            positions = self._positions[:, done : done + count].flatten()
            self._x[:rows] = family.with_positions(self._decoder, self._x[:rows], positions)
        inputs = [x, *(_rows(it, done * self._batch, rows) for it in self._table_fields)]
        mask = None if self._mask is None else self._mask[:, : self._length + done + count]
        batch = self._batch, count, count, self._pages, mask
        self._whole.program.run(inputs, [(*batch, None)], y, self._precision, self._threads)
        self._head.linear(
            y, None, _rows(self.logit_fields, 0, rows), self._precision, self._threads
        )
        if self._cap is not None:
            self.logits[:rows].div_(self._cap).tanh_().mul_(self._cap)
