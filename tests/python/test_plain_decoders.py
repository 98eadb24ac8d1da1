"""The decoders in plain PyTorch operators, against the CPU's, which other tests hold to ggml's."""

import functools
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import packmul
from packmul import _native
from packmul.devices.plain import TUNINGS, Tuning, decoders, engine
from packmul.devices.weight import DeviceWeight

OPTIONS = [
    "int2_g16_bf16",
    "int3_g48",
    "int4_g32_f32",
    "int4_row",
    "int8_g80",
    "nf4_g16_f16",
    "bnb_fp4_row",
    "fp8_block",
    "fp8_tensor",
    "fp8_e5m2_g96_bf16",
]
FAMILIES = ["q5_k", "iq4_nl", "tq1_0", "iq2_xs", "bf16", "int3_g48", "mxfp6", "int8", "sparse_int8"]
ROWS = 53
# Blocks of zeros that lead to each shape of strips.
SPARSE_BLOCKS = [(1, 4), (16, 1), (8, 1), (4, 1), (2, 1), (1, 1)]

every_format = pytest.mark.parametrize("name", packmul.formats() + OPTIONS)
every_family = pytest.mark.parametrize("name", FAMILIES)


def as_matrix(tensor):
    return tensor.data_ptr(), *tensor.shape, _native.DType.float32, *tensor.stride()


