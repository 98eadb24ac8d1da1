"""The rules behind a format's name, and that every way to pack a model follows them."""

import json
import os

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import llama_cpp_oracle as oracle
import packmul
from accuracy import error
from packmul import Error, PackedTensor, PackmulConfig
from packmul.calibration import measure_importance, save_importance
from packmul.converter import source
from packmul.converter.constraints import constrained
from packmul.converter.inputs import safetensors_source
from packmul.models.parameters import plan_model
from packmul.models.plan import FEW_LEVELS, ModelRecipe
from packmul.recipe.mixtures import mixture_names, writable_formats
from packmul.recipe.places import Matrix
from tiny_models import FLUX, formats

WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 8}
DECODER = WIDE | {"vocab_size": 640, "num_hidden_layers": 3, "num_key_value_heads": 2}
TOKENS = {f"{kind}_token_id": 0 for kind in ("bos", "eos", "pad", "decoder_start")}
WHISPER = {"vocab_size": 64, "d_model": 256, "num_mel_bins": 8, "max_source_positions": 10}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 256}
GPT2 = {"vocab_size": 640, "n_embd": 256, "n_layer": 3, "n_head": 4}
EXPERTS = DECODER | {"intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
EXPERTS |= {"num_local_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True, "head_dim": 32}),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 640, "d_model": 256, "d_kv": 32, "d_ff": 256, "num_layers": 2},
    ),
    "bert": ("BertForSequenceClassification", WIDE | {"vocab_size": 64, "num_hidden_layers": 3}),
    "whisper": ("WhisperForConditionalGeneration", WHISPER | TOKENS),
    "gpt2 scores": ("GPT2ForSequenceClassification", GPT2),
    "openai gpt": ("OpenAIGPTLMHeadModel", GPT2),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32}),
    "gpt-oss": ("GptOssForCausalLM", EXPERTS),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "granite": ("GraniteMoeForCausalLM", EXPERTS),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 32, "hidden_sizes": [128, 1024], "depths": [1, 1], "num_labels": 300},
    ),
}


