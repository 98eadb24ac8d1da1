"""add_lora and its kin on language models. The oracle is PEFT on the same model in dense."""

import copy
import io
import json

import accelerate
import gguf
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import gguf_models
import llama_cpp_oracle
import packmul
import tiny_models
from accuracy import error
from ggml_reference import GGML_FORMATS
from lora_models import all_blocks, factors, held, output, packed_weights, pair, with_peft
from packmul import PackedTensor, add_lora, list_loras, remove_lora, rescale_lora

pytestmark = pytest.mark.usefixtures("exact")

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def saved(tmp_path):
    """Gives a dense model an adapter, and returns its folder and the output with it."""

    def save(dense, family, **options):
        adapted = with_peft(copy.deepcopy(dense), family, **options)
        adapted.save_pretrained(tmp_path / "my style")
        return tmp_path / "my style", output(adapted, family)

    return save


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 7}}),
        ("llama", {"alpha_pattern": {"1.self_attn.v_proj": 1, "v_proj": 20, "proj": 99}}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"], "ensure_weight_tying": True}),
        ("llama", {"layers_to_transform": [1], "task_type": "CAUSAL_LM"}),
        ("gpt2", {}),
        ("gpt2", {"target_modules": ["wte", "wpe", "c_fc"]}),
        ("t5", {"target_modules": "all-linear"}),
        ("vit", {"target_modules": ["projection", "classifier"]}),
        ("flux", {}),
    ],
)
@pytest.mark.parametrize("is_packed", [True, False])
def test_adds_a_peft_folder_and_removes_it(family, options, is_packed, saved):
    model, dense = pair(family)
    model = model if is_packed else copy.deepcopy(dense)
    folder, expected = saved(dense, family, **options)
    before, formats = output(model, family), tiny_models.formats(model)
    described = [(name, p.requires_grad) for name, p in model.named_parameters()]
    assert error(before, expected) > 0.005

    assert add_lora(model, folder) == "my style"
    assert list_loras(model) == {"my style": 1}
    with packmul.fallbacks("allow" if family == "vit" else "error"):
        assert error(output(model, family), expected) < 2e-5
    assert all(weight.delta is None for weight in packed_weights(model))

    remove_lora(model, "my style")
    assert list_loras(model) == {}
    assert torch.equal(output(model, family), before)
    assert tiny_models.formats(model) == formats
    assert [(name, p.requires_grad) for name, p in model.named_parameters()] == described


@pytest.mark.parametrize(("family", "mode"), [("llama", "fast"), ("gpt2", "exact")])
def test_in_every_dtype_and_mode(family, dtype, mode, grad_mode, saved):
    model, dense = pair(family, dtype=dtype, layer_formats={"*.0.*": None})
    folder, expected = saved(dense, family)
    with packmul.precision(mode):
        before = output(model, family)
        with grad_mode():
            add_lora(model, folder)
        assert error(output(model, family), expected) < 0.05 < error(before, expected) / 4
        with grad_mode():
            remove_lora(model)
        assert torch.equal(output(model, family), before)


