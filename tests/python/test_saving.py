"""`save` and `load` with safetensors files, judged by the safetensors and gguf packages."""

import json
import os
import random
import stat
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import packmul
from ggml_reference import GGML_FORMATS
from packmul import Error
from saved_models import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")


def quantized(*shape, format="q4_0"):
    return packmul.quantize(torch.randn(shape), format)


def changed():
    weight = quantized(24, 64)
    weight += torch.randn(24, 64) / 100
    weight.add_adapter("style", torch.randn(3, 64), torch.randn(24, 3), 0.5)
    return weight


def every_kind():
    fused = quantized(96, 256, format="q4_k")
    return {
        "linear": quantized(40, 512, format="q6_k"),
        "half": quantized(8, 32).half(),
        "conv1d": quantized(48, 64, format="q8_0").t().bfloat16(),
        "experts": quantized(3, 20, 64),
        "transposed experts": quantized(3, 20, 64).mT,
        "convolution": quantized(16, 64, 1, 1),
        "spanning": packmul.from_blocks(fused.to_blocks(), "q4_k", (256, 96)),
        "rows": fused[7:30],
        "scaled": quantized(8, 32).scaled(0.25),
        "changed": changed(),
        "changed and transposed": changed().t(),
        "no rows": quantized(0, 32),
        "bias": torch.randn(40),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(tensors, path, **options):
    assert packmul.save(tensors, path) == [path]
    with packmul.load(path, **options) as loaded:
        return dict(loaded)


def rewrite(path, change):
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, path)


def redescribe(path, name, change):
    def edit(tensors):
        description = json.loads(tensors[f"{name}.packmul"].numpy().tobytes())
        change(description)
        tensors[f"{name}.packmul"] = torch.tensor([*json.dumps(description).encode()]).byte()

    rewrite(path, edit)


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_every_format_keeps_its_public_bytes(format, path):
    info = packmul.format_info(format)
    blocks = torch.randint(0, 60, (5, 2 * info.block_bytes), dtype=torch.uint8)
    weight = packmul.from_blocks(blocks, format, (5, 2 * info.block_values))
    assert_same_tensors(round_trip({"w": weight}, path), {"w": weight})
    assert torch.equal(safetensors.torch.load_file(path)["w"].flatten(), blocks.flatten())


def test_every_kind_of_weight(path):
    tensors = every_kind()
    with packmul.fallbacks("error"):
        loaded = round_trip(tensors, path)
    assert_same_tensors(loaded, tensors)
    assert torch.equal(loaded["changed"].delta, tensors["changed"].delta)
    loaded["changed"].remove_adapter("style")
    tensors["changed"].remove_adapter("style")
    assert torch.equal(loaded["changed"].dequantize(), tensors["changed"].dequantize())


def test_the_gguf_package_decodes_what_is_stored_in_about_the_packed_size(path):
    weight = quantized(256, 512, format="q4_k")
    packmul.save({"w": weight}, path)
    assert path.stat().st_size < weight.nbytes + 500
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"packmul.version": "1"}
        values = gguf.dequantize(file.get_tensor("w"), gguf.GGMLQuantizationType.Q4_K)
    assert np.array_equal(values.reshape(256, 512), weight.dequantize().numpy())


def test_a_file_written_from_the_documented_layout(path):
    values = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    header = {"version": 3, "format": "q8_0", "rows": 4, "columns": 32, "scale": 2.0}
    header |= {"geometry": [[32, 4], [1, 32], 0], "dtype": "float32"}
    descriptions = {
        "w.packmul": {"version": 1, "weight": header, "parts": {"blocks": None}},
        "v.packmul": {"version": 1, "tied": "w"},
    }
    tensors = {k: torch.tensor([*json.dumps(v).encode()]).byte() for k, v in descriptions.items()}
    safetensors.torch.save_file(tensors | {"w": torch.from_numpy(blocks)}, path)
    expected = 2 * gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0).T
    assert np.array_equal(packmul.load(path)["v"].dequantize().numpy(), expected)


