"""from_pretrained of a GGUF, judged by transformers, the original model and llama.cpp."""

import shutil
import sys

import llama_cpp
import pytest
import torch
import transformers

import packmul
from accuracy import error
from gguf_models import CASES, PIECES, TOKENS, build, outputs, stored_tensors, write, write_case

pytestmark = pytest.mark.usefixtures("exact")


def load(path, *arguments, **options):
    return packmul.from_pretrained(path, *arguments, progress=False, **options)


def transformers_own_load(model, file):
    attention = model.config._attn_implementation
    return type(model).from_pretrained(
        file.parent, gguf_file=file.name, attn_implementation=attention
    )


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tiny model.gguf"


@pytest.mark.parametrize("case", CASES)
def test_runs_fused_and_equals_the_original(case, file, forbid_dequantize):
    original = build(case)
    model = load(write_case(file, case, original))
    assert type(model).__name__ == type(original).__name__.replace("Mistral", "Llama")
    assert not model.training
    assert len(list(model.parameters())) == len(list(original.parameters()))
    assert sum(parameter.nbytes for parameter in model.parameters()) < file.stat().st_size
    forbid_dequantize()
    assert error(outputs(model), outputs(original)) < 2e-5


# transformers refuses the other cases, or drops a key or a tensor that changes their logits.
@pytest.mark.parametrize(
    "case",
    ["llama", "llama-tied", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt2", "umt5encoder"],
)
def test_equals_transformers_own_load(case, file):
    model = load(write_case(file, case, format="q4_1"))
    reference = transformers_own_load(model, file)
    assert error(outputs(model), outputs(reference)) < 2e-5


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3"])
def test_an_unknown_attention_scale_is_that_of_transformers(architecture, file, recwarn):
    original = build(architecture)
    settings = CASES[architecture][2] | {"head_dim": 32, "initializer_range": 0.2}
    write_case(file, architecture, type(original)(type(original.config)(**settings)))
    assert load(file, query_pre_attn_scalar=32).config.query_pre_attn_scalar == 32
    assert not recwarn.list
    with pytest.warns(UserWarning, match=r"scalar=256, as transformers does; llama\.cpp takes 32"):
        model = load(file)
    reference = transformers_own_load(model, file)
    assert error(outputs(model), outputs(reference)) < 2e-5


@pytest.mark.parametrize(
    ("case", "absent"),
    [
        ("llama", "context_length attention.layer_norm_rms_epsilon"),
        ("qwen3", "attention.key_length attention.value_length"),
        ("gemma2", "context_length attention.key_length"),
        ("gpt2", "attention.layer_norm_epsilon"),
        ("umt5encoder", "attention.layer_norm_rms_epsilon attention.relative_buckets_count"),
    ],
)
def test_needs_no_key_that_transformers_does_without(case, absent, file):
    keys = {f"{CASES[case][0]}.{key}": None for key in absent.split()}
    model = load(write_case(file, case, keys=keys))
    reference = transformers_own_load(model, file)
    assert error(outputs(model), outputs(reference)) < 2e-5


@pytest.mark.parametrize("case", ["flan-t5", "t5encoder"])
def test_t5_equals_transformers_own_load_given_its_activation(case, file):
    model = load(write_case(file, case, format="q4_1"))
    # Left alone, transformers gates with ReLU.
    reference = type(model).from_pretrained(
        file.parent, gguf_file=file.name, dense_act_fn="gelu_new"
    )
    assert error(outputs(model), outputs(reference)) < 2e-5


@pytest.mark.parametrize("case", [case for case in CASES if "t5" not in case])
def test_equals_llama_cpp(case, file):
    model = load(write_case(file, case, format="f32"))
    float_cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    options = {"n_ctx": 32, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    peer = llama_cpp.Llama(str(file), logits_all=True, **float_cache, **options)
    peer.eval(TOKENS[0].tolist())
    expected = torch.from_numpy(peer.scores[: TOKENS.shape[1]].copy())
    peer.close()
    uses_float16_gelu_table = case.startswith(("gemma", "gpt2"))
    assert error(outputs(model)[0], expected) < (5e-4 if uses_float16_gelu_table else 2e-5)


@pytest.mark.parametrize("case", ["llama3", "gemma2", "mixtral", "gpt2", "flan-t5"])
def test_generates_as_the_original_does(case, file, forbid_dequantize):
    original = build(case)
    model = load(write_case(file, case, original))
    forbid_dequantize()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "eos_token_id": 2, "pad_token_id": 0}
    assert torch.equal(model.generate(TOKENS, **options), original.generate(TOKENS, **options))


@pytest.mark.parametrize("case", ["llama-biases", "gpt2", "qwen3moe", "t5"])
def test_bfloat16_file_keeps_its_size_in_any_dtype(case, file, dtype):
    original = build(case)
    model = load(write_case(file, case, original, format="bf16"), dtype=dtype)
    assert model.dtype == model.config.dtype == dtype
    assert model.quantization_report.bytes_after < file.stat().st_size
    assert error(outputs(model), outputs(original)) < 2e-5 + 10 * torch.finfo(dtype).eps
    if case == "t5":
        wide = model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype
        assert wide == (torch.float32 if dtype == torch.float16 else dtype)


def test_a_head_that_repeats_the_embedding_is_one_copy(file):
    original = build("llama-tied")
    model = load(write_case(file, "llama-tied", tensors={"output.weight": original.lm_head.weight}))
    assert model.config.tie_word_embeddings
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_llama_3_scaling_is_recognized(file):
    assert (
        load(write_case(file, "llama3")).config.rope_parameters
        == CASES["llama3"][2]["rope_parameters"]
    )


def test_a_window_makes_it_mistral(file):
    original = build("mistral")
    original.config.sliding_window = 3
    assert error(outputs(load(write_case(file, "mistral", original))), outputs(original)) < 2e-5


def test_fused_and_scaled_tensors(file):
    original = build("mixtral")
    stored, changes = stored_tensors("llama", original), {}
    for name, parts, dim in (
        ("attn_qkv", "attn_q attn_k attn_v", 0),
        ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", 1),
    ):
        names = [f"blk.1.{part}.weight" for part in parts.split()]
        changes |= dict.fromkeys(names)
        changes[f"blk.1.{name}.weight"] = 4 * torch.cat([stored[part] for part in names], dim)
        changes[f"blk.1.{name}.scale"] = torch.full((4 if dim else 1,), 0.25)
    model = load(write_case(file, "mixtral", tensors=changes))
    assert model.model.layers[1].self_attn.k_proj.weight.scale == 0.25
    assert error(outputs(model), outputs(original)) < 2e-5


class TestSources:
    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls):
        return outputs(build("llama"))

    def test_folder_with_a_stub_config(self, file, expected):
        write_case(file, "llama")
        (file.parent / "config.json").write_text('{"model_type": "llama"}')
        assert error(outputs(load(file.parent)), expected) < 2e-5

    def test_a_checkpoint_beside_it_comes_first(self, file):
        write_case(file, "llama")
        build("gpt2").save_pretrained(file.parent)
        assert load(file.parent).config.model_type == "gpt2"
        assert load(file.parent, gguf_file=file.name).config.model_type == "llama"

    def test_split_file(self, file, expected):
        write_case(file, "llama", split_max_tensors=8)
        assert error(outputs(load(file.with_stem("tiny model-00001-of-00003"))), expected) < 2e-5

    def test_file_without_the_ending(self, tmp_path, expected):
        assert error(outputs(load(write_case(tmp_path / "sha256-0a", "llama"))), expected) < 2e-5

    def test_hub_repository(self, tmp_path, expected):
        folder = tmp_path / "models--some--tiny" / "snapshots" / ("a" * 40) / "q8"
        folder.mkdir(parents=True)
        write_case(folder / "m.gguf", "llama")
        options = {"cache_dir": tmp_path, "local_files_only": True, "revision": "a" * 40}
        options |= {"subfolder": "q8", "gguf_file": "m.gguf"}
        assert error(outputs(load("some/tiny", **options)), expected) < 2e-5
        assert len(packmul.load_tokenizer("some/tiny", **options)) == len(PIECES)

    def test_the_file_is_not_needed_afterwards(self, file, expected):
        model = load(write_case(file, "llama"))
        file.write_bytes(bytes(file.stat().st_size))
        shutil.rmtree(file.parent)
        assert error(outputs(model), expected) < 2e-5


