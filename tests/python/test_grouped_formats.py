"""The grouped formats from Python: options, codes, and short last groups in every operator."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import packmul
import saved_models
from accuracy import error
from packmul import Error

pytestmark = pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")

GROUPED = [it for it in packmul.formats() if packmul.format_info(it).is_grouped]
#: One of each way of scaling, none with only default options.
VARIED = ["int3_g32_bf16", "nf4_g48", "int8_row_f32", "fp8_block", "fp8_tensor", "mxfp6"]


def per_value(numbers, group, columns):
    return numbers.repeat_interleave(group, -1)[..., :columns]


def full_name(weight):
    return packmul.format_info(weight.format, **weight.format_options).name


@pytest.fixture(params=VARIED)
def name(request):
    return request.param


@pytest.fixture
def weight(name):
    return packmul.quantize(torch.randn(40, 421), name)


class TestOptions:
    @pytest.mark.parametrize(
        ("format", "options", "name"),
        [
            ("INT4", {"group_size": 64}, "int4_g64"),
            ("int4", {"group_size": 128, "scale_dtype": torch.float16}, "int4"),
            ("int4", {"group_size": -1}, "int4_row"),
            ("int4_bf16", {"group_size": np.int64(32)}, "int4_g32_bf16"),
            ("int4_g32", {"group_size": 32, "scale_dtype": torch.float32}, "int4_g32_f32"),
            ("fp8_e5m2", {"scaling": "block"}, "fp8_e5m2_block"),
            ("int8", {"group_size": 64}, "int8_g64"),
            ("int8", {}, "int8"),
        ],
    )
    def test_keywords_spell_a_full_name(self, format, options, name):
        assert packmul.format_info(format, **options).name == name
        weight = packmul.quantize(torch.randn(3, 70), format, **options)
        assert weight.format == packmul.format_info(name).base_name
        assert full_name(weight) == name

    def test_a_tensor_shows_them(self):
        weight = packmul.quantize(torch.ones(2, 64), "int4_g32")
        assert weight.format_options == {"group_size": 32, "scale_dtype": torch.float16}
        assert "format='int4', group_size=32, scale_dtype=torch.float16," in repr(weight)
        for plain in ("q8_0", "int8", "mxfp8"):
            assert packmul.quantize(weight, plain).format_options == {}

    @pytest.mark.parametrize(
        ("format", "options", "message"),
        [
            ("q4_k", {"group_size": 32}, "q4_k takes no group_size"),
            ("mxfp8", {"scale_dtype": torch.float32}, "mxfp8 takes no"),
            ("int4", {"group_size": 24}, "multiple of 16, or -1 for the row, not 24"),
            ("int4", {"group_size": 0}, "not 0"),
            ("int4", {"group_size": 32.0}, "not 32.0"),
            ("int4", {"group_size": 2**70}, str(2**70)),
            ("fp8", {"scaling": "channel"}, "'row', 'tensor' or 'block', not 'channel'"),
            ("fp8", {"scale_dtype": torch.float64}, "not torch.float64"),
            ("fp8", {"scaling": "row", "group_size": 32}, "contradict each other: g32 and row"),
            ("int4_bf16", {"scale_dtype": torch.float16}, "contradict each other: bf16 and f16"),
        ],
    )
    def test_bad_ones_are_refused(self, format, options, message):
        with pytest.raises(Error, match=message):
            packmul.quantize(torch.ones(2, 256), format, **options)


class TestCodes:
    @pytest.mark.parametrize("bits", [2, 3, 4, 8])
    def test_integers_are_code_less_zero_times_scale(self, bits, dtype):
        codes = torch.randint(2**bits, (2, 9, 100), dtype=torch.uint8)
        scales, zeros = torch.randn(2, 9, 4).to(dtype), torch.randint(2**bits, (2, 9, 4))
        weight = packmul.from_codes(codes, f"int{bits}", scales, zeros, group_size=32)
        assert weight.format_options == {"group_size": 32, "scale_dtype": dtype}
        expected = (codes - per_value(zeros, 32, 100)) * per_value(scales, 32, 100).float()
        assert torch.equal(weight.dequantize(), expected)
        for ours, given in zip(packmul.to_codes(weight), (codes, scales, zeros), strict=True):
            assert torch.equal(ours, given)

    @pytest.mark.parametrize(
        ("format", "kind"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
    )
    def test_8_bit_floats_are_pytorchs(self, format, kind):
        every = torch.arange(256, dtype=torch.uint8).view(kind)
        codes = every[every.float().isfinite()][None]
        weight = packmul.from_codes(codes, format, 0.375, scaling="tensor", dtype=torch.bfloat16)
        assert weight.dtype == torch.bfloat16
        assert torch.equal(weight.dequantize(torch.float32), codes.float() * 0.375)

        values = torch.randn(20, 300)
        codes, scales, zeros = packmul.to_codes(packmul.quantize(values, format))
        assert zeros is None
        largest = torch.finfo(kind).max
        cast = (values / scales).clamp(-largest, largest).to(kind)
        # A product with the scale's reciprocal may land on the other side of a tie.
        assert (codes != cast.view(torch.uint8)).sum() <= 1

    @pytest.mark.parametrize(
        ("format", "kind"),
        [
            ("mxfp8", ml_dtypes.float8_e4m3fn),
            ("mxfp8_e5m2", ml_dtypes.float8_e5m2),
            ("mxfp6", ml_dtypes.float6_e2m3fn),
            ("mxfp6_e3m2", ml_dtypes.float6_e3m2fn),
        ],
    )
    def test_microscaling_floats_are_ml_dtypes(self, format, kind):
        every = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8)
        codes = every[np.isfinite(every.view(kind).astype(np.float32))]
        exponents = torch.randint(100, 150, (-(-len(codes) // 32),), dtype=torch.uint8)
        scales = exponents.view(torch.float8_e8m0fnu)
        weight = packmul.from_codes(torch.from_numpy(codes), format, scales)
        levels = torch.from_numpy(codes.view(kind).astype(np.float32))
        assert torch.equal(weight.dequantize(), levels * per_value(scales.float(), 32, len(codes)))

        values = torch.randn(20, 70)
        weight = packmul.quantize(values, format)
        steps = per_value(packmul.to_codes(weight)[1], 32, 70)
        largest = float(ml_dtypes.finfo(kind).max)
        cast = (values / steps).clamp(-largest, largest).numpy().astype(kind).astype(np.float32)
        assert torch.equal(weight.dequantize(), torch.from_numpy(cast) * steps)

    def test_mxint8_has_six_bits_behind_the_point(self):
        codes = torch.arange(-127, 128, dtype=torch.int8)
        assert torch.equal(packmul.from_codes(codes, "mxint8", 2.0).dequantize(), codes / 32)

    def test_a_block_has_one_scale(self):
        codes, scales = torch.randn(130, 200).to(torch.float8_e4m3fn), torch.rand(2, 2)
        weight = packmul.from_codes(codes, "fp8", scales, scaling="block")
        spread = torch.kron(scales, torch.ones(128, 128))[:130, :200]
        assert torch.equal(weight.dequantize(), codes.float() * spread)

    @pytest.mark.parametrize("format", [*GROUPED, *VARIED[:-1]])
    @pytest.mark.parametrize(
        "shape", [(5, 150), (2, 3, 7), (9, 40, 1, 1), (0, 20), (3, 0)], ids=str
    )
    def test_codes_and_blocks_come_back(self, format, shape):
        weight = packmul.quantize(torch.randn(shape), format)
        blocks, (codes, *rest) = weight.to_blocks(), packmul.to_codes(weight)
        assert weight.nbytes == blocks.nbytes
        for again in (
            packmul.from_blocks(blocks, weight.format, shape, **weight.format_options),
            packmul.from_codes(codes, weight.format, *rest, **weight.format_options),
        ):
            assert torch.equal(again.to_blocks(), blocks)
            assert torch.equal(again.dequantize(), weight.dequantize())

    def test_a_view_gives_its_own_and_a_factor_joins_the_scales(self):
        weight = packmul.quantize(torch.randn(8, 100), "int4_g32")
        codes, scales, zeros = packmul.to_codes(weight)
        part = packmul.to_codes(weight[1::2, 64:].scaled(0.3))
        expected = codes[1::2, 64:], scales[1::2, 2:].float() * 0.3, zeros[1::2, 2:]
        assert all(torch.equal(*pair) for pair in zip(part, expected, strict=True))
        for bad, message in (
            (weight.t(), "call t"),
            (weight[:, 5:], "do not start where groups do"),
            (weight.with_input_scale(2), "cannot hold this weight's input scale"),
            (packmul.quantize(weight, "int8"), "grouped format, not int8"),
        ):
            with pytest.raises(Error, match=message):
                packmul.to_codes(bad)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"format": "q4_0"}, "q4_0 is no grouped format"),
            ({"codes": torch.zeros(2, 200)}, "are torch.uint8, not torch.float32"),
            ({"codes": torch.full((2, 200), 16, dtype=torch.uint8)}, "16"),
            ({"codes": torch.zeros(2, 200, dtype=torch.uint8, device="meta")}, "no values"),
            ({"scales": torch.ones(2, 3)}, r"shape \[2, 2\], which \[2, 3\] does not broadcast"),
            ({"scales": torch.ones(2, 2, dtype=torch.uint8)}, "must be floats"),
            ({"scales": torch.tensor(0.1, dtype=torch.float64)}, "cannot hold these float64"),
            ({"scales": 0.1, "scale_dtype": torch.float16}, "exactly"),
            ({"scales": 0.1, "format": "int4_f16"}, "exactly"),
            ({"scales": "one"}, "must be numbers"),
            ({"zero_points": None}, "needs zero points"),
            ({"zero_points": 0.5}, "must be integers"),
            ({"zero_points": -1}, "0 to 255, not -1"),
            ({"format": "nf4"}, "nf4 has no zero points"),
        ],
    )
    def test_bad_ones_are_refused(self, change, message):
        codes = torch.zeros(2, 200, dtype=torch.uint8)
        good = {"codes": codes, "format": "int4", "scales": 1.0, "zero_points": 8}
        with pytest.raises(Error, match=message):
            packmul.from_codes(**good | change)


class TestOperators:
    @pytest.mark.parametrize(
        "change",
        [
            lambda w: w[3:, 70:333],
            lambda w: w.t(),
            lambda w: w[3:, 390:].clone(),
            lambda w: w[:, 5:9].t().clone(),
            lambda w: w[::2].contiguous(),
            lambda w: w[torch.tensor([4, 1, 4])],
            lambda w: w.view(4, 10, 421)[torch.tensor([2, 0])].clone()[1],
            lambda w: torch.cat([w[20:], w[:3]]),
            lambda w: torch.cat([w[20:, 384:], w[:3, 384:]]),
            lambda w: torch.stack([w[:9], w[9:18]])[1],
            lambda w: copy.deepcopy(w[:, 100:]),
            lambda w: pickle.loads(pickle.dumps(w[9:, 130:400])),
            lambda w: w.clone().share_memory_(),
        ],
    )
    def test_stay_packed_with_their_options(self, weight, name, change, exact):
        with packmul.fallbacks("error"):
            actual, expected = change(weight), change(weight.dequantize())
            assert full_name(actual) == name
            assert torch.equal(actual.dequantize(), expected)
            x = torch.randn(9, expected.shape[1])
            assert error(F.linear(x, actual), x @ expected.T) < 1e-5

    def test_cat_is_packed_only_where_groups_and_options_agree(self, weight):
        has_groups = "group_size" in weight.format_options or weight.format.startswith("mx")
        has_groups |= weight.format_options.get("scaling") == "block"
        other = packmul.quantize(weight, "int3_g32")
        for parts, dim, is_packed in (
            ([weight[:, :384], weight], 1, has_groups),
            ([weight, weight], 1, False),
            ([weight, other], 0, False),
        ):
            joined = torch.cat(parts, dim)
            assert isinstance(joined, packmul.PackedTensor) == is_packed
            assert torch.equal(joined + 0, torch.cat([it.dequantize() for it in parts], dim))

    def test_writes_keep_the_options(self, weight, name):
        values = torch.randn(40, 421)
        new = packmul.quantize(values, name)
        assert torch.equal(weight.clone().copy_(values).to_blocks(), new.to_blocks())
        expected = weight.dequantize()
        weight[5:9], expected[5:9] = new[:4], new[:4].dequantize()
        assert full_name(weight) == name
        assert torch.equal(weight.dequantize(), expected)

    def test_whole_groups_go_into_a_part_if_their_options_agree(self):
        weight, new = (packmul.quantize(torch.randn(8, 128), "int4_g32") for _ in range(2))
        expected = weight.dequantize()
        for source, format in ((new, "int4"), (packmul.quantize(new, "int4_g16"), "f32")):
            weight[2:, 32:96], expected[2:, 32:96] = source[:6, 64:], source[:6, 64:].dequantize()
            assert weight.format == format
            assert torch.equal(weight.dequantize(), expected)

    def test_groups_that_span_rows_multiply_and_save(self, exact, tmp_path):
        stored = packmul.quantize(torch.randn(20, 320), "nf4")
        weight, dense, x = stored.view(80, 80), stored.dequantize().view(80, 80), torch.randn(3, 80)
        packmul.save({"w": weight}, tmp_path / "w.safetensors")
        with packmul.fallbacks("error"):
            for it in (weight, weight.clone(), packmul.load(tmp_path / "w.safetensors")["w"]):
                assert it.nbytes == stored.nbytes
                assert error(F.linear(x, it), x @ dense.T) < 1e-5
                assert error(x @ it, x @ dense) < 1e-5
        assert torch.equal(torch.cat([weight, weight]) + 0, torch.cat([dense, dense]))
        assert torch.equal(stored.view(100, 64).to_blocks().view(20, -1), stored.to_blocks())
        with pytest.raises(Error, match="not those that nf4 has scales for"):
            weight.to_blocks()

    def test_graphs_and_files_keep_the_options(self, weight, name, exact, tmp_path):
        layer, x = nn.Linear(421, 40, bias=False), torch.randn(5, 421)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert error(compiled(x), x @ weight.dequantize().T) < 1e-5

        packmul.save(layer.state_dict(), tmp_path / "w.safetensors")
        with packmul.load(tmp_path / "w.safetensors") as file:
            assert (file.info("weight").format, file.info("weight").nbytes) == (name, weight.nbytes)
            layer.to("meta").to_empty(device="cpu").load_state_dict(file)
        assert full_name(layer.weight) == name
        assert torch.equal(layer.weight.to_blocks(), weight.to_blocks())
        with pytest.raises(Error, match=f"'weight' is in {name}, which GGUF lacks"):
            packmul.save(layer.state_dict(), tmp_path / "w.gguf")

    def test_convert_reads_them_and_cannot_write_them(self, tmp_path):
        weight = packmul.quantize(torch.randn(40, 256), "int4_g32")
        source, output = tmp_path / "w.safetensors", tmp_path / "w.gguf"
        packmul.save({"layer.weight": weight}, source)
        packmul.convert(source, output, "q8_0")
        # The values lie on a grid, so the scales are searched for, as with an importance.
        expected = packmul.quantize(weight, "q8_0", importance=torch.ones(256)).to_blocks()
        assert torch.equal(packmul.load(output)["layer.weight"].to_blocks(), expected)
        with pytest.raises(Error, match="GGUF has no type for int4"):
            packmul.convert(source, output, "int4")


class TestModels:
    @pytest.mark.parametrize("method", ["awq", "gptq"])
    @pytest.mark.parametrize("format", ["int4", "nf4"])
    def test_calibration_helps_with_a_short_last_group(self, format, method):
        model = nn.Sequential(nn.Linear(150, 32, bias=False))
        mixed = torch.randn(2000, 20) @ torch.randn(20, 150) / 4 + torch.randn(2000, 150) / 4
        x, unseen = (mixed * torch.randn(150).exp()).chunk(2)
        expected = model(unseen)
        plain = F.linear(unseen, packmul.quantize(model[0].weight, format, group_size=32))
        report = packmul.quantize_model(
            model, format, group_size=32, calibration=[x], method=method, progress=False
        )
        assert [(it.format, it.requested) for it in report] == [(f"{format}_g32",) * 2]
        assert error(model(unseen), expected) < 0.8 * error(plain, expected)

    def test_baking_keeps_the_options(self):
        layer = nn.Linear(150, 32)
        packmul.quantize_model(layer, "int4_g32_bf16", progress=False)
        layer.weight.add_adapter("a", torch.randn(2, 150), torch.randn(32, 2))
        expected = packmul.quantize(layer.weight, "int4_g32_bf16")
        assert packmul.bake_lora(layer).layers[0].format == "int4_g32_bf16"
        assert torch.equal(layer.weight.to_blocks(), expected.to_blocks())

    def test_pretrained_models_take_the_options_and_save_them(self, tmp_path):
        options = {"group_size": 32, "scale_dtype": torch.bfloat16}
        model = saved_models.llama()
        model.save_pretrained(tmp_path / "float")
        packmul.quantize_model(model, "int4", **options, progress=False)
        config = packmul.PackmulConfig("int4", **options)
        assert packmul.PackmulConfig.from_dict(config.to_dict()) == config
        loaded = type(model).from_pretrained(tmp_path / "float", quantization_config=config)
        loaded.save_pretrained(tmp_path / "packed")
        for other in (
            packmul.from_pretrained(tmp_path / "float", "int4", **options, progress=False),
            packmul.from_pretrained(tmp_path / "packed"),
        ):
            assert other.model.layers[0].mlp.up_proj.weight.format_options == options
            saved_models.assert_same_weights(other, model)
        with pytest.raises(Error, match="need a format"):
            packmul.from_pretrained(tmp_path / "float", **options)