def build(family):
    name, settings = MODELS[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    if family == "gpt2":  # as the real one has
        model.transformer.ln_f.weight.data[:3] = 15
    return model


def pack(model, format="q4_k", **options):
    return packmul.quantize_model(model, format, progress=False, **options)


def convert(folder, format="q4_k", **options):
    path = folder / "out.gguf"
    return path, packmul.convert(folder, path, format, progress=False, **options)


def formats_both_ways(model, folder):
    """Of its matrices, which `convert` and `quantize_model` must agree on."""
    save_file(model.state_dict(), folder / "model.safetensors")
    stored = {it.name: it.format for it in convert(folder)[1].tensors}
    report = pack(model)
    assert [stored[it.name] for it in report] == [it.format or "f32" for it in report]
    return [it.format for it in report]


def assert_same(model, expected):
    assert formats(model) == formats(expected) != {}
    for name, weight in expected.named_parameters():
        assert torch.equal(model.get_parameter(name).dequantize(), weight.dequantize()), name


class TestOneMeaning:
    @pytest.mark.parametrize(
        ("family", "format"),
        [
            *((family, "q4_k") for family in MODELS),
            *(("llama", "iq4_xs"), ("gpt2", "Q3_K_L"), ("t5", "q3_k"), ("tied", "nvfp4")),
            *((family, "nvfp4") for family in ("llama", "gpt2", "gpt-oss", "mixtral")),
        ],
    )
    def test_weight_for_weight(self, family, format, tmp_path):
        expected = build(family)
        if format == "nvfp4":  # so small that each needs a tensor scale, and each expert another
            for matrix in (it for it in expected.parameters() if it.ndim > 1):
                matrix.data /= 4
                matrix.data[0] /= 4
        expected.save_pretrained(tmp_path)
        pack(expected, format)
        assert_same(packmul.from_pretrained(tmp_path, format, progress=False), expected)
        config = PackmulConfig(format)
        assert_same(type(expected).from_pretrained(tmp_path, quantization_config=config), expected)

        has_layout = family in ("llama", "tied", "gemma2", "gpt2", "t5")
        if has_layout:
            oracle.byte_level_tokenizer(use_regex=True).save_pretrained(tmp_path)
        path, report = convert(tmp_path, format)
        assert report.layout == ("llama.cpp" if has_layout else "state_dict")
        packmul.load_into(loaded := build(family), path, progress=False)
        assert_same(loaded, expected)

    @pytest.mark.parametrize("family", MODELS)
    def test_each_name_gives_one_plan(self, family, tmp_path):
        """Without quantizing, which for all names would take minutes."""
        (model := build(family)).save_pretrained(tmp_path)
        files = safetensors_source(
            tmp_path, keep_names=False, architecture=None, pre_tokenizer=None
        )
        names = {*writable_formats(), *mixture_names()}
        for name in sorted(it for it in names if it not in FEW_LEVELS):
            recipe = ModelRecipe(name, None, None, is_calibrated=True)
            plan = plan_model(model, recipe, before_loading=True)
            expected = {it.tensor.name: it.requested for it in plan if it.requested}
            for decision in recipe.plan(constrained(files), ()):
                tensor = decision.tensor
                own_name = tensor.matrix.names[0] if tensor.slots else tensor.origin
                if files.is_for_llama_cpp and Matrix((tensor.name,), ()).is_position_table:
                    assert (decision.format, tensor.kept_format) == (
                        None,
                        "f32",
                    )  # all that llama.cpp takes
                else:
                    assert decision.requested == expected.get(own_name), (name, tensor.name)

    def test_transposed_weights_stay_so_in_a_second_conversion(self, tmp_path):
        (model := build("gpt-oss")).save_pretrained(tmp_path)
        name = "model.layers.0.mlp.experts.down_proj"
        first = convert(tmp_path, "q8_0")[0].rename(tmp_path / "first.gguf")
        values = packmul.load(first)[name].dequantize()
        assert error(values, model.get_parameter(name).detach()) < 0.01
        packmul.convert(first, second := tmp_path / "second.gguf", "q4_k_m", progress=False)
        assert packmul.load(second).info(name.replace("0", "1")).format == "q6_k"
        expected = packmul.quantize(values.mT, "q4_k").mT
        assert torch.equal(packmul.load(second)[name].dequantize(), expected.dequantize())
        packmul.convert(first, second, "f32", progress=False)
        assert name in {it.name for it in gguf.GGUFReader(second).tensors}
        assert torch.equal(packmul.load(second)[name], values)

    @pytest.mark.parametrize(
        ("pattern", "down"), [("mlp.experts", "q8_0"), ("experts.0.w1", "q4_k")]
    )
    def test_a_pattern_holds_for_all_that_the_model_joins(self, pattern, down, tmp_path):
        build("mixtral").save_pretrained(tmp_path)
        path, _ = convert(tmp_path, layer_formats={pattern: "q8_0"})
        packmul.load_into(loaded := build("mixtral"), path, progress=False)
        experts = loaded.model.layers[0].mlp.experts
        assert (experts.gate_up_proj.format, experts.down_proj.format) == ("q8_0", down)

    def test_experts_that_the_model_joins_get_more_bits_together(self, tmp_path):
        model = build("mixtral")
        (weight := model.model.layers[0].mlp.experts.down_proj).data[1] *= 1e-6
        model.save_pretrained(tmp_path)
        packmul.load_into(loaded := build("mixtral"), convert(tmp_path, "q8_0")[0], progress=False)
        found = loaded.model.layers[0].mlp.experts.down_proj.dequantize()
        assert error(found[1], weight[1].detach()) < 0.01

    @pytest.mark.parametrize("family", ["llama", "gpt2"])
    def test_a_float_gguf_takes_the_same_formats(self, family, tmp_path):
        expected = build(family)
        expected.save_pretrained(tmp_path)
        oracle.byte_level_tokenizer(use_regex=True).save_pretrained(tmp_path)
        path, _ = convert(tmp_path, "f32")
        pack(expected)
        assert_same(packmul.from_pretrained(path, "q4_k", progress=False), expected)

    @pytest.mark.parametrize("head_size", [32, 288])
    def test_diffusers(self, head_size, tmp_path):
        import diffusers

        kind, sizes = diffusers.FluxTransformer2DModel, FLUX | {"attention_head_dim": head_size}
        expected = kind(**sizes | {"num_single_layers": 0})
        expected.save_pretrained(tmp_path)
        report = pack(expected, "q4_k_m")
        assert report["x_embedder"].reason == "an input or output layer"
        assert (
            report["transformer_blocks.0.attn.to_q"].format == {32: "q8_0", 288: "q5_0"}[head_size]
        )
        config = PackmulConfig("q4_k_m")
        assert_same(kind.from_pretrained(tmp_path, quantization_config=config), expected)
        packmul.load_into(loaded := kind.from_config(expected.config), convert(tmp_path)[0])
        assert_same(loaded, expected)

    @pytest.mark.parametrize("name", mixture_names())
    def test_each_mixture_is_a_name_in_python(self, name):
        assert PackmulConfig(name.upper()).to_dict()["format"] == name
        with pytest.raises(Error, match="takes no group_size"):
            PackmulConfig(name, group_size=32)

    @pytest.mark.parametrize(
        ("format", "size", "written"),
        [
            *(("q8_0", 1e-3, "q8_0"), ("q8_0", 1e-6, "bf16"), ("q8_0", 0, "q8_0")),
            *(("q4_k", 1e-5, "q4_k"), ("q4_k", 1e-30, "bf16"), ("f16", 1e-8, "bf16")),
        ],
    )
    def test_weights_too_small_for_float16_scales(self, format, size, written, tmp_path):
        name, expected = "model.layers.0.mlp.up_proj.weight", build("llama")
        values = torch.randn(288, 256)
        expected.get_parameter(name).data = values * size
        expected.save_pretrained(tmp_path)
        report = pack(expected, format)
        assert (report[name].format, "too small" in str(report)) == (written, written != format)
        if size:
            assert error(expected.get_parameter(name).dequantize() / size, values) < 0.08
        assert_same(packmul.from_pretrained(tmp_path, format, progress=False), expected)
        assert (
            packmul.load(convert(tmp_path, format)[0]).info("blk.0.ffn_up.weight").format == written
        )

    def test_a_mixture_of_experts_stacked_or_not(self, tmp_path):
        config = transformers.MixtralConfig(**DECODER | {"intermediate_size": 256})
        (model := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path)
        stored = {it.name: it.format for it in convert(tmp_path)[1].tensors}
        report = pack(model)
        for layer in (f"model.layers.{index}." for index in range(3)):
            assert report[f"{layer}self_attn.k_proj"].format == "q8_0"
            assert stored[f"{layer}self_attn.k_proj.weight"] == "q8_0"
            down = {it for name, it in stored.items() if name.startswith(layer) and ".w2." in name}
            assert down == {report[f"{layer}mlp.experts.down_proj"].format}

    @pytest.mark.parametrize("family", ["gpt2", "whisper", "resnet"])
    def test_pure_gives_every_matrix_the_format(self, family, tmp_path):
        model = build(family)
        model.save_pretrained(tmp_path)
        loaded = packmul.from_pretrained(tmp_path, "int4", pure=True, progress=False)
        report = pack(model, "int4", pure=True)
        assert {it.format for it in report if it.requested} == {"int4"}
        assert all(it.shape[2:] not in ((), (1, 1)) for it in report.left_in_float)
        assert_same(loaded, model)
        loaded.save_pretrained(tmp_path / "packed")
        assert packmul.from_pretrained(tmp_path / "packed").config.quantization_config.pure

    def test_a_saved_model_loads_in_a_format_that_is_now_refused(self, tmp_path):
        pack(model := build("tied"), "tq2_0", pure=True)
        model.save_pretrained(tmp_path)
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "packmul", "version": 1, "format": "tq2_0"}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_same(packmul.from_pretrained(tmp_path), model)


