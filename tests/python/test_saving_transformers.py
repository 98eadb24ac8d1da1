"""transformers' from_pretrained and save_pretrained with packed weights."""

import copy
import gc
import json
import pickle
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import gguf_models
import packmul
import tiny_models
from packmul import Error, PackedTensor, PackmulConfig
from saved_models import (
    TOKENS,
    assert_same_weights,
    bert,
    file_bytes,
    gpt2,
    llama,
    mixtral,
    output,
    t5,
    weight_bytes,
)

MODELS = [llama, gpt2, t5, bert, mixtral]
Q8 = PackmulConfig("q8_0")


def packed(model, format="q4_k", **options):
    packmul.quantize_model(model, format, progress=False, **options)
    return model


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert_same_weights(loaded, model)
    assert torch.equal(output(loaded), output(model))
    return loaded


@pytest.fixture
def floats(tmp_path):
    llama().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


@pytest.fixture
def saved(tmp_path):
    packed(llama(), "q8_0").save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def load(folder, config=None, **options):
    options |= {"quantization_config": config} if config else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


class TestPackingOnLoad:
    @pytest.mark.parametrize("make", MODELS)
    def test_equals_loading_then_packing(self, make, tmp_path):
        original = make()
        original.save_pretrained(tmp_path)
        with packmul.fallbacks("error"):
            config = PackmulConfig("q4_k")
            model = type(original).from_pretrained(tmp_path, quantization_config=config)
        report = packmul.quantize_model(original, "q4_k", progress=False)
        assert model.quantization_report == report
        assert_same_weights(model, original)
        reloaded(model, tmp_path)

    def test_packs_each_weight_before_it_reads_the_next(self, tmp_path, monkeypatch):
        mixtral().save_pretrained(tmp_path)
        floats_at_once, install = [], transformers.core_model_loading.set_param_for_module

        def counting(model, *args):
            install(model, *args)
            real = (it for it in model.parameters() if it.ndim > 1 and not it.is_meta)
            floats_at_once.append(sum(it.numel() for it in real if type(it) is nn.Parameter))

        monkeypatch.setattr(transformers.core_model_loading, "set_param_for_module", counting)
        packmul.from_pretrained(tmp_path, "q8_0", dtype=torch.bfloat16, progress=False)
        assert max(floats_at_once) == 4 * 64  # the router

    def test_layer_formats_keep_their_order_and_the_filter_applies(self, floats):
        patterns = {"up_proj": "q5_0", "mlp.*": "q4_0", "embed_tokens": None}
        config = PackmulConfig(
            "q8_0", layer_formats=patterns, filter=lambda n, _: "o_proj" not in n
        )
        model = load(floats, config)
        layer = model.model.layers[0]
        assert (layer.mlp.up_proj.weight.format, layer.mlp.down_proj.weight.format) == (
            "q5_0",
            "q4_0",
        )
        assert type(layer.self_attn.o_proj.weight) is type(model.lm_head.weight) is nn.Parameter
        assert_same_weights(pickle.loads(pickle.dumps(model)), model)
        again = reloaded(model, floats).config.quantization_config
        assert list(again.layer_formats.items()) == list(patterns.items())

    def test_a_head_that_differs_from_the_embedding_it_is_said_to_be_tied_to(self, tmp_path):
        original = t5()
        original.lm_head.weight = nn.Parameter(torch.randn(100, 64))
        original.save_pretrained(tmp_path)
        config = PackmulConfig("q4_0", layer_formats={"lm_head": "q8_0"})
        model = type(original).from_pretrained(tmp_path, quantization_config=config)
        assert (model.shared.weight.format, model.lm_head.weight.format) == ("q4_0", "q8_0")
        reloaded(model, tmp_path)

    def test_a_new_or_resized_head_stays_trainable(self, floats):
        loader = transformers.AutoModelForSequenceClassification
        model = loader.from_pretrained(floats, quantization_config=PackmulConfig("q8_0", pure=True))
        assert "not in the checkpoint" in model.quantization_report["score"].reason
        assert model.score.weight.requires_grad
        loader.from_pretrained(floats).save_pretrained(floats / "two")
        options = {"num_labels": 5, "quantization_config": Q8}
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            loader.from_pretrained(floats / "two", **options)
        model = loader.from_pretrained(floats / "two", ignore_mismatched_sizes=True, **options)
        assert (type(model.score.weight), len(model.score.weight)) == (nn.Parameter, 5)

    def test_a_weight_that_cannot_be_packed_is_named(self, tmp_path):
        model = llama()
        model.model.layers[0].mlp.up_proj.weight.data[3, 4] = torch.nan
        model.save_pretrained(tmp_path)
        with pytest.raises(Error, match=r"cannot pack model\.layers\.0\.mlp\.up_proj\.weight"):
            load(tmp_path, Q8)

    def test_bad_settings(self, floats):
        with pytest.raises(Error, match="q4_k"):
            PackmulConfig("q4k")
        with pytest.raises(Error, match="needs a format"):
            load(floats, PackmulConfig(None))
        with pytest.raises(Error, match="'up_prog' matches no"):
            load(floats, PackmulConfig("q8_0", layer_formats={"up_prog": None}))


