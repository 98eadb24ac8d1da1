"""A transformers configuration from a file's header."""

from __future__ import annotations

import warnings
from typing import Any

from packmul import Error
from packmul.models import hub
from packmul.models.architectures import architecture_named
from packmul.models.architectures.base import Settings
from packmul.models.architectures.gemma import QUERY_SCALAR
from packmul.models.language.header import EMBEDDING, HEAD, Header
from packmul.models.language.keys import check_keys
from packmul.models.sources import have_same_values

_SPECIAL_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def build_config(header: Header, overrides: Settings) -> Any:
    """The configuration, in which `architectures` names the model's class."""
    architecture = architecture_named(header.architecture)
    settings = {
        "model_type": architecture.model_types[0],
        "vocab_size": header.rows(EMBEDDING),
        **{name: header.vocabulary.token_id(role) for name, role in _SPECIAL_TOKENS.items()},
        "tie_word_embeddings": not _has_own_head(header),
        **architecture.read(header),
    }
    config = _configured(settings)
    # The caller's own settings win over the file's.
    check_config(header, config)
    if unknown := [name for name in overrides if not hasattr(config, name)]:
        raise Error(f"{unknown[0]!r} is no option for a GGUF file")
    if overrides:
        config = _configured(settings | overrides)
    config.architectures = config.architectures or [hub.model_class(config).__name__]
    if hasattr(config, QUERY_SCALAR) and QUERY_SCALAR not in settings | overrides:
        _warn_of_unknown_scale(header, config)
    return config


def check_config(header: Header, config: Any) -> None:
    """Refuses a configuration that computes something else than the file says."""
    check_model_type(header, config)
    architecture = architecture_named(header.architecture)
    check_keys(header, config, architecture.values_in_effect(config), architecture.epsilon_key)


def check_model_type(header: Header, config: Any) -> None:
    if config.model_type not in architecture_named(header.architecture).model_types:
        raise Error(f"it holds a {header.architecture} model, not a {config.model_type} model")


def _configured(settings: Settings) -> Any:
    transformers = hub.import_transformers()
    try:
        return transformers.AutoConfig.for_model(**settings)
    except Exception as error:
        raise Error(" ".join(str(error).split())) from error


def _warn_of_unknown_scale(header: Header, config: Any) -> None:
    if (scalar := getattr(config, QUERY_SCALAR)) != config.head_dim:
        warnings.warn(
            f"{str(header.tensors.path)!r} does not give its attention scale. packmul takes "
            f"{QUERY_SCALAR}={scalar}, as transformers does; llama.cpp takes {config.head_dim}.",
            stacklevel=1,
        )


def _has_own_head(header: Header) -> bool:
    """Some converters write a tied head a second time."""
    tensors = header.tensors
    if HEAD not in tensors or not architecture_named(header.architecture).has_head:
        return False
    is_scaled = "output.scale" in tensors or "token_embd.scale" in tensors
    if is_scaled or tensors.info(HEAD).format != tensors.info(EMBEDDING).format:
        return True
    return not have_same_values(tensors[HEAD], tensors[EMBEDDING])
