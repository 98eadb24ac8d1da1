"""`compat.PostQuantWeight`, against its codes and scales decoded by PyTorch alone."""

import copy
import io
import pickle
import random
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torchao.prototype.mx_formats.mx_tensor import to_mx

import packmul
from accuracy import error
from packmul.compat import PostQuantWeight, implements
from packmul.compat.post_quant import weight as weight_module

aten = torch.ops.aten
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
ALL = 1000
#: The type of the scales, and the block of each side.
KINDS = {
    "mx": (torch.uint8, (1, 32), (32, 1)),
    "mx e8m0": (E8M0, (1, 32), (32, 1)),
    "tensor": (torch.float32, (ALL, ALL), (ALL, ALL)),
    "row and column": (torch.float32, (1, ALL), (ALL, 1)),
    "column and row": (torch.bfloat16, (ALL, 1), (1, ALL)),
    "block": (torch.float32, (128, 128), (128, 128)),
    "even block": (torch.float16, (16, 48), (40, 8)),
    "stated block": (torch.float32, (80, 96), (50, 7)),
    "stated e8m0": (torch.uint8, (128, 128), (16, 1)),
}
SHAPE = 160, 192


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def side(shape, scale_type, block, code_type):
    """Random codes and scales, and their values."""
    codes = torch.randn(shape).to(code_type)
    counts = [-(-size // length) for size, length in zip(shape, block, strict=True)]
    if scale_type.itemsize == 1:
        exponents = torch.randint(-6, 7, counts)
        scales, factors = (exponents + 127).byte().view(scale_type), 2.0**exponents
    else:
        factors = scales = (torch.rand(counts) + 0.1).to(scale_type)
    spread = factors.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes, scales, codes.float() * spread[: shape[0], : shape[1]]


def made(kind="mx", shape=SHAPE, dtype=torch.float32):
    """A weight whose sides have nothing in common, and the values of each."""
    scale_type, *blocks = KINDS[kind]
    forward, backward = map(side, [shape] * 2, [scale_type] * 2, blocks, (E4M3, E5M2))
    stated = {"block_fwd": blocks[0], "block_bwd": blocks[1]} if "stated" in kind else {}
    return PostQuantWeight(*forward[:2], *backward[:2], dtype, **stated), forward[2], backward[2]


def assert_holds(weight, forward, backward):
    assert type(weight) is PostQuantWeight
    assert weight.shape == weight._weight_fwd.shape == weight._weight_bwd.shape == forward.shape
    assert torch.equal(weight.to_original_precision(), forward)
    names, metadata = weight.__tensor_flatten__()
    inner = {name: getattr(weight, name) for name in names if name.endswith("bwd")}
    alone = PostQuantWeight.__tensor_unflatten__(inner, metadata, weight.shape, weight.stride())
    assert torch.equal(alone.to_original_precision(), backward)


def assert_multiplies(weight, forward, backward, call=linear):
    x, bias = torch.randn(2, 3, forward.shape[1]), torch.randn(len(forward))
    y = call(x.requires_grad_(), weight, bias.requires_grad_())
    y.backward(gradient := torch.randn(y.shape))
    assert error(y, x.double() @ forward.double().T + bias) < 1e-5
    assert error(x.grad, gradient.double() @ backward.double()) < 1e-5
    assert error(bias.grad, gradient.double().sum((0, 1))) < 1e-5


def test_it_keeps_what_it_is_given(dtype):
    codes, scales, values = side(SHAPE, torch.uint8, (1, 32), E4M3)
    other_codes, other_scales, _ = side(SHAPE, E8M0, (32, 1), E4M3)
    weight = PostQuantWeight(codes, scales, other_codes, other_scales, orig_dtype=dtype)
    assert weight._weight_fwd is codes
    assert weight._scale_fwd is scales
    assert weight._weight_bwd is other_codes
    assert weight._scale_bwd is other_scales
    assert (weight.shape, weight.dtype, weight._orig_dtype) == (SHAPE, dtype, dtype)
    assert weight.to_original_precision().dtype == dtype
    assert torch.equal(weight.to_original_precision(), values.to(dtype))
    assert linear(torch.ones(192, dtype=dtype), weight).dtype == dtype
    assert PostQuantWeight(codes.to("meta"), scales.to("meta"), None, None, dtype)[:32].is_meta


def test_each_pass_uses_its_own_copy(kind, grad_mode):
    weight, forward, backward = made(kind)
    assert_multiplies(weight, forward, backward)
    with grad_mode():
        assert error(linear(torch.eye(192), weight=weight), forward.T) < 1e-6


@pytest.mark.parametrize("shape", [(33, 70), (1, 1), (130, 5)])
@pytest.mark.parametrize("kind", ["mx", "row and column", "block"])
def test_the_last_blocks_may_be_short(kind, shape):
    assert_multiplies(*made(kind, shape))


def test_scales_may_be_scalars_or_vectors():
    codes, vector = torch.randn(8, 8).to(E4M3), torch.rand(8) + 1
    values = codes.float()
    stated = {"block_fwd": (1, 8), "block_bwd": (8, 1)}
    weight = PostQuantWeight(codes, vector, codes, vector, torch.float32, **stated)
    assert_holds(weight, values * vector[:, None], values * vector)
    weight = PostQuantWeight(codes[:5], vector, codes[:5], vector[:5], torch.float32)
    assert_holds(weight, values[:5] * vector, values[:5] * vector[:5, None])
    weight = PostQuantWeight(codes, vector[0], codes, vector[1:2], torch.float32)
    assert_holds(weight[2:, 3:], values[2:, 3:] * vector[0], values[2:, 3:] * vector[1])


@pytest.mark.parametrize(
    ("shape", "block"),
    [((96, 96), (64, 64)), ((96, 96), (48, 48)), ((4, 384), (1, 256)), ((256, 192), (32, 96))],
)
def test_scales_that_fit_two_likely_blocks_need_the_block_stated(shape, block):
    codes, scales, values = side(shape, torch.float32, block, E4M3)
    with pytest.raises(packmul.Error, match=rf"Give block_bwd: .*{re.escape(str(block))}"):
        PostQuantWeight(None, None, codes, scales, torch.float32)
    weight = PostQuantWeight(None, None, codes, scales, torch.float32, block_bwd=list(block))
    assert torch.equal(weight.to_original_precision(), values)


@pytest.mark.parametrize("length", [2, 4, 8, 16, 32, 64, 128, 256])
def test_blocks_of_a_power_of_two_are_never_misread(length):
    for columns in range(1, 600, 5):
        codes, scales, values = side((2, columns), torch.float32, (1, length), E4M3)
        try:
            weight = PostQuantWeight(codes, scales, None, None, torch.float32)
        except packmul.Error:
            assert length != 128
            assert columns % length
        else:
            assert torch.equal(weight.to_original_precision(), values)


@pytest.mark.parametrize(
    ("block", "message"),
    [((1, 16), "in blocks of 1 x 16"), (32, "two positive"), ((0, 32), "two positive")],
)
def test_a_stated_block_must_fit(block, message):
    with pytest.raises(packmul.Error, match=message):
        PostQuantWeight(CODES, EXPONENTS, None, None, torch.float32, block_fwd=block)


def test_a_stack_of_experts():
    weight, forward, backward = made(shape=(3 * 64, 96))
    parts = weight._weight_fwd, weight._scale_fwd, weight._weight_bwd, weight._scale_bwd
    stack = PostQuantWeight(*(part.unflatten(0, (3, -1)) for part in parts), torch.float32)
    assert_holds(stack, forward.view(3, 64, 96), backward.view(3, 64, 96))
    assert_multiplies(stack[1:2].view(64, 96), forward[64:128], backward[64:128])


@pytest.mark.parametrize(("name", "code_type"), [("mxfp8", E4M3), ("mxfp8_e5m2", E5M2)])
def test_from_float_gives_torchaos_codes_and_scales(name, code_type):
    master = torch.randn(SHAPE).bfloat16()
    weight = PostQuantWeight.from_float(master, name)
    assert (weight.dtype, weight._weight_fwd.dtype) == (torch.bfloat16, code_type)
    ours = weight._scale_fwd, weight._weight_fwd, weight._scale_bwd.T, weight._weight_bwd.T
    theirs = *to_mx(master, code_type, 32), *to_mx(master.T.contiguous(), code_type, 32)
    for part, expected in zip(ours, theirs, strict=True):
        assert torch.equal(part.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("shape", [(130, 260), (64, 64), (200, 1), (0, 40), (40, 0)])
@pytest.mark.parametrize("name", ["mxfp8", "fp8", "fp8_tensor", "fp8_e5m2_block"])
def test_from_float_computes_as_a_prepared_layer(name, shape):
    layer, x = nn.Linear(1, 1, False), torch.randn(5, shape[1], requires_grad=True)
    layer.weight = nn.Parameter(torch.randn(shape))
    weight = nn.Parameter(PostQuantWeight.from_float(layer.weight, name))
    packmul.prepare_training(layer, {"weight": name})
    results = [
        (y, *torch.autograd.grad(y.square().sum(), (x, w)))
        for y, w in ((linear(x, weight), weight), (layer(x), layer.weight))
    ]
    torch.testing.assert_close(*results)


VIEWS = {
    "flat": lambda it: it.view(-1),
    "flat and back": lambda it: it.view(-1).view(SHAPE),
    "other matrix": lambda it: it.view(192, 160),
    "stack": lambda it: aten._unsafe_view(it, (5, 32, 192)),
    "reshape": lambda it: it.reshape(320, 96),
    "reshaped columns": lambda it: it[:, 32:96].reshape(-1, 32),
    "flatten": lambda it: it.flatten(),
    "rows": lambda it: it[32:96],
    "columns": lambda it: it[:, 96:],
    "cut blocks": lambda it: it[5:140, 16:60],
    "inside a block": lambda it: it[35:40, 3:9],
    "steps": lambda it: it[::3, 1::2],
    "everything": lambda it: it[...],
    "nothing": lambda it: it[7:7],
    "shard": lambda it: it.view(-1)[64 * 192 : 128 * 192].view(64, 192),
    "as_strided": lambda it: it.view(-1).as_strided(SHAPE, (192, 1), 0),
    "transposed": lambda it: it.as_strided((192, 160), (1, 192)),
    "out of a slice": lambda it: it[64:96].as_strided((40, 50), (192, 1), 7),
    "detach": lambda it: it[3:].detach(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_and_their_clones_keep_the_class_and_the_values(name, kind):
    weight, forward, backward = views = [VIEWS[name](it) for it in made(kind)]
    assert_holds(*views)
    assert_holds(weight.clone(), forward, backward)
    assert_holds(weight.clone().view(-1), forward.flatten(), backward.flatten())
    if weight.ndim == 2 and len(weight):
        assert_multiplies(*views)
    parts = weight._weight_fwd, weight._scale_fwd, weight._weight_bwd, weight._scale_bwd
    is_whole = weight._place is None
    stated = {"block_fwd": weight._block_fwd, "block_bwd": weight._block_bwd} if is_whole else {}
    assert_holds(PostQuantWeight(*parts, weight.dtype, **stated), forward, backward)


def test_views_work_in_inference_mode():
    outside = made()
    with torch.inference_mode():
        for tensors in (outside, made()):
            for view in VIEWS.values():
                assert_holds(*map(view, tensors))


def test_a_slice_of_whole_blocks_slices_the_scales():
    weight, _, _ = made()
    part = weight[32:96, 64:]
    assert torch.equal(part._scale_fwd, weight._scale_fwd[32:96, 2:])
    assert torch.equal(part._scale_bwd, weight._scale_bwd[1:3, 64:])
    assert part.clone()._scale_fwd.untyped_storage().nbytes() == 64 * 4


@pytest.mark.parametrize("seed", range(30))
def test_random_chains_of_views(seed):
    rng = random.Random(seed)
    tensors = made(rng.choice(list(KINDS)))
    for _ in range(6):
        shape, dim = tensors[0].shape, rng.randrange(tensors[0].ndim)
        step = rng.choice([1, 16, 32])
        start = rng.randrange(0, (shape[dim] + 1) // 2, step)
        end = rng.choice([None, start + step * rng.randint(1, 90)])
        width = rng.choice([n for n in (1, 2, 3, 32, 96, 192) if shape.numel() % n == 0])
        op, arguments = rng.choice(
            [
                (aten.slice, (dim, start, end, rng.choice([1, 1, 1, 2]))),
                (aten.reshape, (rng.choice([(-1, width), (-1,), (width, 1, -1)]),)),
                (aten.clone, ()),
            ]
        )
        tensors = [op(it, *arguments) for it in tensors]
        assert_holds(*tensors)


def test_as_strided_follows_each_copys_own_memory():
    weight, forward, backward = made()
    longer = torch.cat([weight._weight_bwd] * 2)
    weight._weight_bwd = longer[160:]
    assert_holds(*(it.as_strided((4, 40), (192, 1), 70) for it in (weight, forward, backward)))
    with pytest.raises(packmul.Error, match="no scales"):
        weight.as_strided((161, 192), (192, 1))
    weight._weight_bwd = longer[160:].T.contiguous().T
    assert_multiplies(weight[32:], forward[32:], backward[32:])
    with pytest.raises(packmul.Error, match="row order"):
        weight.as_strided((4, 40), (192, 1))


@pytest.mark.parametrize("value", [0, 1, -0.75, 3 * 2.0**12])
def test_fill_sets_the_values_and_spares_clones(kind, value):
    weight, forward, backward = made(kind)
    twin, part, filled = weight.clone(), weight[5:9], torch.full(SHAPE, float(value))
    assert weight.fill_(value) is weight
    assert_holds(weight, filled, filled)
    assert_holds(part, filled[5:9], filled[5:9])
    assert_holds(twin, forward, backward)
    twin.view(-1).detach().fill_(value)
    assert_holds(twin, filled, filled)


def test_fill_takes_a_tensor_and_is_noticed_by_the_backward_pass():
    weight, _, _ = made()
    y = linear(torch.randn(192, requires_grad=True), weight)
    assert_holds(weight[:32].fill_(torch.tensor(2)), *[torch.full((32, 192), 2.0)] * 2)
    with pytest.raises(packmul.Error, match="changed in place"):
        y.sum().backward()


def test_fill_rounds_to_the_format():
    weight, _, _ = made()
    assert_holds(weight.fill_(0.29), torch.full(SHAPE, 0.28125), torch.full(SHAPE, 0.3125))
    assert weight.fill_(torch.inf).to_original_precision().isnan().all()
    assert not weight.fill_(0).to_original_precision().any()
    shared = PostQuantWeight.from_float(torch.randn(SHAPE), "fp8_tensor")
    assert_holds(shared.fill_(0.29), *[torch.full(SHAPE, 0.29)] * 2)


def test_filling_a_view_never_changes_other_values(kind):
    tensors = made(kind)
    for it in tensors:
        it[5:40, 3:100].fill_(0)
    assert_holds(*tensors)
    with pytest.raises(packmul.Error, match="whole blocks"):
        tensors[0][5:40, 3:100].fill_(2.0**14)
    assert_holds(*tensors)


@pytest.mark.parametrize(("kind", "rows"), [("mx", slice(32, 96)), ("block", slice(128, None))])
def test_whole_blocks_take_any_value(kind, rows):
    tensors = made(kind)
    for it in tensors:
        it[rows, 128:].fill_(2.0**40)
    assert_holds(*tensors)


@pytest.mark.parametrize("missing", ["fwd", "bwd"])
def test_a_side_may_be_missing(missing):
    whole, forward, backward = made()
    parts = [whole._weight_fwd, whole._scale_fwd, whole._weight_bwd, whole._scale_bwd]
    kept, values = ("bwd", backward) if missing == "fwd" else ("fwd", forward)
    parts[slice(0, 2) if missing == "fwd" else slice(2, 4)] = None, None
    weight = PostQuantWeight(*parts, torch.float32)
    names, metadata = weight.__tensor_flatten__()
    assert names == [f"_weight_{kept}", f"_scale_{kept}"]
    inner = {name: getattr(weight, name) for name in names}
    again = PostQuantWeight.__tensor_unflatten__(inner, metadata, weight.shape, weight.stride())
    part = again[5:].clone()
    assert torch.equal(part.to_original_precision(), values[5:])
    assert getattr(part, f"_weight_{missing}") is getattr(part, f"_scale_{missing}") is None
    assert "ward=None" in repr(weight)
    with pytest.raises(
        packmul.Error, match="forward copy" if missing == "fwd" else "backward copy"
    ):
        assert_multiplies(weight, forward, backward)


def test_the_backward_copy_may_arrive_after_the_forward_pass():
    whole, _, backward = made()
    weight = PostQuantWeight(whole._weight_fwd, whole._scale_fwd, None, None, torch.float32)
    y = linear(x := torch.randn(192, requires_grad=True), weight)
    weight._weight_bwd, weight._scale_bwd = whole._weight_bwd, whole._scale_bwd
    y.sum().backward()
    assert error(x.grad, backward.double().sum(0)) < 1e-5


def test_implements_registers_an_operator_once(monkeypatch):
    monkeypatch.setattr(weight_module, "_HANDLERS", dict(weight_module._HANDLERS))
    weight, forward, _ = made()

    def on_values(op, args, kwargs):
        return op(args[0].to_original_precision(), *args[1:], **kwargs)

    with pytest.raises(RuntimeError, match=r"aten\.view\.default is already registered"):
        implements([aten.add.Tensor, aten.view.default])(on_values)
    with pytest.raises(NotImplementedError, match=r"aten\.add\.Tensor"):
        weight + 1
    assert PostQuantWeight.implements([aten.add.Tensor])(on_values) is on_values
    assert torch.equal(weight.add(1, alpha=2), forward + 2)
    with pytest.raises(RuntimeError, match="already registered to on_values"):
        implements([aten.add.Tensor])(on_values)
    implements([aten.neg])(on_values)
    implements(aten.abs.default)(on_values)
    assert torch.equal(-weight + weight.abs(), -forward + forward.abs())


def through_torch_save(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), through_torch_save]
)
@pytest.mark.parametrize("kind", ["mx e8m0", "stated block"])
def test_copies_and_files_hold_the_same_weight(duplicate, kind):
    weight, forward, backward = made(kind)
    twin, part = duplicate(nn.Parameter(weight)), duplicate(weight[5:, 7:])
    weight.fill_(0)
    assert isinstance(twin, nn.Parameter)
    assert twin.requires_grad
    assert_holds(twin.detach(), forward, backward)
    assert_holds(part, forward[5:, 7:], backward[5:, 7:])


def test_it_is_a_layers_parameter():
    layer, (weight, forward, backward) = nn.Linear(192, 160), made()
    layer.weight = nn.Parameter(made()[0])
    layer.weight.data = weight
    assert_holds(layer.state_dict()["weight"], forward, backward)
    layer(x := torch.randn(4, 192)).sum().backward()
    assert error(layer.weight.grad, x.double().sum(0).expand(SHAPE)) < 1e-5
    with pytest.raises(packmul.Error, match="must be another"):
        layer.weight.data = forward


@pytest.mark.parametrize("kind", ["mx", "block", "stated block"])
def test_linear_compiles_whole(kind):
    torch.compiler.reset()
    call = torch.compile(lambda *it: linear(*it), fullgraph=True, backend="aot_eager")
    assert_multiplies(*made(kind), call)


CODES, EXPONENTS = torch.zeros(64, 96, dtype=E4M3), torch.zeros(64, 3, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, None, None, None), "both be None"),
        ((CODES.float(), EXPONENTS, None, None), "weight_fwd is float8"),
        ((None, None, CODES, None), "scale_bwd is a tensor"),
        ((None, None, CODES, EXPONENTS), r"scale_bwd .* \[out / 32, in\]"),
        ((CODES, EXPONENTS.int(), None, None), "scale_fwd is torch.int32"),
        ((CODES, torch.ones(5, 1), None, None), "does not fit"),
        ((CODES[:, :64], torch.ones(64), None, None), r"block_fwd: \(1, 64\) or \(64, 1\)"),
        ((CODES, EXPONENTS.to("meta"), None, None), "scale_fwd is on meta"),
        ((CODES, torch.ones(7), None, None), "does not fit"),
        ((CODES.view(-1), EXPONENTS, None, None), "does not fit"),
        ((CODES, EXPONENTS, CODES.T, EXPONENTS.T), r"both copies are \[out, in\]"),
    ],
)
def test_parts_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PostQuantWeight(*arguments, torch.float32)


def test_misuse_is_named():
    weight, forward, _ = made()
    with pytest.raises(packmul.Error, match="mxfp4 does not hold 8-bit floats"):
        PostQuantWeight.from_float(forward, "mxfp4")
    with pytest.raises(packmul.Error, match=r"must be \[out, in\]"):
        linear(forward, weight.view(-1))
    with pytest.raises(NotImplementedError, match="only the weight"):
        linear(weight, forward)