class TestRules:
    @pytest.mark.parametrize(
        ("format", "head"),
        [
            ("q4_k", "q6_k"),
            ("q4_0", "q6_k"),
            *((it, "q8_0") for it in ("int4", "nf4", "fp8", "int8")),
        ],
    )
    def test_the_head_and_positions(self, format, head):
        report = pack(build("gpt2"), format)
        assert report["lm_head"].format == head
        assert report["transformer.h.1.mlp.c_fc"].format == format
        assert [it.name for it in report.left_in_float] == ["transformer.wpe.weight"]

    def test_a_tied_head_of_any_name(self):
        model = nn.ModuleDict({"a": nn.Embedding(300, 256), "b": nn.Linear(256, 300)})
        model.c, model.b.weight = nn.Linear(256, 256), model.a.weight
        assert [it.format for it in pack(model)] == ["q6_k", "q4_k"]

    def test_a_head_is_rounded_by_the_last_norm(self):
        model = build("gpt2")
        x, weight = model.transformer.ln_f(torch.randn(64, 256)), model.lm_head.weight.detach()
        pack(nn.ModuleDict({"gpt2": model}))
        guided, plain = model.lm_head.weight, packmul.quantize(weight, "q6_k")
        errors = [error(x @ it.dequantize().T, x @ weight.T) for it in (guided, plain)]
        assert errors[0] < 0.8 * errors[1]

    def test_convolutions_and_narrow_layers(self):
        layers = nn.Conv2d(256, 256, 1), nn.Embedding(20000, 64), nn.Linear(64, 512)
        report = pack(nn.Sequential(*layers, nn.Linear(512, 256), nn.Linear(256, 10)))
        assert [it.format for it in report] == ["q8_0", "q8_0", None, "q4_k", None]

    def test_a_narrow_transformer_of_sound(self):
        assert {it.format for it in pack(build("whisper")).packed} == {"q8_0"}

    @pytest.mark.parametrize("format", ["q4_k", "q8_0", "int4", "fp8"])
    def test_raw_features(self, format):
        """The names are those of a transformer's layers."""
        model = nn.Sequential()
        layers = nn.Linear(64, 256), nn.BatchNorm1d(256, momentum=1), nn.Linear(256, 2)
        for name, layer in zip(("fc1", "bn", "output"), layers, strict=True):
            model.add_module(name, layer)
        x = torch.randn(500, 64)
        x[:, 5] += 1990
        model(x)
        expected = model.eval()(x)
        pack(model, format)
        assert torch.equal(model(x), expected)

    @pytest.mark.parametrize("inputs", [256, 320])
    def test_many_raw_features(self, inputs):
        layers = nn.Linear(inputs, 256), nn.BatchNorm1d(256, momentum=1), nn.Linear(256, 256)
        model, x = nn.Sequential(*layers), torch.randn(500, inputs)
        x[:, 5] += 1990
        model(x)
        expected = model.eval()(x)
        assert [it.format for it in pack(model)] == [None, "q4_k"]
        assert error(model(x), expected) < 0.1

    @pytest.mark.parametrize(
        ("layers", "expected"),
        [
            ({"a": (512, 256), "b": (768, 256), "c": (256, 256)}, [None, None, "q4_k"]),
            ({"emb": (256, 512), "fc1": (512, 512), "fc2": (512, 256)}, [None, "q4_k", "q4_k"]),
            ({"a": (8448, 512), "b": (512, 256)}, ["q8_0", "q4_k"]),
            ({"a": (512, 768), "b.0.attn": (768, 768), "c": (768, 256)}, [None, "q4_k", "q4_k"]),
        ],
        ids=["two towers", "named like a table", "large", "before a transformer"],
    )
    def test_first_layers(self, layers, expected, tmp_path):
        model = nn.Module()
        for name, sizes in layers.items():
            parts = name.split(".")
            for depth in range(1, len(parts)):
                model.set_submodule(".".join(parts[:depth]), nn.Module())
            model.set_submodule(name, nn.Linear(*sizes))
        assert formats_both_ways(model, tmp_path) == expected

    @pytest.mark.parametrize(
        ("layers", "in_float"),
        [
            ({"read": (320, 512), "hidden": (512, 512), "back": (512, 256)}, {"read"}),
            ({"fc2": (256, 256), "fc10": (256, 256)}, {"fc2"}),
            ({"encode": (256, 512), "decode": (512, 256)}, {"encode"}),
            ({"widen": (256, 512), "narrow": (512, 256)}, {"widen", "narrow"}),
        ],
        ids=["shapes tell", "numbers tell", "names tell", "nothing tells"],
    )
    def test_a_file_has_no_order_of_layers(self, layers, in_float, tmp_path):
        model = nn.ModuleDict({name: nn.Linear(*sizes, False) for name, sizes in layers.items()})
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        left = {it.name.removesuffix(".weight") for it in convert(tmp_path)[1].left_in_float}
        assert left == in_float
        assert [it.name for it in pack(model).left_in_float] == [f"{next(iter(layers))}.weight"]

    def test_what_follows_a_convolution_is_no_first_layer(self, tmp_path):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(512, 256))
        assert formats_both_ways(model, tmp_path) == [None, "q4_k"]

    def test_an_untied_head_of_any_name(self, tmp_path):
        layers = {"embedding": nn.Embedding(300, 256), "hidden": nn.Linear(256, 256)}
        model = nn.ModuleDict(layers | {"words": nn.Linear(256, 300)})
        assert formats_both_ways(model, tmp_path) == ["q4_k", "q4_k", "q6_k"]

    def test_a_gate_of_one_output_in_a_block(self):
        sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
        config = transformers.Qwen2MoeConfig(**DECODER, **sizes, num_experts=4)
        report = pack(transformers.Qwen2MoeForCausalLM(config))
        assert report["model.layers.0.mlp.shared_expert_gate"].format is None

    def test_a_lora_that_is_not_merged_stays_trainable(self):
        model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=32))
        before = model.get_nb_trainable_parameters()[0]
        assert len(pack(model).packed) == len(pack(build("llama")).packed)
        assert model.get_nb_trainable_parameters()[0] == before > 0

    def test_convert_keeps_what_is_no_layers_weight(self, tmp_path):
        names = "embeddings.register_tokens", "layers.0.mixer.A_log", "layers.0.attn.weight"
        save_file({name: torch.randn(32, 256) for name in names}, tmp_path / "model.safetensors")
        assert [it.format for it in convert(tmp_path)[1].tensors] == ["f32", "q8_0", "f32"]

    def test_a_lone_layer_gets_its_format(self):
        assert pack(nn.Linear(64, 96), "q4_0")["weight"].format == "q4_0"
        assert pack(nn.Linear(64, 2), "q4_0")["weight"].format is None

    def test_layer_formats_wins(self):
        named = {"lm_head": "q4_0", "wpe": "q5_0", "h.2.attn.c_attn": "iq1_s", "c_fc": "tq2_0"}
        report = pack(build("gpt2"), layer_formats=named)
        layers = "wte", "wpe", "h.2.attn.c_attn", "h.0.mlp.c_fc"
        assert [report[f"transformer.{it}"].format for it in layers] == list(named.values())
        assert "head" not in str(report)

    def test_the_report(self):
        report = pack(model := build("gpt2"))
        bits = 8 * sum(it.nbytes for it in model.parameters()) / model.num_parameters()
        first, head, mixture, *_ = str(report).splitlines()
        assert first.endswith(f"{bits:.2f} bits a weight")
        assert head == "More bits for the head or embedding: 1 q6_k (134.4 kB)"
        assert mixture.startswith("More bits for the layers that q4_k_m favours: 2 q6_k")


