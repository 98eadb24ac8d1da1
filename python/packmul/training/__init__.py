"""Training with quantized weights, activations and gradients."""

from packmul.operands import Operand, multiply, quantize_operand
from packmul.training.layers import TrainingLayer
from packmul.training.models import finish_training, prepare_training, reuse_weights
from packmul.training.recipe import Recipe

__all__ = [
    "Operand",
    "Recipe",
    "TrainingLayer",
    "finish_training",
    "multiply",
    "prepare_training",
    "quantize_operand",
    "reuse_weights",
]
