"""Published models, unpatched, with fallbacks as errors.

The dense twin, which holds the dequantized weights, judges the arithmetic. The float model
judges what users see.
"""

import copy
import functools
from dataclasses import dataclass

import pytest
import torch
import transformers
from matplotlib import cbook, image

import packmul
from accuracy import error
from tiny_models import dense_twin

GPT2 = "openai-community/gpt2"
FLAN_T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"

# For each: its class, and how far its output may be from the float one in q8_0 and in q4_k,
# which is about a third more than was measured.
MODELS = {
    GPT2: ("AutoModelForCausalLM", 0.08, 0.24),
    FLAN_T5: ("AutoModelForSeq2SeqLM", 0.04, 0.38),
    MINILM: ("AutoModel", 0.035, 0.32),
    VIT: ("AutoModelForImageClassification", 0.025, 0.21),
    WHISPER: ("AutoModelForSpeechSeq2Seq", 0.046, 0.58),
}
# The other back ends round the weights again in `fast`. That is a second error as large as the
# first, and in q8_0 as large as the format's own.
ROUNDS_AGAIN = packmul.backend() not in ("avx2", "portable")
FAST_BOUND = 0.042 if ROUNDS_AGAIN else 0.03
WIDER_Q8_BOUNDS = {FLAN_T5: 0.048, MINILM: 0.038, VIT: 0.04} if ROUNDS_AGAIN else {}
SENTENCES = [
    "A man is playing a guitar on the stage.",
    "The bank raised its interest rates again.",
    "Somebody performs music for an audience.",
    "Borrowing money has become more expensive.",
]


@functools.cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def text(name, *lines):
    return dict(tokenizer(name)(list(lines), return_tensors="pt", padding=len(lines) > 1))


def photo():
    """Grace Hopper in uniform."""
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = pixels.permute(2, 0, 1)[None] / 127.5 - 1
    return torch.nn.functional.interpolate(pixels, (224, 224), mode="bilinear", antialias=True)


def melody():
    time = torch.arange(8000) / 16000
    notes = [(2 * torch.pi * pitch * time).sin() * (-4 * time).exp() for pitch in (262, 330, 392)]
    listen = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return listen(torch.cat(notes).numpy(), sampling_rate=16000, return_tensors="pt").input_features


@functools.cache
def inputs(name):
    if name == GPT2:
        return text(name, "Monday, Tuesday, Wednesday, Thursday,")
    if name == FLAN_T5:
        answer = text(name, "<pad> Das Haus ist klein.")["input_ids"]
        question = text(name, "Translate English to German: The house is small.")
        return question | {"decoder_input_ids": answer}
    if name == WHISPER:
        said = text(name, " Three notes are played on a piano.")["input_ids"]
        return {"input_features": melody(), "decoder_input_ids": said}
    return text(name, *SENTENCES) if name == MINILM else {"pixel_values": photo()}


def output(model, name):
    values = model(**inputs(name))[0]
    if name == MINILM:  # `fast` does not compute the padding
        return values * inputs(name)["attention_mask"][..., None]
    # A constant added to all logits means nothing, and would flatter a relative error.
    return values - values.mean(-1, keepdim=True)


def generate(model, name):
    prompt = {key: value for key, value in inputs(name).items() if key != "decoder_input_ids"}
    options = {"language": "en"} if name == WHISPER else {"pad_token_id": 0}
    return model.generate(**prompt, **options, max_new_tokens=6, do_sample=False)[0].tolist()


@pytest.fixture(scope="module", params=MODELS)
def in_float(request):
    name = request.param
    model = getattr(transformers, MODELS[name][0]).from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return name, model, output(model, name)


@dataclass
class Case:
    name: str
    format: str
    model: torch.nn.Module
    report: packmul.QuantizationReport
    in_float: torch.Tensor
    in_fast: torch.Tensor


@pytest.fixture(scope="module", params=["q8_0", "q4_k"])
def case(request, in_float):
    (name, original, expected), format = in_float, request.param
    model = copy.deepcopy(original)
    # GPT-2's head is where `pure` would fail. test_real_recipes.py has the default recipe.
    head = {"lm_head": "q8_0"} if name == GPT2 else None
    report = packmul.quantize_model(model, format, pure=True, layer_formats=head, progress=False)
    with packmul.fallbacks("error"), torch.inference_mode():
        actual = output(model, name)
    return Case(name, format, model, report, expected, actual)


@pytest.fixture(autouse=True)
def _fused():
    with packmul.fallbacks("error"):
        yield


def test_nearly_all_of_it_is_packed(case):
    share = case.report.bytes_after / case.report.bytes_before
    assert share < {"q8_0": 0.28, "q4_k": 0.19}[case.format]
    buffers = sum(buffer.nbytes for buffer in case.model.buffers())
    assert case.model.get_memory_footprint() == case.report.bytes_after + buffers


def test_is_near_the_float_model(case):
    bound = MODELS[case.name][1 if case.format == "q8_0" else 2]
    with torch.no_grad(), packmul.precision("exact"):
        assert error(output(case.model, case.name), case.in_float) < bound
    bound = WIDER_Q8_BOUNDS.get(case.name, bound) if case.format == "q8_0" else bound
    assert error(case.in_fast, case.in_float) < bound


def test_exact_is_the_dense_twin_and_fast_is_near_it(case):
    dense = dense_twin(case.model)
    with torch.no_grad(), packmul.precision("exact"):
        expected = output(dense, case.name)
        assert error(output(case.model, case.name), expected) < 1e-4
        assert error(case.in_fast, expected) < FAST_BOUND
        if dense.can_generate():
            assert generate(case.model, case.name) == generate(dense, case.name)


def test_gives_the_float_models_answer(case):
    if case.name == VIT:
        assert case.model.config.id2label[case.in_fast.argmax().item()] == "military uniform"
    elif case.name == MINILM:
        mask = inputs(MINILM)["attention_mask"][..., None]
        meanings = torch.nn.functional.normalize((case.in_fast * mask).sum(1))
        assert (meanings @ meanings.t()).fill_diagonal_(-1).argmax(1).tolist() == [2, 3, 0, 1]
    elif case.name == WHISPER:
        # A melody has no transcript, but it has a likeliest language and task.
        assert torch.equal(case.in_fast[0, :2].argmax(-1), case.in_float[0, :2].argmax(-1))
    else:
        answer = {GPT2: "Friday, Saturday, Sunday", FLAN_T5: "Das Haus ist klein"}[case.name]
        assert answer in tokenizer(case.name).decode(generate(case.model, case.name))