@pytest.mark.parametrize("source", ["floats", "saved"])
class TestLoadedModel:
    @pytest.fixture
    def open_model(self, source, request):
        folder = request.getfixturevalue(source)
        return lambda **options: load(folder, Q8 if source == "floats" else None, **options)

    def test_memory_counts_packed_bytes(self, open_model):
        size = weight_bytes(open_model())
        assert size < weight_bytes(llama()) / 3
        model = open_model(device_map="auto", max_memory={"cpu": 2 * size})
        assert model.get_memory_footprint(return_buffers=False) == size
        assert output(model).isfinite().all()
        with pytest.raises(Error, match=r"on 'disk'.*max_memory"):
            open_model(device_map="auto", max_memory={"cpu": size // 2})

    def test_casts_keep_bytes_and_ties(self, open_model):
        model = open_model(dtype=torch.bfloat16)
        assert {it.dtype for it in model.parameters()} == {torch.bfloat16}
        blocks = model.lm_head.weight.to_blocks()
        assert output(model.half()).dtype == torch.float16
        assert output(model.float()).dtype == torch.float32
        assert output(model.to(torch.bfloat16)).dtype == torch.bfloat16
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model.lm_head.weight.to_blocks(), blocks)

    def test_copies(self, open_model):
        model = open_model()
        assert_same_weights(copy.deepcopy(model), model)
        assert torch.equal(output(pickle.loads(pickle.dumps(model))), output(model))

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_leaves_no_file_mapped(self, open_model, tmp_path):
        model = open_model()
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        assert output(model).isfinite().all()

    def test_dequantize_gives_an_ordinary_model(self, open_model, tmp_path):
        model = open_model()
        values = model.lm_head.weight.dequantize()
        model = model.dequantize()
        assert {type(it) for it in model.parameters()} == {nn.Parameter}
        assert torch.equal(model.lm_head.weight, values)
        assert not hasattr(reloaded(model, tmp_path / "dense").config, "quantization_config")

    def test_dequantize_after_saving(self, open_model, tmp_path):
        model = open_model()
        values = model.lm_head.weight.dequantize()
        model.save_pretrained(tmp_path / "packed")
        assert torch.equal(model.dequantize().lm_head.weight, values)

    def test_adapters_train_save_and_load(self, open_model, tmp_path):
        model = peft.get_peft_model(open_model(), peft.LoraConfig(target_modules=["up_proj"]))
        assert type(model.model.model.layers[0].mlp.up_proj) is peft.tuners.lora.Linear
        before = output(model)
        train(model, tmp_path, gradient_checkpointing=True)
        assert not torch.equal(output(model.eval()), before)
        again = open_model()
        again.load_adapter(tmp_path / "checkpoint-2")
        assert torch.equal(output(again), output(model))
        again.save_pretrained(tmp_path / "adapter")
        assert file_bytes(tmp_path / "adapter") < 20_000


def train(model, folder, resume=False, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, learning_rate=0.01, use_cpu=True, disable_tqdm=True, **options
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)


class TestRoundTrip:
    @pytest.mark.parametrize("make", [*MODELS, lambda: gpt2().bfloat16()])
    def test_quantize_model(self, make, tmp_path):
        model = packed(make())
        config = model.config.to_dict()
        with packmul.fallbacks("error"):
            loaded = reloaded(model, tmp_path)
        assert "quantization_config" not in config | model.config.to_dict()
        assert file_bytes(tmp_path) < weight_bytes(model) + 15_000
        assert_same_weights(packmul.from_pretrained(tmp_path), model)
        reloaded(loaded, tmp_path, max_shard_size="5KB")

    def test_tied_weights_are_stored_once(self, saved):
        stored = safetensors.torch.load_file(saved / "model.safetensors")
        assert [key for key in stored if "embed" in key or "head" in key] == [
            "model.embed_tokens.weight",
            "model.embed_tokens.weight.packmul",
        ]

    def test_by_hand(self, tmp_path):
        model = llama()
        first, second = (layer.mlp for layer in model.model.layers)
        weight = packmul.quantize(first.up_proj.weight, "q4_0").scaled(0.5)
        first.up_proj.weight = nn.Parameter(weight, requires_grad=False)
        second.up_proj.weight = nn.Parameter(weight.clone(), requires_grad=False)
        # Leaves the embedding, to which it was tied, in float.
        model.lm_head.weight = nn.Parameter(packmul.quantize(model.lm_head.weight, "q8_0"), False)
        packmul.fuse(model)
        reloaded(model, tmp_path)

    @pytest.mark.parametrize("case", gguf_models.CASES)
    def test_from_a_gguf(self, case, tmp_path):
        file = gguf_models.write_case(tmp_path / "model.gguf", case)
        model = packmul.from_pretrained(file, progress=False)
        model.save_pretrained(tmp_path)
        loaded = packmul.from_pretrained(tmp_path)
        assert_same_weights(loaded, model)
        assert torch.equal(gguf_models.outputs(loaded), gguf_models.outputs(model))

    def test_assigned_state_dicts(self, saved, tmp_path):
        model = load(saved)
        model.load_state_dict(llama().state_dict(), assign=True)
        model.tie_weights()
        assert not hasattr(reloaded(model, tmp_path / "a").config, "quantization_config")
        model.load_state_dict(load(saved).state_dict(), assign=True)
        model.tie_weights()
        assert isinstance(reloaded(model, tmp_path / "b").lm_head.weight, PackedTensor)

    def test_a_packed_weight_that_the_model_would_leave_out(self, tmp_path):
        model = packed(gpt2(), pure=True)
        model._keys_to_ignore_on_save = ["transformer.wpe.weight"]
        reloaded(model, tmp_path)

    def test_a_given_state_dict_is_what_is_saved(self, tmp_path):
        other = packed(llama(), "q5_0")
        packed(llama()).save_pretrained(tmp_path, state_dict=other.state_dict())
        assert_same_weights(load(tmp_path), other)

    @pytest.mark.parametrize("make", [gpt2, mixtral])
    def test_load_into(self, make, tmp_path):
        original = packed(make())
        original.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
        model = make()
        packmul.load_into(model, tmp_path / "saved", progress=False)
        assert_same_weights(model, original)
        reloaded(model, tmp_path / "again")

    @pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
    @pytest.mark.parametrize(("make", "layer"), [(llama, "up_proj"), (gpt2, "c_fc")])
    def test_after_a_merge_and_with_adapters(self, make, layer, tmp_path):
        lora = peft.LoraConfig(
            target_modules=[layer], init_lora_weights=False, fan_in_fan_out=make is gpt2
        )
        model = peft.get_peft_model(packed(make()), lora).merge_and_unload()
        weight = next(it for name, it in model.named_parameters() if layer in name)
        weight.add_adapter(
            "style", torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2), 0.1
        )
        loaded = reloaded(model, tmp_path, max_shard_size="20KB")
        again = next(it for name, it in loaded.named_parameters() if layer in name)
        assert torch.equal(again.delta, weight.delta)

    @pytest.mark.parametrize("make", [gpt2, bert, mixtral])
    def test_with_and_without_the_head(self, make, tmp_path):
        model = packed(make())
        model.save_pretrained(tmp_path / "whole")
        base = transformers.AutoModel.from_pretrained(tmp_path / "whole")
        assert torch.equal(output(base), output(model.base_model))
        model.base_model.save_pretrained(tmp_path / "base")
        whole = type(model).from_pretrained(tmp_path / "base")
        assert_same_weights(whole.base_model, model.base_model)

    def test_layers_that_transformers_keeps_in_float32(self, tmp_path):
        packed(t5()).save_pretrained(tmp_path)
        model = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
        dense = model.encoder.block[0].layer[1].DenseReluDense
        assert (dense.wi_0.weight.dtype, dense.wo.weight.dtype) == (torch.float16, torch.float32)

    def test_trainer_resumes_without_adapters(self, tmp_path):
        model = packed(llama())
        start = copy.deepcopy(model)
        train(model, tmp_path, save_steps=1)
        assert not torch.equal(model.model.norm.weight, start.model.norm.weight)
        train(start, tmp_path, resume=str(tmp_path / "checkpoint-1"))
        assert_same_weights(start, model)


