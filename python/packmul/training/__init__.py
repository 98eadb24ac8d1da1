"""Training with quantized weights, activations and gradients."""

from packmul.operands import Operand, multiply, quantize_operand
from packmul.training.accumulation import reuse_weights
from packmul.training.finishing import finish_training
from packmul.training.layers import TrainingLayer
from packmul.training.preparing import prepare_training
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
