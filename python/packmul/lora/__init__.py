"""A LoRA file's adapters on a model: kept at low rank beside the weights, or baked into them."""

from packmul.lora.adding import add_lora, list_loras, remove_lora, rescale_lora
from packmul.lora.baking import bake_lora
from packmul.lora.problems import LoraWarning
from packmul.lora.report import BakedLayer, BakeReport

__all__ = [
    "BakeReport",
    "BakedLayer",
    "LoraWarning",
    "add_lora",
    "bake_lora",
    "list_loras",
    "remove_lora",
    "rescale_lora",
]