def test_plain_tensors_of_any_dtype_make_an_ordinary_file(path):
    names = "bool uint8 uint16 int8 int64 float8_e4m3fn float8_e8m0fnu bfloat16 float64 complex64"
    tensors = {name: (torch.rand(3, 4) * 9).to(getattr(torch, name)) for name in names.split()}
    whole = torch.randn(6, 6)
    tensors |= {"whole": whole, "part": whole[1:3], "t": whole.t(), "one": whole[2, 2]}
    tensors |= {"empty": torch.ones(0, 3), "also empty": torch.ones(0, 3)}
    assert_same_tensors(round_trip(tensors, path), tensors)
    assert_same_tensors(safetensors.torch.load_file(path), tensors)
    with packmul.load(path) as loaded:
        assert (loaded.info("part").format, loaded.info("part").nbytes) == ("f32", 48)
        assert torch.equal(loaded.read_rows("whole", 1, 3), whole[1:3])
        assert torch.equal(loaded.read_bytes("uint8", 4, 8), tensors["uint8"][1])


def test_tied_weights_are_stored_once_and_tied_again(path):
    weight, table = quantized(512, 64), torch.randn(64, 64)
    tensors = {"a": weight, "b": weight.detach(), "t": weight.t()}
    tensors |= {"x": table, "y": table.detach()}
    loaded = round_trip(tensors, path)
    assert path.stat().st_size < weight.nbytes + table.nbytes + 2000
    assert_same_tensors(loaded, tensors)
    assert (loaded["a"] is loaded["b"], loaded["x"] is loaded["y"]) == (True, True)
    assert loaded["a"].data_ptr() == loaded["t"].data_ptr()


def test_a_copy_that_shares_bytes_stays_independent(path):
    weight = quantized(8, 32)
    loaded = round_trip({"a": weight, "b": weight.scaled(1)}, path)
    loaded["a"] += 1
    assert torch.equal(loaded["b"].dequantize(), weight.dequantize())


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_the_mapping(assign, path):
    def make():
        model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50))
        model[1].weight = model[0].weight
        packmul.quantize_model(model, "q5_1", pure=True, progress=False)
        return model

    original, model = make(), make()
    packmul.save(original.state_dict(), path)
    model.load_state_dict(packmul.load(path), assign=assign)
    assert_same_tensors(model.state_dict(), original.state_dict())
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()


def test_mapping(path):
    tensors = every_kind()
    packmul.save(tensors, path)
    loaded = packmul.load(path.parent, dtype=torch.float16)
    assert (len(loaded), "linear" in loaded, "linear.packmul" in loaded) == (13, True, False)
    info = loaded.info("conv1d")
    assert (info.format, info.shape, info.nbytes) == ("q8_0", (64, 48), tensors["conv1d"].nbytes)
    assert (loaded["linear"].dtype, loaded["bias"].dtype) == (torch.float16, torch.float32)
    assert torch.equal(loaded.read_bytes("linear"), tensors["linear"].to_blocks().flatten())
    rows = loaded.read_rows("experts", 20, 40)
    assert torch.equal(rows.to_blocks(), tensors["experts"][1].to_blocks())
    with pytest.raises(KeyError):
        loaded["absent"]
    loaded.close()
    with pytest.raises(Error, match=r"'bias'.*closed"):
        loaded["bias"]


def test_metadata(path):
    metadata = {"name": "modèle", "n": 3, "list": [1.5, None], "looks like": "3", "raw": "\udcff"}
    packmul.save({"w": quantized(4, 32)}, path, metadata)
    packmul.save(packmul.load(path), path)
    assert packmul.load(path).metadata == metadata
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["name"] == "modèle"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_handle_or_mapping_is_left(path):
    tensors = every_kind()
    packmul.save(tensors, path)
    for loaded in round_trip(tensors, path), dict(packmul.load(path)):
        handles = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        assert str(path) not in Path("/proc/self/maps").read_text() + "".join(handles)
        path.write_bytes(b"")
        assert_same_tensors(loaded, tensors)


def test_shards_are_read_together(tmp_path, path):
    tensors = {"w": changed(), "b": torch.randn(3)}
    packmul.save(tensors, path)
    stored = safetensors.torch.load(path.read_bytes())
    path.unlink()
    for number, key in enumerate(stored, 1):
        last = tmp_path / f"model-{number:05}-of-{len(stored):05}.safetensors"
        safetensors.torch.save_file({key: stored[key]}, last)
    assert_same_tensors(packmul.load(last), tensors)
    last.unlink()
    with pytest.raises(Error, match=f"part '{last.name}' is missing"):
        packmul.load(tmp_path)


