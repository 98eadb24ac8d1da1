"""What the tests of training share: a layer's three products, and the same in float64."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor

from packmul.training import quantize_operand

TORCHAO_ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}
TORCHAO_RULES = {"floor": ScaleCalculationMode.FLOOR, "ceil": ScaleCalculationMode.RCEIL}


def products(layer, x, gradient, call=None):
    """The output, and the gradients of the input, the weight and any bias."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x)
    layer.zero_grad()
    y.backward(gradient.to(y.dtype))
    return y.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())


def rounded(matrix, format, scale_rule="floor"):
    """In blocks along each row, as float64."""
    if format is None:
        return matrix.detach().double()
    return quantize_operand(matrix, format, scale_rule=scale_rule)[0].dequantize().double()


def by_torchao(matrix, format, rule):
    quantized = MXTensor.to_mx(matrix, TORCHAO_ELEMENTS[format], 32, TORCHAO_RULES[rule])
    return quantized.dequantize(torch.float32).double()


def expected_products(weight, bias, x, gradient, recipe, rounded=rounded):
    """Each operand is transposed before it is rounded, so that blocks run along the sums."""
    rows, flat = x.reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1])

    def product(a, format_of_a, b, format_of_b):
        return (
            rounded(a.contiguous(), format_of_a, recipe.scale_rule)
            @ rounded(b.contiguous(), format_of_b, recipe.scale_rule).T
        )

    weight = weight.detach()
    y = product(rows, recipe.activation, weight, recipe.weight) + bias.detach()
    of_input = product(flat, recipe.gradient, weight.T, recipe.weight)
    of_weight = product(flat.T, recipe.gradient, rows.T, recipe.activation)
    return y.view(gradient.shape), of_input.view(x.shape), of_weight, flat.double().sum(0)


def assert_same(results, others):
    for result, other in zip(results, others, strict=True):
        assert torch.equal(result, other)


class Quantizations(TorchDispatchMode):
    """Lists each pass of the quantizer as the matrix's shape and the directions of its copies."""

    def __init__(self):
        super().__init__()
        self.passes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.packmul.quantize_operand.default:
            self.passes.append((tuple(args[0].shape), list(args[2])))
        return func(*args, **kwargs or {})

    def count(self, shape):
        return sum(it == shape for it, _ in self.passes)