class TestRefusals:
    def each_way(self, folder, format, **options):
        load = transformers.AutoModelForCausalLM.from_pretrained
        yield lambda: pack(load(folder), format, **options)
        yield lambda: packmul.from_pretrained(folder, format, progress=False, **options)
        yield lambda: load(folder, quantization_config=PackmulConfig(format, **options))
        if format != "int2":
            yield lambda: convert(folder, format, **options)

    @pytest.mark.parametrize("format", ["iq1_s", "iq2_m", "int2", "q1_0", "tq1_0", "q2_0"])
    def test_what_would_destroy_a_model(self, format, tmp_path):
        build("tied").save_pretrained(tmp_path)
        for attempt in self.each_way(tmp_path, format):
            with pytest.raises(Error, match=f"{format} (would destroy|is for models).*pure=True"):
                attempt()
        assert not (tmp_path / "out.gguf").exists()

    def test_pure_insists(self, tmp_path):
        build("tied").save_pretrained(tmp_path)
        for attempt in self.each_way(tmp_path, "q1_0", pure=True):
            result = attempt()
            assert "q1_0" in str(getattr(result, "quantization_report", result))

    def test_ternary_weights_are_kept(self, tmp_path):
        model = build("tied")
        for weight in (it for it in model.model.layers.parameters() if it.dim() == 2):
            weight.data = torch.randint(-1, 2, weight.shape) / 64
        model.save_pretrained(tmp_path)
        for attempt in self.each_way(tmp_path, "tq2_0"):
            result = attempt()
            assert "tq2_0" in str(getattr(result, "quantization_report", result))

    def test_calibration_is_the_way_out_only_for_codebooks(self):
        def model():
            return nn.Sequential(nn.Linear(256, 16))

        x = torch.randn(64, 256)
        assert pack(model(), "iq2_xs", calibration=x)["0"].format == "iq2_xs"
        importance = measure_importance(model(), x, progress=False)
        assert pack(model(), "iq2_xs", importance=importance)["0"].format == "iq2_xs"
        with pytest.raises(Error, match="trained to its few levels"):
            pack(model(), "tq2_0", calibration=x, method="gptq")

    def test_an_importance_for_few_layers_is_no_calibration(self, tmp_path):
        config = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 1, "vocab_size": 16})
        model, ones = transformers.LlamaForCausalLM(config), torch.ones(config.hidden_size)
        model.save_pretrained(tmp_path)
        save_importance({"blk.0.ffn_up.weight": ones}, matrix := tmp_path / "imatrix.gguf")
        with pytest.raises(Error, match="matrices have no importance"):
            packmul.convert(tmp_path, tmp_path / "out.gguf", "iq2_xs", imatrix=matrix)
        importance = {"model.layers.0.mlp.up_proj": ones}
        with pytest.raises(Error, match="6 of 7 matrices have no importance"):
            pack(model, "int2", importance=importance)
        report = pack(model, "int2", importance=importance, pure=True)
        assert report["model.layers.0.mlp.down_proj"].format == "int2"

    def test_a_mixture_may_hold_such_a_format(self):
        config = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 1, "vocab_size": 16})
        report = pack(transformers.LlamaForCausalLM(config), "iq3_xxs")
        assert report["model.layers.0.self_attn.k_proj"].format == "iq2_s"


