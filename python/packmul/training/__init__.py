"""Training with quantized weights, activations and gradients."""

from packmul.training.accumulation import reuse_weights
from packmul.training.finishing import finish_training
from packmul.training.layers import TrainingLayer
from packmul.training.operands import Operand, multiply, quantize_operand
from packmul.training.preparing import prepare_training
from packmul.training.recipe import Recipe

import packmul.distributed.prepared  # noqa: F401  # isort: skip (it needs the layers)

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
