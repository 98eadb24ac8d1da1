"""The steps of a generation, with no operator of PyTorch in the usual case.

Each step streams the weights through the cache, so all other code and data come from memory. A
call that takes a microsecond in a loop then takes thirty.
"""

from collections.abc import Sequence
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
from packmul.fusion.calls import is_observed, is_unchanged
from packmul.fusion.families import decoder_of, has_fixed_frequencies, path_to_decoder
from packmul.fusion.forward import cache_name
from packmul.fusion.programs import Programs, family_of, programs_of
from packmul.fusion.source import Source
from packmul.fusion.watch import Watch
from packmul.tensor import PackedTensor

#: The most rows whose bits do not depend on each other.
INDEPENDENT_ROWS = 16
_TOKENS_AHEAD = 256


class Steps:
    """Continues sequences whose tokens so far are in caches: in the core if it can, and else by
    calls to the model. Either one cache has them all, or each has its own, of any length."""

    def __init__(
        self,
        model: Any,
        caches: Sequence[Any],
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        encoded: dict[str, Any] | None = None,
    ) -> None:
        """A cache of several needs `positions`, a row with that of each sequence's next token. An
        encoder-decoder needs its `encoder_outputs` and their `attention_mask` in `encoded`."""
        self.encoded = encoded
        self.model, self.caches, self._positions, self._mask = model, caches, positions, mask
        self.batch = len(caches if positions is None else positions)
        self.fed, self.vocabulary = 0, range(model.config.get_text_config().vocab_size)
        self._core: CoreSteps | None = None
        self._logits = torch.empty(0)

    def prepare(self, *, may_have_changed: bool) -> bool:
        """Returns whether the next step gives each of several tokens its bits of a lone step."""
        is_ready = self._core is not None and self.fed in self._core.starts
        if not is_ready or (may_have_changed and not self.is_current()):
            self._core = CoreSteps.of(self)
        return self._core is not None and self._core.head is not None

    def is_current(self) -> bool:
        return self._core is not None and self._core.is_current()

    def run(self, tokens: list[int]) -> None:
        """One token for each sequence, or several for the only one."""
        count = len(tokens) // self.batch
        if self._core is not None:
            self._core.run(tokens, count, self.fed)
        else:
            self._logits = self._call(tokens, count, kept=count)
        self.fed += count

    def read(self, tokens: list[int]) -> None:
        """Any number for the only sequence, of which only the last gets logits."""
        self._core, self._logits = None, self._call(tokens, len(tokens), kept=1)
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
            self.caches[0].crop(-count)
            self.fed -= count

    def positions(self, count: int) -> Tensor:
        if self._positions is None:
            return torch.tensor([[it.get_seq_length()] for it in self.caches]) + torch.arange(count)
        return self._positions + torch.arange(self.fed, self.fed + count)

    def mask(self, count: int) -> Tensor | None:
        """Up to so many more tokens."""
        if self._mask is None:
            return None
        return nn.functional.pad(self._mask, (0, self.fed + count), value=1)

    def _call(self, tokens: list[int], count: int, kept: int) -> Tensor:
        model, name = self.model, cache_name(type(self.model).forward)
        options = {"use_cache": True, "return_dict": True} | (
            self.encoded or {"logits_to_keep": kept}
        )
        side = "decoder_" if self.encoded else ""
        options[f"{side}attention_mask"] = self.mask(count)
        if self._positions is not None and (
            not side or family_of(decoder_of(model)).takes_positions
        ):
            options[f"{side}position_ids"] = self.positions(count).to(model.device)
        ids = torch.tensor(tokens, device=model.device).view(len(self.caches), -1, count)
        outputs = (
            model(**{f"{side}input_ids": own, name: cache}, **options)
            for own, cache in zip(ids, self.caches, strict=True)
        )
        return torch.cat([it.logits[:, -kept:].flatten(0, 1).cpu() for it in outputs])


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
        source = None
        if steps.encoded:
            mask = steps.encoded["attention_mask"] if programs.family.masks_source else None
            source = Source.of(steps.encoded["encoder_outputs"][0], mask, steps.batch)
        if programs.family.crosses and source is None:
            return None
        if not all(programs.can_page(it, source) for it in steps.caches):
            return None
        try:
            return CoreSteps(steps, programs, source)
        except (UnfusableError, Error):
            return None

    def __init__(self, steps: Steps, programs: Programs, source: Source | None) -> None:
        self._programs, self._watch, family = programs, Watch(), programs.family
        self._model, self._decoder = steps.model, decoder_of(steps.model)
        self.head, self._table = self._read_ends(steps.model)
        self._head_module, config = getattr(steps.model, family.head), self._decoder.config
        self._precision, self._threads = current_precision(), torch.get_num_threads()

        positions, count = steps.positions(_TOKENS_AHEAD), _TOKENS_AHEAD - INDEPENDENT_ROWS
        if family.position_table:
            most = family.most_positions(config)
            count = min(count, most - int(positions[:, 0].max()))
            positions = positions.clamp(max=most - 1)
        if count < 1:  # the model's own code then says what is wrong
            raise UnfusableError
        self.starts = range(steps.fed, steps.fed + count)
        self._length = steps.caches[0].get_seq_length()
        self._batch, mask = steps.batch, steps.mask(_TOKENS_AHEAD)
        self._mask = None if mask is None else mask.bool().numpy()
        self._source_mask = None if source is None else source.mask
        rows = self._batch if self._batch > 1 else INDEPENDENT_ROWS
        self._x = torch.empty(rows, config.hidden_size, dtype=self._decoder.dtype)
        self._y = torch.empty_like(self._x)
        self.logits = self._x.new_empty(rows, len(self._head_module.weight))
        self._x_fields, self._y_fields = native_matrix(self._x), native_matrix(self._y)
        self.logit_fields = native_matrix(self.logits)

        assert programs.whole is not None
        self._whole, x = programs.whole, self._x[: self._batch, None]
        tables = programs.tables(self._whole, self._decoder, x, positions)
        # Rows are by token, then by sequence.
        self._tables = [it.transpose(0, 1).flatten(0, 1) for it in tables]
        self._table_fields = list(map(native_matrix, self._tables))
        self._size = self._batch // len(steps.caches)
        self._pages = [
            self._whole.pages(it, source, x[: self._size], self._precision) for it in steps.caches
        ]
        first = steps.caches[0]
        for cache in (
            (first.self_attention_cache, first.cross_attention_cache) if source else [first]
        ):
            for layer in cache.layers:
                self._watch.item(vars(layer), "pages")

    def _read_ends(self, model: Any) -> tuple[Weight | None, Weight | None]:
        """The head if it is only a packed product, and the embedding if it only looks up rows."""
        path = [Reader(it, "", self._watch) for it in (model, *path_to_decoder(model))]
        outer, decoder = path[0], path[-1]
        around = [*path, *map(decoder.child, modules_of(self._decoder))]
        if any(it.is_intercepted() or it.has_hooks() for it in around):
            raise UnfusableError
        if not all(is_unchanged(self._watch.attribute(type(it.module), "forward")) for it in path):
            raise UnfusableError
        # A draft may repeat an image's token, which only the model's own code can then embed.
        is_multimodal = len(path) > 2 and not self._programs.family.crosses
        if is_multimodal and model.config.image_token_id >= self._decoder.config.vocab_size:
            raise UnfusableError
        build = Builder()
        head = build.enter(outer.child(self._programs.family.head), "Linear")
        has_bias = self._watch.item(parameters_of(head.module), "bias") is not None
        is_packed = isinstance(head.module.weight, PackedTensor) and not has_bias
        table = Reader(self._decoder.get_input_embeddings(), "", self._watch)
        is_plain = type(table.module) is nn.Embedding and table.setting("max_norm") is None
        is_plain &= isinstance(table.module.weight, PackedTensor)
        return build.matrix(head) if is_packed else None, build.matrix(table) if is_plain else None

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
        inputs = [x, *(_rows(it, done * self._batch, rows) for it in self._table_fields)]
        mask = None if self._mask is None else self._mask[:, : self._length + done + count]
        batches = [(self._size, count, count, it, mask, self._source_mask) for it in self._pages]
        self._whole.program.run(inputs, batches, y, self._precision, self._threads)
        family.before_head(self._model, self._y)
        if self.head is None:
            self.logits[:rows] = self._head_module(self._y[:rows])
        else:
            logits = _rows(self.logit_fields, 0, rows)
            self.head.linear(y, None, logits, self._precision, self._threads)
        family.after_head(self._model, self.logits, rows)
