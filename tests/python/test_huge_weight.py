"""A weight of more than 2^31 values, where an index of 32 bits would wrap."""

import torch
import torch.nn.functional as F

import packmul

ROWS, COLUMNS = (1 << 18) + 40, 1 << 13


def test_the_last_rows_of_a_huge_weight_are_its_own():
    few = packmul.quantize(torch.randn(61, COLUMNS), "q1_0")
    order = torch.arange(ROWS) % len(few)
    weight = packmul.from_blocks(few.to_blocks()[order], "q1_0", (ROWS, COLUMNS))
    assert weight.numel() > 1 << 31
    values, last = few.dequantize(), order[-20:]

    x = torch.randn(2, COLUMNS)
    expected = (x @ values.t())[:, order]
    assert (F.linear(x, weight) - expected).norm() < 0.012 * expected.norm()
    assert torch.equal(weight[-20:].dequantize(), values[last])
    assert torch.equal(weight[-20:].to_blocks(), few.to_blocks()[last])
    assert torch.equal(F.embedding(torch.tensor([ROWS - 1]), weight), values[last[-1:]])

    gradient = torch.zeros(1, ROWS)
    gradient[0, -1] = 1
    torch.testing.assert_close(gradient @ weight, values[last[-1:]])
