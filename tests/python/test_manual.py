"""Runs the manual's examples, and checks its links and what it says of formats and names.

A page's Python blocks and `packmul` commands run in order, in one namespace and one folder, which
starts with the files of `manual_files`.
"""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
import torch.distributed as dist

import manual_files
import packmul
from accuracy import error
from manual_pages import MANUAL, ROOT, anchors, blocks, commands, compiled, links, prose
from packmul.cli.main import _build_parser, main
from tiny_models import formats

#: Commands with one of these words are parsed and not run. Every Python block runs.
ONLY_PARSED = {
    "bench": "takes minutes, and test_bench.py runs it on small weights",
    "chat": "reads the terminal, and test_chat.py runs it",
    "cuda": "needs a GPU",
    "serve": "runs until it is stopped, and test_serve.py runs it",
}
#: Any other, such as "py" or "bash", would let an example go untested.
LANGUAGES = {"python", "sh", "cpp", "cmake", "json", "text", ""}
#: What `torchrun` sets for one process.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def formats_in(path):
    with packmul.load(path) as tensors:
        return {name: tensors.info(name).format for name in tensors}


def check_readme(left):
    assert round(left.w.nbytes / 1e6, 1) == 2.4
    assert set(formats(packmul.from_pretrained("smol-packed")).values()) == {"q5_k", "q6_k"}
    assert {"q4_k", "q6_k"} <= set(formats_in("smol.gguf").values())


def check_formats(left):
    assert torch.equal(left.same.dequantize(), left.w.dequantize())


def check_models(left):
    assert formats(left.mine) == {"2.weight": "q4_k"}
    assert set(formats(left.awq).values()) == {"int4"}
    assert formats(left.pipeline.transformer)
    assert formats(left.pipeline.text_encoder_2)
    assert left.sizes[""] < Path("model-Q4_K_M.gguf").stat().st_size
    assert all(weight.is_meta for weight in left.model.parameters())
    assert left.model(**left.prompt).logits.isfinite().all()


def check_files(left):
    with packmul.load("renamed.gguf") as tensors:
        assert tensors.metadata["general.name"] == "mine"
    assert formats_in("out.gguf")["output.weight"] == "q8_0"
    assert formats_in("layer.safetensors") == {"weight": "q4_k", "bias": "f32"}
    assert formats_in("streamed.gguf") == {"embed.weight": "q4_k"}


def check_calibration(left):
    assert set(formats(left.model).values()) == {"q4_k", "q6_k"}
    weights = left.by_gptq, left.by_importance, packmul.quantize(left.weight, "q4_k")
    errors = [error(left.x @ w.dequantize().T, left.x @ left.weight.T) for w in weights]
    assert errors[0] < errors[1] < errors[2]


def check_sparsity(left):
    assert round(left.w.nbytes / left.w.numel(), 2) == 0.27
    assert formats(left.model) == {"0.weight": "sparse_int8"}
    sums = (left.x.float() - 128) @ left.codes.float().T
    expected = (sums * 0.02 * left.scales).round().add(128).clamp(0, 255)
    assert (left.y - expected).abs().max() <= 1


def check_lora(left):
    assert left.lora == "my-lora"
    assert not packmul.list_loras(left.model)
    assert set(formats(left.model).values()) == {"q4_0", "q6_k", "q8_0"}
    assert set(formats_in("my-lora.gguf").values()) == {"f32"}
    assert formats_in("my-model.gguf")["blk.0.attn_q.weight"] == "q8_0"
    assert packmul.load_tokenizer("my-model.gguf")("Gravity").input_ids


def check_training(left):
    assert all(weight.grad.to_local().any() for weight in left.model.parameters())


def check_migrating(left):
    assert isinstance(left.model[1], left.sparse.Linear)
    assert left.layer(torch.randn(8, 256)).dtype == torch.bfloat16