class TestTensorScale:
    @pytest.mark.parametrize("size", [1e-20, 1e-4, 0.01, 1, 1e4, 1e20])
    def test_nvfp4_has_one_error_at_any_size(self, size):
        weight = torch.randn(64, 256) * size
        packed = packmul.quantize(weight, "nvfp4")
        assert (packed.scale == 1) == (size == 1)
        refined = packmul.quantize(weight, "nvfp4", hessian=torch.eye(256))
        copied = packmul.quantize(torch.randn(64, 256), "nvfp4").copy_(-weight)
        for result, sign in (packed, 1), (refined, 1), (copied, -1):
            assert error(result.dequantize().double(), sign * weight.double()) < 0.085

    def test_blocks_alone_hold_a_weight_of_the_usual_size(self):
        packed = packmul.quantize(torch.randn(64, 1024) * 0.02, "nvfp4")
        again = packmul.from_blocks(packed.to_blocks(), "nvfp4", packed.shape)
        assert torch.equal(again.dequantize(), packed.dequantize())

    def test_small_rows_beside_large_ones(self):
        weight = torch.randn(64, 256) * torch.tensor([1, 1e-3]).repeat(32)[:, None]
        assert error(packmul.quantize(weight, "nvfp4").dequantize()[1::2], weight[1::2]) < 0.085

    def test_convert_has_one_scale_for_all_slabs(self, tmp_path, monkeypatch):
        monkeypatch.setattr(source, "SLAB_VALUES", 4096)
        weight = torch.randn(256, 256) * torch.logspace(-8, -4, 256)[:, None]
        save_file({"a.weight": weight, "bare": weight * 1e3}, tmp_path / "model.safetensors")
        written = packmul.load(convert(tmp_path, "nvfp4", pure=True)[0])
        assert error(written["a.weight"].dequantize() * written["a.scale"], weight) < 0.085
        assert error(written["bare"].dequantize() * written["bare.scale"], weight * 1e3) < 0.085

    def test_llama_cpp_has_no_scale_for_t5(self, tmp_path):
        (model := build("t5")).encoder.block[0].layer[0].SelfAttention.k.weight.data /= 100
        model.save_pretrained(tmp_path)
        report = convert(tmp_path, "nvfp4")[1]
        assert {it.name: it.format for it in report.fallbacks}[
            "enc.blk.0.attn_k.weight"
        ] == "iq4_nl"
        assert "nvfp4 needs a tensor scale here" in str(report)

    @pytest.mark.parametrize(
        "kind", ["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gpt2"]
    )
    def test_llama_cpp_computes_the_same(self, kind, tmp_path):
        sizes = {"head_dim": 32, "query_pre_attn_scalar": 32} if "gemma" in kind else {}
        settings = GPT2 if kind == "gpt2" else DECODER | sizes | {"intermediate_size": 256}
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for matrix in (it for it in model.parameters() if it.ndim == 2):
            matrix.data /= 4  # so small that it needs a tensor scale
        model.save_pretrained(tmp_path)
        oracle.byte_level_tokenizer(use_regex=True).save_pretrained(tmp_path)
        head = {} if config.tie_word_embeddings else {"lm_head": "nvfp4"}
        path, report = convert(tmp_path, "nvfp4", layer_formats=head)
        assert not report.fallbacks
        assert "blk.0.ffn_up.scale" in packmul.load(path)
        tokens = [3, 17, 40, 9, 25]
        with packmul.precision("exact"), torch.no_grad():
            expected = packmul.from_pretrained(path)(torch.tensor([tokens])).logits[0]
        assert error(oracle.logits(path, tokens), expected) < 0.05


