"""The default recipe on published models of each kind, with no calibration."""

import copy
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_sample_images
from torch import nn

import llama_cpp_oracle as oracle
import packmul
from packmul.bench.language import english_tokens
from packmul.cli.run import DEFAULT_MODEL
from packmul.models.slots import unpack_weights

GPT2 = "openai-community/gpt2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAID = "ðə kwˈiːn ʌv klˈʌbz ɪz ɐn ˈɪl dɪspˈoʊzd jˈʌŋ wˈʊmən."  # noqa: RUF001


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def rounded(model, format, **options):
    """With dequantized weights, so that all error is theirs."""
    model = copy.deepcopy(model)
    report = packmul.quantize_model(model, format, progress=False, **options)
    unpack_weights(model)
    return model, report


def divergence(expected, logits):
    expected, actual = expected.log_softmax(-1), logits.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean()


class TestGpt2:
    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls):
        model = packmul.from_pretrained(GPT2)
        tokens = english_tokens(packmul.load_tokenizer(GPT2), 512).view(2, -1)
        with torch.no_grad():
            return model, tokens, model(tokens, labels=tokens)

    def test_q4_k_is_near_float_at_llama_quantizes_size(self, reference, tmp_path):
        model, tokens, expected = reference
        model, report = rounded(model, "q4_k")
        assert divergence(expected.logits, model(tokens).logits) < 0.06

        packmul.convert(GPT2, floats := tmp_path / "f16.gguf", "f16", progress=False)
        file_type = gguf.LlamaFileType.MOSTLY_Q4_K_M
        oracle.quantize(floats, theirs := tmp_path / "theirs.gguf", file_type)
        size = sum(int(it.n_bytes) for it in gguf.GGUFReader(theirs).tensors)
        assert report.bytes_after == pytest.approx(size, rel=0.01)

    @pytest.mark.parametrize("format", ["int4", "nf4", "fp8"])
    def test_grouped_formats_keep_the_perplexity(self, reference, format):
        model, tokens, expected = reference
        loss = rounded(model, format)[0](tokens, labels=tokens).loss
        assert loss.exp() < 1.2 * expected.loss.exp()


def test_int4_keeps_the_perplexity_of_a_small_model_with_shared_keys():
    model = packmul.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokens = english_tokens(packmul.load_tokenizer(DEFAULT_MODEL), 512).view(2, -1)
    twin, report = rounded(model, "int4")
    expected, actual = (it(tokens, labels=tokens) for it in (model, twin))
    assert actual.loss.exp() < 1.2 * expected.loss.exp()
    assert divergence(expected.logits, actual.logits) < 0.2
    assert report.bytes_after < rounded(model, "q4_k")[1].bytes_after


def test_resnet_keeps_its_labels():
    photos = [*map(Image.fromarray, load_sample_images().images)]
    photos.append(Image.open(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = torch.tensor(np.stack([photo.resize((224, 224)) for photo in photos]))
    pixels = (pixels.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    model = packmul.from_pretrained("microsoft/resnet-50")
    expected, actual = (it(pixels).logits for it in (model, rounded(model, "q4_k")[0]))
    assert torch.equal(actual.argmax(1), expected.argmax(1))
    assert divergence(expected, actual) < 0.01


def speech(run_python):
    """Piper's voice, with no randomness, at 16 kHz."""
    voice, settings = (hf_hub_download("rhasspy/piper-voices", VOICE + it) for it in ("", ".json"))
    settings = json.loads(Path(settings).read_text("utf-8"))
    ids = [settings["phoneme_id_map"][it][0] for it in "_".join(f"^{SAID}$")]
    # In a process of its own, since the benchmarks change onnxruntime's threads for a whole one.
    code = f"""
        import numpy as np, onnxruntime
        inputs = dict(input=np.array([{ids}]), input_lengths=np.array([{len(ids)}]))
        inputs["scales"] = np.array([0, 1, 0], np.float32)
        print(onnxruntime.InferenceSession({voice!r}).run(None, inputs)[0].tolist())
    """
    sound = json.loads(run_python(code))
    factor = 16000 / settings["audio"]["sample_rate"]
    sound = torch.tensor(sound).view(1, 1, -1)
    return nn.functional.interpolate(sound, scale_factor=factor, mode="linear").flatten().numpy()


@pytest.mark.parametrize("format", ["q4_k", "int4"])
def test_whisper_keeps_its_transcript(format, run_python):
    name = "openai/whisper-tiny"
    model = packmul.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(
        speech(run_python), sampling_rate=16000, return_tensors="pt"
    ).input_features
    expected, actual = (
        processor.decode(it.generate(features, language="en")[0], skip_special_tokens=True)
        for it in (model, rounded(model, format)[0])
    )
    assert "queen of" in expected.lower()
    assert actual == expected


def test_a_tabular_model_keeps_its_accuracy():
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    features = nn.functional.pad(features.float(), (0, 2))  # to whole blocks
    model = nn.Sequential(nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 2))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
    models = model.eval(), *(rounded(model, "q4_k", pure=it)[0] for it in (False, True))
    in_float, default, pure = ((it(features).argmax(1) == labels).float().mean() for it in models)
    assert pure + 0.1 < default == in_float