def check_tensor(left):
    for weight in (left.same, left.state["weight"], left.program.state_dict["weight"]):
        assert torch.equal(weight.to_blocks(), left.w.to_blocks())


def check_tokenizers(left):
    assert packmul.load_tokenizer("my-tokenizer").decode(left.ids) == "Gravity pulls things down."


def check_precision(left):
    expected = left.x.double() @ left.w.dequantize().double().T
    assert error(left.exact, expected) < 1e-5
    assert error(left.fast, expected) < 0.012


def check_devices(left):
    assert error(left.y.cpu(), left.x.double() @ left.w.dequantize().double().T) < 0.012


def check_embeddings(left):
    assert left.vectors.shape == (2, manual_files.WIDTH)
    assert "q4_k" in formats(left.model).values()
    assert formats(left.loaded) == formats(left.model)
    assert set(formats(left.reranker).values()) == {"q8_0"}


def check_encoders(left):
    assert len(packmul.fuse(left.model).fused) == left.model.config.num_hidden_layers
    assert left.states.shape[:2] == left.batch["input_ids"].shape


def check_fusion(left):
    assert len(packmul.fuse(left.model).fused) == left.model.config.num_hidden_layers


#: What must hold of the names and files that a page's examples leave.
CHECKS = {
    "README.md": check_readme,
    "calibration.md": check_calibration,
    "devices.md": check_devices,
    "embeddings.md": check_embeddings,
    "encoders.md": check_encoders,
    "files.md": check_files,
    "formats.md": check_formats,
    "fusion.md": check_fusion,
    "lora.md": check_lora,
    "migrating.md": check_migrating,
    "models.md": check_models,
    "precision.md": check_precision,
    "sparsity.md": check_sparsity,
    "tensor.md": check_tensor,
    "tokenizers.md": check_tokenizers,
    "training.md": check_training,
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    manual_files.write_all(folder)
    return folder


@pytest.fixture
def _readers_folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "reader"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def run_command(words):
    if "packmul" not in words or words[0] in ("pip", "python", "cd", "git"):
        return
    assert words[0] == "packmul", f"start the line with packmul, so that it runs: {words}"
    if ONLY_PARSED.keys() & words:
        _build_parser().parse_args(words[1:])
    else:
        assert main(words[1:]) == 0, words


@each(MANUAL)
@pytest.mark.usefixtures("_readers_folder")
def test_a_pages_examples_run(page):
    names = {}
    with packmul.fallbacks("error"):
        for block in blocks(page):
            assert block.language in LANGUAGES, f"{page.name}:{block.line}"
            if block.language == "python":
                exec(compiled(page, block), names)
            elif block.language == "sh":
                for words in commands(block):
                    run_command(words)
    assert "```" not in prose(page), "a fence is not closed, or has more than a language"
    assert bool(names) == (page.name in CHECKS), "CHECKS lists the pages with Python examples"
    if names:
        CHECKS[page.name](SimpleNamespace(**names))


@each([*MANUAL, *ROOT.glob("CONTRIBUTING.md")])
def test_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, links(page))) == []


def test_the_readme_lists_every_page():
    readme, *pages = MANUAL
    assert set(pages) <= {ROOT / link for link in links(readme)}


def test_every_public_function_is_named():
    words = {word for page in MANUAL for word in re.findall(r"\w+", page.read_text("utf-8"))}
    assert {name for name in packmul.__all__ if name.islower()} <= words


def test_the_tables_give_every_format_with_its_bits():
    stated = {}
    rows = re.findall(r"^\| (`.+?`) \| ([\d., ]+) \|", prose(ROOT / "docs/formats.md"), re.M)
    for names, sizes in rows:
        names, sizes = re.findall(r"\w+", names), [float(size) for size in sizes.split(",")]
        stated |= zip(names, sizes * len(names) if len(sizes) == 1 else sizes, strict=True)
    actual = {name: packmul.format_info(name).bits for name in packmul.formats()}
    assert stated == pytest.approx(actual, abs=0.005)