class TestNamesStayText:
    @pytest.fixture
    def model(self):
        return nn.ModuleDict({"a\x1b[2J\nb": nn.Linear(50, 8), "c": nn.Linear(32, 8)})

    def test_in_the_report(self, model):
        assert "\n  a\\x1b[2J\\nb.weight\n" in str(pack(model))

    @pytest.mark.parametrize("options", [{"layer_formats": {"d": None}}, {"pure": True}])
    def test_in_errors(self, model, options):
        next(model.parameters()).data[0, 0] = torch.nan
        with pytest.raises(Error, match=r"a\\x1b\[2J\\nb"):
            pack(model, "int4", **options)


def test_options_that_have_no_use_are_refused(tmp_path):
    with pytest.raises(Error, match="block is for pruning"):
        pack(nn.Linear(256, 16), block=(8, 1))
    with pytest.raises(Error, match="need a format"):
        packmul.from_pretrained(tmp_path, pure=True)
    save_file({"w": torch.randn(16, 256)}, tmp_path / "model.safetensors")
    with pytest.raises(Error, match="no pre-tokenizer"):
        convert(tmp_path, pre_tokenizer="gpt-2")
    with pytest.raises(Error, match="token count needs calibration text"):
        convert(tmp_path, calibration_tokens=512)


