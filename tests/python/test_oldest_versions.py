"""A library that is older than pyproject.toml allows is named. `make test-oldest` tries those."""

import sys
from importlib import metadata

import pytest
from torch import nn

import packmul
from packmul._base.imports import import_optional, oldest_versions, plug
from tiny_models import build

LIBRARIES = "accelerate diffusers gguf huggingface-hub peft safetensors tokenizers transformers"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts the record of a release before that of the installed one."""

    def install(name, version):
        (record := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        assert metadata.version(name) == version

    return install


def test_each_library_has_an_oldest_version():
    assert oldest_versions().keys() >= set(LIBRARIES.split())


def test_an_old_transformers_is_named(install, tmp_path):
    model = build("vit")
    model.save_pretrained(tmp_path)
    install("transformers", "4.57.6")
    wanted = rf"transformers {oldest_versions()['transformers']} or later.* 4\.57\.6"
    for load in (packmul.from_pretrained, packmul.load_tokenizer):
        with pytest.raises(packmul.Error, match=wanted):
            load(tmp_path)
    with pytest.raises(packmul.Error, match=wanted):
        packmul.load_into(model, tmp_path)


def test_an_old_client_of_the_hub_is_named(install):
    install("huggingface_hub", "0.36.0")
    with pytest.raises(packmul.Error, match=r"needs huggingface_hub [\d.]+ or later.* 0\.36\.0"):
        packmul.add_lora(nn.Linear(2, 2), "org/model", local_files_only=True)


def test_a_build_from_the_source_of_the_oldest_version_will_do(install):
    install("gguf", f"{oldest_versions()['gguf']}.dev0")
    assert import_optional("gguf", "this") is sys.modules["gguf"]


def test_an_old_library_that_packmul_only_extends_still_imports(install, monkeypatch):
    install("peft", "0.1.0")
    monkeypatch.setitem(sys.modules, "peft.part", part := object())
    extended = []
    with pytest.warns(UserWarning, match=r"packmul needs peft [\d.]+ or later.* 0\.1\.0"):
        plug("peft.part", extended.append)
    assert extended == [part]