class TestOptions:
    @pytest.mark.parametrize("stored", ["f32", "bf16", "q8_0"])
    @pytest.mark.parametrize("case", ["llama-tied", "gpt2"])
    def test_format_equals_packing_the_original(self, case, stored, file):
        original, options = build(case), {"layer_formats": {"lm_head": "q5_0", "wpe": None}}
        if case != "gpt2":
            del options["layer_formats"]["wpe"]
        model = load(write_case(file, case, original, format=stored), "q4_k", **options)
        expected = packmul.quantize_model(original, "q4_k", progress=False, **options)
        report = model.quantization_report
        assert [(w.name, w.format, w.reason) for w in report] == [
            (w.name, w.format, w.reason) for w in expected
        ]
        assert report.bytes_after == expected.bytes_after < report.bytes_before
        assert error(outputs(model), outputs(original)) < 2e-5

    def test_format_never_enlarges_a_weight(self, file):
        report = load(write_case(file, "llama", format="q4_0"), "q8_0").quantization_report
        assert {weight.format for weight in report} == {"q4_0"}
        assert "Kept as q4_0: q8_0 would not be smaller" in str(report)

    def test_those_of_transformers(self, file):
        model = load(
            write_case(file, "llama"),
            use_cache=False,
            attn_implementation="eager",
            device_map="cpu",
            torch_dtype="bfloat16",
        )
        assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
        assert model.dtype == torch.bfloat16

    def test_config_gives_what_no_key_holds(self, file):
        original = build("llama")
        original.config.hidden_act = "relu"
        model = load(write_case(file, "llama"), config=original.config)
        assert isinstance(model.model.layers[0].mlp.act_fn, torch.nn.ReLU)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"format": "m.gguf"}, "name the file as gguf_file='m.gguf'"),
            ({"dtype": torch.int8}, "dtype must be"),
            ({"device_map": "cuda:99"}, "cannot use the device 'cuda:99'"),
            ({"load_in_8bit": True}, "'load_in_8bit' is no option"),
        ],
    )
    def test_bad_one(self, file, options, message):
        with pytest.raises(packmul.Error, match=message):
            load(write_case(file, "llama"), **options)