class TestWriting:
    @pytest.mark.parametrize(
        ("tensors", "options", "message"),
        [
            ({"w": [1]}, {}, "'w' must be a tensor, not list"),
            ({1: torch.ones(1)}, {}, "name must be a string"),
            ({"w.packmul": torch.ones(1)}, {}, "'w.packmul': .*reserves"),
            ({"w": quantized(4, 32).to("meta")}, {}, "'w': it is on meta"),
            ({"w": torch.ones(1).to_sparse()}, {}, "'w': it is sparse"),
            ({"w": torch.ones(1, dtype=torch.complex128)}, {}, "'w': it is torch.complex128"),
            ({"\ud800": torch.ones(1)}, {}, "surrogate"),
            ({}, {"metadata": {"k": object()}}, "key 'k': .*not object"),
            ({}, {"split_bytes": 5}, "for GGUF"),
        ],
    )
    def test_a_refusal_leaves_the_old_file(self, tensors, options, message, path):
        path.write_bytes(b"old")
        with pytest.raises(Error, match=f"cannot write .*{path.name}.*{message}"):
            packmul.save(tensors, path, **options)
        assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")

    def test_an_interrupted_write_leaves_the_old_file(self, path, monkeypatch):
        def write_half(size, format):
            yield 0, size // 2
            raise KeyboardInterrupt

        path.write_bytes(b"old")
        monkeypatch.setattr("packmul.checkpoints.safetensors.writing.pieces", write_half)
        with pytest.raises(KeyboardInterrupt):
            packmul.save({"w": torch.ones(1)}, path)
        assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")

    def test_links_permissions_and_odd_paths(self, path, tmp_path):
        (tmp_path / "usual").touch()
        packmul.save({}, path)
        assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
        path.chmod(0o640)
        (link := tmp_path / "link.safetensors").symlink_to(path)
        packmul.save({"w": torch.ones(1)}, link)
        assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
        assert list(packmul.load(path.rename(tmp_path / "a blob"))) == ["w"]
        (tmp_path / "folder.safetensors").mkdir()
        for name in "no/a", "a\0", "folder":
            with pytest.raises(Error, match="cannot write"):
                packmul.save({}, tmp_path / f"{name}.safetensors")


class TestDamage:
    @pytest.fixture(autouse=True)
    def _saved(self, path):
        packmul.save({"w": changed(), "v": quantized(64, 64)}, path)

    def refuses(self, path, message):
        with pytest.raises(Error, match=rf"model\.safetensors: .*{message}"):
            dict(packmul.load(path))

    def test_half_downloaded(self, path):
        contents = path.read_bytes()
        path.write_bytes(contents[:-100])
        self.refuses(path, f"tensor .* expected {len(contents)} bytes .* {len(contents) - 100}")

    def test_cut_off_while_open(self, path):
        loaded = packmul.load(path)
        os.truncate(path, 1000)
        with pytest.raises(Error, match=r"model\.safetensors: tensor 'v' cannot be read"):
            loaded["v"]

    def test_a_newer_file(self, path):
        path.write_bytes(path.read_bytes().replace(b'version":"1"', b'version":"2"'))
        self.refuses(path, "version '2'.*Upgrade packmul")

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda it: it.update(version=2), "version 2.*Upgrade packmul"),
            (lambda it: it["weight"].update(version=99), "version 99.*Upgrade packmul"),
            (lambda it: it["weight"].update(format="q9_9"), "q9_9"),
            (lambda it: it["weight"].update(rows=2**20), "bytes"),
            (lambda it: it["weight"].update(geometry=[[99, 64], [64, 1], 0]), "beyond"),
            (lambda it: it["weight"].update(geometry=5), "no valid shape"),
            (lambda it: it["parts"].update(new=None), "damaged"),
            (lambda it: it.update(padding=" " * 2**20), "longer than"),
        ],
    )
    def test_a_description(self, change, message, path):
        redescribe(path, "v", change)
        self.refuses(path, f"tensor 'v'.*{message}")

    @pytest.mark.parametrize(
        ("key", "message"),
        [
            ("w.packmul.delta", "tensor 'w': its part 'w.packmul.delta' is missing"),
            ("w.packmul", "not among the parts"),
            ("v", "tensor 'v': its part 'v' is missing"),
        ],
    )
    def test_a_missing_part(self, key, message, path):
        rewrite(path, lambda tensors: tensors.pop(key))
        self.refuses(path, message)

    def test_any_change_to_the_text_gives_tensors_or_our_error(self, path):
        contents, generator, refused = path.read_bytes(), random.Random(0), 0
        places = list(range(8 + int.from_bytes(contents[:8], "little")))
        for start in contents.index(b'{"version":1'), contents.rindex(b'{"version":1'):
            places += range(start, start + 200)
        for _ in range(400):
            damaged = bytearray(contents)
            damaged[min(generator.choice(places), len(contents) - 1)] = generator.choice(
                b'019-.e"[x'
            )
            path.write_bytes(damaged)
            try:
                for tensor in dict(packmul.load(path)).values():
                    tensor.sum()
            except Error:
                refused += 1
        assert refused > 300


