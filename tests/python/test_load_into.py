"""load_into on plain modules, transformers models and diffusers' Flux, from files by `gguf`."""

import re
import runpy
import sys
from pathlib import Path

import accelerate
import diffusers
import gguf
import pytest
import torch
import transformers
from torch import nn

import packmul
from accuracy import error
from flux_models import with_original_names
from gguf_models import TOKENS, build, outputs, write, write_case
from packmul import PackedTensor

pytestmark = pytest.mark.usefixtures("exact")

FLUX_EXAMPLE = str(Path(__file__).parents[2] / "examples" / "flux.py")


def load_into(model, path, **options):
    return packmul.load_into(model, path, progress=False, **options)


def decoded(tensor, format="q8_0"):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.detach().numpy(), kind), kind))


def held(model):
    return [id(tensor) for tensor in model.state_dict(keep_vars=True).values()]


@pytest.fixture
def save(tmp_path):
    return lambda tensors, keys=None, **options: write(
        tmp_path / "модель 1.gguf", "test", tensors, keys, **options
    )


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 64)
        self.conv = nn.Conv1d(4, 4, 32)
        self.norm = nn.BatchNorm1d(4)
        self.mix = nn.Parameter(torch.randn(64, 33))
        self.head = nn.Linear(64, 20)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.norm(self.conv(self.table(tokens))) @ self.mix.t())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_fills_parameters_and_buffers(save, device, prefix, forbid_dequantize):
    original, tokens = Mixed(), torch.randint(20, (3, 4))
    original(tokens)  # moves the running statistics
    for weight in (original.table.weight, original.conv.weight):
        weight.data = decoded(weight)
    tensors = {prefix + name: torch.atleast_1d(t) for name, t in original.state_dict().items()}
    del tensors[prefix + "table.weight"]
    path = save(tensors | ({"first_stage_model.weight": torch.ones(2)} if prefix else {}))
    with torch.device(device):
        model = Mixed()
    report = load_into(model, path)

    assert (report.missing_keys, report.unexpected_keys) == ([], [])
    assert model.head.weight is model.table.weight
    assert (model.head.weight.format, model.head.weight.requires_grad) == ("q8_0", False)
    assert (type(model.conv.weight), model.conv.weight.requires_grad) == (nn.Parameter, True)
    torch.testing.assert_close(model.norm.num_batches_tracked, torch.tensor(1))
    forbid_dequantize()
    assert error(model.eval()(tokens), original.eval()(tokens)) < 1e-5


@pytest.mark.parametrize("stored", ["f16", "bf16"])
def test_16_bit_matrices_keep_their_size_and_values(save, stored, dtype):
    weight, bias = torch.randn(24, 50), torch.randn(24)
    model = nn.Linear(50, 24, device="meta", dtype=dtype)
    load_into(model, save({"weight": (weight, stored), "bias": (bias, "bf16")}))
    assert (model.weight.dtype, model.weight.nbytes) == (dtype, 2 * weight.numel())
    is_packed = isinstance(model.weight, PackedTensor)
    assert is_packed == (stored != {torch.float16: "f16", torch.bfloat16: "bf16"}.get(dtype))
    values = model.weight.dequantize(torch.float32) if is_packed else model.weight.float()
    assert torch.equal(values, decoded(weight, stored))
    assert torch.equal(model.bias, bias.bfloat16().to(dtype))


@pytest.mark.parametrize(
    ("stored", "needed"),
    [((256,), (1, 256)), ((8, 32), (8, 32, 1, 1)), ((8, 32, 1, 1), (8, 32)), ((1, 64), (64,))],
)
def test_dimensions_of_one_come_and_go(save, stored, needed):
    values = torch.randn(stored)
    model = nn.ParameterDict({"p": nn.Parameter(torch.empty(needed, device="meta"))})
    load_into(model, save({"p": (values, "bf16")}))
    assert torch.equal(model["p"] + 0, values.bfloat16().float().reshape(needed))


def test_blocks_that_span_rows(save, forbid_dequantize):
    flat, x = torch.randn(5, 256), torch.randn(3, 40)
    model = nn.Linear(40, 32, bias=False, device="meta")
    load_into(model, save({"weight": flat}, {"comfy.gguf.orig_shape.weight": [32, 40]}))
    forbid_dequantize()
    assert error(model(x), x @ decoded(flat).view(32, 40).t()) < 1e-5