@pytest.mark.parametrize(
    ("case", "tensors", "keys", "message"),
    [
        ("llama", {"blk.1.ffn_up.weight": None}, {}, r"lacks 1 .*\(blk\.1\.ffn_up\.weight\)"),
        ("llama", {"token_embd.weight": None}, {}, "lacks the tensor 'token_embd.weight'"),
        ("llama", {"blk.0.attn_q_norm.weight": torch.ones(16)}, {}, "no place.*attn_q_norm"),
        ("llama", {"\x1b[2J": torch.ones(16)}, {}, r"no place.*\\x1b"),
        (
            "llama",
            {"blk.0.attn_k.weight": torch.ones(64, 64)},
            {},
            r"attn_k.*\[64, 64\].*\[32, 64\]",
        ),
        (
            "llama",
            {"blk.0.attn_q.weight": torch.ones(32, 64)},
            {"llama.attention.key_length": None},
            r"attn_q.*\[32, 64\]",
        ),
        ("llama", {"rope_freqs.weight": torch.ones(7)}, {}, r"rope_freqs.*\[7\], not \[8\]"),
        ("llama", {"rope_freqs.weight": torch.zeros(8)}, {}, "rope_freqs.*above zero"),
        ("qwen2", {"rope_freqs.weight": torch.ones(8)}, {}, "no place.*rope_freqs"),
        ("llama", {}, {"llama.block_count": 1}, r"no place for 9 .*blk\.1"),
        ("llama", {}, {"llama.block_count": 2**30}, "layers, but only 21 tensors"),
        ("llama", {}, {"llama.embedding_length": None}, "lacks the key 'llama.embedding_length'"),
        ("llama", {}, {"llama.attention.head_count": 0}, "head_count' must be a whole number"),
        ("llama", {}, {"llama.attention.head_count_kv": 3}, "a divisor of 4, not 3"),
        ("llama", {}, {"llama.attention.scale": 0.5}, "scale' must be 0.25"),
        ("gemma2", {}, {"gemma2.attention.scale": 0.3}, "root of a whole number"),
        ("llama", {}, {"llama.attention.causal": False}, "causal' must be True"),
        ("llama", {}, {"llama.rope.dimension_count": 8}, "the size of a head"),
        ("llama", {}, {"llama.rope.scaling.type": "longrope"}, "not 'longrope'"),
        ("mixtral", {}, {"llama.expert_used_count": 5}, "at most 4"),
        (
            "mixtral",
            {"blk.0.ffn_up_exps.weight": (torch.ones(4, 96, 64), "q4_0")},
            {},
            "one format",
        ),
        ("mixtral", {"blk.0.ffn_down_exps.scale": torch.rand(4)}, {}, "a scale of its own"),
    ],
)
def test_bad_file(case, tensors, keys, message, file):
    with pytest.raises(packmul.Error, match=f"tiny model.gguf.*{message}"):
        load(write_case(file, case, tensors=tensors, keys=keys))


def test_unknown_architecture_and_missing_file(file):
    with pytest.raises(packmul.Error, match=r"tiny model\.gguf.*no such file"):
        load(file)
    with pytest.raises(packmul.Error, match=r"is 'flux', and packmul knows llama.*load_into"):
        load(write(file, "flux", {"weight": torch.ones(2)}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_float_model_never_exists(file, run_python):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**CASES["llama"][2] | sizes)
        )
    small = write_case(file.with_name("small.gguf"), "llama")
    write_case(file, "llama", shapes, format="q4_0")
    script = f"""
        import ctypes, gc, packmul, torch
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        def run(path):
            with torch.no_grad():
                packmul.from_pretrained(path)(torch.arange(8)[None])
        run({str(small)!r})
        # Else the peak and the spare heap that imports leave would hide some of the model.
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
        before = peak()
        run({str(file)!r})
        print(peak() - before)
    """
    assert 0.8 < int(run_python(script)) / file.stat().st_size < 1.25
