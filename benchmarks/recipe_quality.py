"""What the recipe's rules cost and gain on real models of each kind, with no calibration.

    python recipe_quality.py language encoder tabular
    python recipe_quality.py images --data FOLDER  # of pictures, such as scikit-image's data
    python recipe_quality.py speech --data FOLDER  # of 16 kHz WAV files, as pocketsphinx-testdata's

Weights are dequantized before the model runs, so all error is theirs.
"""

import argparse
import copy
import inspect
import re
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

import packmul
from packmul.bench.language import english_text
from packmul.models.slots import unpack_weights

#: A label, and the arguments of `quantize_model`.
Variant = tuple[str, dict[str, Any]]
WINDOWS, WINDOW = 4, 256
PICTURES = "astronaut chelsea coffee rocket motorcycle_left camera coins brick clock_motion horse"


def recipes(*formats: str) -> list[Variant]:
    return [(name, {"format": name}) for name in formats]


def pure(format: str) -> Variant:
    return f"{format}, pure", {"format": format, "pure": True}


def with_layers(label: str, layer_formats: dict[str, str]) -> Variant:
    return f"q4_k, {label}", {"format": "q4_k", "layer_formats": layer_formats}


def misfits(model: nn.Module, format: str) -> Variant:
    """Another fallback for the blocks' rows that 256 does not divide."""
    layers = ((name, it) for name, it in model.named_modules() if isinstance(it, nn.Linear))
    names = [name for name, it in layers if it.in_features % 256 and ".layer" in name]
    return with_layers(f"misfits in {format}", dict.fromkeys(names, format))


def compare(
    name: str, model: nn.Module, variants: list[Variant], judge: Callable[..., str]
) -> None:
    for label, options in variants:
        twin = copy.deepcopy(model)
        report = packmul.quantize_model(twin, **options, progress=False)
        unpack_weights(twin)
        size = f"{report.bytes_after / 1e6:.1f} | {report.bits_per_weight:.2f}"
        print(f"| {name} | {label} | {size} | {judge(twin)} |", flush=True)


def divergence(expected: Tensor, logits: Tensor) -> float:
    expected, actual = expected.log_softmax(-1), logits.log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def texts() -> dict[str, str]:
    reference = " ".join(topics["types"].split())
    return {"prose": english_text(), "reference": reference, "code": inspect.getsource(argparse)}


def language(data: Path) -> None:
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        variants = [pure("q4_k"), *recipes("q4_k", "int4", "nf4", "fp8")]
        if "gpt2" in name:
            variants += [pure("int4"), pure("fp8")]
        else:
            variants += [misfits(model, "q4_0"), misfits(model, "iq4_nl")]
            everywhere = {"format": "int4", "layer_formats": {"*_proj": "int4"}}
            variants.append(("int4 in all blocks", everywhere))
        compare(
            name,
            model,
            variants,
            text_judge(model, transformers.AutoTokenizer.from_pretrained(name)),
        )


def text_judge(model: Any, tokenizer: Any) -> Callable[[Any], str]:
    def windows(text: str) -> Tensor:
        tokens = tokenizer(text[:20000], verbose=False).input_ids
        return torch.tensor(tokens[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW)

    def run(it: Any, tokens: Tensor) -> Iterator[Any]:
        return (it(window, labels=window, use_cache=False) for window in tokens)

    inputs = {kind: windows(text) for kind, text in texts().items()}
    expected = {kind: list(run(model, tokens)) for kind, tokens in inputs.items()}

    def judge(twin: Any) -> str:
        cells = []
        for kind, tokens in inputs.items():
            pairs = zip(expected[kind], run(twin, tokens), strict=True)
            rows = [(divergence(a.logits, b.logits), float(b.loss - a.loss)) for a, b in pairs]
            kl, loss = np.mean(rows, 0)
            cells.append(f"{kind}: KL {kl:.3f}, perplexity {np.expm1(loss):+.1%}")
        return " | ".join(cells)

    return judge


def images(data: Path) -> None:
    name = "microsoft/resnet-50"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    files = [next(data.glob(f"{stem}.*g")) for stem in PICTURES.split()]
    pictures = [Image.open(file).convert("RGB").resize((224, 224)) for file in files]
    pixels = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = (pixels - mean) / deviation
    expected = model(pixels).logits

    def judge(twin: Any) -> str:
        logits = twin(pixels).logits
        kept = int((logits.argmax(1) == expected.argmax(1)).sum())
        return f"{kept} of {len(files)} labels, KL {divergence(expected, logits):.4f}"

    others = [with_layers(f"convolutions in {it}", {"convolution": it}) for it in ("q6_k", "q8_0")]
    compare(name, model, [pure("q4_k"), *others, *recipes("q4_k")], judge)


def speech(data: Path) -> None:
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    sounds = []
    for file in sorted(data.rglob("*.wav")):
        with wave.open(str(file)) as sound:
            sounds.append(np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15)
    features = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features

    def transcripts(it: Any) -> list[list[str]]:
        tokens = it.generate(features, language="en", max_new_tokens=48)
        lines = processor.batch_decode(tokens, skip_special_tokens=True)
        return [re.findall(r"[\w']+", line.lower()) for line in lines]

    expected = transcripts(model)

    def judge(twin: Any) -> str:
        pairs = list(zip(expected, transcripts(twin), strict=True))
        return f"{sum(a == b for a, b in pairs)} of {len(pairs)} transcripts"

    blocks = with_layers("blocks in q5_0", {"layers.*": "q5_0"})
    compare(name, model, [pure("q4_k"), blocks, *recipes("q4_k")], judge)


def encoder(data: Path) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, lines = transformers.AutoModel.from_pretrained(name), english_text().split("\n\n")[:64]
    options = {"padding": True, "truncation": True, "max_length": 64, "return_tensors": "pt"}
    inputs = transformers.AutoTokenizer.from_pretrained(name)(lines, **options)

    def meanings(it: Any) -> Tensor:
        return (it(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)

    expected = meanings(model)

    def judge(twin: Any) -> str:
        return f"cosine {torch.cosine_similarity(meanings(twin), expected).mean():.4f}"

    compare(name, model, [pure("q4_k"), misfits(model, "q4_0"), *recipes("q4_k")], judge)


def tabular(data: Path) -> None:
    """scikit-learn's breast cancer data, whose raw features run from 0.001 to 4,000."""
    from sklearn.datasets import load_breast_cancer

    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    features = nn.functional.pad(features.float(), (0, 2))  # to whole blocks
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 2))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(400):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()

    def judge(twin: Any) -> str:
        return f"{(twin(features).argmax(1) == labels).float().mean():.1%} right"

    compare("MLP", model.eval(), [pure("q4_k"), pure("q8_0"), *recipes("q4_k")], judge)


if __name__ == "__main__":
    kinds = {it.__name__: it for it in (language, images, speech, encoder, tabular)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="+", choices=kinds)
    parser.add_argument("--data", type=Path, default=Path(), help="the pictures or recordings")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for kind in arguments.kinds:
            kinds[kind](arguments.data)
