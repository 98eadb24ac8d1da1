"""Llama, Mistral and Mixtral. Without a window, Mistral computes exactly what Llama does."""

from typing import Any

from packmul.models.architectures.base import Description, Settings
from packmul.models.architectures.decoder import Decoder, read_biases, read_experts, read_window
from packmul.models.language.hparams import Hyperparameters


class Llama(Decoder):
    name = "llama"
    model_types = "llama", "mistral", "mixtral"
    written_from = "llama", "mistral"
    rotates_neighbours = True

    def read(self, hparams: Hyperparameters) -> Settings:
        settings, window = super().read(hparams), read_window(hparams)
        if hparams.get("expert_count"):
            experts = read_experts(hparams, "num_local_experts")
            return settings | experts | {"model_type": "mixtral", "sliding_window": window}
        if window is not None:
            return settings | {"model_type": "mistral", "sliding_window": window}
        has_mlp_bias = "blk.0.ffn_down.bias" in hparams.tensors
        return settings | read_biases(hparams) | {"mlp_bias": has_mlp_bias}

    def write(self, config: Any) -> Description:
        description = super().write(config)
        window = config.sliding_window if config.model_type == "mistral" else None
        if window and window <= config.max_position_embeddings:
            # llama.cpp does not read the window, so the context ends where it would begin to count.
            description.keys |= {"attention.sliding_window": window, "context_length": window}
            description.notes.append(
                f"llama.cpp lacks this model's sliding window, so its context is {window} tokens."
            )
        return description