class TestConvertSparesItsInput:
    @pytest.fixture
    def folder(self, tmp_path):
        folder = tmp_path / "model"
        build("tied").save_pretrained(folder, max_shard_size="2MB")
        oracle.byte_level_tokenizer(use_regex=True).save_pretrained(folder)
        return folder

    @pytest.mark.parametrize("link", [None, os.symlink, os.link])
    def test_each_file_by_any_link(self, folder, link, tmp_path):
        (text := tmp_path / "text.txt").write_text("Some text.")
        for index, file in enumerate(list(folder.iterdir())):
            before, target = file.read_bytes(), file
            if link is not None:
                link(file, target := tmp_path / f"{index}.gguf")
                with pytest.raises(Error, match=f"{file.name}, which is part of the input"):
                    convert(folder, calibration=text, save_imatrix=target)
            with pytest.raises(Error, match=f"{file.name}, which is part of the input"):
                packmul.convert(folder, target)
            assert file.read_bytes() == before

    def test_an_earlier_output_in_the_folder_is_replaced(self, folder):
        convert(folder, "q8_0")
        assert isinstance(
            packmul.load(convert(folder, "q4_0")[0])["token_embd.weight"], PackedTensor
        )

    @pytest.mark.parametrize("part", [0, -1])
    def test_the_parts_of_a_split_gguf(self, part, tmp_path):
        tensors = {name: torch.randn(8, 32) for name in "abc"}
        parts = packmul.save(tensors, tmp_path / "m.gguf", split_bytes=1024)
        with pytest.raises(Error, match="part of the input"):
            packmul.convert(parts[0], parts[part])
        assert torch.equal(packmul.load(parts[0])["c"], tensors["c"])
