"""Bad files, bad arguments and failed writes."""

import contextlib
import gzip
import io
import os
import random
import signal
import stat
import struct
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import packmul
from gguf_samples import ARRAY, I32, Q4_0, Q4_K, STRING, U8, U16, U32, array, file, key, tensor
from packmul.checkpoints import GGUFWriter

ONE = {"w": torch.ones(8)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "نموذج 1.gguf"


def pytorch_checkpoint():
    torch.save(ONE, buffer := io.BytesIO())
    return buffer.getvalue()


def orig_shape(*sizes):
    elements = struct.pack(f"<{len(sizes)}i", *sizes)
    return [key("comfy.gguf.orig_shape.w", ARRAY, array(I32, len(sizes), elements))]


def split(number, count, tensors):
    numbers = {"split.no": number, "split.count": count, "split.tensors.count": tensors}
    return [key(name, U16, struct.pack("<H", value)) for name, value in numbers.items()]


A_AND_B = [tensor("a", [16]), tensor("b", [16], offset=64)]
BAD_FILES = {
    "the file is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "a web page": b"\xef\xbb\xbf\r\n <!doctype html><html></html>",
    "a server's reply": b'{"error": "Invalid username or password."}',
    "starts with 'Entry not found'": b"Entry not found",
    "safetensors file": safetensors.torch.save(ONE),
    "PyTorch checkpoint": pytorch_checkpoint(),
    "gzip archive": gzip.compress(file()),
    "from before GGUF": b"tjgg\3\0\0\0",
    "starts with zeros": bytes(100),
    "unsupported GGUF version 1;": file(version=1),
    "unsupported GGUF version 4;": file(version=4),
    "cut off at tensor 'a': expected 224 bytes, found 100": file([], A_AND_B, bytes(4)),
    "cut off at tensor 'b': expected 224 bytes, found 223": file([], A_AND_B, bytes(127)),
    "cut off or damaged at key 'k': expected at least 449 bytes, found 49": file(
        [key("k", ARRAY, array(U32, 100))]
    ),
    "key 1 of 2 has no name": file(counts=(0, 2), data=bytes(100)),
    "tensor 'w' has the unknown type id 99": file([], [tensor("w", [32], 99)]),
    "tensor 'w' has the retired type id 31 (q4_0_4_4)": file([], [tensor("w", [32], 31)]),
    "tensor 'b' at offset 32 overlaps tensor 'a'": file(
        [], [tensor("a", [16]), tensor("b", [8], offset=32)], bytes(64)
    ),
    "tensor 'w' is out of range: it has 32 bytes at offset 64": file(
        [], [tensor("w", [8], offset=64)], bytes(32)
    ),
    f"out of range: it has 32 bytes at offset {2**64 - 32}": file(
        [], [tensor("w", [8], offset=2**64 - 32)], bytes(32)
    ),
    "'w' has the offset 4, which is no multiple": file([], [tensor("w", [1], offset=4)], bytes(8)),
    f"'w' has the shape [{2**32}, {2**32}], whose size overflows": file(
        [], [tensor("w", [2**32] * 2)]
    ),
    f"'w' has the shape [{2**62}], whose size overflows": file([], [tensor("w", [2**62])]),
    f"'w' has a dimension of {2**63}, whose size overflows": file([], [tensor("w", [0, 2**63])]),
    "'w' has 6 dimensions; the limit is 5": file([], [tensor("w", [1] * 6)], bytes(4)),
    "q4_0 stores rows in blocks of 32": file([], [tensor("w", [2, 16], Q4_0)], bytes(18)),
    "tensor 'w' appears twice": file([], [tensor("w", [0])] * 2),
    "'w' is stored as [1, 256], which is not as many values as its orig_shape [16, 17]": file(
        orig_shape(16, 17), [tensor("w", [1, 256], Q4_K)], bytes(144)
    ),
    "'w' has a negative size": file(orig_shape(-1, -8), [tensor("w", [8])], bytes(32)),
    "'w' has an orig_shape that is no list": file(
        [key("comfy.gguf.orig_shape.w", U8, b"\x08")], [tensor("w", [8])], bytes(32)
    ),
    "key 'k' appears twice, with different values": file([key("k", U8, it) for it in (b"1", b"2")]),
    "key 'k' has the unknown value type 13": file([key("k", 13, b"")]),
    "'general.alignment' must be an integer from 1": file(
        [key("general.alignment", U32, bytes(4))]
    ),
    f"{2**60} tensors; the limit is": file(counts=(2**60, 0)),
    f"{2**60} keys; the limit is": file(counts=(0, 2**60)),
    "65536 bytes in its name; the limit is": file([key("k" * 65536, U8, b"1")]),
    f"key 'k' has {2**40} bytes in a string; the limit is": file(
        [key("k", STRING, struct.pack("<Q", 2**40))]
    ),
    f"key 'k' has {2**61} elements in an array; the limit is": file(
        [key("k", ARRAY, array(STRING, 2**61))]
    ),
    "key 'k' has 17 levels of nested arrays": file([key("k", ARRAY, array(ARRAY, 1) * 10**5)]),
    "it is part 2 of 3, so its name must end in '-00002-of-00003.gguf'": file(split(1, 3, 0)),
    r"tensor '層\x1b[2J\xe2\x80\xae\xff' has the unknown": file(
        [], [tensor("層\x1b[2J\u202e".encode() + b"\xff", [1], 99)]
    ),
}


@pytest.mark.parametrize("cause", BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_named_with_its_cause(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(packmul.Error) as caught:
        packmul.load(path)
    assert str(caught.value).startswith(f"cannot read '{path}': ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (None, "part 2 of 2, '.*m-00002-of-00002.gguf', is missing"),
        (b"<html>", "m-00002-of-00002.gguf': it is a web page"),
        (file(split(0, 2, 2)), "00002.gguf': it should be part 2 of 2, but its header says 1 of 2"),
        (file(split(1, 2, 2)), "its 2 parts hold 1 tensors, not 2"),
        (file(split(1, 2, 2), [tensor("a", [0])]), "00002.gguf': tensor 'a' appears twice"),
    ],
    ids=range(5),
)
def test_a_bad_part_is_named(tmp_path, second, cause):
    (tmp_path / "m-00001-of-00002.gguf").write_bytes(file(split(0, 2, 2), [tensor("a", [0])]))
    if second is not None:
        (tmp_path / "m-00002-of-00002.gguf").write_bytes(second)
    with pytest.raises(packmul.Error, match=cause):
        packmul.load(tmp_path)


def test_changed_bytes_give_tensors_or_an_error(path):
    blocks = packmul.quantize(torch.randn(1, 32), "q4_0").to_blocks()
    saved = {"a": packmul.from_blocks(blocks, "q4_0", (4, 8)), "b": torch.ones(0, 2), **ONE}
    packmul.save(saved | {"c": packmul.quantize(torch.ones(0, 32), "q8_0")}, path)
    original, generator, loaded = path.read_bytes(), random.Random(0), 0
    for _ in range(800):
        changed = bytearray(original)
        changed[generator.randrange(len(changed))] = generator.choice([0, 1, 2, 8, 32, 127, 255])
        path.write_bytes(changed)
        with contextlib.suppress(packmul.Error), packmul.load(path) as tensors:
            assert all(it.shape == tensors.info(name).shape for name, it in tensors.items())
            loaded += 1
    assert 40 < loaded < 760


def test_a_pipe_is_refused_without_waiting(path):
    os.mkfifo(path)
    for use in packmul.load, lambda path: packmul.save(ONE, path):
        with pytest.raises(packmul.Error, match="a pipe or a device"):
            use(path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"state_dict": torch.nn.Linear(1, 1)},
            "expected a mapping of names to tensors, not Linear",
        ),
        ({"state_dict": {"w": [1]}}, "'w' must be a tensor, not list"),
        ({"state_dict": {1: torch.ones(1)}}, "a tensor's name must be a string"),
        ({"state_dict": {"w": torch.ones(1).bool()}}, "'w' is torch.bool, which GGUF lacks"),
        ({"state_dict": {"w": torch.ones(1).byte()}}, "'w' is torch.uint8, which GGUF lacks"),
        ({"state_dict": {"w": torch.ones(1, device="meta")}}, "'w': it is on meta"),
        ({"state_dict": {"w": torch.ones(1).to_sparse()}}, "'w': .* ordinary dense tensor"),
        (
            {"state_dict": {"w": packmul.quantize(torch.ones(32, 32), "q8_0")[:, ::2]}},
            "'w'",
        ),
        ({"metadata": {"k": None}}, "key 'k': GGUF holds numbers"),
        ({"metadata": {"k": [1, "a"]}}, "key 'k': a list must hold one type"),
        ({"metadata": {"k": 2**64}}, f"key 'k': {2**64} does not fit"),
        ({"metadata": {"k": "\ud800"}}, "is not valid Unicode"),
        ({"metadata": {"": 1}}, "a key has no name"),
        ({"metadata": {"general.alignment": 0}}, "'general.alignment' must be an integer from 1"),
        ({"version": 1}, "the version is 2 or 3"),
    ],
    ids=range(15),
)
def test_a_refused_save_leaves_the_old_file(path, arguments, cause):
    path.write_bytes(b"old")
    with pytest.raises(packmul.Error, match=f"^cannot write '{path}': .*{cause}"):
        packmul.save(**{"state_dict": ONE, "path": path} | arguments)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("name", ["m.pt", "m.PTH", "m.safetensor"])
