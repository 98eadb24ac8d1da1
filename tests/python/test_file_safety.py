"""Files that change while they are open, parts of several saves, and saves that are killed."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys

import gguf
import pytest
import safetensors.torch
import torch

import packmul
from packmul import Error
from saved_models import assert_same_tensors, llama, output


def aged(path):
    """So that the next write changes its time, however slowly the clock ticks."""
    os.utime(path, (1e9, 1e9))
    return path


def weights():
    return {"w": packmul.quantize(torch.randn(64, 256), "q8_0"), "b": torch.randn(4, 32)}


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
class TestWhileOpen:
    @pytest.fixture
    def old(self, suffix, tmp_path):
        self.saved = weights()
        return aged(*packmul.save(self.saved, tmp_path / f"old{suffix}"))

    @pytest.fixture
    def new(self, suffix, tmp_path):
        return packmul.save(weights(), tmp_path / f"new{suffix}")[0]

    @pytest.mark.parametrize("copy", [shutil.copyfile, shutil.copy2])
    def test_an_overwritten_file_is_refused(self, old, new, copy):
        with packmul.load(old) as tensors:
            copy(new, old)
            for name in "wb":
                for read in tensors.get, tensors.read_bytes, lambda it: tensors.read_rows(it, 0, 1):
                    with pytest.raises(Error, match=rf"{old.name}.* overwritten"):
                        read(name)

    @pytest.mark.parametrize(
        "change",
        [
            lambda old, new: new.replace(old),
            lambda old, new: old.rename(new),
            lambda old, _: old.unlink(),
            lambda old, _: old.chmod(0o400),
        ],
        ids=["replaced", "renamed", "deleted", "protected"],
    )
    def test_any_other_change_leaves_it_its_own_bytes(self, old, new, change):
        with packmul.load(old) as tensors:
            change(old, new)
            assert_same_tensors(dict(tensors), self.saved)
            assert torch.equal(tensors.read_rows("b", 1, 3), self.saved["b"][1:3])
            assert torch.equal(tensors.read_bytes("w"), self.saved["w"].to_blocks().flatten())

    def test_the_input_of_a_conversion(self, old, new, monkeypatch):
        write = packmul.checkpoints.GGUFWriter.write

        def write_and_overwrite(*arguments):
            write(*arguments)
            shutil.copyfile(new, old)

        monkeypatch.setattr(packmul.checkpoints.GGUFWriter, "write", write_and_overwrite)
        with pytest.raises(Error, match=rf"{old.name}.* overwritten"):
            packmul.convert(old, old.with_name("out.gguf"), "q4_0", progress=False)
        assert not old.with_name("out.gguf").exists()


def test_another_tools_checkpoint_while_open(tmp_path):
    def save(path):
        codes = torch.randn(8, 32).to(torch.float8_e4m3fn)
        safetensors.torch.save_file({"a.weight": codes, "a.weight_scale": torch.rand(8, 1)}, path)
        return path

    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fbgemm_fp8"}}')
    old = aged(save(tmp_path / "model.safetensors"))
    with packmul.load(old) as tensors:
        assert isinstance(tensors["a.weight"], packmul.PackedTensor)
        shutil.copyfile(save(tmp_path / "new"), old)
        with pytest.raises(Error, match=r"model\.safetensors.* overwritten"):
            tensors["a.weight"]


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_loaded_model_does_not_change_with_its_file(format, tmp_path):
    llama().save_pretrained(tmp_path)
    model = packmul.from_pretrained(tmp_path, format, progress=False)
    expected = output(model)
    path = tmp_path / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(output(model), expected)


def test_bytes_that_belong_to_no_tensor(tmp_path):
    """A download that was resumed from too early has them."""
    (path,) = packmul.save({"w": torch.randn(64)}, tmp_path / "m.safetensors")
    contents = path.read_bytes()
    path.write_bytes(contents[:-10] + contents[-30:])
    with pytest.raises(Error, match="20 of its bytes belong to no tensor"):
        packmul.load(path)


def test_a_safetensors_file_has_the_bytes_that_the_package_writes(tmp_path):
    tensors = {"b": torch.randn(3).half(), "é": torch.randn(3, 5), "a": torch.ones(7).byte()}
    tensors |= {"scalar": torch.tensor(2.0), "pairs": torch.ones(2, 3).byte()}
    tensors["pairs"] = tensors["pairs"].view(torch.float4_e2m1fn_x2)
    (path,) = packmul.save(tensors, tmp_path / "m.safetensors", {"format": "pt"})
    assert path.read_bytes() == safetensors.torch.save(tensors, {"format": "pt"})
    assert_same_tensors(dict(packmul.load(path)), tensors)


class TestSplitGGUF:
    def save(self, folder, value, **options):
        folder.mkdir()
        tensors = {f"t{i}": torch.full((64,), value if i == 1 else 0.0) for i in range(3)}
        return packmul.save(tensors, folder / "m.gguf", split_bytes=256, **options)

    def save_as_another_tool(self, folder):
        folder.mkdir()
        writer = gguf.GGUFWriter(folder / "m.gguf", "any", split_max_tensors=1)
        for i in range(3):
            writer.add_tensor(f"t{i}", torch.ones(64).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return sorted(folder.iterdir())

    @pytest.mark.parametrize("number", range(3))
    @pytest.mark.parametrize("other", ["values", "metadata", "tool"])
    def test_a_part_of_another_save_is_refused(self, other, number, tmp_path):
        ours, place = self.save(tmp_path / "a", 0.0), tmp_path / "b"
        if other == "tool":
            others = self.save_as_another_tool(place)
        else:
            others = self.save(place, float(other == "values"), metadata={other: 1})
        assert len(packmul.load(others[0])) == len(packmul.load(ours[0])) == 3
        shutil.copyfile(others[number], ours[number])
        for part in ours:
            with pytest.raises(Error, match="comes from another save"):
                packmul.load(part)

    def test_saving_twice_gives_the_same_bytes(self, tmp_path):
        first, second = self.save(tmp_path / "a", 1.0), self.save(tmp_path / "b", 1.0)
        packmul.save(packmul.load(second[0]), second[0], split_bytes=256)
        assert [it.read_bytes() for it in first] == [it.read_bytes() for it in second]
        (whole,) = packmul.save(packmul.load(first[0]), tmp_path / "whole.gguf")
        assert packmul.load(whole).metadata == {}

    def test_what_llama_cpp_splits_anew_still_opens(self, tmp_path):
        """It copies the first part's keys, and so the id, into its own first part alone."""
        import llama_cpp

        llama().save_pretrained(tmp_path)
        packmul.convert(tmp_path, tmp_path / "m.gguf", "f16", progress=False)
        tensors = packmul.load(tmp_path / "m.gguf")
        parts = packmul.save(tensors, tmp_path / "ours.gguf", split_bytes=100_000)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.keep_split, options.nthread = 7, True, 1
        paths = map(os.fsencode, (parts[0], tmp_path / "theirs"))
        assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(options)) == 0
        with packmul.load(max(tmp_path.glob("theirs-*"))) as theirs:
            assert len(theirs.parts) == len(parts) > 1
            assert ("packmul.save_id" in theirs.metadata, set(theirs)) == (True, set(tensors))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without names")
def test_a_killed_safetensors_save_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(b"old")
    code = """if True:
        import resource, signal, sys, packmul, torch
        save = packmul.save
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        save({"w": torch.ones(100_000)}, sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGXFSZ
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