class TestGGUF:
    def test_transposed_weights_keep_their_bytes(self, tmp_path):
        tensors = {
            "square.weight": quantized(32, 32).t(),
            "experts": quantized(3, 20, 64).mT,
            "plain": torch.randn(4, 3).t(),
        }
        path = tmp_path / "model.gguf"
        assert_same_tensors(round_trip(tensors, path), tensors)
        assert_same_tensors(round_trip(packmul.load(path), path), tensors)
        assert packmul.load(path).info("experts").shape == (3, 64, 20)
        # Another reader must not find it, the wrong way round, under its own name.
        assert gguf.GGUFReader(path).tensors[0].name == "square.weight.packmul.T"

    def test_a_transposed_weight_keeps_its_scale(self, tmp_path):
        layer, weight = nn.Linear(8, 32, bias=False), quantized(8, 32).scaled(0.5).t()
        packmul.save({"weight": weight}, tmp_path / "model.gguf")
        packmul.load_into(layer, tmp_path / "model.gguf", progress=False)
        assert_same_tensors(layer.state_dict(), {"weight": weight})

    @pytest.mark.parametrize("view", [torch.detach, torch.t])
    def test_a_delta_or_adapters_are_not_dropped(self, view, tmp_path):
        with pytest.raises(Error, match=r"tensor 'w' .*delta.*\.safetensors"):
            packmul.save({"w": view(changed())}, tmp_path / "model.gguf")
        assert not os.listdir(tmp_path)

    def test_to_safetensors_and_back(self, path, tmp_path):
        tensors = {"w": quantized(8, 256, format="q3_k"), "v": quantized(8, 64), "b": torch.ones(8)}
        packmul.save(tensors, tmp_path / "a.gguf", {"general.name": "x", "sizes": [1, 2]})
        packmul.save(packmul.load(tmp_path / "a.gguf"), path)
        assert_same_tensors(round_trip(packmul.load(path), tmp_path / "b.gguf"), tensors)
        assert packmul.load(tmp_path / "b.gguf").metadata == {"general.name": "x", "sizes": [1, 2]}


def tied_model(format):
    model = nn.Sequential(nn.Embedding(48, 64), nn.Linear(64, 64), nn.Linear(64, 48))
    model[2].weight = model[0].weight
    if format is not None:
        packmul.quantize_model(model, format, pure=True, progress=False)
    return model


@pytest.mark.parametrize("format", ["q4_0", None])
def test_accelerate_saves_and_resumes_with_its_defaults(format, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = accelerator.prepare(tied_model(format))
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    accelerator.save_state(tmp_path / "state")
    accelerator.save_model(model, tmp_path / "model", max_shard_size=2000)
    model.load_state_dict(tied_model(format).state_dict())
    accelerator.load_state(tmp_path / "state")
    other = tied_model(None)
    packmul.load_into(other, tmp_path / "model", progress=False)
    assert (tmp_path / "state" / "model.safetensors").is_file()
    for loaded in (model, other):
        assert_same_tensors(loaded.state_dict(), saved)
        assert loaded[2].weight is loaded[0].weight