class TestRefusals:
    def test_a_newer_version(self, saved):
        config = json.loads((saved / "config.json").read_text())
        config["quantization_config"]["version"] = 7
        (saved / "config.json").write_text(json.dumps(config))
        with pytest.raises(Error, match=r"version 7.*Upgrade packmul"):
            load(saved)

    def test_a_half_downloaded_file(self, saved):
        file = saved / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-10_000])
        with pytest.raises(Error, match=r"model\.safetensors: tensor '.*' is cut off"):
            load(saved)

    def test_blocks_of_another_size(self, saved):
        file, name = saved / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
        tensors = safetensors.torch.load(file.read_bytes())
        safetensors.torch.save_file(tensors | {name: tensors[name][:-1]}, file)
        with pytest.raises(Error, match=rf"model\.safetensors: tensor '{name}'"):
            load(saved)

    def test_a_model_of_another_size(self, saved):
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            load(saved, intermediate_size=128)

    def test_a_model_on_meta(self, tmp_path):
        with pytest.raises(Error, match="on meta"):
            packed(llama()).to("meta").save_pretrained(tmp_path)


def test_without_packmul_it_is_refused_and_a_late_import_is_enough(saved, run_python):
    printed = run_python(f"""
        import transformers
        def load():
            return transformers.AutoModelForCausalLM.from_pretrained({str(saved)!r})
        try:
            load()
        except RuntimeError:
            print("refused")
        import packmul
        print(load().lm_head.weight.format)
    """)
    assert printed.split() == ["refused", "q8_0"]


def test_a_shallow_copy_outlives_its_original():
    original = tiny_models.build("llama")
    packmul.quantize_model(original, "q8_0", progress=False)
    twin, state = copy.copy(original), original.state_dict()
    del original
    gc.collect()
    assert not copy.deepcopy(twin).load_state_dict(state).missing_keys
