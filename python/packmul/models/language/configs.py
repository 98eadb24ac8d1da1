"""A transformers configuration from a file's hyperparameters."""

from __future__ import annotations

import warnings
from typing import Any

from packmul import Error
from packmul.models import hub
from packmul.models.architectures import architecture_named
from packmul.models.architectures.base import Settings
from packmul.models.architectures.gemma import QUERY_SCALAR
from packmul.models.language.hparams import EMBEDDING, HEAD, Hyperparameters
from packmul.models.language.keys import check_keys
from packmul.models.loading.stored import have_same_values

_SPECIAL_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def build_config(hparams: Hyperparameters, overrides: Settings) -> Any:
    """The configuration, in which `architectures` names the model's class."""
    architecture = architecture_named(hparams.architecture)
    settings = {
        "model_type": architecture.model_types[0],
        "vocab_size": hparams.rows(EMBEDDING),
        **{name: hparams.vocabulary.token_id(role) for name, role in _SPECIAL_TOKENS.items()},
        "tie_word_embeddings": not _has_own_head(hparams),
        **architecture.read(hparams),
    }
    config = _configured(settings)
    # The caller's own settings win over the file's.
    check_config(hparams, config)
    if unknown := [name for name in overrides if not hasattr(config, name)]:
        raise Error(f"{unknown[0]!r} is no option for a GGUF file")
    if overrides:
        config = _configured(settings | overrides)
    config.architectures = config.architectures or [hub.model_class(config).__name__]
    if hasattr(config, QUERY_SCALAR) and QUERY_SCALAR not in settings | overrides:
        _warn_of_unknown_scale(hparams, config)
    return config


def check_config(hparams: Hyperparameters, config: Any) -> None:
    """Refuses a configuration that computes something else than the file says."""
    check_model_type(hparams, config)
    architecture = architecture_named(hparams.architecture)
    check_keys(hparams, config, architecture.values_in_effect(config), architecture.epsilon_key)


def check_model_type(hparams: Hyperparameters, config: Any) -> None:
    if config.model_type not in architecture_named(hparams.architecture).model_types:
        raise Error(f"it holds a {hparams.architecture} model, not a {config.model_type} model")


def _configured(settings: Settings) -> Any:
    transformers = hub.import_transformers()
    try:
        return transformers.AutoConfig.for_model(**settings)
    except Exception as error:
        raise Error(" ".join(str(error).split())) from error


def _warn_of_unknown_scale(hparams: Hyperparameters, config: Any) -> None:
    if (scalar := getattr(config, QUERY_SCALAR)) != config.head_dim:
        warnings.warn(
            f"{str(hparams.tensors.path)!r} does not give its attention scale. packmul takes "
            f"{QUERY_SCALAR}={scalar}, as transformers does; llama.cpp takes {config.head_dim}.",
            stacklevel=1,
        )


def _has_own_head(hparams: Hyperparameters) -> bool:
    """Some converters write a tied head a second time."""
    tensors = hparams.tensors
    if HEAD not in tensors or not architecture_named(hparams.architecture).has_head:
        return False
    is_scaled = "output.scale" in tensors or "token_embd.scale" in tensors
    if is_scaled or tensors.info(HEAD).format != tensors.info(EMBEDDING).format:
        return True
    return not have_same_values(tensors[HEAD], tensors[EMBEDDING])