@pytest.mark.parametrize("format", ["q8_0", "f32"])
def test_applies_the_scale_beside_a_weight(save, format):
    weight, x = torch.randn(16, 64), torch.randn(3, 64)
    scales = {"0.scale": torch.tensor([0.37]), "0.input_scale": torch.tensor([9.0])}
    model = nn.Sequential(nn.Linear(64, 16, bias=False))
    load_into(model, save({"0.weight": (weight, format), **scales}))
    assert error(model(x), 0.37 * x @ decoded(weight, format).t()) < 1e-5


def test_a_modules_own_scale_is_not_applied(save):
    weight, model = torch.randn(16, 64), nn.Linear(64, 16, bias=False)
    model.scale = nn.Parameter(torch.ones(1))
    load_into(model, save({"weight": weight, "scale": torch.tensor([3.0])}))
    assert model.scale.item() == 3
    assert torch.equal(model.weight.dequantize(), decoded(weight))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tie_holds_unless_the_file_gives_two_values(save, factor):
    model = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16, bias=False))
    model[1].weight = model[0].weight
    weight = torch.randn(16, 32)
    load_into(model, save({"0.weight": weight, "1.weight": factor * weight}))
    assert (model[1].weight is model[0].weight) == (factor == 1)
    assert torch.equal(model[1].weight.dequantize(), decoded(factor * weight))


class TestDifferences:
    @pytest.fixture
    def model(self):
        return nn.Sequential(nn.Linear(32, 16), nn.Linear(32, 16))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"1.bias": None}, r"lacks 1 of the model's tensors \(1\.bias\)"),
            ({"2.bias": torch.ones(2)}, r"no place for 1 of its tensors \(2\.bias\)"),
            ({"1.scale": torch.ones(16)}, r"no place for 1 of its tensors \(1\.scale\)"),
            ({"1.weight": torch.ones(32, 16)}, r"'1.weight' has the shape \[32, 16\].*\[16, 32\]"),
            ({"1.scale": torch.tensor([torch.nan])}, "'1.weight': its scale '1.scale' is not"),
        ],
    )
    def test_are_errors_that_leave_the_model_as_it_was(self, model, save, changes, message):
        before = held(model)
        with pytest.raises(packmul.Error, match=f"модель 1.gguf.*{message}"):
            load_into(model, save(model.state_dict() | changes))
        assert held(model) == before

    def test_are_reported_when_not_strict(self, model, save):
        bias = model[1].bias
        path = save(model.state_dict() | {"1.bias": None, "other": torch.ones(2)})
        report = load_into(model, path, strict=False)
        assert (report.missing_keys, report.unexpected_keys) == (["1.bias"], ["other"])
        assert model[1].bias is bias
        assert model[1].weight.format == "q8_0"

    def test_ctrl_c_at_the_last_step_changes_nothing(self, model, save, monkeypatch):
        def interrupt(name, parameter):
            raise KeyboardInterrupt

        before = held(model)
        monkeypatch.setattr(model[1], "register_parameter", interrupt)
        with pytest.raises(KeyboardInterrupt):
            load_into(model, save(model.state_dict()))
        assert held(model) == before

    def test_a_computed_buffer_must_not_be_on_meta(self, save):
        def make():
            model = nn.Linear(32, 16)
            model.register_buffer("steps", torch.arange(3.0), persistent=False)
            return model

        path = save(make().state_dict())
        with pytest.raises(packmul.Error, match=r"\(steps\).*init_empty_weights"):
            load_into(make().to("meta"), path)
        with accelerate.init_empty_weights():
            model = make()
        load_into(model, path)
        assert model.steps.tolist() == [0, 1, 2]

    def test_bad_model(self, model, save):
        path = save(model.state_dict())
        with pytest.raises(packmul.Error, match=r"needs a torch\.nn\.Module, not str"):
            load_into(str(path), model)
        with pytest.raises(packmul.Error, match="is lazy"):
            load_into(nn.LazyLinear(4), path)


