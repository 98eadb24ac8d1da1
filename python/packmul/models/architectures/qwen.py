"""Qwen2 and Qwen3, with and without experts."""

from typing import Any, ClassVar

from packmul.models.architectures.base import Description, Settings, require
from packmul.models.architectures.decoder import Decoder, read_biases, read_experts
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.keys import Values
from packmul.models.language.rope import head_size_of


class _Qwen(Decoder):
    def write(self, config: Any) -> Description:
        require("sliding_attention" not in config.layer_types, "a sliding window")
        require(not getattr(config, "attention_bias", False), "attention biases")
        return super().write(config)


class Qwen2(_Qwen):
    name = "qwen2"
    model_types = written_from = ("qwen2",)

    def write(self, config: Any) -> Description:
        width = config.num_attention_heads * head_size_of(config)
        require(width == config.hidden_size, "this head size")
        return super().write(config)


class Qwen3(_Qwen):
    name = "qwen3"
    model_types = written_from = ("qwen3",)

    def read(self, hparams: Hyperparameters) -> Settings:
        return super().read(hparams) | read_biases(hparams)


class _QwenMoe(Decoder):
    applies_tensor_scales = False
    normalizes_expert_weights: ClassVar[bool]

    def read(self, hparams: Hyperparameters) -> Settings:
        settings, fused = super().read(hparams), "blk.0.ffn_gate_up_exps.weight"
        is_fused = fused in hparams.tensors
        width = hparams.rows(fused) // 2 if is_fused else hparams.rows("blk.0.ffn_up_exps.weight")
        normalizes = hparams.get("expert_weights_norm", self.normalizes_expert_weights)
        settings |= {"moe_intermediate_size": width, "norm_topk_prob": bool(normalizes)}
        return settings | read_experts(hparams, "num_experts")


class Qwen2Moe(_QwenMoe):
    name = "qwen2moe"
    model_types = ("qwen2_moe",)
    normalizes_expert_weights = False

    def read(self, hparams: Hyperparameters) -> Settings:
        shared = hparams.rows("blk.0.ffn_up_shexp.weight")
        return super().read(hparams) | {"shared_expert_intermediate_size": shared}

    def values_in_effect(self, config: Any) -> Values:
        return {"expert_shared_count": (1, 0)}


class Qwen3Moe(_QwenMoe):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    normalizes_expert_weights = True

    def read(self, hparams: Hyperparameters) -> Settings:
        return super().read(hparams) | read_biases(hparams)