def test_four_adapters_are_scaled_and_removed_in_any_order():
    model = nn.Sequential(nn.Linear(3072, 3072, bias=False))
    packmul.quantize_model(model, "q4_0", pure=True, progress=False)
    x, size, address = torch.randn(3, 3072), model[0].weight.nbytes, model[0].weight.data_ptr()
    loras = [factors("0", 3072, 3072, rank=16, size=0.05) for _ in range(4)]
    base = model(x)
    scales = {add_lora(model, lora, scale=n - 1.5): n - 1.5 for n, lora in enumerate(loras)}
    products = {
        name: x @ a.T @ b.T for name, (a, b) in zip(scales, map(dict.values, loras), strict=True)
    }
    assert model[0].weight.nbytes - size == 4 * 64 * (2 * 3072 + 1)
    assert model[0].weight.base().data_ptr() == address

    def check():
        assert list_loras(model) == scales
        with torch.profiler.profile(profile_memory=True) as profile:
            result = model(x)
        assert max(event.cpu_memory_usage for event in profile.events()) < 3072 * 3072 / 8
        assert error(result, base + sum(scales[it] * products[it] for it in scales)) < 1e-5

    for name, scale in (("lora_2", 0.0), ("lora_4", 3.0), ("lora_2", 0.25)):
        rescale_lora(model, name, scale)
        scales[name] = scale
        check()
    for name in ("lora_3", "lora_1", "lora_4", "lora_2"):
        remove_lora(model, name)
        del scales[name]
        check()
    assert torch.equal(model(x), base)


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_every_format_takes_one(format):
    info = packmul.format_info(format)
    zeros = torch.zeros(8 * 256 // info.block_values * info.block_bytes, dtype=torch.uint8)
    layer = nn.Linear(256, 8, bias=False)
    layer.weight = nn.Parameter(packmul.from_blocks(zeros, format, (8, 256)), False)
    model, x, lora = nn.Sequential(layer), torch.randn(5, 256), factors("0", 8, 256)
    down, up = lora.values()
    expected = model(x) + x @ down.T @ up.T
    add_lora(model, lora)
    assert error(model(x), expected) < 1e-5


class TestTiedWeights:
    @pytest.mark.parametrize("is_packed", [True, False])
    @pytest.mark.parametrize("first", ["head", "table"])
    def test_do_not_leak_and_are_tied_again(self, is_packed, first):
        model = pair("llama")[not is_packed]
        tokens, ties = torch.arange(100), dict(model.all_tied_weights_keys)
        table = model.model.embed_tokens(tokens)
        add_lora(model, factors("lm_head", 100), name="head")
        model.tie_weights()
        assert list_loras(model) == {"head": 1}
        assert torch.equal(model.model.embed_tokens(tokens), table)

        add_lora(model, factors("model.embed_tokens", 100), name="table")
        model = copy.deepcopy(model).bfloat16()
        remove_lora(model, first)
        assert model.lm_head.weight is not model.model.embed_tokens.weight
        remove_lora(model)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.all_tied_weights_keys == model.get_expanded_tied_weights_keys() == ties
        assert torch.equal(model.model.embed_tokens(tokens), table.bfloat16())

    def test_a_head_that_was_replaced(self):
        model, _ = pair("llama")
        model.lm_head = nn.Identity()
        assert add_lora(model, factors("model.embed_tokens", 100)) in list_loras(model)

    def test_stay_apart_when_offloaded(self):
        model, _ = pair("llama", fuse=False)
        add_lora(model, factors("lm_head", 100))
        expected = output(model, "llama")
        accelerate.cpu_offload(model, "cpu")
        assert torch.equal(tiny_models.output(model, "llama"), expected)
        for call in (remove_lora, packmul.bake_lora):
            with pytest.raises(packmul.Error, match=r"'lm_head.weight' has no values here"):
                call(model)


class TestWithOtherTools:
    @pytest.fixture
    def model(self, saved):
        model, dense = pair("llama", layer_formats={"layers.0.*": None})
        add_lora(model, saved(dense, "llama", target_modules=["q_proj", "lm_head"])[0], scale=0.5)
        return model

    def test_pickles(self, model):
        buffer = io.BytesIO()
        torch.save(model, buffer)
        loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
        assert torch.equal(output(loaded, "llama"), output(model, "llama"))
        remove_lora(loaded)
        assert list_loras(model) == {"my style": 0.5}
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight

    def test_save_pretrained(self, model, tmp_path):
        model.save_pretrained(tmp_path / "model")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert list_loras(loaded) == {"my style": 0.5}
        assert torch.equal(output(loaded, "llama"), output(model, "llama"))
        for it in (model, loaded):
            remove_lora(it)
        assert error(output(loaded, "llama"), output(model, "llama")) < 1e-5

    def test_peft_trains_another_on_top(self, model):
        dense = with_peft(tiny_models.dense_twin(model), "llama")
        model, lora = with_peft(model, "llama"), factors(QUERY)
        tokens = tiny_models.inputs("llama")["input_ids"]
        down, up = lora.values()
        dense.base_model.model.get_submodule(QUERY).weight.data += up @ down
        add_lora(model, lora)
        for it in (model, dense):
            it(tokens, labels=tokens).loss.backward()
        found = [[p.grad for p in it.parameters() if p.requires_grad] for it in (model, dense)]
        assert all(error(ours, theirs) < 1e-4 for ours, theirs in zip(*found, strict=True))

    def test_rescaling_needs_no_new_compilation(self):
        model = nn.Sequential(nn.Linear(64, 64))
        packmul.quantize_model(model, "q8_0", pure=True, progress=False)
        compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(3, 64)
        name = add_lora(compiled, factors("0"))
        before = compiled(x)
        rescale_lora(compiled, name, 2)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert error(compiled(x), model(x)) < 1e-5 < error(compiled(x), before)

    def test_shared_memory(self, model):
        rescale_lora(model.share_memory(), "my style", 2)
        assert list_loras(model) == {"my style": 2}


class TestSources:
    @pytest.fixture
    def case(self, saved):
        model, dense = pair("llama")
        folder, expected = saved(dense, "llama")

        def check(*source, **options):
            name = add_lora(model, *source, **options)
            assert error(output(model, "llama"), expected) < 2e-5
            remove_lora(model, name)
            return name

        return folder, check

    def test_files_and_subfolders(self, case):
        folder, check = case
        assert check(str(folder / "adapter_model.safetensors")) == "my style"
        assert check(folder, "adapter_model.safetensors") == "my style"
        assert check(folder.parent, "my style") == "my style"
        tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        torch.save(tensors, folder / "adapter_model.bin")
        (folder / "adapter_model.safetensors").unlink()
        assert check(folder, name="other") == "other"

    def test_a_state_dict_with_its_config(self, case):
        folder, check = case
        tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        check(tensors, config=peft.LoraConfig.from_pretrained(folder))
        check(tensors, config={"lora_alpha": 6})
        check(
            {k.replace(".weight", ".default.weight"): v for k, v in tensors.items()},
            config={"lora_alpha": 6},
        )
        with pytest.warns(
            packmul.LoraWarning, match="lora_alpha is taken to be the rank"
        ) as caught:
            check(tensors, scale=6 / 4)
        assert caught[0].filename == __file__

    def test_the_source_may_change_afterwards(self, tmp_path):
        model, lora = pair("llama")[0], factors(QUERY)
        safetensors.torch.save_file(lora, tmp_path / "v1.5.safetensors")
        assert (add_lora(model, tmp_path / "v1.5.safetensors"), add_lora(model, lora)) == (
            "v1.5",
            "lora_1",
        )
        expected = output(model, "llama")
        (tmp_path / "v1.5.safetensors").write_bytes(b"")
        for value in lora.values():
            value.zero_()
        assert torch.equal(output(model, "llama"), expected)

    def test_a_hub_name_in_the_cache(self, case, tmp_path):
        folder, check = case
        repository = tmp_path / "cache" / "models--someone--style"
        (repository / "snapshots").mkdir(parents=True)
        folder.rename(repository / "snapshots" / ("a" * 40))
        options = {"cache_dir": tmp_path / "cache", "local_files_only": True, "revision": "a" * 40}
        assert check("someone/style", **options) == "style"
        with pytest.raises(packmul.Error, match=r"cache lacks the list of files.*'someone/other'"):
            check("someone/other", **options)

    def test_a_hub_repository_with_one_file_of_any_name(self, case, monkeypatch):
        folder, check = case
        (folder / "adapter_model.safetensors").rename(folder / "ink.safetensors")

        def download(repository, name, token):
            assert (repository, token) == ("someone/ink", "secret")
            if not (folder / name).exists():
                raise huggingface_hub.errors.EntryNotFoundError(name)
            return str(folder / name)

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        listed = ["README.md", "ink.safetensors"]
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listed)
        config = json.loads((folder / "adapter_config.json").read_text())
        assert check("someone/ink", token="secret", config=config) == "ink"

    def test_from_a_model_with_or_without_its_head(self):
        model, lora = pair("llama")[0], factors("layers.0.self_attn.q_proj")
        other = copy.deepcopy(model)
        add_lora(model, lora)
        add_lora(other.model, {f"model.{key}": value for key, value in lora.items()})
        assert model.get_submodule(QUERY).weight.adapters == {"lora_1": 1}
        assert torch.equal(output(model, "llama"), output(other, "llama"))

    def test_names_of_an_older_transformers(self):
        model = pair("vit")[0]
        add_lora(model, factors("vit.encoder.layer.0.attention.attention.query"))
        adapted = [n for n, w in model.named_parameters() if getattr(w, "adapters", None)]
        assert len(adapted) == 1
        assert "q_proj" in adapted[0] or "query" in adapted[0]

    @pytest.mark.parametrize(
        ("case", "targets"),
        [("llama", ["embed_tokens", "q_proj", "k_proj", "up_proj", "lm_head"]), ("gpt2", None)],
    )
    def test_llama_cpp_adapters(self, case, targets, tmp_path):
        dense = gguf_models.build(case)
        base = gguf_models.write_case(tmp_path / "base.gguf", case, dense, format="f32")
        adapted = with_peft(dense, case, **({"target_modules": targets} if targets else {}))
        table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[case.upper()], 2)
        tensors = {}
        for key, value in peft.get_peft_model_state_dict(
            adapted, save_embedding_layers=False
        ).items():
            layer, _, role = key.removeprefix("base_model.model.").partition(".lora_")
            if role == "embedding_A":
                value = value.t()
            if role == "B.weight" and layer.endswith(("q_proj", "k_proj")):
                value = value.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
            tensors[f"{table.get_name(layer)}.weight.lora_{'a' if 'A' in role else 'b'}"] = value
        keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
        path = gguf_models.write(tmp_path / "lora.gguf", case, tensors, keys, format="f32")

        model = packmul.from_pretrained(base, "q8_0", progress=False)
        assert add_lora(model, path) == "lora"
        actual = gguf_models.outputs(model)
        assert error(actual, gguf_models.outputs(adapted)) < 2e-5
        if case == "llama":
            judged = llama_cpp_oracle.logits(base, gguf_models.TOKENS[0].tolist(), adapter=path)
            assert error(actual[0], judged) < 0.01


