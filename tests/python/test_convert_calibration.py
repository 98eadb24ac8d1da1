"""`convert` with calibration text or an importance matrix."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers

import gguf_models
import llama_cpp_oracle as oracle
import packmul
from accuracy import error
from packmul import Error
from packmul.calibration import load_importance, measure_importance, save_importance
from packmul.cli.main import main
from packmul.converter import source
from packmul.converter.calibrating import NOT_IN_MATRIX
from packmul.converter.folding import NO_PLACE

TEXT = "\n".join(oracle.CORPUS[:120]).strip() + "\nnaïve café, 你好"
SIZES = oracle.SIZES | {"num_key_value_heads": 4}
CONFIGS = {
    "llama": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", oracle.SIZES | {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32}),
    "gpt2": ("gpt2", {"vocab_size": 640, "n_embd": 64, "n_layer": 2, "n_head": 4}),
}
TOKENS = [(37 * position + 5) % 600 for position in range(40)]


@pytest.fixture(scope="module")
def tokenizer():
    return oracle.byte_level_tokenizer(use_regex=True)


@pytest.fixture
def save(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(source, "SLAB_VALUES", 5000)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def save(name="llama"):
        kind, settings = CONFIGS[name]
        model = oracle.save_model("model", transformers.AutoConfig.for_model(kind, **settings))
        tokenizer.save_pretrained("model")
        return model

    return save


def convert(format, source="model", output="out.gguf", **options):
    if options.setdefault("calibration", "text.txt"):
        options.setdefault("calibration_tokens", 256)
    return packmul.convert(source, output, format, progress=False, **options)


def logit_error(model, path, tokens=TOKENS):
    expected = model(torch.tensor([tokens])).logits[0].detach()
    return error(oracle.logits(path, tokens), expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_folded_scales_leave_llama_cpp_the_same_model(tmp_path, save, name):
    model = save(name)
    convert("q8_0", output="plain.gguf", calibration=None)
    report = convert("q8_0", method="smoothquant")
    assert logit_error(model, tmp_path / "out.gguf") < 1.5 * logit_error(
        model, tmp_path / "plain.gguf"
    )
    with packmul.load("plain.gguf") as plain, packmul.load("out.gguf") as scaled:
        for norm in ("blk.0.attn_norm.weight", "blk.1.ffn_norm.weight"):
            assert not torch.allclose(plain[norm], scaled[norm], rtol=0.05)
    unscaled = {t.name.split(".")[-2] for t in report.tensors if NO_PLACE in t.notes}
    expected = {"qwen3": {"attn_output"}, "gpt2": {"ffn_down"}}.get(name, set())
    assert unscaled - {"token_embd"} == expected


@pytest.mark.parametrize("method", ["importance", "gptq", "awq", "awq+gptq"])
def test_a_method_gives_an_ordinary_file_with_less_error(tmp_path, save, tokenizer, method):
    model, tokens = save(), tokenizer(TEXT)["input_ids"][:128]
    plain = convert("q4_0", output="plain.gguf", calibration=None)
    report = convert("q4_0", method=method)
    assert (report.method, report.bytes_after) == (method, plain.bytes_after)
    errors = [logit_error(model, tmp_path / name, tokens) for name in ("out.gguf", "plain.gguf")]
    assert errors[0] < errors[1]


def test_a_layer_left_in_float16_is_not_scaled(tmp_path, save):
    model = save()
    report = convert("q8_0", method="smoothquant", layer_formats={"attn_v": "f16"})
    unscaled = {t.name.split(".")[-2] for t in report.tensors if NO_PLACE in t.notes}
    assert unscaled == {"attn_q", "attn_k", "attn_output"}
    assert logit_error(model, tmp_path / "out.gguf") < 0.04


def test_a_gguf_calibrates_like_its_folder(save):
    save("gpt2")
    convert("f16", output="f16.gguf", calibration=None)
    convert("q4_0", save_imatrix="folder.gguf")
    convert("q4_0", "f16.gguf", method="gptq", save_imatrix="file.gguf")
    torch.testing.assert_close(load_importance("file.gguf"), load_importance("folder.gguf"))


@pytest.mark.parametrize(
    ("case", "method"), [("flan-t5", "smoothquant"), ("t5", "awq"), ("qwen2moe", "awq+gptq")]
)
def test_experts_and_encoders_from_a_gguf(save, case, method):
    model = gguf_models.build(case)
    gguf_models.write_case("in.gguf", case, model, format="f32")
    report = convert("q8_0", "in.gguf", method=method)
    assert not any("without statistics" in note for t in report.tensors for note in t.notes)
    found = gguf_models.outputs(packmul.from_pretrained("out.gguf", progress=False))
    assert error(found, gguf_models.outputs(model)) < 0.1


def test_kept_names(save):
    model = save()
    report = convert("q8_0", method="awq+gptq", keep_names=True)
    assert all(NO_PLACE in t.notes for t in report.tensors if t.name.endswith("proj.weight"))
    expected = model(torch.tensor([TOKENS])).logits
    packmul.load_into(model, "out.gguf", progress=False)
    assert (model(torch.tensor([TOKENS])).logits - expected).norm() < 0.04 * expected.norm()


def test_a_saved_matrix_holds_the_models_statistics_and_gives_the_same_file(
    tmp_path, save, tokenizer
):
    model = save()
    convert("q4_0", save_imatrix="imatrix.gguf")
    convert("q4_0", output="again.gguf", calibration=None, imatrix="imatrix.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "again.gguf").read_bytes()

    windows = torch.tensor(tokenizer(TEXT)["input_ids"][:256]).view(2, 128)
    expected = measure_importance(model, windows, progress=False)
    reader = gguf.GGUFReader("imatrix.gguf")
    stored = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    assert stored["blk.1.ffn_down.weight.counts"].flatten().tolist() == [256]
    found = stored["blk.1.ffn_down.weight.in_sum2"].flatten() / 256
    torch.testing.assert_close(
        found, expected["model.layers.1.mlp.down_proj.weight"], rtol=2e-3, atol=0
    )
    keys = gguf.Keys.IMatrix
    settings = [reader.fields[key].contents() for key in (keys.DATASETS, keys.CHUNK_COUNT)]
    assert settings == [["text.txt"], 2]


def test_text_reads_the_same_with_a_byte_order_mark_and_any_line_ends(tmp_path, save):
    save()
    short = TEXT[-200:]
    (tmp_path / "text.txt").write_text(short, encoding="utf-8")
    (tmp_path / "other.txt").write_text(short + "\n", encoding="utf-8-sig", newline="\r\n")
    convert("q4_0")
    convert("q4_0", output="other.gguf", calibration="other.txt")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "other.gguf").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_settings_in_another_encoding_are_refused_by_name(tmp_path, save, name, encoding):
    save()
    file = tmp_path / "model" / name
    file.write_text(file.read_text("utf-8"), encoding)
    for attempt in lambda: convert("q4_0"), lambda: packmul.from_pretrained("model"):
        with pytest.raises(packmul.Error, match=f"{name}: not valid JSON: .*(UTF|utf)-8"):
            attempt()


def test_bits_on_the_command_line(tmp_path, save, capsys):
    model = save()
    options = "--bits 6 --calibration text.txt --calibration-tokens 256 --method gptq"
    assert main(["convert", "model", "out.gguf", *options.split(), "--json", "--quiet"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert 5.8 < report["bits_per_weight"] <= 6
    assert len({tensor["format"] for tensor in report["tensors"]}) > 2
    convert("q5_0", output="plain.gguf", calibration=None, pure=True)
    assert logit_error(model, tmp_path / "out.gguf") < logit_error(model, tmp_path / "plain.gguf")


def test_a_budget_that_gguf_cannot_meet_says_what_can(save):
    save("gpt2")
    with pytest.raises(Error, match=r"bits=3.5 is too few.* in a GGUF.*quantize_model"):
        convert(None, bits=3.5)


def write_gguf_matrix(path, sums, counts):
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    for name in sums:
        writer.add_tensor(f"{name}.in_sum2", sums[name].numpy())
        writer.add_tensor(f"{name}.counts", np.array(counts[name], np.float32)[:, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def dat_matrix(entries, calls):
    data = struct.pack("<i", len(entries))
    for name, means in entries.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, means.numel())
        data += (means * calls).numpy().astype("<f4").tobytes()
    return data + struct.pack("<ii4s", calls, 4, b"text")


@pytest.mark.parametrize("file", ["matrix.gguf", "matrix.dat"])
def test_each_expert_is_rounded_by_its_own_importance(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(source, "SLAB_VALUES", 7 * 256)
    stack, means = torch.randn(3, 5, 256), torch.rand(3, 256) ** 4
    means[1] = 1
    packmul.save({"experts.weight": stack, "other.weight": stack[0]}, "in.gguf")
    counts = {"experts.weight": [4, 0, 2]}
    sums = {"experts.weight": means * torch.tensor(counts["experts.weight"])[:, None]}
    write_gguf_matrix("matrix.gguf", sums, counts)
    (tmp_path / "matrix.dat").write_bytes(dat_matrix({"experts.weight": means}, calls=8))
    report = convert("q4_k", "in.gguf", calibration=None, imatrix=file, pure=True)
    expected = packmul.quantize(stack, "q4_k", importance=means)
    assert torch.equal(packmul.load("out.gguf")["experts.weight"].to_blocks(), expected.to_blocks())
    assert [tensor.notes for tensor in report.tensors] == [(), (NOT_IN_MATRIX,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--calibration absent.txt", "absent.txt: there is no such calibration text"),
        ("--calibration blank.txt", "blank.txt: the calibration text is empty"),
        ("--calibration latin.txt", "latin.txt: calibration text must be UTF-8"),
        ("--calibration utf-16.txt", "utf-16.txt: calibration text must be UTF-8"),
        ("--calibration utf-16-be.txt", "utf-16-be.txt: calibration text must be UTF-8"),
        ("--calibration text.txt --method best", "no calibration method 'best'"),
        ("--calibration text.txt --calibration-tokens 0", "tokens must be positive"),
        ("--calibration text.txt --imatrix good.gguf", "either an importance matrix or"),
        ("--calibration text.txt --save-imatrix out.gguf", "named for two purposes"),
        ("--calibration text.txt --save-imatrix in.gguf", "named for two purposes"),
        ("--calibration text.txt --save-imatrix a.dat", "written as .gguf"),
        ("--calibration text.txt --bits 4 --format q4_k", "either a format or bits"),
        ("--calibration text.txt --bits -1", "bits must be a positive"),
        ("--calibration text.txt", "needs a language model"),
        ("--bits 4", "bits needs calibration text"),
        ("--imatrix good.gguf --method gptq", "method needs calibration text"),
        ("--imatrix absent.gguf", "no such importance matrix"),
        ("--imatrix in.gguf", "not an importance matrix"),
        ("--imatrix text.txt", "not an importance matrix"),
        ("--imatrix cut.dat", "cut short"),
        ("--imatrix nan.dat", "importance of 'w.weight' has negative, infinite or NaN"),
        ("--imatrix names.gguf", "for another model: the output has none"),
        ("--imatrix sizes.gguf", "for another model: it has 32 values for 'w.weight'"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    packmul.save({"w.weight": torch.randn(16, 256)}, "in.gguf")
    save_importance({"w.weight": torch.ones(256)}, "good.gguf")
    save_importance({"v.weight": torch.ones(256)}, "names.gguf")
    save_importance({"w.weight": torch.ones(32)}, "sizes.gguf")
    files = {
        "text.txt": b"Some text.",
        "blank.txt": "\r\n".encode("utf-8-sig"),
        **{f"{it}.txt": "Some text.".encode(it) for it in ("utf-16", "utf-16-be")},
        "latin.txt": "a café au lait".encode("latin-1"),
        "cut.dat": dat_matrix({"w.weight": torch.ones(256)}, 1)[:500],
        "nan.dat": dat_matrix({"w.weight": torch.full((256,), torch.nan)}, 1),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert main(["convert", "in.gguf", "out.gguf", *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out.gguf").exists()


def test_a_negative_importance_is_not_written(tmp_path):
    with pytest.raises(Error, match="importance of 'w' has negative"):
        save_importance({"w": -torch.ones(4)}, tmp_path / "out.gguf")
