"""`sparsify`, and int8 weights as tensors. The oracles are PyTorch's own."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.ao.pruning import WeightNormSparsifier
from torch.testing import assert_close

import packmul
from accuracy import error
from packmul import PackedTensor

BLOCKS = [(1, 4), (8, 1), (16, 1), (1, 1), (2, 2), (4, 4), (3, 5), (32, 32)]


@pytest.fixture(params=[None, 0.8], ids=["int8", "sparse_int8"])
def pack(request):
    def make(*shape):
        weight = packmul.sparsify(torch.randn(shape), sparsity=request.param)
        assert weight.format == ("sparse_int8" if request.param else "int8")
        return weight

    return make


def assert_packed(actual, like, expected):
    assert isinstance(actual, PackedTensor)
    assert actual.format == like.format
    assert torch.equal(actual.dequantize(), expected)


class TestPruning:
    @pytest.mark.parametrize("block", [(1, 4), (8, 1), (16, 1), (4, 4)], ids=str)
    def test_drops_what_pytorchs_sparsifier_drops(self, block):
        model = nn.Sequential(nn.Linear(256, 96))
        weight = packmul.sparsify(model[0].weight, block, 0.75)
        sparsifier = WeightNormSparsifier(0.75, block, block[0] * block[1], norm=2)
        sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
        sparsifier.step()
        pruned = model[0].weight.detach()
        assert weight.format == "sparse_int8"
        assert torch.equal(weight.dequantize(), packmul.quantize(pruned, "int8").dequantize())

    @pytest.mark.filterwarnings("ignore:.*deprecated")
    @pytest.mark.parametrize("scale", ["row", "tensor"])
    def test_codes_are_pytorchs(self, scale):
        values = torch.randn(37, 300) * (torch.rand(37, 300) > 0.9)
        codes, scales = packmul.int8_codes(packmul.sparsify(values, scale=scale))
        peaks = values.abs().amax(1) if scale == "row" else values.abs().max().expand(37)
        assert torch.equal(scales, peaks / 127)
        theirs = torch.quantize_per_channel(values, scales, torch.zeros(37).long(), 0, torch.qint8)
        assert torch.equal(codes, theirs.int_repr())

    def test_importance_ranks_by_weight_times_activation(self):
        values, x = torch.randn(64, 256), torch.randn(500, 256) * torch.rand(256) ** 3
        importance = x.square().mean(0)
        weight = packmul.sparsify(values, (1, 4), 0.75, importance=importance)
        scores = (values * x.norm(dim=0)).view(64, 64, 4).norm(dim=2)
        is_kept = weight.dequantize().view(64, 64, 4).any(2)
        assert torch.equal(is_kept, scores > scores.quantile(0.75))
        plain = packmul.sparsify(values, (1, 4), 0.75)
        assert error(F.linear(x, weight), x @ values.T) < error(F.linear(x, plain), x @ values.T)

    def test_keeps_codes_that_it_is_given(self):
        codes = torch.randint(-128, 128, (40, 200), dtype=torch.int8) * (torch.rand(40, 1) > 0.7)
        for scale in (0.013, torch.rand(40), torch.rand(40, 1).double()):
            weight = packmul.sparsify(codes, scale=scale)
            assert (weight.format, weight.dtype) == ("sparse_int8", torch.float32)
            assert torch.equal(packmul.int8_codes(weight)[0], codes)
            assert torch.equal(packmul.int8_codes(packmul.sparsify(weight))[0], codes)
            assert torch.equal(
                weight.dequantize(), codes * torch.as_tensor(scale).float().view(-1, 1)
            )

    @pytest.mark.parametrize("block", BLOCKS[:3], ids=str)
    def test_takes_a_third_of_the_bytes_at_four_fifths(self, block, tmp_path):
        weight = packmul.sparsify(torch.randn(512, 1024), block, 0.8)
        packmul.save({"w": weight}, tmp_path / "w.safetensors")
        assert (tmp_path / "w.safetensors").stat().st_size < weight.nbytes <= 512 * 1024 / 3
        assert weight.nbytes == weight._tiles.nbytes

    @pytest.mark.parametrize("block", BLOCKS, ids=str)
    @pytest.mark.parametrize("shape", [(1, 1), (7, 13), (83, 1101), (0, 5), (5, 0)], ids=str)
    def test_any_sizes_with_empty_rows(self, shape, block, exact):
        values = torch.randn(shape)
        values[1::3] = 0
        for sparsity in (None, 0.9, 1):
            weight = packmul.sparsify(values, block, sparsity)
            x, bias, dense = torch.randn(6, shape[1]), torch.randn(shape[0]), weight.dequantize()
            assert_close(F.linear(x, weight, bias), F.linear(x, dense, bias), rtol=1e-5, atol=1e-4)
            assert sparsity != 1 or not dense.any()
            again = packmul.from_blocks(weight.to_blocks(), weight.format, shape)
            assert_packed(again, weight, dense)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"block": (0, 4)}, "two positive integers"),
            ({"block": 4}, "two positive integers"),
            ({"block": (1.5, 4)}, "two positive integers"),
            ({"sparsity": 80}, "share from 0 to 1"),
            ({"sparsity": float("nan")}, "share from 0 to 1"),
            ({"sparsity": "0.8"}, "share from 0 to 1"),
            (
                {"importance": torch.ones(3)},
                "importance has 3 values, but the weight has 8 columns",
            ),
            ({"importance": -torch.ones(8)}, "not negative"),
            ({"scale": "block"}, "'row', 'tensor' or numbers"),
            ({"scale": torch.ones(3)}, "3 values for a weight of 4 rows"),
            ({"scale": float("inf")}, "finite"),
            ({"weight": torch.ones(4, 8, dtype=torch.int8)}, "need their scale"),
            ({"weight": torch.full((4, 8), float("nan")), "sparsity": 0.5}, "NaN at row 0"),
            ({"weight": torch.ones(4, 8).double()}, "float32, bfloat16 or float16"),
        ],
    )
    def test_bad_input(self, options, message):
        with pytest.raises(packmul.Error, match=message):
            packmul.sparsify(**{"weight": torch.ones(4, 8)} | options)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_the_error_contract(block, dtype):
    values, channels = torch.randn(150, 2200), torch.randperm(2200)[:8]
    values[:, channels] = 0
    weight = packmul.sparsify(values, block, 0.85)
    for rows in (1, 4, 5, 37, 140):
        x = torch.randn(rows, 2200)
        spiky = x.index_copy(1, channels, 1000 * x[:, channels])
        for given, bound in ((x, 0.012), (F.silu(x) * x.roll(1), 0.02), (spiky, 0.02)):
            reference = given.to(dtype).double() @ weight.dequantize().double().T
            assert error(F.linear(given.to(dtype), weight), reference) < bound


def test_no_result_depends_on_threads_when_rows_are_uneven():
    values = torch.randn(700, 1500) * (
        torch.rand(700, 1500) < torch.linspace(1, 0, 700)[:, None] ** 20
    )
    weight, threads = packmul.sparsify(values), torch.get_num_threads()
    assert weight.format == "sparse_int8"
    try:
        for x in torch.randn(208, 1500).split([1, 7, 200]):
            torch.set_num_threads(1)
            expected = F.linear(x, weight)
            torch.set_num_threads(3)
            assert torch.equal(F.linear(x, weight), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.usefixtures("exact")
class TestLikeAnyOther:
    @pytest.fixture(autouse=True)
    def _fused(self):
        with packmul.fallbacks("error"):
            yield

    @pytest.mark.parametrize(
        "change",
        [
            lambda w: w[5:40, 33:190],
            lambda w: w.t(),
            lambda w: w[3:50, 7:].clone(),
            lambda w: w.t().clone(),
            lambda w: w[torch.tensor([9, 3, 3, 59])],
            lambda w: w[:, 20:200][torch.tensor([[9, 3], [0, 1]])].flatten(0, 1),
            lambda w: w[::2].contiguous(),
            lambda w: torch.cat([w[30:], w[:7]]),
            lambda w: torch.cat([w.t(), w.t()], 1),
            lambda w: torch.stack(w.chunk(3))[1],
            lambda w: w.view(2, 30, 260).transpose(0, 1).reshape(60, 260),
            lambda w: w.bfloat16().float() if isinstance(w, PackedTensor) else w,
            lambda w: pickle.loads(pickle.dumps(w[11:, 5:99].t())),
        ],
    )
    def test_stays_packed_and_multiplies(self, pack, change, grad_mode):
        weight = pack(60, 260)
        with grad_mode():
            actual, expected = change(weight), change(weight.dequantize())
            assert_packed(actual, weight, expected)
            x = torch.randn(9, expected.shape[1])
            assert error(F.linear(x, actual), x @ expected.T) < 1e-5

    def test_what_would_mix_scales_is_dense(self, pack):
        weight = pack(60, 260)
        dense = weight.dequantize()
        for change in (lambda w: torch.cat([w, w], 1), lambda w: w.t().contiguous()):
            with packmul.fallbacks("allow"):
                assert torch.equal(change(weight), change(dense))
        with pytest.raises(packmul.Error, match="has scales for"):
            weight.view(30, 520).to_blocks()

    def test_dense_and_sparse_rows_join(self):
        parts = [packmul.sparsify(torch.randn(32, 256), sparsity=share) for share in (0.9, None)]
        assert_packed(torch.cat(parts), parts[1], torch.cat([it.dequantize() for it in parts]))

    @pytest.mark.parametrize("shares", [(0.9, None), (None, 0.9)])
    def test_dense_and_sparse_rows_replace_each_other(self, shares):
        weight, other = (packmul.sparsify(torch.randn(32, 256), sparsity=it) for it in shares)
        before = weight.clone()
        weight[8:] = other[8:]
        expected = torch.cat([before.dequantize()[:8], other.dequantize()[8:]])
        assert_packed(weight, before, expected)

    @pytest.mark.parametrize("format", ["int8", "sparse_int8"])
    def test_rows_without_values(self, format):
        for view in (
            packmul.quantize(torch.ones(3, 1), format)[:, 1:],
            packmul.quantize(torch.ones(0, 4), format)[:, 2].expand(3, 0),
        ):
            assert torch.cat([view, view]).shape == (6, 0)
            assert view[torch.tensor([2, 0])].shape == (2, 0)
            assert packmul.from_blocks(view.to_blocks(), format, (3, 0)).shape == (3, 0)

    def test_lookups_experts_and_convolutions(self, pack):
        table, stack, kernel = pack(60, 260), pack(4, 24, 130), pack(48, 200, 1, 1)
        ids = torch.tensor([[3, 1, 3]])
        assert torch.equal(F.embedding(ids, table), table.dequantize()[ids])
        x, picked = torch.randn(3, 130, 2), stack[ids[0]]
        assert error(torch.bmm(picked, x), stack.dequantize()[ids[0]] @ x) < 1e-5
        assert_packed(picked, stack, stack.dequantize()[ids[0]])
        image = torch.randn(2, 200, 5, 5)
        assert error(F.conv2d(image, kernel), F.conv2d(image, kernel.dequantize())) < 1e-5
        again = packmul.from_blocks(kernel.to_blocks(), kernel.format, kernel.shape)
        assert_packed(again, kernel, kernel.dequantize())

    @pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
    def test_gradients_with_adapters_and_a_delta(self, pack):
        weight, x = pack(60, 260), torch.randn(20, 260, requires_grad=True)
        for change in (
            lambda: weight.add_adapter("a", torch.randn(4, 260), torch.randn(60, 4)),
            lambda: weight.add_(torch.randn(60, 260)),
        ):
            change()
            ours, dense = (F.linear(x, it).square().sum() for it in (weight, weight.dequantize()))
            assert error(*(torch.autograd.grad(it, x)[0] for it in (ours, dense))) < 1e-5

    @pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")
    def test_copies_into_it(self, pack):
        weight, other = pack(60, 260), pack(60, 260)
        expected = torch.cat([weight.dequantize()[:20], other.dequantize()[20:]])
        weight[20:].copy_(other[20:])
        assert_packed(weight, other, expected)
        weight.copy_(other.dequantize())
        assert_packed(weight, other, other.dequantize())
        assert weight.copy_(torch.randn(60, 260)).format == "int8"

    def test_through_meta_and_shared_memory(self, pack):
        layer = nn.Linear(260, 60)
        layer.weight = nn.Parameter(pack(60, 260), requires_grad=False)
        twin = copy.deepcopy(layer).to("meta")
        assert twin.weight.nbytes == layer.weight.nbytes
        twin.to_empty(device="cpu").load_state_dict(layer.state_dict())
        assert_packed(twin.share_memory().weight, layer.weight, layer.weight.dequantize())
        if twin.weight.format == "sparse_int8":
            with pytest.raises(packmul.Error, match="shared memory"):
                twin.weight.copy_(layer.weight)

    def test_compiles_and_exports(self, pack):
        layer, x, file = nn.Linear(260, 60), torch.randn(7, 260), io.BytesIO()
        layer.weight = nn.Parameter(pack(60, 260), requires_grad=False)
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x), layer(x))
        layer.weight.copy_(pack(60, 260))
        assert torch.equal(compiled(x), layer(x))
        torch.export.save(torch.export.export(layer, (x,)), file)
        assert torch.equal(torch.export.load(file).module()(x), layer(x))

    def test_layers_share_a_graph_if_the_size_of_tiles_is_dynamic(self):
        x, counter = torch.randn(7, 260), CompileCounterWithBackend("aot_eager")
        torch.compiler.reset()
        compiled = torch.compile(lambda layer: layer(x), fullgraph=True, backend=counter)
        with torch.compiler.config.patch(dynamic_sources=r".*\._tiles"):
            for share in (0.7, 0.8, 0.9):
                layer = nn.Sequential(nn.Linear(260, 60))
                packmul.quantize_model(
                    layer, "sparse_int8", sparsity=share, pure=True, progress=False
                )
                assert torch.equal(compiled(layer), layer(x))
        assert counter.frame_count == 1


class TestFiles:
    def test_round_trips(self, pack, tmp_path):
        weight = pack(60, 260).bfloat16()
        packmul.save({"w": weight, "part": weight[9:, 3:].t()}, tmp_path / "w.safetensors")
        torch.save({"w": weight, "part": weight[9:, 3:].t()}, tmp_path / "w.pt")
        for loaded in (packmul.load(tmp_path / "w.safetensors"), torch.load(tmp_path / "w.pt")):
            assert torch.equal(loaded["w"].to_blocks(), weight.to_blocks())
            assert_packed(loaded["part"].bfloat16(), weight, weight.dequantize()[9:, 3:].t())

    def test_int8_rows_are_a_scale_and_codes(self):
        raw = b"\x00\x00\x00\x3f\x01\xff\x80" + b"\x00\x00\x00\x40\x7f\x00\x03"
        weight = packmul.from_blocks(raw, "int8", (2, 3))
        assert weight.dequantize().tolist() == [[0.5, -0.5, -64], [254, 0, 6]]
        assert (bytes(weight.to_blocks().numpy()), weight.nbytes) == (raw, 14)

    def test_gguf_is_refused_and_convert_requantizes(self, pack, tmp_path):
        weight = pack(64, 256)
        with pytest.raises(packmul.Error, match=r"'w' is in \w+, which GGUF lacks"):
            packmul.save({"w": weight}, tmp_path / "w.gguf")
        packmul.save({"a.weight": weight}, source := tmp_path / "w.safetensors")
        with pytest.raises(packmul.Error, match="GGUF has no type"):
            packmul.convert(source, tmp_path / "w.gguf", weight.format, progress=False)
        packmul.convert(source, tmp_path / "w.gguf", "q8_0", progress=False)
        assert error(packmul.load(tmp_path / "w.gguf")["a.weight"].float() + 0, weight + 0) < 0.01

    def test_a_damaged_index_names_the_tensor(self, tmp_path):
        path = tmp_path / "w.safetensors"
        packmul.save({"w": packmul.sparsify(torch.randn(60, 260), sparsity=0.8)}, path)
        stored = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
        stored["w"][20 + 4 * 60 + 8] = 0xFF
        safetensors.torch.save_file(stored, path)
        with pytest.raises(
            packmul.Error, match=r"w\.safetensors.*'w'.*block beyond its 260 columns"
        ):
            packmul.load(path)["w"]

    def test_an_exported_programs_tiles_are_checked(self):
        weight = packmul.sparsify(torch.randn(16, 260), sparsity=0.8)
        _, (layout, view, _) = weight.__tensor_flatten__()
        tiles = weight._tiles.clone()
        tiles[-20:] = 255
        with pytest.raises(packmul.Error, match="out of bounds"):
            torch.ops.packmul.linear([tiles], layout, view, torch.ones(260), None)


@pytest.mark.parametrize("sparsity", [0.5, 0.8, 0.995])
class TestFewRowsInWholeQuads:
    """AVX-512 rounds each chunk of such a row to one plane of bytes, to two, or not at all."""

    @pytest.fixture
    def weight(self, sparsity):
        values = torch.randn(400, 2300)
        values[:, 5::290] = 0
        return packmul.sparsify(values, block=(1, 4), sparsity=sparsity)

    @pytest.mark.parametrize("size", [1, 4, 20, 100, 300, 1000, 1e6])
    @pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), lambda x: x * x.roll(1)])
    def test_outliers_over_zeros_spoil_nothing(self, weight, activation, size):
        for rows in (1, 4):
            x = activation(torch.randn(rows, 2300))
            x[:, 5::290] = size
            x[1:2, :1024] = 0
            for got, own in zip(F.linear(x, weight), x, strict=True):
                assert error(got, weight.dequantize().double() @ own.double()) < 0.02

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_what_is_not_finite_shows_in_its_row(self, weight, bad):
        x = torch.randn(3, 2300)
        x[1, 1500] = bad
        finite = F.linear(x, weight).isfinite()
        assert finite[::2].all()
        assert not finite[1].any()