def test_a_gguf_is_not_saved_under_another_kinds_name(tmp_path, name):
    with pytest.raises(packmul.Error, match="would hold a GGUF"):
        packmul.save(ONE, tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_swapped_arguments_of_save_print_no_tensors(path):
    with pytest.raises(packmul.Error, match=r"^save: expected a path, not dict\.$"):
        packmul.save(path, ONE)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("x", torch.ones(2, 3), "'x' is not in the plan"),
        ("w", torch.ones(3, 2), r"'w' is planned as \[2, 3\], but came as \[3, 2\]"),
        ("w", torch.ones(2, 3).int(), "'w' is planned as f32, but came as i32"),
        ("w", torch.ones(3, 3), "'w' has room for 24 more bytes"),
        ("w", torch.ones(1, 3), "'w' has only 12 of its 24 bytes"),
    ],
    ids=range(5),
)
def test_the_writer_holds_to_its_plan(path, name, value, cause):
    with pytest.raises(packmul.Error, match=cause), GGUFWriter(path, {"w": ((2, 3), "f32")}) as out:
        out.write(name, value)
    assert not list(path.parent.iterdir())


def test_a_full_disk_or_a_kill_leaves_a_file_that_is_its_own_input(path):
    packmul.save({"w": torch.ones(10_000)}, path)
    original = path.read_bytes()
    code = """if True:
        import os, resource, signal, sys, packmul
        tensors = packmul.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        try:
            packmul.save(tensors, tensors.path, {"new": 1})
        except packmul.Error as error:
            print(error, flush=True)
        with packmul.checkpoints.GGUFWriter(tensors.path, {"w": ((8,), "f32")}) as writer:
            writer.write("w", tensors["w"][:8])
            os.kill(os.getpid(), signal.SIGKILL)
    """
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert result.stdout == f"cannot write '{path}': File too large.\n"
    assert (list(path.parent.glob("*.gguf")), path.read_bytes()) == ([path], original)


def test_an_interrupt_leaves_the_old_file(path):
    def interrupted():
        with GGUFWriter(path, {"w": ((8,), "f32")}) as writer:
            writer.write("w", torch.zeros(8))
            raise KeyboardInterrupt

    packmul.save(ONE, path)
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (list(path.parent.iterdir()), packmul.load(path)["w"].sum()) == ([path], 8)


def test_a_save_follows_links_and_keeps_permissions(path, tmp_path):
    link = tmp_path / "link.gguf"
    link.symlink_to(path.name)
    (tmp_path / "plain").touch()
    packmul.save(ONE, link)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    packmul.save(ONE, link, {"new": 1})
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert packmul.load(path).metadata == {"new": 1}


def test_odd_paths(tmp_path):
    for name in "x" * 250 + ".gguf", os.fsdecode(b"\xff\n.gguf"):
        packmul.save(ONE, tmp_path / name)
        assert packmul.load(tmp_path / name).path.name == name
    causes = {"": "it is a folder", "no/a.gguf": "there is no folder", "a\0": "null byte"}
    for name, cause in causes.items():
        with pytest.raises(packmul.Error, match=cause):
            packmul.save(ONE, tmp_path / name)
