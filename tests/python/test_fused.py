"""What models spend time on runs on the packed weight, and gives the dense values and gradients."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import packmul
from packmul import Error, FallbackWarning, PackedTensor


@pytest.fixture(autouse=True)
def _strict(exact):
    with packmul.fallbacks("error"):
        yield


def packed(*shape, format="q8_0"):
    return packmul.quantize(torch.randn(shape) / 8, format)


ENDS = torch.tensor([3, 3, 4, 12], dtype=torch.int32)
PICKS = torch.tensor([2, 0, 2, -1, 1])
ONES = torch.ones(48)

# The weight's shape, the input's, and the call.
CALLS = {
    "linear": ((48, 64), (2, 5, 64), lambda w, x: F.linear(x, w, ONES.to(x.dtype))),
    "linear, transposed": ((48, 64), (2, 5, 48), lambda w, x: F.linear(x, w.t())),
    "aten.linear": ((48, 64), (5, 64), lambda w, x: torch.ops.aten.linear(x, w)),
    "x @ w.T": ((48, 64), (2, 5, 64), lambda w, x: x @ w.T),
    "x @ w": ((48, 64), (2, 5, 48), lambda w, x: x @ w),
    "strided x @ w": ((48, 64), (2, 5, 48), lambda w, x: torch.matmul(x.transpose(0, 1), other=w)),
    "w @ x": ((48, 64), (2, 64, 5), lambda w, x: w @ x),
    "w.T @ x": ((48, 64), (48, 5), lambda w, x: w.T.mm(x)),
    "w @ vector": ((48, 64), (64,), lambda w, x: w @ x),
    "vector @ w": ((48, 64), (48,), lambda w, x: x @ w),
    "slices": ((48, 64), (5, 30), lambda w, x: x.mm(w[7:37, 32:])),
    "addmm": ((48, 64), (5, 64), lambda w, x: torch.addmm(x[:, :48], x, w.t(), beta=2, alpha=3)),
    "addmm, left": ((48, 64), (64, 5), lambda w, x: torch.addmm(x[0], w, x)),
    "addmm_": ((48, 64), (5, 64), lambda w, x: x[:, :48].clone().addmm_(x, w.t())),
    "addmv": ((48, 64), (64,), lambda w, x: torch.addmv(x[:48], w, x, alpha=2)),
    "einsum": ((48, 64), (2, 5, 64), lambda w, x: torch.einsum("bti,oi->bto", x, w)),
    "bmm": ((4, 48, 64), (4, 5, 64), lambda w, x: torch.bmm(x, w.mT)),
    "bmm, transposed": ((4, 48, 64), (4, 5, 48), lambda w, x: x @ w),
    "bmm, left": ((4, 48, 64), (4, 64, 5), lambda w, x: torch.bmm(w, x)),
    "baddbmm": ((4, 48, 64), (4, 5, 64), lambda w, x: torch.baddbmm(x[..., :48], x, w.mT)),
    "broadcast stack": ((4, 48, 64), (2, 4, 5, 64), lambda w, x: x @ w.mT),
    "broadcast transposed stack": ((4, 48, 64), (2, 4, 5, 48), lambda w, x: x @ w),
    "expert": ((8, 64, 256), (5, 256), lambda w, x: F.linear(x, w[torch.tensor(3)])),
    "expert without tokens": ((8, 64, 256), (0, 256), lambda w, x: F.linear(x, w[3])),
    "picked experts": ((4, 48, 64), (5, 64, 1), lambda w, x: torch.bmm(w[PICKS], x)),
    "picked transposed": ((4, 48, 64), (5, 1, 64), lambda w, x: torch.bmm(x, w.mT[PICKS])),
    "grouped": ((4, 48, 64), (12, 64), lambda w, x: torch._grouped_mm(x, w.mT, ENDS)),
    "grouped, transposed": ((4, 48, 64), (12, 48), lambda w, x: torch._grouped_mm(x, w, ENDS)),
    "grouped, 3-D": ((4, 48, 64), (4, 8, 64), lambda w, x: torch._grouped_mm(x, w.mT)),
    "conv1d": ((48, 64, 1), (2, 64, 7), lambda w, x: F.conv1d(x, w, ONES.to(x.dtype))),
    "conv2d": ((48, 64, 1, 1), (64, 5, 7), lambda w, x: F.conv2d(x, w, padding="same")),
    "conv2d, strided": (
        (48, 64, 1, 1),
        (2, 64, 6, 7),
        lambda w, x: F.conv2d(x, w, None, 2, (1, 2)),
    ),
    "conv3d": ((48, 64, 1, 1, 1), (2, 64, 3, 4, 5), lambda w, x: F.conv3d(x, w, stride=(1, 2, 3))),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_product_is_fused(name, grad_mode):
    weight_shape, input_shape, call = CALLS[name]
    weight, x = packed(*weight_shape), torch.randn(input_shape)
    with grad_mode():
        y, expected = call(weight, x), call(weight.dequantize(), x)
    assert_close(y, expected, atol=1e-4, rtol=1e-4)
    assert y.is_contiguous() or not expected.is_contiguous()


@pytest.mark.parametrize("name", CALLS)
def test_its_gradient_is_fused_and_keeps_no_dense_weight(name):
    weight_shape, input_shape, call = CALLS[name]
    weight, x = packed(*weight_shape), torch.randn(input_shape, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = call(weight, x)
    assert all(type(t) is PackedTensor or t.numel() != weight.numel() for t in saved)
    expected, gradient = call(weight.dequantize(), x), torch.randn_like(y)
    actual, expected = (torch.autograd.grad(out, x, gradient) for out in (y, expected))
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_autocast_is_honoured(name, grad_mode):
    weight_shape, input_shape, call = CALLS[name]
    weight, x = packed(*weight_shape), torch.randn(input_shape)
    with grad_mode(), torch.autocast("cpu"):
        assert_close(call(weight, x), call(weight.dequantize(), x), atol=0.1, rtol=0.02)


@pytest.mark.parametrize("name", ["linear, transposed", "w @ x", "addmm", "bmm", "conv3d"])
def test_on_meta_it_gives_the_shape(name):
    weight_shape, input_shape, call = CALLS[name]
    weight, x = packed(*weight_shape), torch.randn(input_shape)
    assert call(weight.to("meta"), x.to("meta")).shape == call(weight, x).shape


def test_picked_experts_are_not_copied_until_they_must_be():
    stack = packed(4, 48, 64)
    picked, dense = stack[PICKS], stack.dequantize()[PICKS]
    torch.bmm(picked.half(), torch.randn(5, 64, 1).half())
    assert picked._storage.stack is not None
    stack.copy_(torch.zeros(4, 48, 64))
    assert torch.equal(picked.dequantize(), dense)


@pytest.mark.parametrize("ends", [[3, 2, 4, 12], [3, 3, 4, 13], [-1, 3, 4, 12], [3, 12]], ids=str)
def test_offsets_that_do_not_fit(ends):
    with pytest.raises(Error, match="offsets"):
        torch._grouped_mm(torch.ones(12, 64), packed(4, 48, 64).mT, torch.tensor(ends).int())


def test_a_convolution_keeps_channels_last():
    x = torch.randn(2, 64, 5, 7).contiguous(memory_format=torch.channels_last)
    assert F.conv2d(x, packed(48, 64, 1, 1)).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("keys", ["self", "other", "wider"])
def test_multihead_attention(keys, batch_first, need_weights, grad_mode):
    width = 96 if keys == "wider" else 64
    layer = nn.MultiheadAttention(64, 4, kdim=width, vdim=width, batch_first=batch_first).eval()
    dense = copy.deepcopy(layer)
    packmul.quantize_model(layer, "q8_0", pure=True, progress=False)
    dense.load_state_dict({name: value.dequantize() for name, value in layer.state_dict().items()})
    x = torch.randn(5, 5, 64, requires_grad=True)
    other = x if keys == "self" else torch.randn(5, 5, width)
    with grad_mode():
        ys = [one(x, other, other, need_weights=need_weights)[0] for one in (layer, dense)]
    assert_close(*ys)
    if ys[0].requires_grad:
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in ys))


def test_a_transformer_encoder_with_padding(grad_mode):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    dense = copy.deepcopy(encoder.eval())
    packmul.quantize_model(encoder, "q8_0", pure=True, progress=False)
    dense.load_state_dict({name: v.dequantize() for name, v in encoder.state_dict().items()})
    x, mask = torch.randn(2, 5, 64), torch.arange(5).expand(2, 5) > 3
    expected = dense(x, src_key_padding_mask=mask)
    with grad_mode():
        assert_close(encoder(x, src_key_padding_mask=mask)[:, :4], expected[:, :4])


def test_the_backward_pass_has_the_forward_precision():
    weight, x = packed(512, 64), torch.randn(64, 512, requires_grad=True)
    y, gradient = x @ weight, torch.randn(64, 64)
    with packmul.precision("fast"):
        y.backward(gradient)
    assert_close(x.grad, gradient @ weight.dequantize().t(), atol=1e-5, rtol=1e-5)


def test_second_derivatives_and_writes_to_the_output():
    weight, x = packed(48, 64), torch.randn(2, 3, 64, requires_grad=True)
    results = []
    for w in (weight, weight.dequantize()):
        (first,) = torch.autograd.grad(F.linear(x, w).relu_().pow(3).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.sum(), x))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_out_arguments():
    weight, x = packed(48, 64), torch.randn(5, 64)
    expected = x @ weight.dequantize().t()
    assert_close(torch.mm(x, weight.t(), out=torch.empty(0)), expected)
    assert_close(torch.matmul(x[None], weight.t()[None], out=torch.empty(0))[0], expected)
    assert_close(torch.addmm(ONES, x, weight.t(), out=torch.empty(5, 48)), expected + 1)


STAYING_PACKED = {
    "chunk": lambda w: w.chunk(3)[2],
    "split": lambda w: w.split([512, 128, 128])[1],
    "index": lambda w: w[[0, 5, 5]],
    "mask": lambda w: w[torch.arange(768) % 3 == 0],
    "cat": lambda w: torch.cat([w[3:], w[:7]]),
    "cat of columns": lambda w: torch.cat([w, w[:, 64:128]], -1),
    "cat of transposes": lambda w: torch.cat([w.t(), w[:5].t()], 1),
    "stack": lambda w: torch.stack([w, w], 1),
    "stack of transposes": lambda w: torch.stack([w.t(), w.t()]),
    "permuted heads": lambda w: w.view(4, 2, 96, 256).transpose(1, 2).reshape(768, 256),
    "repeat_interleave": lambda w: w.view(4, 192, 256).repeat_interleave(2, 0),
}


@pytest.mark.parametrize("name", STAYING_PACKED)
def test_rearranged_blocks_stay_packed(name, grad_mode):
    weight = packed(768, 256)
    with grad_mode():
        result = STAYING_PACKED[name](weight)
    assert type(result) is PackedTensor
    assert torch.equal(result.dequantize(), STAYING_PACKED[name](weight.dequantize()))


def test_rows_looked_up_by_indexing_are_no_fallback():
    table, indices = packed(48, 64), torch.tensor([[0, 5, 5]])
    assert torch.equal(table[indices].half() + 1, table.dequantize()[indices].half() + 1)


def test_new_tensors_of_the_same_shape_read_no_values():
    weight = packed(48, 64).half()
    assert torch.equal(torch.zeros_like(weight), torch.zeros(48, 64).half())
    assert torch.equal(weight.new_ones(3), torch.ones(3).half())


# The switch


def test_a_fallback_raises_warns_or_passes(recwarn):
    weight = packed(48, 64)
    with pytest.raises(Error, match=r"amax falls back .* q8_0 \[48, 64\]"):
        weight.amax()
    with packmul.fallbacks("warn"):
        assert weight.amax() == weight.dequantize().amax()
    with packmul.fallbacks("allow"):
        weight.amin()
    assert [(one.category, one.filename) for one in recwarn] == [(FallbackWarning, __file__)]


def test_the_default_reaches_other_threads(monkeypatch):
    monkeypatch.setattr("packmul._base.fallbacks._default_mode", None)
    weight, outcomes = packed(48, 64), []

    def try_in_a_thread():
        def run():
            try:
                outcomes.append(weight.sum().ndim)
            except Error as error:
                outcomes.append(str(error)[:9])

        thread = threading.Thread(target=run)
        thread.start()
        thread.join()

    for variable in ("", "error", "loud"):
        monkeypatch.setenv("PACKMUL_FALLBACKS", variable)
        try_in_a_thread()
    packmul.set_fallbacks("allow")
    try_in_a_thread()
    assert outcomes == [0, "sum falls", "PACKMUL_F", 0]


def test_an_unknown_mode():
    with pytest.raises(Error, match="'allow', 'warn' or 'error', not 'raise'"):
        packmul.set_fallbacks("raise")
