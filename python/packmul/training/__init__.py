"""Training with quantized weights, activations and gradients."""

from packmul.training.operands import Operand, multiply, quantize_operand

__all__ = ["Operand", "multiply", "quantize_operand"]
