"""Folders, and repositories on a stand-in for the Hub that the real client talks to."""

import pytest
import torch

import packmul
from hub_stand_in import serving

TENSORS = {"a": torch.zeros(8), "b": torch.ones(8)}


def test_a_folder_needs_a_name_only_among_several_models(tmp_path):
    with pytest.raises(packmul.Error, match=r"holds no \.gguf file"):
        packmul.load(tmp_path)
    parts = packmul.save(TENSORS, tmp_path / "big.gguf", split_bytes=32)
    (tmp_path / "._big.gguf").touch()
    assert list(packmul.load(tmp_path)) == ["a", "b"]
    assert packmul.save(packmul.load(tmp_path), parts[0], split_bytes=32) == parts
    packmul.save({}, tmp_path / "small.gguf")
    with pytest.raises(packmul.Error, match=r"them: 'big-00001-of-00002\.gguf', 'small\.gguf'\."):
        packmul.load(tmp_path)
    assert len(packmul.load(tmp_path, "small.gguf")) == 0


@pytest.mark.parametrize("source", ["model.gguf", "models/model.gguf", "./a/b", "a/b/c"])
def test_a_missing_path_is_not_a_repository(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("packmul.checkpoints.source.HubFolder", None)
    with pytest.raises(packmul.Error, match="there is no such file or folder"):
        packmul.load(source)


def test_a_vision_projector_is_no_second_model(tmp_path):
    packmul.save({"projector": torch.ones(8)}, tmp_path / "mmproj-F16.gguf")
    assert list(packmul.load(tmp_path)) == ["projector"]
    packmul.save(TENSORS, tmp_path / "model-F16.gguf")
    assert list(packmul.load(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("name", ["config.json", "model_index.json", "adapter_config.json"])
def test_a_gguf_converts_whatever_settings_lie_beside_it(name, tmp_path):
    (folder := tmp_path / "model").mkdir()
    packmul.save(TENSORS, folder / "m.gguf")
    (folder / name).write_text('{"quantization_config": {"quant_method": "hqq"}}')
    packmul.convert(folder, tmp_path / "out.gguf")
    assert list(packmul.load(tmp_path / "out.gguf")) == ["a", "b"]
    with pytest.raises(packmul.Error, match="would overwrite"):
        packmul.convert(folder, folder / name)


@pytest.mark.parametrize("other", ["old.gguf", "head.safetensors"])
@pytest.mark.parametrize(
    "pickle", ["pytorch_model.bin", "pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"]
)
def test_a_file_beside_a_pickled_model_does_not_stand_in_for_it(pickle, other, tmp_path):
    packmul.save(TENSORS, tmp_path / other)
    (tmp_path / pickle).write_text("the model")
    for output in "out.gguf", pickle:
        with pytest.raises(packmul.Error, match=r"may be another\. Name a file with --file"):
            packmul.convert(tmp_path, tmp_path / output)
    assert (tmp_path / pickle).read_text() == "the model"
    packmul.convert(tmp_path, tmp_path / "out.gguf", filename=other)
    assert list(packmul.load(tmp_path / "out.gguf")) == ["a", "b"]


def test_shards_that_count_from_zero_need_their_index(tmp_path):
    for number, (name, tensor) in enumerate(TENSORS.items()):
        packmul.save({name: tensor}, tmp_path / f"model-{number:05}-of-00001.safetensors")
    for use in packmul.load, lambda folder: packmul.convert(folder, folder / "out.gguf"):
        with pytest.raises(packmul.Error, match="has no index"):
            use(tmp_path)


def test_a_tag_picks_a_format_and_the_cache_serves_it_offline(tmp_path, run_python):
    names = "m-Q4_0", "m-IQ4_0", "m.q4_k_m", "m-Q4_K", "BF16/m-BF16", "m-F16", "mmproj-F16"
    names += ("mmproj-Q5_K_M",)
    files = {}
    for name in names:
        (path,) = packmul.save(TENSORS, tmp_path / "m.gguf", metadata={"general.name": name})
        files[f"{name}.gguf"] = path.read_bytes()
    code = """
        import packmul
        def name(tag, **options):
            try:
                file = packmul.load(f"org/model:{tag}", revision="v1", **options)
                return file.metadata["general.name"]
            except packmul.Error as error:
                return error
        print(*map(name, "q4_0 Q4_K_M Q4_K bf16 F16".split()))
        print(name("Q4_K_M", local_files_only=True))
        print(name("Q5_K_M"))
        print(name("IQ4_0", local_files_only=True))
    """
    with serving(files, tmp_path) as variables:
        online, offline, absent, not_cached = run_python(code, **variables).splitlines()
    assert (online, offline) == ("m-Q4_0 m.q4_k_m m-Q4_K BF16/m-BF16 m-F16", "m.q4_k_m")
    assert "holds no Q5_K_M model. It has: 'BF16/m-BF16.gguf', " in absent
    assert "holds no IQ4_0 model" in not_cached


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "Q4").mkdir()
    parts = packmul.save(TENSORS, tmp_path / "Q4" / "m.gguf", split_bytes=32)
    files = {f"Q4/{part.name}": part.read_bytes() for part in parts}
    with serving(files, tmp_path) as variables:
        yield variables


def test_a_repository_gives_every_part(hub, run_python):
    code = """
        import packmul
        part = "Q4/m-00002-of-00002.gguf"
        print(packmul.load("org/model", part, revision="v1")["a"].sum().item())
        print(packmul.load("org/model", revision="v1")["b"].sum().item())
        print(len(packmul.load("org/model", part, revision="v1", local_files_only=True)))
        try:
            packmul.load("org/model", "other.gguf", revision="v1")
        except packmul.Error as error:
            print(error)
    """
    *values, error = run_python(code, **hub).splitlines()
    assert values == ["0.0", "8.0", "2"]
    assert "the Hub repository 'org/model' did not give 'other.gguf': " in error


def test_offline_a_missing_tag_is_laid_to_the_cache(tmp_path):
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": "a" * 40}
    with pytest.raises(packmul.Error, match="the cache lacks the list of files"):
        packmul.load("org/model:Q4_0", **options)
    (snapshot := tmp_path / "models--org--model/snapshots" / ("a" * 40)).mkdir(parents=True)
    packmul.save(TENSORS, snapshot / "m-Q8_0.gguf")
    assert len(packmul.load("org/model:Q8_0", **options)) == len(TENSORS)
    with pytest.raises(packmul.Error, match=r"not reached, and the cached part of .* no Q4_0"):
        packmul.load("org/model:Q4_0", **options)
