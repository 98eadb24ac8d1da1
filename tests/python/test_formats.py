"""Every format against the gguf package's decoder."""

import gguf
import numpy as np
import pytest
import torch

import packmul


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def gguf_decode(blocks, format):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, gguf_type(format))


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


def test_block_geometry_is_ggufs(format):
    info = packmul.format_info(format.upper())
    assert info.name == format
    assert (info.block_values, info.block_bytes) == gguf.GGML_QUANT_SIZES[gguf_type(format)]
    assert info.bits == 8 * info.block_bytes / info.block_values


def test_random_bytes_decode_as_in_gguf(format):
    blocks = random_blocks(format, 37, 768)
    weight = packmul.from_blocks(blocks, format, (37, 768))
    assert_same_bits(weight.dequantize(), gguf_decode(blocks, format))


def test_quantized_values_decode_as_in_gguf(format):
    weight = packmul.quantize(torch.randn(37, 768), format)
    assert_same_bits(packmul.dequantize(weight), gguf_decode(weight.to_blocks().numpy(), format))


def test_random_bytes_come_back_unchanged(format):
    blocks = random_blocks(format, 37, 768)
    weight = packmul.from_blocks(blocks, format, (37, 768))
    assert weight.nbytes == blocks.nbytes
    np.testing.assert_array_equal(packmul.to_blocks(weight), blocks)
    third = blocks.shape[1] // 3
    np.testing.assert_array_equal(weight[5:22, 256:512].to_blocks(), blocks[5:22, third:-third])


def test_error_is_near_that_of_a_uniform_quantizer_of_the_same_size(format):
    values = torch.randn(32, 512)
    error = (packmul.quantize(values, format).dequantize() - values).norm() / values.norm()
    assert error < 3 * 2 ** -min(packmul.format_info(format).bits, 9)


def test_lower_precision_is_the_rounded_float32(format, dtype):
    weight = packmul.quantize(torch.randn(17, 256).to(dtype), format)
    assert weight.dtype == weight.dequantize().dtype == dtype
    assert torch.equal(weight.dequantize(), weight.dequantize(torch.float32).to(dtype))


@pytest.mark.parametrize("shape", [(256,), (2, 3, 256), (0, 256), (2, 0, 256), (4, 0)], ids=str)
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
