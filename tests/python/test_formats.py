"""Every format against the decoders of the gguf package and of libggml."""

import numpy as np
import pytest
import torch

import packmul
from ggml_reference import GGML_FORMATS, decode, libggml_decode
from packmul.bench import ggml


def random_blocks(format, rows, columns):
    info = packmul.format_info(format)
    row_bytes = columns // info.block_values * info.block_bytes
    return np.random.default_rng(0).integers(0, 256, (rows, row_bytes), dtype=np.uint8)


def assert_same_bits(values, reference):
    """Which NaN an operation gives depends on the processor, so all NaNs count as one."""
    values = values.numpy()
    np.testing.assert_array_equal(np.isnan(values), np.isnan(reference))
    numbers = ~np.isnan(reference)
    np.testing.assert_array_equal(
        values.view(np.uint32)[numbers], reference.view(np.uint32)[numbers]
    )


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_block_geometry_is_ggmls(format):
    info = packmul.format_info(format.upper())
    assert info.name == format
    assert (info.block_values, info.block_bytes) == ggml.block_size(format)
    assert info.bits == 8 * info.block_bytes / info.block_values


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_random_bytes_decode_as_in_gguf(format):
    blocks = random_blocks(format, 37, 768)
    weight = packmul.from_blocks(blocks, format, (37, 768))
    assert_same_bits(weight.dequantize(), decode(blocks, format))


@pytest.mark.parametrize("format", [f for f in GGML_FORMATS if f not in ("f16", "bf16", "f32")])
def test_random_bytes_decode_as_in_libggml(format):
    blocks = random_blocks(format, 37, 768)
    values = packmul.from_blocks(blocks, format, (37, 768)).dequantize().numpy()
    reference = libggml_decode(blocks, format)
    finite = np.isfinite(values)
    assert finite.mean() > 0.8
    np.testing.assert_array_equal(values[finite], reference[finite])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_products_see_every_scale_byte_as_the_decoder_does(format, exact):
    info = packmul.format_info(format)
    scales = np.arange(1, 228) if format == "mxfp4" else np.arange(256)
    blocks = random_blocks(format, len(scales), info.block_values)
    blocks[:, : info.block_bytes - info.block_values // 2] = scales[:, None]
    weight = packmul.from_blocks(blocks, format, (len(scales), info.block_values))
    product = torch.nn.functional.linear(torch.eye(info.block_values), weight)
    np.testing.assert_array_equal(product.t(), decode(blocks, format))


@pytest.mark.parametrize("format", [f for f in packmul.formats() if f.startswith(("iq", "tq"))])
def test_products_see_every_entry_and_digit_as_the_decoder_does(format, exact):
    blocks = random_blocks(format, 1200, 256)
    reference = decode(blocks, format)
    finite = np.isfinite(reference).all(axis=1)
    weight = packmul.from_blocks(blocks[finite], format, (int(finite.sum()), 256))
    product = torch.nn.functional.linear(torch.eye(256), weight)
    np.testing.assert_array_equal(product.t(), reference[finite])


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_quantized_values_decode_as_in_gguf(format):
    weight = packmul.quantize(torch.randn(37, 768), format)
    assert_same_bits(packmul.dequantize(weight), decode(weight.to_blocks().numpy(), format))


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_random_bytes_come_back_unchanged(format):
    blocks = random_blocks(format, 37, 768)
    weight = packmul.from_blocks(blocks, format, (37, 768))
    assert weight.nbytes == blocks.nbytes
    np.testing.assert_array_equal(packmul.to_blocks(weight), blocks)
    third = blocks.shape[1] // 3
    np.testing.assert_array_equal(weight[5:22, 256:512].to_blocks(), blocks[5:22, third:-third])


# These spend their bits on range. test_grouped_formats compares them with others' casts.
WIDE_FLOATS = ("fp8", "fp8_e5m2", "mxfp8", "mxfp8_e5m2", "mxfp6_e3m2")
# Their rules are fixed by others, and waste more: q4_1 spends a whole bit on its two scales,
# mxint8's scale is a power of two, and bnb_fp4 has two zeros and a level next to them.
WIDER_BOUNDS = {"q4_1": 2.6, "mxint8": 2.6, "bnb_fp4": 2.9}


@pytest.mark.parametrize(
    "format",
    [f for f in packmul.formats() if packmul.format_info(f).bits > 2.5 and f not in WIDE_FLOATS],
)
def test_error_is_near_that_of_a_uniform_quantizer_of_the_same_size(format):
    values = torch.randn(32, 512)
    error = (packmul.quantize(values, format).dequantize() - values).norm() / values.norm()
    assert error < WIDER_BOUNDS.get(format, 2.5) * 2 ** -min(packmul.format_info(format).bits, 9)


def test_lower_precision_is_the_rounded_float32(format, dtype):
    weight = packmul.quantize(torch.randn(17, 256).to(dtype), format)
    assert weight.dtype == weight.dequantize().dtype == dtype
    assert torch.equal(weight.dequantize(), weight.dequantize(torch.float32).to(dtype))


@pytest.mark.parametrize("shape", [(256,), (2, 3, 256), (0, 256), (2, 0, 256), (4, 0)], ids=str)
@pytest.mark.parametrize("format", packmul.formats())
def test_leading_dimensions_are_rows(format, shape):
    values = torch.randn(shape)
    weight = packmul.quantize(values, format)
    matrix = packmul.quantize(values.reshape(values.shape[:-1].numel(), shape[-1]), format)
    assert weight.shape == shape
    assert torch.equal(weight.dequantize(), matrix.dequantize().view(shape))
    again = packmul.from_blocks(weight.to_blocks(), format, shape)
    assert torch.equal(again.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    "convert",
    [torch.from_numpy, np.asfortranarray, np.ravel, np.ndarray.tobytes, bytearray],
    ids=lambda convert: convert.__name__,
)
def test_blocks_may_be_a_tensor_an_array_or_bytes(convert):
    blocks = random_blocks("q4_k", 3, 256)
    weight = packmul.from_blocks(convert(blocks), "q4_k", [3, 256], dtype=torch.bfloat16)
    assert weight.dtype == torch.bfloat16
    np.testing.assert_array_equal(weight.to_blocks(), blocks)


def test_a_strided_weight_quantizes_like_a_contiguous_one():
    values = torch.randn(256, 40, requires_grad=True).t()[::2]
    blocks = packmul.quantize(values.contiguous(), "q5_k").to_blocks()
    assert torch.equal(packmul.quantize(values, "q5_k").to_blocks(), blocks)
