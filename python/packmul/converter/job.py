"""`convert`: plans every tensor, then streams them from the input to the output."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import lcm
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from packmul import Error, PackedTensor, quantize
from packmul._base.errors import printable_errors
from packmul._base.heap import HeapTrimmer
from packmul._base.progress import progress_bar
from packmul._base.text import printable_name
from packmul.calibration.imatrix import checked_imatrix_output, load_importance
from packmul.checkpoints import Checkpoint, GGUFWriter
from packmul.checkpoints.reading import PLAIN_DTYPES
from packmul.checkpoints.source import PathLike, checked_path
from packmul.converter import in_memory
from packmul.converter.adapters import adapter_format
from packmul.converter.calibrating import TextCalibration
from packmul.converter.fine_tunes import keeping_fine_tunes
from packmul.converter.gguf_source import fold_scales, gguf_source, requantization_note
from packmul.converter.importance import codebook_note, quantized_rows, with_importance
from packmul.converter.inputs import is_gguf, safetensors_source
from packmul.converter.locate import find_input
from packmul.converter.mixtures import file_type, writable_format, writable_mixture
from packmul.converter.overwriting import check_distinct, check_spared
from packmul.converter.plan import Decision, Planner, upright_unless_packed, with_joined_parts_alike
from packmul.converter.report import ConversionReport, TensorReport
from packmul.converter.small_weights import holding_small_weights
from packmul.converter.source import Source, dense
from packmul.converter.tensor_scales import with_tensor_scales, without_own_scale
from packmul.quantizers import stochastic
from packmul.recipe.mixtures import Mixture

_QUANTIZATION_VERSION = 2
_DEFAULT_FORMAT = "q4_k"
_DEFAULT_TOKENS = 65536
# Under a size budget, the plan starts from this: it fits every row that a smaller format does.
_BEFORE_BUDGET = "q8_0"


def convert(
    source: PathLike | nn.Module,
    output: PathLike,
    format: str | None = None,
    *,
    layer_formats: Mapping[str, str] | None = None,
    pure: bool = False,
    keep_names: bool = False,
    filename: str | None = None,
    revision: str | None = None,
    architecture: str | None = None,
    pre_tokenizer: str | None = None,
    base: PathLike | None = None,
    tokenizer: Any = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    method: str | None = None,
    bits: float | None = None,
    imatrix: PathLike | None = None,
    save_imatrix: PathLike | None = None,
    progress: bool = True,
) -> ConversionReport:
    """Quantizes a model into a GGUF file, a few rows at a time.

    Args:
        source: a Hub name, a model's folder, a safetensors file, a GGUF or a model in memory. A
            PEFT adapter becomes a LoRA GGUF, by default in f32.
        output: the file to write. It may be `source` if that is one file, and stays whole if the
            conversion fails.
        format: a format, or one of llama.cpp's mixtures such as "q4_k_m". The default is q4_k.
        layer_formats: maps glob patterns to formats. A pattern matches the whole or the end of a
            tensor's name in the output, and the first match counts.
        pure: gives every matrix the named format, even one that would destroy the model.
        keep_names: keeps the checkpoint's tensor names even if llama.cpp could run the model.
        filename: a file or subfolder of `source`.
        revision: of a Hub repository.
        architecture: `general.architecture` for a checkpoint whose names are kept.
        pre_tokenizer: `tokenizer.ggml.pre` for a byte-level tokenizer.
        base: an adapter's model, in place of the one that it names. Its weights are not read.
        tokenizer: of a model in memory, or False for none. The default is the one that lies where
            the model was loaded from.
        calibration: a text file to run the model on. The float model is then loaded whole.
        calibration_tokens: how much of the text to use; 65,536 by default.
        method: as in `quantize_model`. Scales are folded into the layers before.
        bits: in place of `format`, the most bits a weight may take on average in the file.
        imatrix: an importance matrix to round by, in place of `calibration`.
        save_imatrix: where to write the importance matrix that `calibration` gives.
        progress: whether to show progress on stderr. Notes appear there regardless.

    Returns:
        What became of each tensor. Print it for a summary.
    """
    if format is not None and bits is not None:
        raise Error("give either a format or bits")
    has_format = format is not None
    if format is None:
        format = _DEFAULT_FORMAT if bits is None else _BEFORE_BUDGET
    mixture = writable_mixture(format, pure=pure)
    overrides = _checked_overrides(layer_formats or {})
    target = _checked_output(output)
    with printable_errors(), ExitStack() as files:
        if calibration is not None and imatrix is not None:
            raise Error("give either an importance matrix or calibration text, which measures one")
        if imatrix is not None and method == "importance":
            method = None
        text = _checked_calibration(calibration, calibration_tokens, method, bits, save_imatrix)
        importance = None if imatrix is None else load_importance(imatrix)
        check_distinct(target, calibration, imatrix, save_imatrix)
        if isinstance(source, nn.Module):
            source = files.enter_context(in_memory.saved(source, tokenizer, target))
        elif tokenizer is not None:
            raise Error("tokenizer= is for a model in memory; a folder or a file has its own")
        path = find_input(source, filename, revision)
        check_distinct(path, save_imatrix)
        checkpoint = files.enter_context(Checkpoint(path)) if is_gguf(path) else None
        check_spared(path, checkpoint, target, save_imatrix)
        if checkpoint is None:
            model = safetensors_source(
                path,
                keep_names=keep_names,
                architecture=architecture,
                pre_tokenizer=pre_tokenizer,
                base=base,
            )
            model.metadata["general.name"] = _model_name(source)
        else:
            model = gguf_source(checkpoint)
            given = {"general.architecture": architecture, "tokenizer.ggml.pre": pre_tokenizer}
            model.metadata.update({key: value for key, value in given.items() if value})
        if model.base is not None and os.path.exists(model.base):
            check_distinct(target, model.base)
            check_spared(Path(model.base), None, target)
        if not model.tensors:
            raise Error(f"{path}: there are no tensors to convert")
        if pre_tokenizer and model.metadata.get("tokenizer.ggml.pre") != pre_tokenizer:
            raise Error(f"{path}: the output has no byte-level tokenizer, so no pre-tokenizer")
        if model.is_adapter:
            asked = mixture.format if has_format else None
            mixture = Mixture.named(adapter_format(model, asked), pure=True)
        elif base is not None:
            raise Error(f"{path} is no adapter, so it has no base")

        mixture = replace(mixture, has_statistics=bool(text or importance))
        decisions = Planner(model, mixture, overrides).plan()
        if checkpoint is not None:
            decisions = fold_scales(decisions, checkpoint)
        if bits is None:
            decisions = keeping_fine_tunes(decisions, model, may_grow=not pure)
        decisions = list(with_tensor_scales(with_joined_parts_alike(decisions), model))
        if bits is None and not pure:
            decisions = with_joined_parts_alike(list(map(holding_small_weights, decisions)))
        if mixture.has_statistics and not (save_imatrix or any(d.is_rounded for d in decisions)):
            model.notes.append("No tensor is rounded, so the calibration has no effect.")
        if importance is not None:
            decisions = with_importance(decisions, importance, checked_path("convert", imatrix))
        model.notes += requantization_note(decisions)
        model.notes += [] if mixture.has_statistics else codebook_note(decisions)
        for note in model.notes:
            print(f"Note: {printable_name(note)}", file=sys.stderr)
        if text is not None:
            decisions = text.apply(path, checkpoint, model, decisions, progress=progress)
        if bits is not None:
            mixture = _budgeted_mixture(bits, decisions)
        decisions = list(map(upright_unless_packed, decisions))
        plan = {d.stored_name: (d.shape, d.format, d.stored_shape) for d in decisions}
        with GGUFWriter(target, plan, _metadata(model, mixture)) as writer:
            weights = sum(decision.tensor.size for decision in decisions)
            with progress_bar("Converting", weights, progress) as bar:
                for decision in decisions:
                    for rows in _converted_slabs(decision, path):
                        writer.write(decision.stored_name, without_own_scale(rows))
                        bar.update(rows.numel())
            # Windows does not replace a file that is open.
            files.close()
    used = text.method.name if text else "importance" if importance else None
    return _report(target, model, mixture, decisions, used)


def _checked_overrides(layer_formats: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(layer_formats, Mapping) or not all(type(p) is str for p in layer_formats):
        raise Error(f"layer_formats must map patterns to formats, not be {layer_formats!r}")
    return {pattern: writable_format(format) for pattern, format in layer_formats.items()}


def _checked_output(output: PathLike) -> Path:
    """The writer would say as much, but only after a download."""
    path = checked_path("convert", output)
    if path.is_dir():
        raise Error(f"{path} is a folder; name the file to write")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: the folder {path.parent} does not exist")
    return path


def _checked_calibration(
    text: PathLike | None,
    tokens: int | None,
    method: str | None,
    bits: float | None,
    to: PathLike | None,
) -> TextCalibration | None:
    if text is not None:
        save_to = None if to is None else checked_imatrix_output(_checked_output(to))
        count = _DEFAULT_TOKENS if tokens is None else tokens
        return TextCalibration(checked_path("convert", text), count, method, bits, save_to)
    given = {"a method": method, "bits": bits, "saving an imatrix": to, "a token count": tokens}
    for option, value in given.items():
        if value is not None:
            raise Error(f"{option} needs calibration text")
    return None


def _budgeted_mixture(bits: float, decisions: list[Decision]) -> Mixture:
    """The file's type is that of most of its weights."""
    weights = Counter[str]()
    for decision in decisions:
        weights[decision.format] += decision.tensor.size
    return Mixture(f"{float(bits):g} bits", weights.most_common(1)[0][0])


