"""Calibration for `convert`: runs the input on a text, and settles how each tensor is written."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from torch import Tensor

from packmul import Error
from packmul._base.progress import progress_bar
from packmul.calibration.batches import checked_batches
from packmul.calibration.budget import Budget, checked_bits, has_candidates
from packmul.calibration.imatrix import save_importance
from packmul.calibration.methods import Method
from packmul.calibration.model import choose_formats, unreached_notes
from packmul.calibration.passes import Survey
from packmul.calibration.rounding import calibrated
from packmul.calibration.scales import choose_scale
from packmul.calibration.statistics import Statistics
from packmul.checkpoints import Checkpoint
from packmul.converter.fine_tunes import keeping_fine_tunes
from packmul.converter.float_model import check_runnable, load_float_model, weights_by_tensor
from packmul.converter.folding import Fold, find_folds, with_outputs_divided
from packmul.converter.plan import Decision
from packmul.converter.source import Source, SourceTensor, dense
from packmul.converter.text import read_text, text_batches
from packmul.models import load_tokenizer
from packmul.models.plan import is_table
from packmul.models.slots import Slot

NO_PLACE = "no scale, since no layer before it could take one"
NOT_A_PRODUCT = "not a weight of the running model as stored, so rounded without statistics"


class TextCalibration:
    """What the caller asked for, checked before any download."""

    def __init__(
        self, path: Path, tokens: int, method: str | None, bits: float | None, save_to: Path | None
    ) -> None:
        if not isinstance(tokens, int) or tokens < 1:
            raise Error(f"the number of calibration tokens must be positive, not {tokens!r}")
        self.method = Method.named(method)
        self.bits = None if bits is None else checked_bits(bits)
        self._text, self._tokens = read_text(path, tokens), tokens
        self._dataset = path.name.encode(errors="replace").decode()
        self._save_to = save_to

    def apply(
        self,
        path: Path,
        checkpoint: Checkpoint | None,
        source: Source,
        planned: list[Decision],
        *,
        progress: bool,
    ) -> list[Decision]:
        check_runnable(path, source)
        tokenizer, model = load_tokenizer(path), load_float_model(path, source)
        decisions = {decision.tensor.name: decision for decision in planned}
        weights = weights_by_tensor(model, source, checkpoint)
        budget = None if self.bits is None else self._budget(self.bits, decisions, weights)
        batches = checked_batches(text_batches(self._text, self._tokens, model, tokenizer))
        matrices = {slots[0].name: slots[0].matrix for slots in weights.values()}
        survey = Survey(model, matrices, batches, progress=progress)
        if budget is not None and budget.names:
            open_weights = {name: weights[name] for name in budget.names}
            formats = choose_formats(budget, model, open_weights, survey, progress=progress)
            for name, format in formats.items():
                decisions[name] = replace(decisions[name], format=format, requested=format)
        if budget is not None:
            settled = keeping_fine_tunes(list(decisions.values()), source, may_grow=False)
            decisions = {decision.tensor.name: decision for decision in settled}

        importance = _settle_importance(decisions, weights, survey)
        if self._save_to is not None:
            size = batches[0].kwargs["input_ids"].numel()
            save_importance(
                importance,
                self._save_to,
                chunks=len(batches),
                chunk_size=size,
                dataset=self._dataset,
            )
        if self.method.scaling or self.method.feeds_back:
            architecture = source.architecture if source.is_for_llama_cpp else None
            _Packer(decisions, weights, self.method, architecture).run(survey, progress=progress)
        return list(decisions.values())

    def _budget(
        self, bits: float, decisions: dict[str, Decision], weights: dict[str, list[Slot]]
    ) -> Budget:
        shapes = {
            name: d.shape
            for name, d in decisions.items()
            if name in weights and d.requested and not d.is_named and has_candidates(d.shape[-1])
        }
        others = [decision for name, decision in decisions.items() if name not in shapes]
        values, size = sum(prod(d.shape) for d in others), sum(d.nbytes for d in others)
        return Budget(bits, self.method, shapes, values, size, for_gguf=True)


def _settle_importance(
    decisions: dict[str, Decision], weights: dict[str, list[Slot]], survey: Survey
) -> dict[str, Tensor]:
    """Gives the decisions their importance and notes, and returns the importance matrix."""
    statistics, importance = survey.channel_statistics(), {}
    for name, decision in decisions.items():
        notes: tuple[str, ...] = (NOT_A_PRODUCT,)
        if slots := weights.get(name):
            notes = unreached_notes(slots)
            if found := statistics.get(slots[0].name):
                importance[name] = (found.with_lookups() if is_table(slots) else found).importance
                notes = found.notes
        if decision.is_rounded and not decision.is_stochastic:
            decisions[name] = replace(decision, importance=importance.get(name), notes=notes)
    return importance


@dataclass(frozen=True)
class _Job:
    statistics: Statistics
    scale: Tensor | None


class _Packer:
    """Packs tensors in the model's order, and puts them into the decisions ready to be written."""

    def __init__(
        self,
        decisions: dict[str, Decision],
        weights: dict[str, list[Slot]],
        method: Method,
        architecture: str | None,
    ) -> None:
        self._decisions = decisions
        self._weights = {n: weights[n] for n, d in decisions.items() if d.importance is not None}
        self._method = method
        tensors = {name: decision.tensor for name, decision in decisions.items()}
        folds = find_folds(architecture, tensors) if method.scaling else []
        self._folds = [fold for fold in folds if self._weights.keys() >= fold.readers]
        #: A matrix waits here while the scale of the layer after it may yet be folded into it.
        self._waiting: dict[str, _Job] = {}

    def run(self, survey: Survey, *, progress: bool) -> None:
        names_of, with_hessian = defaultdict(list), set()
        for name, (first, *_) in self._weights.items():
            names_of[first.name].append(name)
            if self._method.needs_hessian(self._decisions[name].format):
                with_hessian.add(first.name)
        total = sum(self._decisions[name].tensor.size for name in self._weights)
        with progress_bar("Rounding", total, progress) as bar:
            for group, statistics in survey.groups(with_hessian):
                names = [name for weight in group for name in names_of[weight]]
                self._admit(names, statistics)
                for name in sorted(self._waiting.keys() - {fold.weight for fold in self._folds}):
                    bar.update(self._pack(name))
            for name in list(self._waiting):
                bar.update(self._pack(name))

    def _admit(self, names: list[str], statistics: Statistics) -> None:
        fold = next((fold for fold in self._folds if fold.readers == set(names)), None)
        self._folds = [other for other in self._folds if other.readers.isdisjoint(names)]
        scale, notes = None, statistics.notes
        if fold is not None and self._can_take(fold):
            members = [self._decisions[name] for name in names]
            readers = [(_whole(decision.tensor), decision.format) for decision in members]
            if (scale := choose_scale(readers, statistics, self._method)) is not None:
                for name in filter(None, (fold.weight, fold.bias)):
                    maker = self._decisions[name]
                    divided = with_outputs_divided(maker.tensor, scale)
                    self._decisions[name] = replace(maker, tensor=divided)
        elif self._method.scaling:
            notes = (*notes, NO_PLACE)
        for name in names:
            self._decisions[name] = replace(self._decisions[name], notes=notes)
            self._waiting[name] = _Job(statistics, scale)

    def _can_take(self, fold: Fold) -> bool:
        """Whether what makes the inputs is still to be rounded, or is written in float32."""
        return all(
            name in self._waiting or self._decisions[name].format == "f32"
            for name in filter(None, (fold.weight, fold.bias))
        )

    def _pack(self, name: str) -> int:
        job, decision = self._waiting.pop(name), self._decisions[name]
        tensor, looked_up = decision.tensor, is_table(self._weights[name])
        matrix, statistics = _whole(tensor), job.statistics
        if job.scale is not None:
            matrix, statistics = matrix * job.scale, statistics.divided(job.scale)
        try:
            packed = calibrated(
                matrix, decision.format, statistics, self._method, is_table=looked_up
            )
        except Error as error:
            raise Error(f"tensor {name!r}: {error}") from None
        rows = packed.flatten(0, -2)
        ready = replace(
            tensor,
            format=decision.format,
            read=lambda start, stop: rows[start:stop],
            decoded_from=tensor.stored_format,
        )
        self._decisions[name] = replace(decision, tensor=ready)
        return tensor.size


def _whole(tensor: SourceTensor) -> Tensor:
    return dense(tensor.read(0, prod(tensor.shape[:-1]))).reshape(tensor.shape)
