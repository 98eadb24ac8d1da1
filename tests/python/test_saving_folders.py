"""Other libraries' saves of packed models: whole or not at all, and with nothing stale."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import accelerate
import diffusers
import peft
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import packmul
from packmul import Error, PackedTensor
from saved_models import assert_same_tensors, assert_same_weights, bert, llama
from test_saving_diffusers import pipeline, unet

SHARDED = {"max_shard_size": "60KB"}
TEXTS = ["a b c", "c c a b a"]


def packed(model, **options):
    packmul.quantize_model(model, "q8_0", progress=False, **options)
    return model


def changed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 100
    return model


def contents(folder):
    paths = folder.rglob("*")
    return {str(it.relative_to(folder)): it.is_file() and it.read_bytes() for it in paths}


@contextmanager
def failing_past(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(Error, match="too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("make", [llama, unet])
class TestModels:
    @pytest.mark.parametrize("variant", [None, "fp16"])
    @pytest.mark.parametrize("new", [{}, SHARDED], ids=["whole", "sharded"])
    @pytest.mark.parametrize("old", [{}, {"max_shard_size": "100KB"}], ids=["whole", "sharded"])
    def test_over_the_source_is_as_into_a_new_folder(self, make, old, new, variant, tmp_path):
        model, source = make(), tmp_path / "source"
        model.save_pretrained(source, variant=variant, **old)
        model = packed(type(model).from_pretrained(source, variant=variant))
        for folder in source, tmp_path / "new":
            model.save_pretrained(folder, variant=variant, **new)
        assert contents(source) == contents(tmp_path / "new")
        assert_same_weights(type(model).from_pretrained(source, variant=variant), model)

    @pytest.mark.parametrize("old", [{}, SHARDED], ids=["whole", "sharded"])
    def test_a_failed_save_changes_nothing(self, make, old, tmp_path):
        (model := make()).save_pretrained(tmp_path, **old)
        before = contents(tmp_path)
        for folder in tmp_path, tmp_path / "new":
            with failing_past(20_000):
                packed(model).save_pretrained(folder)
        assert contents(tmp_path) == before

    def test_a_dequantized_model_replaces_its_packed_source(self, make, tmp_path):
        packed(model := make()).save_pretrained(tmp_path)
        (model := type(model).from_pretrained(tmp_path)).dequantize()
        before = contents(tmp_path)
        with failing_past(20_000):
            model.save_pretrained(tmp_path)
        assert contents(tmp_path) == before
        model.save_pretrained(tmp_path, **SHARDED)
        assert_same_weights(type(model).from_pretrained(tmp_path), model)

    def test_other_files_and_the_targets_of_links_stay(self, make, tmp_path):
        model, cache, links = make(), tmp_path / "cache", tmp_path / "links"
        model.save_pretrained(cache)
        model.save_pretrained(cache, variant="fp16", **SHARDED)
        for name in "adapter_model.safetensors", "model.json", "model.safetensors.old", "a.bin":
            (cache / name).write_text("mine")
        shutil.copytree(cache, links, copy_function=os.symlink)
        before = contents(cache)
        packed(model).save_pretrained(links, **SHARDED)
        assert contents(cache) == before
        assert len(before.keys() - contents(links).keys()) == 1
        assert_same_weights(type(model).from_pretrained(links), model)

    def test_shards_of_two_saves_do_not_load_as_one(self, make, tmp_path):
        for name in "ab":
            (model := packed(changed(make()))).save_pretrained(tmp_path / name, **SHARDED)
        shutil.copy(max((tmp_path / "b").glob("*.safetensors")), tmp_path / "a")
        for load in type(model).from_pretrained, packmul.load:
            with pytest.raises(Error, match="comes from another save"):
                load(tmp_path / "a")

    def test_a_file_that_is_overwritten_while_it_is_packed(self, make, tmp_path):
        (model := make()).save_pretrained(tmp_path)
        (path,) = tmp_path.glob("*.safetensors")
        os.utime(path, (1e9, 1e9))

        def overwrite(*_):
            with path.open("rb+") as file:
                file.seek(-4, os.SEEK_END)
                file.write(bytes(4))
            return True

        config = packmul.PackmulConfig("q8_0", filter=overwrite)
        with pytest.raises(Error, match=rf"{path.name}.* overwritten"):
            type(model).from_pretrained(tmp_path, quantization_config=config)

    def test_the_hub_gets_the_finished_files(self, make, tmp_path, monkeypatch):
        model, uploaded = packed(make()), {}

        def create(repository, **_):
            return SimpleNamespace(repo_id=repository)

        def commit(repo_id, operations, **_):
            uploaded[repo_id] = {
                it.path_in_repo: Path(it.path_or_fileobj).read_bytes() for it in operations
            }

        def upload(repo_id, folder_path, **_):
            uploaded[repo_id] = contents(Path(folder_path))

        def card(*_, **__):
            return SimpleNamespace(save=lambda path: Path(path).write_text("card"))

        api = SimpleNamespace(create_repo=create, create_commit=commit)
        for module in transformers.modeling_utils, transformers.utils.hub:
            monkeypatch.setattr(module, "hf_api", lambda: api)
        monkeypatch.setattr(transformers.modeling_utils, "create_and_tag_model_card", card)
        monkeypatch.setattr(diffusers.models.modeling_utils, "create_repo", create)
        for name in "load_or_create_model_card", "populate_model_card":
            monkeypatch.setattr(diffusers.models.modeling_utils, name, card)
        monkeypatch.setattr(diffusers.utils.hub_utils, "upload_folder", upload)
        model.save_pretrained(str(tmp_path / "mine"), push_to_hub=True, **SHARDED)
        assert uploaded == {"mine": contents(tmp_path / "mine")}
        assert_same_weights(type(model).from_pretrained(tmp_path / "mine"), model)


def test_over_another_tools_checkpoint(tmp_path):
    """Its settings stay in the folder, and must no longer count."""
    (model := llama()).save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    packed(model).save_pretrained(tmp_path)
    assert_same_weights(packmul.from_pretrained(tmp_path), model)
    assert packmul.load(tmp_path).keys() <= model.state_dict().keys()


def test_an_old_gguf_does_not_win_over_a_packed_model(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    packmul.save(model.state_dict(), tmp_path / "old.gguf")
    assert packmul.load(tmp_path).path.name == "old.gguf"
    packed(changed(model)).save_pretrained(tmp_path)
    with pytest.raises(Error, match=r"Name one of them: 'old\.gguf', 'model\.safetensors'"):
        packmul.load_into(llama(), tmp_path)
    assert_same_weights(packmul.from_pretrained(tmp_path), model)


def test_old_shards_do_not_win_over_a_single_file(tmp_path):
    llama().save_pretrained(tmp_path, **SHARDED)
    packmul.save(tensors := packed(llama()).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(Error, match=r"Name one of them: .*index\.json', 'model\.safetensors'"):
        packmul.load(tmp_path)
    assert_same_tensors(dict(packmul.load(tmp_path, "model.safetensors")), tensors)


def test_old_safetensors_do_not_win_over_a_new_pickle(tmp_path):
    (model := unet()).save_pretrained(tmp_path, **SHARDED)
    packed(model).save_pretrained(tmp_path, safe_serialization=False)
    assert_same_weights(type(model).from_pretrained(tmp_path), model)


@pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
def test_a_merged_model_is_not_saved_beside_its_adapter(tmp_path):
    """transformers would add the adapter a second time."""
    tuned = peft.get_peft_model(packed(llama()), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(Error, match=r"adapter_config\.json.*another folder"):
        tuned.merge_and_unload().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_interrupt_among_the_renames_still_gives_the_new_model(tmp_path, monkeypatch):
    (model := llama()).save_pretrained(tmp_path)
    replace = Path.replace

    def replace_and_interrupt(*paths):
        replace(*paths)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        packed(model).save_pretrained(tmp_path, **SHARDED)
    assert_same_weights(type(model).from_pretrained(tmp_path), model)


def test_a_file_that_cannot_be_replaced_stops_the_save_before_any_is(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").mkdir()
    before = contents(tmp_path)
    with pytest.raises(Error, match=r"index\.json.*no regular file"):
        packed(model).save_pretrained(tmp_path, **SHARDED)
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without names")
def test_a_killed_save_leaves_the_old_model_and_no_weights(tmp_path):
    llama().save_pretrained(tmp_path, **SHARDED)
    before = contents(tmp_path)
    code = """if True:
        import os, signal, sys, packmul
        model = packmul.from_pretrained(sys.argv[1], "q8_0")
        # transformers asks for this between the last shard and the index.
        model.num_parameters = lambda: os.kill(os.getpid(), signal.SIGKILL)
        model.save_pretrained(sys.argv[1], max_shard_size="30KB")
    """
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGKILL
    after = contents(tmp_path)
    assert after.items() >= before.items()
    left = after.keys() - before.keys()
    assert {Path(it).name for it in left if after[it]} == {"config.json", "generation_config.json"}
    assert not any(it.startswith(".") for it in left)


def test_a_pipeline_is_saved_whole_or_not_at_all(tmp_path):
    (pipe := pipeline()).save_pretrained(tmp_path)
    before = contents(tmp_path)
    packed(pipe.text_encoder), packed(pipe.unet), changed(pipe.vae)
    pipe.save_pretrained(tmp_path / "new")
    largest = max(len(it or b"") for it in contents(tmp_path / "new").values())
    shutil.rmtree(tmp_path / "new")
    with failing_past(largest - 1):
        pipe.save_pretrained(tmp_path)
    assert contents(tmp_path) == before

    pipe.save_pretrained(tmp_path, **SHARDED)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, tokenizer=None)
    for name in "unet", "text_encoder", "vae":
        assert_same_weights(getattr(loaded, name), getattr(pipe, name))
    assert not list(tmp_path.glob("*/diffusion_pytorch_model.safetensors"))


def test_accelerates_save_model(tmp_path):
    model, accelerator = packed(llama()), accelerate.Accelerator(cpu=True)
    accelerator.save_model(llama(), tmp_path / "a")
    before = contents(tmp_path)
    with failing_past(5000):
        accelerator.save_model(model, tmp_path / "a", **SHARDED)
    assert contents(tmp_path) == before
    accelerator.save_model(model, tmp_path / "a", **SHARDED)
    assert_same_tensors(dict(packmul.load(tmp_path / "a")), model.state_dict())
    accelerator.save_model(packed(changed(llama())), tmp_path / "b", **SHARDED)
    shutil.copy(max((tmp_path / "b").glob("*.safetensors")), tmp_path / "a")
    with pytest.raises(Error, match="comes from another save"):
        packmul.load(tmp_path / "a")


class TestSentenceTransformers:
    @pytest.fixture(params=["bert", "static"])
    def model(self, request, tmp_path):
        words = {word: i for i, word in enumerate(["[PAD]", "a", "b", "c"])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        if request.param == "static":
            width = 64
            first = [modules.StaticEmbedding(backend, torch.randn(4, width))]
        else:
            (encoder := bert()).save_pretrained(tmp_path / "bert")
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=backend, pad_token="[PAD]"
            )
            tokenizer.save_pretrained(tmp_path / "bert")
            width = encoder.config.hidden_size
            first = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(width)]
        model = SentenceTransformer(modules=[*first, modules.Dense(width, 4096)], device="cpu")
        model.save(str(tmp_path / "saved"), create_model_card=False)
        assert isinstance(packed(model, pure=True)[-1].linear.weight, PackedTensor)
        return model

    @pytest.mark.parametrize("folder", ["saved", "new"])
    def test_it_loads_as_it_was_saved(self, model, folder, tmp_path):
        model.save(str(tmp_path / folder))
        loaded = SentenceTransformer(str(tmp_path / folder), device="cpu")
        assert_same_weights(loaded, model)
        assert (loaded.encode(TEXTS) == model.encode(TEXTS)).all()

    @pytest.mark.parametrize("folder", ["saved", "new"])
    def test_a_failure_in_the_last_module_changes_nothing(self, model, folder, tmp_path):
        before = contents(tmp_path)
        with failing_past(model[-1].linear.weight.nbytes):
            model.save(str(tmp_path / folder))
        assert contents(tmp_path) == before
