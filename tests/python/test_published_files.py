"""Files as other tools publish them, from the disk to a model's output."""

import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from torch import nn

import packmul
from accuracy import error
from ggml_reference import decode
from gguf_models import build, outputs, write, write_case
from packmul.devices import cpu
from tiny_models import ENCODER, formats, output, packed
from tiny_models import build as build_tiny

pytestmark = pytest.mark.usefixtures("exact")

MIXTURE = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"]
MIXTURE += ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]


def load_into(model, path, **options):
    packmul.load_into(model, path, progress=False, **options)
    return model


def write_random_blocks(path, kinds, stored_shape, shape):
    """Returns the values that the `gguf` package reads in each tensor."""
    writer, values = gguf.GGUFWriter(path, "test"), {}
    for name, format in kinds.items():
        kind = gguf.GGMLQuantizationType[format.upper()]
        # Bytes this small keep every kind of scale finite.
        blocks = torch.randint(32, 60, gguf.quant_shape_to_byte_shape(stored_shape, kind)).byte()
        writer.add_tensor(name, blocks.numpy(), raw_dtype=kind)
        if shape != stored_shape:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
        values[name] = torch.from_numpy(decode(blocks.numpy(), format)).view(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


@pytest.mark.parametrize(("stored", "shape"), [([48, 256], [48, 256]), ([400, 256], [320, 320])])
def test_a_mixture_of_codebooks_and_k_quants_runs_in_the_kernels(
    stored, shape, tmp_path, monkeypatch
):
    kinds = {f"{format}.weight": format for format in MIXTURE}
    values = write_random_blocks(tmp_path / "m.gguf", kinds, stored, shape)
    layers = {format: nn.Linear(*shape[::-1], bias=False, device="meta") for format in MIXTURE}
    assert formats(load_into(nn.ModuleDict(layers), tmp_path / "m.gguf")) == kinds
    for format, layer in layers.items():
        assert torch.equal(layer.weight.dequantize(), values[f"{format}.weight"])
    monkeypatch.setattr(cpu, "dequantize", lambda *_: pytest.fail("a weight was decoded"))
    x = torch.randn(3, shape[1])
    for format, layer in layers.items():
        assert error(layer(x), x.double() @ values[f"{format}.weight"].double().t()) < 1e-5


def test_three_parts_give_one_model(tmp_path):
    original = build("llama")
    write_case(tmp_path / "m.gguf", "llama", original, split_max_tensors=7)
    first, second, _ = sorted(tmp_path.iterdir())
    assert first.name == "m-00001-of-00003.gguf"
    assert error(outputs(packmul.from_pretrained(first, progress=False)), outputs(original)) < 2e-5
    second.unlink()
    with pytest.raises(packmul.Error, match=f"{second.name}', is missing"):
        packmul.from_pretrained(first)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_a_loaded_model_has_let_go_of_its_file(name, tmp_path):
    original, path = packed("llama"), tmp_path / name
    packmul.save(original.state_dict(), path, {"general.architecture": "test"})
    model = load_into(build_tiny("llama"), path)
    assert path not in [handle.resolve() for handle in Path("/proc/self/fd").iterdir()]
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(bytes(path.stat().st_size))
    path.unlink()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(output(model, "llama"), output(original, "llama"))


@pytest.mark.parametrize("family", ["gpt2", "gpt-oss"])
def test_safetensors_bring_transposed_weights_and_adapters(family, tmp_path):
    original = packed(family)
    original.lm_head.weight.add_adapter("style", torch.randn(2, 64), torch.randn(100, 2), 0.1)
    packmul.save(original.state_dict(), tmp_path / "m.safetensors")
    model = load_into(build_tiny(family), tmp_path / "m.safetensors")
    assert (formats(model), model.lm_head.weight.adapters.keys()) == (formats(original), {"style"})
    assert torch.equal(output(model, family), output(original, family))


class TestCheckpointNames:
    @pytest.fixture
    def save(self, tmp_path):
        return lambda tensors: write(tmp_path / "m.gguf", "test", tensors, format="f32")

    def test_are_those_that_transformers_reads(self, save, tmp_path):
        original = build_tiny("vit")
        original.save_pretrained(tmp_path)
        with packmul.load(tmp_path / "model.safetensors") as stored:
            assert stored.keys() != original.state_dict().keys()
            model = load_into(build_tiny("vit"), save(dict(stored)))
        assert torch.equal(output(model, "vit"), output(original, "vit"))

    def test_a_t5_encoder_passes_over_the_decoder(self, save):
        whole, tokens = build_tiny("t5"), torch.tensor([[5, 9, 2]])
        tensors = dict(whole.named_parameters())
        model = load_into(transformers.T5EncoderModel(whole.config).eval(), save(tensors))
        assert torch.equal(model(tokens)[0], whole.encoder(tokens)[0])

    def test_clips_projection_is_kept_where_there_is_a_place_for_it(self, save):
        config = transformers.CLIPTextConfig(**ENCODER, vocab_size=8, eos_token_id=7)
        original, tokens = transformers.CLIPTextModelWithProjection(config), torch.tensor([[1, 7]])
        path = save(original.state_dict())
        assert torch.equal(load_into(type(original)(config), path)(tokens)[0], original(tokens)[0])
        encoder = load_into(transformers.CLIPTextModel(config), path)
        assert torch.equal(encoder(tokens)[0], original(tokens).last_hidden_state)

    def test_a_tensor_under_both_names_is_an_error(self, save):
        model = build_tiny("bert")
        tensors = model.state_dict() | {"bert.pooler.dense.bias": torch.ones(64)}
        with pytest.raises(packmul.Error, match=r"no place for 1 .*\(bert\.pooler\.dense\.bias\)"):
            load_into(model, save(tensors))
