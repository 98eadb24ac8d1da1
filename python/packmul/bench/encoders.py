"""Loads a model that is no language model, and gives it the inputs that its kind takes."""

import math
from typing import Any

import torch

import packmul
from packmul import Error
from packmul._base.imports import import_optional
from packmul.bench import language, samples
from packmul.bench.openvino_peer import Inputs
from packmul.bench.workloads import Forward, Sentences, Transcription
from packmul.models import hub

_BATCHES_OF_SENTENCES = 8
_CALIBRATION_TOKENS = 8192
_CALIBRATION_SAMPLES = 32
_MOST_CALIBRATION_BATCHES = 128
_WHISPER_SECONDS, _WAVEFORM_SECONDS = 30, 5
_WHISPER_PROMPT_TOKENS = 4


def takes(source: str, gguf_file: str | None) -> bool:
    """Whether the model is timed by its calls, and not as a language model."""
    if hub.is_gguf(source, {"gguf_file": gguf_file}):
        return False
    config = hub.load_config(hub.checked_source(source))
    kind = hub.model_class(config)
    if hasattr(kind, "can_generate"):
        generates = kind.can_generate()
    else:
        generates = kind is not hub.import_transformers().AutoModel
    return config.model_type == "whisper" or not generates


def workload(
    source: str, batch: int | None = None, tokens: int | None = None, steps: int | None = None
) -> Forward:
    """`tokens` is the length of each text, and `steps` that of each transcription."""
    source = hub.checked_source(source)
    config = hub.load_config(source)
    if getattr(config, "quantization_config", None):
        raise Error(f"{source!r} is quantized, but the errors are against float32. Name its source")
    if steps and config.model_type != "whisper":
        raise Error("--new-tokens needs a model that generates")
    if not tokens and hub.folder_of(source, {}).find("modules.json"):
        return _sentences(source, batch or 32)
    model = packmul.from_pretrained(source, dtype=torch.float32, progress=False)
    kind, batch = model.main_input_name, batch or 1
    if kind == "input_ids":
        return _text(source, model.base_model, batch, tokens or 128)
    if tokens:
        raise Error(f"--tokens needs a model that reads text, and this one reads {kind}")
    if config.model_type == "whisper":
        return _transcription(source, model, batch, steps or 64)
    if kind in ("pixel_values", "input_values"):
        return _images_or_sounds(source, model, batch)
    raise Error(f"a {type(model).__name__} reads {kind}, for which the benchmark has no input")


def _text(source: str, model: Any, batch: int, tokens: int) -> Forward:
    """No row is padded, so that every token is a real one."""
    tokenizer = packmul.load_tokenizer(source)
    room = min(language.context_length(model.config) or math.inf, tokenizer.model_max_length)
    if not (least := tokenizer.num_special_tokens_to_add() + 1) <= tokens <= room:
        raise Error(f"this model reads {least} to {room:,} tokens, not {tokens:,}")

    def batches(text: str, count: int) -> list[Inputs]:
        rows = samples.passages(text, count * batch, words=tokens)
        options = {"truncation": True, "max_length": tokens, "return_tensors": "pt"}
        return [dict(tokenizer(rows[it::count], **options)) for it in range(count)]

    seen, timed = samples.split_text()
    count = min(math.ceil(_CALIBRATION_TOKENS / (batch * tokens)), _MOST_CALIBRATION_BATCHES)
    return Forward(f"{batch} x {tokens} tokens", model, batches(timed, 1)[0], batches(seen, count))


def _sentences(source: str, batch: int) -> Sentences:
    library = import_optional("sentence_transformers", "timing `encode`")
    with hub.loading("the model", source):
        model = library.SentenceTransformer(source, device="cpu").float().eval()
    seen, timed = (
        samples.sentences(it, _BATCHES_OF_SENTENCES * batch) for it in samples.split_text()
    )
    seen.sort(key=len, reverse=True)
    options = {"truncation": True, "padding": True, "return_tensors": "pt"}
    calibration = [
        dict(model.tokenizer(seen[it : it + batch], **options)) for it in range(0, len(seen), batch)
    ]
    lengths = [len(it) for it in model.tokenizer(timed, truncation=True)["input_ids"]]
    case = f"{len(timed)} sentences of {min(lengths)} to {max(lengths)} tokens, {batch} at a time"
    return Sentences(case, model, timed, calibration, batch)


def _images_or_sounds(source: str, model: Any, batch: int) -> Forward:
    name = model.main_input_name
    reads_images = name == "pixel_values"
    processor = _processor("AutoImageProcessor" if reads_images else "AutoFeatureExtractor", source)

    def batches(count: int, for_calibration: bool) -> list[Inputs]:
        if reads_images:
            made = processor(samples.photos(count * batch, for_calibration), return_tensors="pt")
        else:
            rate = processor.sampling_rate
            sounds = samples.sounds(count * batch, _WAVEFORM_SECONDS, rate, for_calibration)
            made = processor(sounds, sampling_rate=rate, return_tensors="pt")
        return [{name: it} for it in made[name].split(batch)]

    (timed,), seen = batches(1, False), batches(math.ceil(_CALIBRATION_SAMPLES / batch), True)
    height, width = timed[name].shape[-2:]
    each = f"{height} x {width} pixels" if reads_images else f"{_WAVEFORM_SECONDS} s"
    return Forward(f"{batch} x {each}", model, timed, seen)


def _transcription(source: str, model: Any, batch: int, steps: int) -> Transcription:
    if not model.can_generate():
        raise Error(f"a {type(model).__name__} cannot generate text, so it cannot be timed")
    if steps > (room := model.config.max_target_positions - _WHISPER_PROMPT_TOKENS):
        raise Error(f"this model generates at most {room} tokens, not {steps:,}")
    processor = _processor("AutoFeatureExtractor", source)
    sounds = samples.sounds(batch, _WHISPER_SECONDS, rate := processor.sampling_rate)
    features = processor(sounds, sampling_rate=rate, return_tensors="pt").input_features
    case = f"{batch} x {_WHISPER_SECONDS} s and {steps} tokens"
    return Transcription(case, model, features, steps=steps)


def _processor(kind: str, source: str) -> Any:
    with hub.loading("the preprocessor of", source):
        return getattr(hub.import_transformers(), kind).from_pretrained(source)