def _model_name(source: PathLike) -> str:
    name = os.path.basename(os.path.abspath(source)).removesuffix(".safetensors")
    return name.encode(errors="replace").decode()


def _metadata(model: Source, mixture: Mixture) -> dict[str, Any]:
    metadata = {**model.metadata, "general.quantization_version": _QUANTIZATION_VERSION}
    metadata["general.file_type"] = file_type(mixture)
    return {key: value for key, value in metadata.items() if value is not None}


def _converted_slabs(decision: Decision, path: Path) -> Iterator[Tensor]:
    tensor, row_length = decision.tensor, decision.stored_shape[-1]
    if row_length != tensor.shape[-1]:
        tensor = replace(tensor, row_group=lcm(row_length, tensor.shape[-1]) // tensor.shape[-1])
    first_row, heap = 0, HeapTrimmer(8 << 20)
    for slab in tensor.slabs():
        heap.count(4 * slab.numel())  # its values in float32
        rows = slab if row_length == tensor.shape[-1] else dense(slab).reshape(-1, row_length)
        try:
            if decision.is_stochastic and decision.is_changed:
                values = dense(rows)
                nearest = without_own_scale(
                    quantize(values, decision.format, importance=decision.search)
                )
                yield stochastic.redrawn(cast(PackedTensor, nearest), values)
            elif decision.is_rounded:
                yield from quantized_rows(decision, dense(rows), first_row)
            else:
                yield _narrowed(dense(rows), decision.format) if decision.is_changed else rows
        except Error as error:
            start = f" (rows count from {first_row})" if first_row else ""
            raise Error(f"{path}: tensor {tensor.name!r}{start}: {error}") from None
        first_row += len(rows)


def _narrowed(values: Tensor, format: str) -> Tensor:
    narrowed = values.to(PLAIN_DTYPES[format])
    if (overflows := narrowed.isinf() & values.isfinite()).any():
        first = float(values[overflows][0])
        raise Error(f"the value {first:g} is too large for {format}; bf16 or f32 would hold it")
    return narrowed


def _report(
    output: Path, model: Source, mixture: Mixture, decisions: list[Decision], method: str | None
) -> ConversionReport:
    tensors = [
        TensorReport(
            *(d.stored_name, d.shape, d.tensor.stored_format, d.format, d.requested, d.reason),
            *(d.nbytes, d.notes, d.more_bits),
        )
        for d in decisions
    ]
    return ConversionReport(
        str(output),
        mixture.name,
        model.architecture,
        "llama.cpp" if model.is_for_llama_cpp or model.is_adapter else "state_dict",
        tuple(tensors),
        tuple(model.notes),
        sum(tensor.nbytes for tensor in model.tensors),
        method,
    )
