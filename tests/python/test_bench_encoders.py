"""`packmul bench MODEL` for encoders, image models and Whisper. No test depends on a real speed.

OpenVINO and CTranslate2 are too large to install for these, so stand-ins take their places.
"""

import copy
import json
import runpy
import string
import sys
from pathlib import Path

import pytest
import sentence_transformers
import torch
import transformers

import packmul
from packmul.bench import calls, encoders, machine, openvino_peer, peer_models, samples, timing
from packmul.bench.timing import WrongResultError
from packmul.cli.main import main

SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 256}
OWN = ["packmul", "torch-float32", "torch-bf16"]


@pytest.fixture(autouse=True)
def _quick_machine_without_peers(monkeypatch):
    monkeypatch.setattr(machine._native, "measure_limits", lambda threads: {"read_gb_s": 10.0})
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    for name in "openvino", "openvino_telemetry", "nncf", "ctranslate2":
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, letters = tmp_path_factory.mktemp("encoders"), string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{it}" for it in letters)]
    tokenizer = transformers.BertTokenizer({it: n for n, it in enumerate(words)})
    torch.manual_seed(0)
    bert = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=64, **SIZES)
    resnet = transformers.ResNetConfig(embedding_size=64, hidden_sizes=[1024], depths=[1])
    whisper = transformers.WhisperForConditionalGeneration(whisper_config())
    whisper.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1, eos_token_id=2, pad_token_id=2, no_timestamps_token_id=255
    )
    for name, parts in {
        "bert": (transformers.BertForMaskedLM(bert), tokenizer),
        "resnet": (
            transformers.ResNetForImageClassification(resnet),
            transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
        ),
        "whisper": (whisper, transformers.WhisperFeatureExtractor(feature_size=8)),
    }.items():
        for part in parts:
            part.save_pretrained(root / name)
    model = sentence_transformers.SentenceTransformer(str(root / "bert"), device="cpu")
    model.save(str(root / "sentences"), create_model_card=False)
    return root


def whisper_config():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 128}
    return transformers.WhisperConfig(
        vocab_size=256,
        num_mel_bins=8,
        d_model=64,
        pad_token_id=2,
        **{f"{part}_{name}": it for part in ("encoder", "decoder") for name, it in sizes.items()},
    )


def bench(capsys, *arguments):
    """The results by contender, and what people see."""
    assert main(["bench", *map(str, arguments), "--seconds", "1e-6", "--json"]) == 0
    output = capsys.readouterr()
    return {it["contender"]: it for it in json.loads(output.out)["results"]}, output.err


@pytest.mark.parametrize(
    ("name", "options", "case", "peer"),
    [
        ("bert", "--batch 3 --tokens 9", "3 x 9 tokens", "openvino"),
        ("sentences", "--tokens 9", "1 x 9 tokens", "openvino"),
        ("sentences", "--batch 2", "to 64 tokens, 2 at a time", "openvino"),
        ("resnet", "--batch 2", "2 x 32 x 32 pixels", "openvino"),
        ("whisper", "--new-tokens 3", "1 x 30 s and 3 tokens", "ctranslate2"),
    ],
)
def test_each_kind_of_model_has_times_and_errors(folders, capsys, name, options, case, peer):
    results, shown = bench(capsys, folders / name, *options.split())
    assert list(results) == OWN
    ours, float32, bf16 = results.values()
    assert ours["case"].endswith(case)
    assert float32["error"] < 1e-5 < min(ours["error"], bf16["error"])
    assert max(ours["error"], bf16["error"]) < 0.1
    assert bf16["speedup"] == bf16["seconds"] / ours["seconds"]
    assert f"(pip install -U {peer})" in shown
    assert len({len(line) for line in shown.split("\n\n")[-1].splitlines()}) == 1


def test_the_error_is_that_of_the_formats_hidden_states(folders, capsys):
    results, _ = bench(capsys, folders / "bert", "--tokens", 20, "--format", "q4_0")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folders / "bert").bert
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders / "bert")
    text = samples.split_text()[1][:200]
    inputs = tokenizer(text, truncation=True, max_length=20, return_tensors="pt")
    with torch.no_grad():
        expected = model(**inputs).last_hidden_state
        packmul.quantize_model(model, "q4_0", progress=False)
        error = (model(**inputs).last_hidden_state - expected).norm() / expected.norm()
    assert results["packmul"]["error"] == pytest.approx(float(error), rel=0.05)


@pytest.mark.parametrize(("name", "sizes"), [("bert", (4, 64)), ("resnet", (2,))])
def test_calibration_has_the_timed_shape_and_other_inputs(folders, name, sizes):
    workload = encoders.workload(str(folders / name), *sizes)
    key, timed = next(iter(workload.inputs.items()))
    assert workload.inputs.get("attention_mask", torch.ones(1)).all()
    assert {it[key].shape for it in workload.calibration} == {timed.shape}
    seen = torch.cat([it[key] for it in workload.calibration])
    assert not any(torch.equal(row, it) for row in timed for it in seen)


