"""What `convert` calibrates by: a text that the model runs on, or an importance matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packmul import Error
from packmul.calibration.batches import checked_batches
from packmul.calibration.budget import checked_bits
from packmul.calibration.driver import float_weights
from packmul.calibration.imatrix import save_importance
from packmul.calibration.methods import Method
from packmul.calibration.statistics import DEAD_CHANNELS
from packmul.checkpoints import Checkpoint
from packmul.converter.folding import FoldingCalibration
from packmul.converter.llama_layout import current_name
from packmul.converter.source import Source
from packmul.converter.writing import FileDecision
from packmul.models import hub, load_tokenizer
from packmul.models.language.names import name_table
from packmul.models.slots import Slot, unpack_weights
from packmul.pretrained import from_pretrained

NOT_IN_MATRIX = "not in the importance matrix, so rounded without statistics"

_WINDOW = 512
# More than any tokenizer averages, so that a large corpus need not be read whole.
_CHARACTERS_PER_TOKEN = 32
# Most processors are much faster in float32, but a larger model keeps its stored type to fit.
_MOST_VALUES_IN_FLOAT32 = 2 * 10**9
# transformers splits or joins some of a GGUF's matrices; the parts have the same inputs.
_STORED_PARTS = {
    ".attn_q.": (".attn_qkv.",),
    ".ffn_gate_up_exps.": (".ffn_gate_exps.", ".ffn_up_exps."),
}
_TABLE = re.compile(r"(^|\.)(token_embd|embed_tokens|wte|shared)\.weight$")


class CalibrationText:
    """What the caller asked for, checked before any download."""

    def __init__(
        self, path: Path, tokens: int, method: str | None, bits: float | None, save_to: Path | None
    ) -> None:
        if not isinstance(tokens, int) or tokens < 1:
            raise Error(f"the number of calibration tokens must be positive, not {tokens!r}")
        self.method = Method.named(method)
        self._bits = None if bits is None else checked_bits(bits)
        self._text, self._tokens = _read_text(path, tokens), tokens
        self._dataset = path.name.encode(errors="replace").decode()
        self._save_to = save_to

    def apply(
        self,
        path: Path,
        checkpoint: Checkpoint | None,
        source: Source,
        plan: list[FileDecision],
        *,
        progress: bool,
    ) -> list[FileDecision]:
        if not (source.is_for_llama_cpp or (path / "config.json").is_file()):
            raise Error(
                f"{path}: calibration text needs a language model, as a GGUF or a folder with a "
                "config.json; for other models, use quantize_model or an importance matrix"
            )
        tokenizer, model = load_tokenizer(path), _float_model(path, source)
        slots = _slots_by_tensor(model, source, checkpoint)
        plan = [
            replace(it, tensor=replace(it.tensor, slots=slots.get(it.tensor.name, ())))
            for it in plan
        ]
        batches = checked_batches(self._windows(model, tokenizer))
        calibration = FoldingCalibration(model, batches, self.method, progress=progress)
        calibration.find_folds(source)
        plan = calibration.run(plan, self._bits)
        if self._save_to is not None:
            save_importance(
                calibration.importance,
                self._save_to,
                chunks=len(batches),
                chunk_size=batches[0].kwargs["input_ids"].numel(),
                dataset=self._dataset,
            )
        # Without the slots, the float model can go.
        return [replace(it, tensor=replace(it.tensor, slots=())) for it in plan]

    def _windows(self, model: Any, tokenizer: Any) -> list[dict[str, Any]]:
        """The text's first tokens, in windows that each start as a prompt would."""
        ids = tokenizer(self._text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = ids[: self._tokens]
        starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        start = [tokenizer.bos_token_id] if starts_with_bos else []
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        step = min(_WINDOW, context or _WINDOW) - len(start)
        batches = []
        for first in range(0, len(ids), step):
            window = torch.tensor([start + ids[first : first + step]])
            batch: dict[str, Any] = {"input_ids": window}
            if model.can_generate():
                batch["use_cache"] = False
                if model.config.is_encoder_decoder:
                    batch["decoder_input_ids"] = window
            batches.append(batch)
        return batches


def _read_text(path: Path, tokens: int) -> str:
    if not path.is_file():
        raise Error(f"{path}: there is no such calibration text file")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(tokens * _CHARACTERS_PER_TOKEN).strip()
    except UnicodeError as error:
        raise Error(f"{path}: calibration text must be UTF-8: {error}") from None
    if "\0" in text:  # English in UTF-16 is valid UTF-8 too
        raise Error(f"{path}: calibration text must be UTF-8, and this has zero bytes")
    if not text:
        raise Error(f"{path}: the calibration text is empty")
    return text


def _float_model(path: Path, source: Source) -> Any:
    is_small = sum(tensor.size for tensor in source.tensors) <= _MOST_VALUES_IN_FLOAT32
    dtype = torch.float32 if is_small else "auto" if path.is_dir() else torch.bfloat16
    with hub.without_loading_bar(when=True):
        model = from_pretrained(path, dtype=dtype, progress=False)
    unpack_weights(model)
    return model


def _slots_by_tensor(
    model: Any, source: Source, checkpoint: Checkpoint | None
) -> dict[str, list[Slot]]:
    """By the tensors' names in the output, for those whose rows run along the layer's inputs."""
    rename = current_name if checkpoint is None else name_table(model, checkpoint)
    tensors = {tensor.origin or tensor.name: tensor for tensor in source.tensors}
    found = {}
    for slots in float_weights(model).values():
        names = {rename(slot.name) for slot in slots}
        names |= {slot.name.removeprefix(f"{model.base_model_prefix}.") for slot in slots}
        names |= {slot.name for slot in slots}
        for old, parts in _STORED_PARTS.items():
            names |= {name.replace(old, part) for name in names for part in parts}
        for tensor in (tensors[name] for name in sorted(names) if name in tensors):
            is_upright = source.is_for_llama_cpp or tensor.is_transposed or not slots[0].transposed
            if is_upright and tensor.shape[-1] == slots[0].rows.shape[-1]:
                found[tensor.name] = slots
    return found


def with_imatrix(
    plan: list[FileDecision], importance: Mapping[str, Tensor], path: Path
) -> list[FileDecision]:
    if importance.keys().isdisjoint(decision.tensor.name for decision in plan):
        raise Error(
            f"{path} is for another model: the output has none of its tensors, such as "
            f"{next(iter(importance))!r}"
        )
    return [_with_its_part(it, importance, path) if it.is_rounded else it for it in plan]


def _with_its_part(
    decision: FileDecision, importance: Mapping[str, Tensor], path: Path
) -> FileDecision:
    name, (*experts, _, length) = decision.tensor.name, decision.tensor.shape
    if name not in importance or decision.row_length != length:
        return decision if _TABLE.search(name) else replace(decision, notes=(NOT_IN_MATRIX,))
    values = importance[name]
    if values.numel() not in (length, prod(experts) * length):
        raise Error(
            f"{path} is for another model: it has {values.numel()} values for {name!r}, whose "
            f"shape is {list(decision.tensor.shape)}"
        )
    notes = () if values.reshape(-1, length).any(0).all() else (DEAD_CHANNELS,)
    return replace(decision, importance=values, notes=notes)
