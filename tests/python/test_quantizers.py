"""The quantizers against gguf, where a rule fixes the bytes, and against ggml's error."""

import gguf
import numpy as np
import pytest
import torch

import ggml_reference
import packmul
from packmul.bench import ggml

FORMATS = ggml_reference.GGML_FORMATS
FIXED_BY_RULE = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16", "bf16", "f32"]
FIXED_BY_RULE += ["tq1_0", "tq2_0", "q1_0", "q2_0", "mxfp4"]
# These have a float16 scale.
SEARCHED = [fmt for fmt in FORMATS if fmt not in (*FIXED_BY_RULE, "nvfp4")]
CODEBOOKS = [fmt for fmt in SEARCHED if not packmul.format_info(fmt).levels]
SCALAR = [fmt for fmt in SEARCHED if fmt not in CODEBOOKS]
SCALED = [f for f in FORMATS if packmul.format_info(f).block_values > 1 and not f.endswith("fp4")]

ROWS, COLUMNS = SHAPE = (256, 256)


def sparse(rng, density):
    return np.where(rng.random(SHAPE) < density, rng.normal(size=SHAPE), 0)


INPUTS = {
    "gaussian": lambda rng: rng.normal(size=SHAPE),
    "uniform": lambda rng: rng.uniform(-1, 1, SHAPE),
    "laplace": lambda rng: rng.laplace(size=SHAPE),
    "student_t": lambda rng: rng.standard_t(3, SHAPE),
    "uneven_columns": lambda rng: rng.normal(0, 0.02, SHAPE) * rng.lognormal(0, 0.7, COLUMNS),
    "shifted_up": lambda rng: rng.normal(2, 1, SHAPE),
    "shifted_down": lambda rng: rng.normal(-5, 1, SHAPE),
    "shifted_far": lambda rng: rng.normal(300, 1, SHAPE),
    "positive": lambda rng: np.abs(rng.normal(size=SHAPE)),
    "rectified": lambda rng: np.maximum(rng.normal(size=SHAPE), 0),
    "sparse": lambda rng: sparse(rng, 0.1),
    "very_sparse": lambda rng: sparse(rng, 0.01),
    "constant_rows": lambda rng: np.repeat(rng.normal(size=(ROWS, 1)), COLUMNS, axis=1),
    "constant_groups": lambda rng: np.repeat(rng.normal(size=(ROWS, COLUMNS // 32)), 32, axis=1),
    "small": lambda rng: rng.normal(0, 1e-4, SHAPE),
    "tiny": lambda rng: rng.normal(0, 1e-6, SHAPE),
    "large": lambda rng: rng.normal(0, 1e4, SHAPE),
}


def sample(kind):
    return INPUTS[kind](np.random.default_rng(0)).astype(np.float32)


def gguf_type(fmt):
    return gguf.GGMLQuantizationType[fmt.upper()]


def quantize(values, fmt):
    """The public bytes of each row."""
    return (
        packmul.quantize(torch.from_numpy(values), fmt).to_blocks().numpy().reshape(len(values), -1)
    )


def decode(blocks, fmt):
    return ggml_reference.decode(blocks, fmt).astype(np.float64)


def row_errors(values, blocks, fmt):
    return np.square(decode(blocks, fmt) - values).sum(axis=1)


def assert_same_bytes_as_gguf(values, fmt):
    if fmt in ggml_reference.ONLY_IN_LIBGGML:
        expected = ggml.quantize(values, fmt)
    else:
        expected = gguf.quants.quantize(values, gguf_type(fmt)).view(np.uint8)
    np.testing.assert_array_equal(quantize(values, fmt), expected)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("fmt", FIXED_BY_RULE)
def test_bytes_equal_ggufs(fmt, kind):
    assert_same_bytes_as_gguf(sample(kind), fmt)


@pytest.mark.parametrize("largest", [2, 6, 8, 15, 16, 31, 127])
@pytest.mark.parametrize("fmt", FIXED_BY_RULE)
def test_ties_break_as_in_gguf(fmt, largest):
    """Halves that fall between two codes, and extremes that occur with both signs."""
    rng = np.random.default_rng(1)
    halves = rng.integers(-2 * largest, 2 * largest, SHAPE, endpoint=True) / 2
    halves[:, 5::32] = largest * rng.choice([-1, 1], (ROWS, COLUMNS // 32))
    halves[:, 20::32] = -halves[:, 5::32]
    assert_same_bytes_as_gguf(halves.astype(np.float32), fmt)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("fmt", SCALAR)
def test_error_is_no_larger_than_ggmls(fmt, kind):
    values = sample(kind)
    ours = row_errors(values, quantize(values, fmt), fmt)
    theirs = row_errors(values, ggml.quantize(values, fmt), fmt)
    assert ours.sum() <= theirs.sum()


@pytest.mark.parametrize("fmt", CODEBOOKS)
def test_a_codebooks_error_is_no_larger_than_ggmls(fmt):
    """Values that are nearly constant suit no codebook, and either quantizer may win there."""
    for kind in INPUTS.keys() - {"shifted_far", "constant_groups"}:
        values = sample(kind)[:32]
        ours = row_errors(values, quantize(values, fmt), fmt)
        assert ours.sum() <= row_errors(values, ggml.quantize(values, fmt), fmt).sum(), kind


@pytest.mark.parametrize("fmt", [f for f in FORMATS if packmul.format_info(f).block_values > 1])
def test_weighted_error_is_no_larger_than_ggmls(fmt):
    rng = np.random.default_rng(3)
    for kind in ("gaussian", "uniform", "student_t", "uneven_columns", "sparse"):
        for spread in (0, 1, 2.5):
            values, importance = sample(kind)[:48], rng.lognormal(0, spread, COLUMNS)
            ours = packmul.quantize(torch.from_numpy(values), fmt, importance=importance)
            errors = [
                (np.square(decoded - values) * importance).sum()
                for decoded in (
                    decode(ours.to_blocks().numpy(), fmt) * ours.scale,
                    decode(ggml.quantize(values, fmt, importance), fmt),
                )
            ]
            assert errors[0] <= errors[1] * (1 + 1e-6), (kind, spread)


@pytest.mark.parametrize("kind", [kind for kind in INPUTS if kind != "large"])
def test_no_row_of_nvfp4_is_further_off_than_in_ggml(kind):
    values = sample(kind)
    scale = packmul.quantize(torch.from_numpy(values), "nvfp4").scale
    ours = row_errors(values / scale, quantize(values, "nvfp4"), "nvfp4") * scale**2
    theirs = row_errors(values, ggml.quantize(values, "nvfp4"), "nvfp4")
    assert (ours <= theirs * (1 + 1e-6)).all()


def test_values_that_ggml_put_in_q2_k_stay_as_they_are():
    values = decode(ggml.quantize(sample("gaussian"), "q2_k"), "q2_k").astype(np.float32)
    ours = row_errors(values, quantize(values, "q2_k"), "q2_k")
    theirs = row_errors(values, ggml.quantize(values, "q2_k"), "q2_k")
    assert ours.sum() <= theirs.sum()


@pytest.mark.parametrize("fmt", SCALAR)
def test_no_constant_is_further_off_than_in_ggml(fmt):
    magnitudes = np.concatenate([np.geomspace(1e-8, 5e5, 200), [0.1, 0.5, 1, 3]])
    constants = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    values = np.repeat(constants[:, None], COLUMNS, axis=1)
    ours = row_errors(values, quantize(values, fmt), fmt)
    theirs = row_errors(values, ggml.quantize(values, fmt), fmt)
    assert constants[ours > theirs].tolist() == []


@pytest.mark.parametrize("fmt", FORMATS)
def test_zeros_stay_zero(fmt):
    values = np.zeros((2, COLUMNS), np.float32)
    values[1] = -0.0
    np.testing.assert_array_equal(decode(quantize(values, fmt), fmt), values)


@pytest.mark.parametrize("deviation", [1e-44, 1e-40, 1e-38, 1e-30, 1e-20, 1e-12])
@pytest.mark.parametrize("fmt", SCALED)
def test_values_below_any_scale_become_zero(fmt, deviation):
    values = (sample("gaussian").astype(np.float64) * deviation).astype(np.float32)
    np.testing.assert_array_equal(decode(quantize(values, fmt), fmt), 0)


@pytest.mark.parametrize("fmt", [fmt for fmt in SEARCHED if not fmt.startswith("iq1")])
def test_groups_of_very_different_sizes_lose_little(fmt):
    rng = np.random.default_rng(2)
    sizes = np.repeat(10 ** rng.uniform(-45, 4, (ROWS, COLUMNS // 32)), 32, axis=1)
    sizes[:, :32] = 1
    values = (rng.normal(size=SHAPE) * sizes).astype(np.float32)
    errors = row_errors(values, quantize(values, fmt), fmt)
    assert (errors < 0.25 * np.square(values, dtype=np.float64).sum(axis=1)).all()


@pytest.mark.parametrize("kind", ["uniform", "positive", "shifted_down", "constant_rows"])
@pytest.mark.parametrize("fmt", [fmt for fmt in SCALED if packmul.format_info(fmt).bits > 2.5])
def test_growing_values_keep_their_accuracy_until_they_are_refused(fmt, kind):
    row = sample(kind)[:1]
    row /= np.abs(row).max()

    def relative_errors():
        for largest in np.geomspace(6e4, 1e9, 100, dtype=np.float32):
            values = row * largest
            yield row_errors(values, quantize(values, fmt), fmt)[0] / np.square(values).sum()

    errors = []
    with pytest.raises(packmul.Error, match="too large"):
        errors.extend(relative_errors())
    assert errors
    assert np.max(errors) < 0.1


@pytest.mark.parametrize("outliers", [[1e12], [-1e12], [3e38, -3e38]])
@pytest.mark.parametrize("fmt", SCALED)
def test_a_value_beyond_any_scale_is_refused(fmt, outliers):
    values = sample("gaussian")
    values[3, 100 : 100 + len(outliers)] = outliers
    with pytest.raises(packmul.Error, match="row 3, column 100 is too large"):
        quantize(values, fmt)


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_block_does_not_depend_on_its_neighbours(fmt):
    pieces = np.stack([sample(kind)[0] for kind in INPUTS if kind != "large"])
    in_one_row = quantize(pieces.reshape(1, -1), fmt)
    np.testing.assert_array_equal(in_one_row.ravel(), quantize(pieces, fmt).ravel())
