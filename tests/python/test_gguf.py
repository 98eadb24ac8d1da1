"""Reading and writing files, judged by the gguf package and by ggml."""

import argparse
import copy
import ctypes
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from gguf.scripts.gguf_convert_endian import convert_byteorder

import gguf_samples as raw
import llama_cpp_oracle
import packmul
from packmul import _native
from packmul.checkpoints import GGUFWriter, type_name
from packmul.compat import GGMLTensor

Type = gguf.GGMLQuantizationType
NUMBERS = {"u8": 200, "i8": -100, "u16": 65535, "i16": -300, "u32": 2**32 - 1, "i32": 7}
NUMBERS |= {"u64": 2**64 - 1, "i64": -(2**63), "f32": 0.5, "f64": 0.1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "мой 模型.gguf"


def random_blocks(shape, kind):
    byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
    return torch.randint(256, byte_shape, dtype=torch.uint8).numpy()


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_theirs(path, kinds, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    for name, value in NUMBERS.items():
        kind = gguf.GGUFValueType[{"u": "UINT", "i": "INT", "f": "FLOAT"}[name[0]] + name[1:]]
        writer.add_key_value(name, value, kind)
        writer.add_key_value(f"{name}s", [value] * 2, gguf.GGUFValueType.ARRAY, kind)
    writer.add_bool("bool", True)
    writer.add_array("nested", [["a", "é"], [[1], [False]]])
    for kind in kinds:
        writer.add_tensor(kind.name, random_blocks((2, 5, 256), kind), raw_dtype=kind)
    finish(writer)


def test_types_are_ggmls():
    ggml = ctypes.CDLL(next(map(str, Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))
    for kind in Type:
        theirs = ggml.ggml_blck_size(kind.value), ggml.ggml_type_size(kind.value)
        assert _native.gguf_block(kind.name) == theirs, kind


@pytest.mark.parametrize("through", [lambda tensors: tensors, dict], ids=["streamed", "tensors"])
def test_their_file_comes_back_byte_for_byte(path, tmp_path, through):
    ours = {*packmul.formats(), "f32", "f64", "i8", "i16", "i32", "i64"}
    # The gguf package has the wrong size for Q8_1.
    write_theirs(path, [it for it in Type if it.name.lower() in ours and it != Type.Q8_1])
    with packmul.load(path) as tensors:
        assert {name: tensors.metadata[name] for name in NUMBERS} == NUMBERS
        assert tensors.metadata["nested"] == [["a", "é"], [[1], [False]]]
        metadata = pickle.loads(pickle.dumps(copy.deepcopy({**tensors.metadata})))
        packmul.save(through(tensors), tmp_path / "copy.gguf", metadata)
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


def test_values_are_what_gguf_decodes(path):
    kinds = [Type.F32, Type.F16, Type.BF16, Type.Q4_0, Type.Q4_K, Type.Q6_K]
    write_theirs(path, kinds)
    tensors = packmul.load(path, dtype=torch.float32)
    for theirs in gguf.GGUFReader(path).tensors:
        ours = tensors[theirs.name]
        assert isinstance(ours, packmul.PackedTensor) == theirs.name.startswith("Q")
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_array_equal(ours.float().add(0).numpy(), expected)
        rows = tensors.read_rows(theirs.name, 3, 7).float().add(0).numpy()
        np.testing.assert_array_equal(rows, expected.reshape(10, 256)[3:7])
    assert tensors["BF16"].dtype == torch.bfloat16
    assert packmul.load(path, dtype=torch.float16)["Q4_0"].dtype == torch.float16


def test_a_type_without_kernels_can_be_copied(path, tmp_path):
    write_theirs(path, [Type.Q8_K])
    tensors = packmul.load(path)
    with pytest.raises(packmul.Error, match="tensor 'Q8_K' has the type q8_k"):
        tensors["Q8_K"]
    packmul.save(tensors, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


def test_big_endian_is_what_their_converter_makes(path, tmp_path, monkeypatch):
    write_theirs(path, [Type.F32, Type.F16, Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.MXFP4])
    little, big = path.read_bytes(), tmp_path / "big.gguf"
    packmul.save(packmul.load(path), big, byte_order="big")
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    convert_byteorder(gguf.GGUFReader(path, "r+"), argparse.Namespace(order="big", dry_run=False))
    assert big.read_bytes() == path.read_bytes()
    packmul.save(packmul.load(path), path)
    assert path.read_bytes() == little


def test_their_parts_merge_into_their_single_file(path, tmp_path):
    kinds = [Type.F32, Type.Q4_0, Type.I16]
    write_theirs(path, kinds)
    torch.manual_seed(0)
    write_theirs(tmp_path / "split.gguf", kinds, split_max_tensors=2, small_first_shard=True)
    tensors = packmul.load(tmp_path / "split-00002-of-00003.gguf")
    assert tensors.path.name == "split-00001-of-00003.gguf"
    packmul.save(tensors, tmp_path / "merged.gguf")
    assert (tmp_path / "merged.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("alignment", [1, 8, 24, 4096])
def test_any_alignment_and_any_order_of_data(path, alignment):
    step = -(-8 // alignment) * alignment
    keys = [raw.key("general.alignment", raw.U32, struct.pack("<I", alignment))]
    infos = [raw.tensor("a", [2], offset=2 * step), raw.tensor("b", [1, 2])]
    data = struct.pack("<2f", 3, 4).ljust(2 * step, b"\xff") + struct.pack("<2f", 1, 2)
    path.write_bytes(raw.file(keys, infos, data, version=2, alignment=alignment))
    for _ in range(2):
        tensors = packmul.load(path)
        assert {name: it.tolist() for name, it in tensors.items()} == {"a": [1, 2], "b": [[3, 4]]}
        assert tensors.parts[0].alignment == alignment
        packmul.save(tensors, path)


def test_a_repeated_key_and_text_that_is_not_utf8(path):
    name = raw.key("general.name", raw.STRING, raw.text(b"\xff\xc3(\0"))
    infos = [raw.tensor(b"w\xe9", [8])]
    path.write_bytes(raw.file([name, name], infos, bytes(32)))
    tensors = packmul.load(path)
    packmul.save(dict(tensors), path, tensors.metadata)
    assert path.read_bytes() == raw.file([name], infos, bytes(32))


@pytest.mark.parametrize(
    ("value", "name", "read"),
    [
        (7, "u32", 7),
        (-7, "i32", -7),
        (2**32, "u64", 2**32),
        (0.25, "f32", 0.25),
        (1e300, "f64", 1e300),
        (True, "bool", True),
        (np.int16(3), "i16", 3),
        (np.float64(0.1), "f64", 0.1),
        (np.str_("é"), "string", "é"),
        ((1, 2), "[i32]", [1, 2]),
        ([1, 2**31], "[u32]", [1, 2**31]),
        ([1, 0.5], "[f32]", [1, 0.5]),
        (b"ab", "[u8]", [97, 98]),
        (np.array([], np.uint16), "[u16]", []),
        (np.eye(2, dtype=bool), "[array]", [[True, False], [False, True]]),
    ],
)
def test_python_values_choose_their_type(path, value, name, read):
    packmul.save({}, path, {"key": value})
    ours = packmul.load(path).metadata["key"]
    assert (type_name(ours), ours) == (name, read)
    if name != "[array]" and read != []:
        theirs = gguf.GGUFReader(path).fields["key"]
        assert theirs.contents() == read
        assert theirs.types[-1].name[0].lower() == name.strip("[]")[0]


def test_every_shape_and_layout_of_a_plain_tensor(path):
    base = torch.randn(2, 3, 1, 4, 5)
    saved = {"scalar": base[0, 0, 0, 1, 2], "one": base[0, 0, 0, ::4, 0], "video": base}
    saved |= {
        "empty": base[:0, :, 0],
        "strided": base.mT[1],
        "wide": base[0, 0, 0, :1].expand(3, 5),
    }
    saved["parameter"] = torch.nn.Parameter(base[0])
    packmul.save(saved, path)
    torch.testing.assert_close(dict(packmul.load(path)), saved, rtol=0, atol=0)
    for theirs in gguf.GGUFReader(path).tensors:
        np.testing.assert_array_equal(theirs.data, saved[theirs.name].detach().numpy())


def test_orig_shape_is_read_kept_and_dropped(path):
    writer = gguf.GGUFWriter(path, "sdxl")
    values = np.random.default_rng(0).standard_normal((400, 256), np.float32)
    for name, kind in ("spans", Type.Q8_0), ("fits", Type.Q8_0), ("plain", Type.F16):
        writer.add_array(
            f"comfy.gguf.orig_shape.{name}", [320, 320] if name != "spans" else [2560, 40]
        )
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)
    original, tensors = path.read_bytes(), packmul.load(path)
    decoded = gguf.dequantize(gguf.quantize(values, Type.Q8_0), Type.Q8_0)
    np.testing.assert_array_equal(tensors["spans"].dequantize(), decoded.reshape(2560, 40))
    assert tensors["plain"].shape == tensors.info("fits").shape == (320, 320)

    packmul.save(dict(tensors), path, tensors.metadata)
    assert path.read_bytes() == original
    packmul.save({"fits": tensors["fits"][:8], "new": tensors["spans"]}, path, tensors.metadata)
    reader = gguf.GGUFReader(path)
    assert [it.shape.tolist() for it in reader.tensors] == [[320, 8], [256, 400]]
    shapes = {key: it.contents() for key, it in reader.fields.items() if "comfy" in key}
    assert shapes == {"comfy.gguf.orig_shape.new": [2560, 40]}


def test_a_scale_is_saved_beside_its_weight(path):
    weight = packmul.quantize(torch.randn(4, 32), "q4_0").scaled(0.1)
    packmul.save({"a.weight": weight}, path)
    tensors = packmul.load(path)
    assert torch.equal(tensors["a.weight"].scaled(tensors["a.scale"]) + 0, weight + 0)
    packmul.save({**tensors, "a.weight": weight}, path)
    with pytest.raises(packmul.Error, match=r"tensor 'a.weight' has the scale"):
        packmul.save({"a.weight": weight, "a.scale": torch.ones(1)}, path)
    packmul.save({"a": weight}, path)
    packmul.load_into(module := torch.nn.ParameterDict({"a": torch.empty(4, 32)}), path)
    assert torch.equal(module["a"].dequantize(), weight.dequantize())
    with pytest.raises(packmul.Error, match=r"the plan needs 'a\.scale'"):
        GGUFWriter(path, {"a.weight": ((4, 32), "q4_0")}).write("a.weight", weight)


def test_rows_may_come_in_several_calls(path):
    weight = packmul.quantize(torch.randn(3, 20, 64), "q5_1")
    with GGUFWriter(path, {"w": (weight.shape, "Q5_1")}) as writer:
        writer.write("w", weight[0])
        writer.write("w", weight[1, :7])
        writer.write("w", weight[1, 7:].to_blocks())
        writer.write("w", weight[2:])
        assert not path.exists()
    np.testing.assert_array_equal(gguf.GGUFReader(path).tensors[0].data, weight.to_blocks())


def test_a_ggml_tensor_is_saved_as_its_data(path):
    data = {Type.Q4_K: random_blocks((2, 256), Type.Q4_K), Type.F16: np.ones((2, 256), np.float16)}
    tensors = {
        kind.name: GGMLTensor(torch.from_numpy(array), kind, (2, 256), torch.float32)
        for kind, array in data.items()
    }
    packmul.save(tensors, path)
    read = {it.tensor_type: it.data for it in gguf.GGUFReader(path).tensors}
    np.testing.assert_equal(read, data)


def test_llama_cpp_runs_what_we_write(path, tmp_path):
    sizes = {"context_length": 128, "embedding_length": 64, "feed_forward_length": 64}
    sizes |= {"block_count": 1, "vocab_size": 64, "attention.head_count": 2}
    sizes["attention.layer_norm_rms_epsilon"] = 1e-5
    metadata = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    metadata |= {f"llama.{key}": value for key, value in sizes.items()}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    weights = {
        f"{name}.weight": packmul.quantize(torch.randn(64, 64) / 8, "q8_0")
        for name in ["token_embd", *(f"blk.0.{it}" for it in matrices)]
    }
    norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]
    weights |= {f"{name}.weight": torch.rand(64) for name in norms}

    def linear(x, name):
        return x @ weights[f"{name}.weight"].dequantize().T

    def norm(x, name):
        return torch.rms_norm(x, [64], weights[f"{name}.weight"], 1e-5)

    # A single token attends only to itself.
    x = weights["token_embd.weight"].dequantize()[5:6]
    x = x + linear(linear(norm(x, "blk.0.attn_norm"), "blk.0.attn_v"), "blk.0.attn_output")
    y = norm(x, "blk.0.ffn_norm")
    gated = torch.nn.functional.silu(linear(y, "blk.0.ffn_gate")) * linear(y, "blk.0.ffn_up")
    expected = linear(norm(x + linear(gated, "blk.0.ffn_down"), "output_norm"), "token_embd")

    aligned = metadata | {"general.alignment": 256}
    parts = packmul.save(weights, path, aligned, split_bytes=15_000)
    assert len(parts) == 3
    merged = packmul.save(packmul.load(parts[2]), tmp_path / "merged.gguf", version=2)
    for first, *_ in parts, merged, packmul.save(weights, path, metadata):
        assert (llama_cpp_oracle.logits(first, [5]) - expected).norm() < 0.03 * expected.norm()


def test_threads_share_a_file_and_closing_leaves_nothing(path):
    def holds_file():
        links = [it.resolve() for it in Path("/proc/self/fd").iterdir()]
        return path in links or str(path) in Path("/proc/self/maps").read_text()

    saved = {str(i): torch.randn(1100, 1024) for i in range(4)}
    packmul.save(saved, path)
    with packmul.load(path) as tensors, ThreadPoolExecutor(4) as pool:
        read = dict(zip(tensors, pool.map(tensors.get, tensors), strict=True))
        assert holds_file()
    assert not holds_file()
    path.unlink()
    torch.testing.assert_close(read, saved, rtol=0, atol=0)
    assert (tensors.info("0").nbytes, tensors.metadata, "0" in tensors) == (4505600, {}, True)
    with pytest.raises(packmul.Error, match="closed before tensor '0' was read"):
        tensors["0"]


def test_peak_memory_is_near_what_was_asked_for(path, run_python):
    blocks = torch.from_numpy(random_blocks((8192, 8192), Type.Q4_K))
    with GGUFWriter(path, dict.fromkeys("abc", ((8192, 8192), "q4_k"))) as writer:
        for name in "abc":
            writer.write(name, blocks)
    rise = run_python(f"""
        import packmul, re, torch
        def memory(field):
            status = open("/proc/self/status").read()
            return 1024 * int(re.search(field + r":\\s*(\\d+)", status)[1])
        torch.set_num_threads(2)
        tensors = packmul.load({str(path)!r})
        tensors.read_rows("a", 0, 64)
        open("/proc/self/clear_refs", "w").write("5")
        before = memory("VmRSS")
        weight = tensors["b"]
        print(memory("VmHWM") - before)
    """)
    assert 0.9 < int(rise) / blocks.numel() < 1.3
