"""Tiny models, and what it means for a reloaded one to be the same."""

import torch
import transformers

from packmul import PackedTensor
from tiny_models import build

TOKENS = torch.tensor([[1, 5, 5, 90, 17, 3, 64], [2, 8, 33, 41, 7, 99, 12]])


def llama():
    return build("llama")


def mixtral():
    return build("mixtral")


def gpt2():
    return build("gpt2")


def t5():
    return build("t5")


def bert():
    return transformers.BertForMaskedLM(build("bert").config).eval()


def output(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **extra)[0]


def blocks(weight):
    is_transposed = weight.ndim in (2, 3) and weight.stride(-1) != 1
    base = weight.base()
    return (base.mT if is_transposed else base).to_blocks()


def assert_same_tensors(actual, expected):
    assert set(actual) == set(expected)
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        assert isinstance(found, PackedTensor) == isinstance(wanted, PackedTensor), name
        if isinstance(wanted, PackedTensor):
            assert (found.format, found.scale) == (wanted.format, wanted.scale), name
            assert found.adapters == wanted.adapters, name
            assert torch.equal(blocks(found), blocks(wanted)), name
            found, wanted = found.dequantize(), wanted.dequantize()
        as_bytes = (it.contiguous().reshape(-1).view(torch.uint8) for it in (found, wanted))
        assert torch.equal(*as_bytes), name


def assert_same_weights(actual, expected):
    assert_same_tensors(actual.state_dict(), expected.state_dict())
    # Tied parameters are listed once.
    assert len(list(actual.parameters())) == len(list(expected.parameters()))
    assert not any(it.requires_grad for it in actual.parameters() if isinstance(it, PackedTensor))


def weight_bytes(model):
    return sum(it.nbytes for it in model.parameters())


def file_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