class TestTransformers:
    @pytest.mark.parametrize("case", ["llama3", "gemma3-scaled", "qwen3moe", "gpt2", "flan-t5"])
    def test_on_meta_with_llama_cpp_names(self, case, tmp_path, forbid_dequantize):
        original = build(case)
        with torch.device("meta"):
            model = type(original)(original.config).eval()
        expected = outputs(original)
        load_into(model, write_case(tmp_path / "m.gguf", case, original))
        forbid_dequantize()
        assert error(outputs(model), expected) < 2e-5

    @pytest.mark.parametrize(
        ("case", "kind", "part"),
        [("llama", "LlamaModel", "model"), ("flan-t5", "T5EncoderModel", "encoder")],
    )
    def test_takes_a_text_encoder_from_a_whole_model(self, case, kind, part, tmp_path):
        original = build(case)
        path = write_case(tmp_path / "m.gguf", case, original)
        with torch.device("meta"):
            model = getattr(transformers, kind)(original.config).eval()
        load_into(model, path)
        with torch.no_grad():
            assert error(model(TOKENS)[0], getattr(original, part)(TOKENS)[0]) < 2e-5

    def test_with_its_own_names(self, save):
        config = transformers.BertConfig(
            vocab_size=320,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
        )
        original = transformers.BertModel(config).eval()
        with torch.device("meta"):
            model = transformers.BertModel(config).eval()
        load_into(model, save(original.state_dict(), format="f32"))
        assert error(outputs(model), outputs(original)) < 1e-6

    @pytest.mark.parametrize(
        ("stored", "built", "message"),
        [("llama3", "llama", "'rope_freqs.weight' scales"), ("gemma", "mistral", "holds a gemma")],
    )
    def test_refuses_a_model_that_would_compute_something_else(
        self, stored, built, message, tmp_path
    ):
        with pytest.raises(packmul.Error, match=message):
            load_into(build(built), write_case(tmp_path / "m.gguf", stored))


class TestFlux:
    @pytest.fixture(scope="class")
    @classmethod
    def original(cls):
        torch.manual_seed(0)
        model = diffusers.FluxTransformer2DModel(
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=1,
            joint_attention_dim=64,
            guidance_embeds=True,
        )
        for weight in model.parameters():
            weight.data = decoded(weight) if weight.ndim == 2 else weight + torch.rand_like(weight)
        return model.eval()

    @pytest.fixture
    def empty(self, original):
        with torch.device("meta"):
            return type(original).from_config(original.config).eval()

    @pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
    @pytest.mark.parametrize("rename", [dict, with_original_names])
    def test_runs_fused(self, original, empty, save, rename, prefix, forbid_dequantize):
        path = save({prefix + name: t for name, t in rename(original.state_dict()).items()})
        forbid_dequantize()
        load_into(empty, path)
        assert all(isinstance(p, PackedTensor) == (p.ndim == 2) for p in empty.parameters())
        inputs = runpy.run_path(FLUX_EXAMPLE)["random_inputs"](original.config)
        with torch.no_grad():
            assert error(empty(**inputs).sample, original(**inputs).sample) < 2e-5
            narrow = {name: value.bfloat16() for name, value in inputs.items()}
            assert empty.to(torch.bfloat16)(**narrow).sample.isfinite().all()

    def test_fused_weights_are_split_into_views(self, original, empty, save):
        load_into(empty, save(with_original_names(original.state_dict())))
        attention = empty.transformer_blocks[0].attn
        assert attention.to_q.weight._storage is attention.to_v.weight._storage

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"txt_in.bias": None}, "lacks the tensor 'txt_in.bias'"),
            ({"distilled.weight": torch.ones(2)}, r"no place for 1 .*\(distilled.weight\)"),
            (
                {"single_blocks.1.linear1.bias": torch.ones(14)},
                "'single_blocks.1.linear1.bias' has",
            ),
        ],
    )
    def test_errors_use_the_files_names(self, original, empty, save, changes, message):
        with pytest.raises(packmul.Error, match=message):
            load_into(empty, save(with_original_names(original.state_dict()) | changes))

    def test_a_misnamed_tensor_among_diffusers_names(self, original, empty, save):
        changes = {"proj_out.bias": None, "proj_out.b": original.proj_out.bias}
        with pytest.raises(packmul.Error, match=r"lacks 1 .*\(proj_out.bias\).*\(proj_out.b\)"):
            load_into(empty, save(original.state_dict() | changes))

    @pytest.mark.parametrize("is_given", [False, True])
    def test_example(self, original, save, is_given, monkeypatch, capsys):
        files = [str(save(with_original_names(original.state_dict())))] if is_given else []
        monkeypatch.setattr(sys, "argv", [FLUX_EXAMPLE, *files])
        runpy.run_path(FLUX_EXAMPLE, run_name="__main__")
        assert re.search(r"\[1, 16, 64\], with a deviation of \d", capsys.readouterr().out)