def test_a_peer_gets_the_batches_of_encode_and_counts_at_its_best(folders, capsys, monkeypatch):
    widths, threads = [], torch.get_num_threads()

    def engines(model, calibration, folder, is_int8):
        def run(inputs, repeats=1):
            widths.append(inputs["input_ids"].shape[1])
            for _ in range(repeats):
                hidden = model(**{name: inputs[name] for name in calibration[0]})[0]
            return 1.25 * hidden

        if not is_int8:
            raise RuntimeError("no such\noperator")
        return {"peer slow": lambda inputs: run(inputs, 20), "peer fast": run}

    monkeypatch.setattr(openvino_peer, "engines", engines)
    results, shown = bench(capsys, folders / "sentences", "--batch", 2)
    assert list(results) == [*OWN, "peer"]
    assert (results["peer"]["way"], results["peer"]["error"]) == ("fast", pytest.approx(0.25))
    assert "- OpenVINO is not measured: no such operator\n" in shown
    assert len(widths) % 8 == 0
    assert widths[0] > widths[7]
    assert torch.get_num_threads() == threads


def test_a_wrong_result_has_no_time(folders, monkeypatch):
    def negate(model, *_, **__):
        model.encoder.layer[0].output.LayerNorm.weight.data *= -1

    monkeypatch.setattr(packmul, "quantize_model", negate)
    table = calls.Bench(encoders.workload(str(folders / "bert"), 1, 8), "q8_0").table(1e-6)
    with pytest.raises(WrongResultError, match="packmul gave a wrong result"):
        table.show()


def test_whisper_is_judged_after_its_own_tokens(folders):
    workload = encoders.workload(str(folders / "whisper"), steps=4)
    usual, other = workload.call(workload.model)(), copy.deepcopy(workload.model)
    other.generation_config.suppress_tokens = usual[0].tolist()
    contender = workload.contender("other", other)
    tokens = contender.run()
    assert tokens.shape == (1, 4)
    assert not torch.equal(tokens, usual)
    assert timing.check(contender, tokens) < 1e-5
    with pytest.raises(WrongResultError, match="exactly 4 tokens"):
        timing.check(contender, tokens[:, :3])


def test_converted_models_are_kept_until_their_sources_change(tmp_path):
    written = []

    def interrupt(path):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        peer_models.kept(tmp_path, "model", [torch.ones(4)], interrupt)
    sources = torch.ones(4), torch.ones(4), torch.ones(2, 2), torch.zeros(4)
    paths = [peer_models.kept(tmp_path, "model", [it], written.append) for it in sources]
    assert paths[0] == paths[1]
    assert len(written) == 3
    assert set(tmp_path.iterdir()) == set(paths)


def test_openvino_cannot_import_its_telemetry(tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").write_text("")
    (tmp_path / "openvino.py").write_text("import openvino_telemetry")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["openvino"], sys.modules["openvino_telemetry"]
    with pytest.raises(packmul.Error, match="import of openvino_telemetry halted"):
        openvino_peer.engines(torch.nn.Identity(), [], tmp_path, is_int8=False)


def test_bad_arguments_give_one_line(folders, tmp_path, capsys):
    transformers.GPT2Config().save_pretrained(tmp_path)
    bert = folders / "bert"
    for *arguments, words in [
        ("--batch", 8, "--batch needs a MODEL"),
        (tmp_path, "--tokens", 8, "--tokens goes with neither a language model"),
        (bert, "--prompts", 8, "--prompts needs a language model"),
        (bert, "--new-tokens", 8, "needs a model that generates"),
        (bert, "--tokens", 65, "reads 3 to 64 tokens, not 65"),
        (bert, "--tokens", 8, "--peer-models", bert / "config.json", "config.json"),
        (folders / "resnet", "--tokens", 8, "reads pixel_values"),
        (folders / "whisper", "--new-tokens", 445, "at most 444"),
    ]:
        assert main(["bench", *map(str, arguments)]) != 0
        assert words in capsys.readouterr().err.splitlines()[-1]


def test_diffusion_is_judged_against_exact(monkeypatch):
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    script = runpy.run_path(str(folder / "encoders.py"))
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = script["random_model"]("UNet2DModel", block_out_channels=[64], **blocks)
    inputs = {"sample": torch.randn(1, 3, 8, 8), "timestep": torch.tensor([5])}
    with packmul.precision("exact"):
        bench = calls.Bench(script["Denoising"]("step", model, inputs), "q4_0")
        ours, bf16 = bench.table(1e-6, in_decibels=True).show()
    assert ours.timing.error < 1e-5 < bf16.timing.error < 0.05
