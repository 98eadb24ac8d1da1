"""`convert`: plans every tensor, then streams them from the input to the output."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from packmul import Error
from packmul._base.errors import printable_errors
from packmul._base.formats import is_codebook
from packmul._base.text import printable_name
from packmul._native import Format
from packmul.calibration.imatrix import checked_imatrix_output, load_importance
from packmul.checkpoints import Checkpoint
from packmul.checkpoints.source import PathLike, checked_path
from packmul.converter import in_memory
from packmul.converter.adapters import adapter_format
from packmul.converter.calibrating import CalibrationText, with_imatrix
from packmul.converter.constraints import constrained
from packmul.converter.gguf_source import fold_scales, gguf_source
from packmul.converter.inputs import is_gguf, safetensors_source
from packmul.converter.locate import find_input
from packmul.converter.overwriting import check_distinct, check_spared
from packmul.converter.source import Source, TensorError
from packmul.converter.writing import (
    FileDecision,
    with_joined_parts_alike,
    with_tensor_scales,
    writing,
    written_format,
)
from packmul.models.plan import BEFORE_BUDGET, LayerFormats, ModelRecipe, is_quantized
from packmul.models.report import ConversionReport
from packmul.quantizers.fine_tunes import MORE_BITS
from packmul.recipe.mixtures import Mixture, check_convertible, check_writable

_QUANTIZATION_VERSION = 2
_DEFAULT_FORMAT = "q4_k"
_DEFAULT_TOKENS = 65536


def convert(
    source: PathLike | nn.Module,
    output: PathLike,
    format: str | None = None,
    *,
    layer_formats: LayerFormats | None = None,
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
        layer_formats: maps glob patterns to formats, or to None for no change. A pattern matches
            the whole or the end of a tensor's name in the output, and the first match counts.
        pure: gives every matrix the named format, even one that would destroy the model.
        keep_names: keeps the checkpoint's tensor names even if llama.cpp could run the model.
        filename: a file or subfolder of `source`.
        revision: of a Hub repository.
        architecture: `general.architecture` for a checkpoint whose names are kept.
        pre_tokenizer: `tokenizer.ggml.pre` for a byte-level tokenizer.
        base: an adapter's model, in place of the one that it names. Its weights are not read.
        tokenizer: of a model in memory, or False for none. The default is the one that lies where
            the model was loaded from.
        calibration: a UTF-8 file to run the model on. The float model is then loaded whole.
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
    start = format if format is not None else _DEFAULT_FORMAT if bits is None else BEFORE_BUDGET
    check_convertible(start)
    is_calibrated = calibration is not None or imatrix is not None
    recipe = ModelRecipe(start, None, layer_formats, pure=pure, is_calibrated=is_calibrated)
    for named in filter(None, recipe.layer_formats.values()):
        check_writable(named)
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
            factors = adapter_format(model, None if format is None else recipe.mixture.format)
            recipe = ModelRecipe(
                factors, None, layer_formats, pure=True, is_calibrated=is_calibrated
            )
        elif base is not None:
            raise Error(f"{path} is no adapter, so it has no base")

        files.enter_context(_naming_input(path))
        plan = _plan(recipe, model, checkpoint, may_grow=not pure)
        if is_calibrated and not (save_imatrix or any(it.is_rounded for it in plan)):
            model.notes.append("No tensor is rounded, so the calibration has no effect.")
        if importance is not None:
            plan = with_imatrix(plan, importance, checked_path("convert", imatrix))
            recipe.check_importance(plan)
        model.notes += _notes_on_formats(plan, is_calibrated)
        _show(model.notes)
        if text is not None:
            plan = text.apply(path, checkpoint, model, plan, progress=progress)
        _show(losses := _notes_on_fine_tunes(plan))
        mixture = recipe.mixture if bits is None else _budgeted_mixture(bits, plan)
        with writing(target, plan, _metadata(model, mixture), progress=progress) as tensors:
            files.close()  # Windows does not replace a file that is open
    report: ConversionReport = ConversionReport.of(
        tensors,
        output=str(target),
        format=mixture.name,
        architecture=model.architecture,
        layout="llama.cpp" if model.is_for_llama_cpp or model.is_adapter else "state_dict",
        tensors=tensors,
        notes=(*model.notes, *losses),
        method=text.method.name if text else "importance" if importance else None,
    )
    return report


def _plan(
    recipe: ModelRecipe, source: Source, checkpoint: Checkpoint | None, *, may_grow: bool
) -> list[FileDecision]:
    tensors = {tensor.name: tensor for tensor in constrained(source)}
    layers = {name for it in tensors.values() for use in it.uses for name in use.spellings}
    plan = recipe.plan(list(tensors.values()), layers)
    recipe.check(plan)
    if checkpoint is not None:
        plan = fold_scales(plan, checkpoint)
    plan = [it.guided_by_norm(lambda name: tensors[name].whole()) for it in plan]
    plan = with_joined_parts_alike([it.fitted(may_grow=may_grow) for it in plan])
    return list(with_tensor_scales(plan, source, may_grow=may_grow))


@contextmanager
def _naming_input(path: Path) -> Iterator[None]:
    try:
        yield
    except TensorError as error:
        raise Error(f"{path}: {error}") from None


def _notes_on_formats(plan: list[FileDecision], is_calibrated: bool) -> Iterator[str]:
    rounded = [it for it in plan if it.is_rounded]
    # A model that was fine-tuned while packed has no float one to be converted instead.
    untuned = (it.tensor for it in rounded if not it.tensor.fine_tune and it.more_bits != MORE_BITS)
    if twice := Counter(it.stored_format for it in untuned if is_quantized(it.stored_format)):
        counts = ", ".join(f"{count} {format}" for format, count in twice.most_common())
        yield (
            f"Quantizing tensors that already are ({counts}) adds to their error; "
            "the float model would give a better file."
        )
    if not is_calibrated and any(is_codebook(Format(str(it.format))) for it in rounded):
        yield "IQ1 to IQ3 lose much more without --calibration or --imatrix."


def _notes_on_fine_tunes(plan: list[FileDecision]) -> list[str]:
    if not (lost := [it.format for it in plan if it.loses_fine_tune]):
        return []
    return [
        f"The fine-tune of {len(lost)} tensors is lost in {lost[0]}, which can only round to "
        "nearest. Give them another format, or convert the adapter on its own."
    ]


def _show(notes: list[str]) -> None:
    for note in notes:
        print(f"Note: {printable_name(note)}", file=sys.stderr)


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
) -> CalibrationText | None:
    if text is not None:
        save_to = None if to is None else checked_imatrix_output(_checked_output(to))
        count = _DEFAULT_TOKENS if tokens is None else tokens
        return CalibrationText(checked_path("convert", text), count, method, bits, save_to)
    given = {"a method": method, "bits": bits, "saving an imatrix": to, "a token count": tokens}
    for option, value in given.items():
        if value is not None:
            raise Error(f"{option} needs calibration text")
    return None


def _budgeted_mixture(bits: float, plan: list[FileDecision]) -> Mixture:
    """The file's type is that of most of its weights."""
    weights = Counter[str]()
    for decision in plan:
        weights[written_format(decision)] += decision.tensor.size
    return Mixture(f"{float(bits):g} bits", weights.most_common(1)[0][0])


def _model_name(source: PathLike) -> str:
    name = os.path.basename(os.path.abspath(source)).removesuffix(".safetensors")
    return name.encode(errors="replace").decode()


def _metadata(model: Source, mixture: Mixture) -> dict[str, Any]:
    metadata = {**model.metadata, "general.quantization_version": _QUANTIZATION_VERSION}
    metadata["general.file_type"] = mixture.file_type
    return {key: value for key, value in metadata.items() if value is not None}