def sparse_codes(columns, generator):
    """Each tile has another pattern and density, and the last is full."""
    tiles = []
    for (height, width), share in zip(
        [*SPARSE_BLOCKS, (1, 1), (1, 1)], [0.2] * 6 + [0, 1], strict=True
    ):
        kept = torch.rand(16 // height, columns, generator=generator) < share
        tiles.append(kept.repeat_interleave(height, 0).repeat_interleave(width, 1)[:, :columns])
    mask = torch.cat(tiles)[:-3]
    return torch.randint(-127, 128, mask.shape, generator=generator) * mask


@functools.cache
def sample(name):
    """Random bytes, so every code and every odd scale. Rows end raggedly where they may."""
    format = _native.Format(name)
    generator = torch.Generator().manual_seed(0)
    columns = 1280 if format.block_values > 1 else 1107
    if format.is_sparse:
        values = sparse_codes(columns, generator) * 0.37
        return _native.Weight.quantize(as_matrix(values), format, None, 1)
    size = (-(-ROWS // 16) * _native.layouts.tile_bytes(format, columns),)
    tiles = torch.randint(0, 256, size, generator=generator, dtype=torch.uint8)
    return _native.Weight.from_tiles(tiles.numpy(), format, ROWS, columns)


def on_device(weight, device):
    tiles = torch.from_numpy(weight.tiles()).to(device, copy=True)
    return DeviceWeight.whole(tiles, weight.format, weight.rows, weight.columns, weight.scale)


def cpu_values(weight):
    values = torch.empty(weight.rows, weight.columns)
    weight.dequantize(as_matrix(values), 1)
    return values


def decoded(weight, dtype=torch.float32, divisor=None):
    out = torch.full((weight.rows, weight.columns), 7, dtype=dtype, device=weight.tiles.device)
    engine.decode(weight, out, divisor)
    return out


def picked(weight, indices, dtype=torch.float32):
    out = torch.full((len(indices), weight.columns), 7, dtype=dtype, device=weight.tiles.device)
    engine.decode_rows(weight, indices, out)
    return out


def assert_same_bits(values, reference):
    """Which NaN an operation gives depends on the processor, so all NaNs count as one."""
    values = values.cpu()
    assert values.dtype == reference.dtype
    torch.testing.assert_close(values, reference, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values.signbit() | values.isnan(), reference.signbit() | reference.isnan())


def random_range(size, rng):
    first = rng.randrange(size)
    return first, rng.randint(1, size - first)


@pytest.fixture(params=[False, True], ids=["large-windows", "small-windows"])
def tuning(request, monkeypatch, device):
    """Small windows also take the other way of writing values than the device's own."""
    if request.param:
        usual = TUNINGS.get(device.type, TUNINGS["cpu"])
        other = Tuning(1 << 16, 16 * 512, not usual.converts_in_passing)
        monkeypatch.setitem(TUNINGS, device.type, other)


class Watcher(TorchDispatchMode):
    """Notes each operator, and the tensors that it gives which are not views."""

    def __init__(self):
        super().__init__()
        self.operators, self.dtypes, self.devices, self.largest = [], set(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.append(func)
        tensors = [it for it in tree_leaves(result) if isinstance(it, torch.Tensor)]
        self.dtypes.update(it.dtype for it in tensors)
        self.devices.update(it.device.type for it in tensors)
        if not any(it.alias_info for it in func._schema.returns):
            self.largest = max(self.largest, *(it.nbytes for it in tensors))
        return result


@every_format
def test_a_whole_weight_has_the_cpus_bits(name, device, tuning):
    weight = on_device(sample(name), device)
    reference = cpu_values(sample(name))
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        assert_same_bits(decoded(weight, dtype), reference.to(dtype))
    assert torch.equal(weight.tiles.cpu(), torch.from_numpy(sample(name).tiles()))


@every_format
def test_any_view_with_a_scale_and_a_divisor(name, device, tuning):
    rng = random.Random(name)
    for turn in range(6):
        native = sample(name).scaled(0.3 if turn % 2 else 1)
        place = *random_range(native.rows, rng), *random_range(native.columns, rng)
        weight = on_device(native, device).slice(*place)
        reference = cpu_values(native.slice(*place))
        assert_same_bits(decoded(weight), reference)

        divisor = torch.rand(weight.columns) + 0.5
        divided = decoded(weight, torch.bfloat16, divisor.to(device))
        assert_same_bits(divided, (reference / divisor).bfloat16())

        indices = torch.randint(weight.rows, (rng.choice([1, 5, 40]),))
        assert_same_bits(picked(weight, indices.to(device)), reference[indices])


@every_format
def test_picked_rows_of_a_whole_weight(name, device, dtype):
    indices = torch.randperm(sample(name).rows)
    values = picked(on_device(sample(name), device), indices.to(device), dtype)
    assert_same_bits(values, cpu_values(sample(name))[indices].to(dtype))


@every_format
def test_the_smallest_weight(name, device):
    format = _native.Format(name)
    native = _native.Weight.quantize(
        as_matrix(x := torch.randn(1, format.block_values)), format, None, 1
    )
    weight = on_device(native, device)
    assert_same_bits(decoded(weight), cpu_values(native))
    assert_same_bits(picked(weight, torch.tensor([0], device=device)), cpu_values(native))
    assert picked(weight, torch.zeros(0, dtype=torch.int64, device=device)).shape == (0, x.shape[1])


@pytest.mark.parametrize("name", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("offset", [0, 1])
def test_whole_tiles_of_floats(name, device, dtype, offset):
    place = 16, 32, 64, 96
    out = torch.empty(offset + 32 * 96, dtype=dtype, device=device)[offset:].view(32, 96)
    engine.decode(on_device(sample(name), device).slice(*place), out, None)
    assert_same_bits(out, cpu_values(sample(name).slice(*place)).to(dtype))


def test_the_sparse_sample_has_every_shape_of_strips():
    weight, layouts = sample("sparse_int8"), _native.layouts
    first = layouts.head_bytes(weight.format, weight.columns) + layouts.shape_at
    shapes = weight.tiles()[first :: layouts.tile_bytes(weight.format, weight.columns)][:8]
    assert set(shapes) == set(range(len(layouts.strip_shapes)))


@pytest.mark.parametrize("index", [-1, 9, 16, -(2**63), 2**32])
def test_an_index_outside_the_view_is_an_error(index):
    """On the CPU only: a GPU reports it by an assertion that ends the process's use of it."""
    weight = on_device(sample("q4_0"), "cpu").slice(3, 9, 0, 64)
    with pytest.raises(packmul.Error, match=f"index {index} is out of range for a weight of 9 r"):
        picked(weight, torch.tensor([0, index]))


@every_format
def test_nothing_depends_on_data_or_on_a_rare_type(name, device):
    weight = on_device(sample(name), device)
    indices = torch.tensor([3, 0], device=device)
    decoded(weight)
    with Watcher() as watcher:
        decoded(weight), picked(weight, indices)
    assert watcher.dtypes <= {
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32),
    }
    assert torch.ops.aten.lift_fresh.default not in watcher.operators
    unknowable = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    waits = {it for it in watcher.operators if unknowable & set(it.tags)}
    assert waits <= {
        torch.ops.aten.index.Tensor
    }  # which waits only for masks: the meta device has none


@every_format
def test_every_tensor_is_on_the_weights_device(name, monkeypatch):
    """With a GPU's tuning, on the meta device, which has no data and mixes with no other."""
    monkeypatch.setitem(TUNINGS, "meta", TUNINGS["cuda"])
    weight = on_device(sample(name), "meta")
    with Watcher() as watcher:
        decoded(weight, torch.bfloat16), picked(weight, torch.tensor([3, 0], device="meta"))
    assert watcher.devices == {"meta"}


@every_family
def test_constants_outlive_the_mode_of_their_first_use(name, device, monkeypatch):
    monkeypatch.setattr(decoders, "_decoders", {})
    weight = on_device(sample(name), device)
    with FakeTensorMode() as mode:
        fake = weight._replace(tiles=mode.from_tensor(weight.tiles))
        assert decoded(fake).shape == (weight.rows, weight.columns)
        assert len(picked(fake, torch.zeros(3, dtype=torch.int64, device=device))) == 3
    with torch.inference_mode(), torch.device("meta"):
        first = decoded(weight)
    for values in first, decoded(weight):
        assert_same_bits(values, cpu_values(sample(name)))


@every_family
def test_temporaries_do_not_grow_with_the_output(name, device, monkeypatch):
    monkeypatch.setitem(TUNINGS, device.type, Tuning(1 << 16, 1 << 16, False))
    format = _native.Format(name)
    for rows, columns in (1024, 1024), (16, 1 << 16):
        tiles = torch.zeros(
            rows // 16 * _native.layouts.tile_bytes(format, columns),
            device=device,
            dtype=torch.uint8,
        )
        weight = DeviceWeight.whole(tiles, format, rows, columns, 0.5)
        out, indices = torch.empty(rows, columns, device=device), torch.arange(rows, device=device)
        with Watcher() as watcher:
            engine.decode(weight, out, None)
            engine.decode_rows(weight, indices, out)
        assert watcher.largest <= out.nbytes // 8


if torch.cuda.is_available():

    @every_family
    def test_a_cuda_graph_replays_the_decoding(name):
        weight = on_device(sample(name), "cuda")
        indices = torch.tensor([5, 1], device="cuda")
        decoded(weight)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            whole, rows = decoded(weight), picked(weight, indices)
        indices += 20
        graph.replay()
        assert_same_bits(whole, cpu_values(sample(name)))
        assert_same_bits(rows, cpu_values(sample(name))[[25, 21]])