@pytest.mark.parametrize("kernel", [1, 3])
def test_convolutions(kernel):
    model = nn.Sequential(nn.Conv2d(32, 24, kernel, stride=2)).to(memory_format=torch.channels_last)
    packmul.quantize_model(model, "q8_0", pure=True, progress=False)
    assert isinstance(model[0].weight, PackedTensor)
    x, strides = torch.randn(2, 32, 7, 7), model[0].weight.stride()
    before = model(x)
    adapted = with_peft(tiny_models.dense_twin(model), None, target_modules=["0"])
    add_lora(model, peft.get_peft_model_state_dict(adapted), config=adapted.peft_config["default"])
    with packmul.fallbacks("error"):
        assert error(model(x), adapted(x)) < 1e-5
    remove_lora(model)
    assert torch.equal(model(x), before)
    assert model[0].weight.stride() == strides


class TestRefusals:
    @pytest.fixture
    def refused(self):
        model, _ = pair("llama")
        add_lora(model, factors(QUERY), name="first")
        before = held(model)

        def check(message, *source, **options):
            with pytest.raises(packmul.Error, match=message) as caught:
                add_lora(model, *source, **options)
            assert held(model) == before
            assert str(caught.value).isprintable()

        return check

    @pytest.mark.parametrize(
        ("extra", "message"),
        [
            (
                factors("model.layers.2.self_attn.q_proj"),
                r"no such layer: 'model.layers.2.*nearest",
            ),
            (factors("\x1b[2Jx"), r"no such layer: '\\x1b\[2Jx'"),
            (factors("lm_head", 101), r"'lm_head' \(makes \[101, 64\] for a weight of \[100, 64\]"),
            (factors("lm_head", 100, 32), r"makes \[100, 32\]"),
            (factors("model.norm"), "not this LlamaRMSNorm: 'model.norm'"),
            (factors("model_layers_0_self_attn_q_proj"), "under two names"),
            (factors("lm_head", 100, rank=0), "make no product: 'lm_head'"),
            ({f"{QUERY}.lora_B.weight": torch.ones(64, 5)}, r"\[64, 5\] by \[4, 64\]"),
            ({f"{QUERY}.lora_B.weight": torch.ones(64)}, "make no product"),
            ({f"{QUERY}.lora_B.weight": torch.ones(64, 4) / 0}, "NaN or infinity: 'model.layers"),
            ({f"{QUERY}.lora_B.weight": torch.ones(64, 4).int()}, "must be float tensors"),
            ({f"{QUERY}.lora_B.weight": "text"}, "must be float tensors"),
            ({f"{QUERY}.lora_B.other.weight": torch.ones(64, 4)}, "more than one adapter"),
            ({f"{QUERY}.alpha": torch.ones(2)}, "alpha of 'model.layers.*finite number"),
            ({f"{QUERY}.dora_scale": torch.ones(64, 1)}, "DoRA.*dora_scale"),
            ({f"{QUERY}.lokr_w1": torch.ones(8, 8)}, "LoKr.*lokr_w1"),
            ({f"{QUERY}.hada_w1_a": torch.ones(8, 8)}, "LoHa"),
            ({f"{QUERY}.diff_b": torch.ones(64)}, "biases.*diff_b"),
            ({f"{QUERY}.base_layer.weight": torch.ones(64, 64)}, "base weights that differ"),
            ({"lm_head.lora_A.weight": torch.ones(4, 64)}, r"one up factor: 'lm_head' \(has down"),
            ({"score.weight": torch.ones(2, 64)}, "modules_to_save.*'score.weight'"),
            ({3: torch.ones(1)}, "no LoRA factors: 3"),
            ({f"w{n}.weight": torch.ones(1) for n in range(50)}, "'w3.weight' and 46 more$"),
        ],
    )
    def test_tensors(self, refused, extra, message):
        refused(message, factors(QUERY) | extra)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"use_dora": True}, "use_dora"),
            ({"modules_to_save": ["norm"]}, r"modules_to_save=\['norm'\]"),
            (
                {"modules_to_save": ["norm"], "task_type": "CAUSAL_LM"},
                "modules_to_save.*norm.weight",
            ),
            ({"init_lora_weights": "pissa"}, "'pissa' it was trained on changed base weights"),
            ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
            ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ],
    )
    def test_other_methods_of_peft(self, refused, saved, options, message):
        refused(f"my style'.*{message}", saved(pair("llama")[1], "llama", **options)[0])

    def test_an_embedding_with_a_changed_token(self, saved):
        model, dense = pair("llama")
        dense.model.embed_tokens.weight.data[7].normal_(std=0.1)
        with pytest.raises(packmul.Error, match=r"base weights that differ.*embed_tokens"):
            add_lora(model, saved(dense, "llama", target_modules=["embed_tokens"])[0])

    @pytest.mark.parametrize("format", ["q2_k", "q4_0", "q4_k", "q6_k", "q8_0", "mxfp4", "bf16"])
    def test_but_not_the_embedding_that_was_quantized(self, format):
        model = nn.Sequential(nn.Embedding(500, 256))
        table = torch.distributions.StudentT(3).sample((500, 256))
        model[0].weight.data = table
        packmul.quantize_model(model, format, pure=True, progress=False)
        assert add_lora(model, factors("0", 500, 256) | {"0.base_layer.weight": table}) == "lora_1"

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"name": "first"}, "already has a LoRA named 'first'"),
            ({"name": 3}, "name must be a string"),
            ({"scale": float("nan")}, "scale must be a finite number"),
            ({"scale": 10**400}, "scale must be a finite number"),
            ({"scale": "1"}, "scale must be a finite number"),
            ({"filename": "style"}, "given as name="),
            ({"config": {"peft_type": "IA3"}}, "peft_type is 'IA3'"),
            ({"config": {"r": 8}}, "the rank 8, and its tensors 4"),
            ({"config": {"lora_alpha": None}}, "lora_alpha must be a finite number"),
            ({"config": {"alpha_pattern": {"(": 1}}}, "no regular expression"),
            ({"config": {"rank_pattern": [1]}}, "rank_pattern must map"),
            ({"config": 16}, "config must be"),
            ({"component": 3}, "component must be"),
        ],
    )
    def test_arguments(self, refused, options, message):
        refused(message, factors(QUERY), **options)

    def test_files(self, refused, tmp_path):
        refused("has no tensors", {})
        refused("a path, a Hub name or a state dict, not NoneType", None)
        refused("no such file or folder", "folder/absent.safetensors")
        refused("holds no .safetensors", tmp_path)
        refused("filename: expected a path, not 3", tmp_path, 3)
        refused("No such file", tmp_path, "absent.safetensors")
        whole = safetensors.torch.save(factors(QUERY))
        (tmp_path / "half.safetensors").write_bytes(whole[:-100])
        refused("half.safetensors: .* is cut off", tmp_path)
        (tmp_path / "empty.safetensors").touch()
        refused("filename=: 'empty.safetensors', 'half.safetensors'", tmp_path)
        refused("empty.safetensors: the file is empty", tmp_path, "empty.safetensors")
        torch.save(nn.Linear(2, 2), tmp_path / "module.pt")
        refused("holds more than tensors", tmp_path / "module.pt")
        refused("adapter.type", gguf_models.write_case(tmp_path / "model.gguf", "llama"))
        (tmp_path / "adapter_model.safetensors").write_bytes(whole)
        (tmp_path / "adapter_config.json").write_text("{")
        refused("adapter_config.json: not valid JSON", tmp_path)

    def test_layers_without_a_plain_weight(self):
        model = nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
            nn.Linear(64, 64, device="meta"),
            nn.Linear(64, 64, dtype=torch.float64),
            nn.Conv1d(64, 64, 1, groups=2),
        )
        lora = {key: value for layer in "0123" for key, value in factors(layer).items()}
        causes = "each call: '0'.*offloading: '1'.*float64: '2'.*Conv1d: '3'"
        with pytest.raises(packmul.Error, match=causes):
            add_lora(model, lora)

    def test_the_other_calls(self):
        model, _ = pair("llama")
        blocks = all_blocks(model)
        with pytest.raises(packmul.Error, match="no LoRA named 'x'; it has none"):
            remove_lora(model, "x")
        add_lora(model, factors(QUERY), name="y")
        with pytest.raises(packmul.Error, match="no LoRA named 'x'; it has 'y'"):
            rescale_lora(model, "x", 1)
        with pytest.raises(packmul.Error, match="finite number, not inf"):
            rescale_lora(model, "y", float("inf"))
        with pytest.raises(packmul.Error, match="Module or a diffusers pipeline, not str"):
            add_lora("style.safetensors", model)
        assert list_loras(model) == {"y": 1}
        remove_lora(model)
        assert torch.equal(all_blocks(model), blocks)
