"""What describes a model family. `read` and `write` sit side by side, and share a table of keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.keys import RMS_EPSILON, Values

#: The arguments of a transformers configuration.
Settings = dict[str, Any]

TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class NoLayout(Exception):
    """Says why a model cannot be written in llama.cpp's layout."""


def require(holds: bool, what: str) -> None:
    """llama.cpp would load such a model and compute something else."""
    if not holds:
        raise NoLayout(f"llama.cpp's version of this architecture does not have {what}")


@dataclass
class Description:
    """A configuration in llama.cpp's terms."""

    architecture: Architecture
    keys: dict[str, Any]
    """Without the architecture's name in front."""
    rope_factors: Tensor | None = None
    notes: list[str] = field(default_factory=list)


class Architecture:
    #: The value of `general.architecture`.
    name: ClassVar[str]
    #: The transformers models that compute what such a file describes. The first is the usual one.
    model_types: ClassVar[tuple[str, ...]]
    #: Those that `convert` writes as this architecture.
    written_from: ClassVar[tuple[str, ...]] = ()
    #: From keys to the settings with the same value. A file may lack those that are not `needed`.
    keys: ClassVar[Mapping[str, str]]
    needed: ClassVar[tuple[str, ...]] = ("block_count", "embedding_length", "attention.head_count")

    builder = "AutoModelForCausalLM"
    epsilon_key = RMS_EPSILON
    #: What llama.cpp's norm weights have over the model's.
    norm_offset = 0.0
    #: Whether llama.cpp rotates neighbouring rows of a head, and not one row from each half.
    rotates_neighbours = False
    #: Whether the model's layers are Conv1D, with Q, K and V in one.
    has_conv1d = False
    has_head = True
    allows_untied_head = True
    #: Whether llama.cpp multiplies by `X.scale`. Other architectures may load it and ignore it.
    applies_tensor_scales = False
    #: Whether a norm's output goes only into its block, and never along the residual path.
    is_pre_norm = False

    def read(self, hparams: Hyperparameters) -> Settings:
        """transformers' defaults stand in for the keys that the file lacks."""
        settings = {}
        for key, setting in self.keys.items():
            if key in self.needed or hparams.get(key) is not None:
                whole = hparams.layers if key == "block_count" else hparams.count
                settings[setting] = hparams.number(key) if key.endswith("epsilon") else whole(key)
        return settings

    def write(self, config: Any) -> Description:
        values = {key: getattr(config, setting, None) for key, setting in self.keys.items()}
        values |= {key: float(values[key] or 0) for key in values if key.endswith("epsilon")}
        return Description(self, values)

    def holds(self, config: Any) -> bool:
        """Chooses among architectures that are written from one type of model."""
        return True

    def values_in_effect(self, config: Any) -> Values:
        """What a file's keys may say, where this family differs from `check_keys`' usual model."""
        return {}
