"""The transformers tokenizer that a file describes."""

from __future__ import annotations

import re
from typing import Any

from packmul import Error
from packmul._base.text import cause_of
from packmul.models import hub
from packmul.models.language.hparams import Hyperparameters
from packmul.models.language.vocabulary import PREFIX, TokenType, Vocabulary

_TEMPLATE = "tokenizer.chat_template"
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}
_TAKEN_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def build_tokenizer(hparams: Hyperparameters, **settings: Any) -> Any:
    """`settings` are transformers', and `pre_tokenizer` stands in for `tokenizer.ggml.pre`."""
    transformers = hub.import_transformers()
    settings.pop("trust_remote_code", None)
    # transformers' releases differ in what they make of these, so they replace the file's keys.
    keys = {"add_bos_token": "add_bos_token", "add_eos_token": "add_eos_token"}
    keys |= {"add_prefix_space": "add_space_prefix", "pre_tokenizer": "pre"}
    given = {PREFIX + key: settings.pop(name, None) for name, key in keys.items()}
    vocabulary = Vocabulary(
        hparams.tensors.metadata | {key: it for key, it in given.items() if it is not None}
    )
    if not vocabulary.tokens:
        raise Error("it holds no tokenizer")
    vocabulary.check_tokens()
    backend, start, end = _backend(vocabulary)

    roles = _special_ids(vocabulary)
    whole = {name: at for name, at in roles.items() if vocabulary.types[at] in _TAKEN_WHOLE}
    # Saved as None, a role is not filled by the default of another class.
    options = dict.fromkeys(_ROLES) | {name: vocabulary.tokens[at] for name, at in whole.items()}
    try:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, **options | _options(hparams, vocabulary) | settings
        )
    except Exception as error:
        raise Error(f"its tokenizer cannot be built: {cause_of(error)}") from error
    # Given above, an ordinary token would be cut out of every word that holds it.
    for name in roles.keys() - whole.keys() - settings.keys():
        setattr(tokenizer, name, vocabulary.tokens[roles[name]])
    # Their public setters would replace the template.
    tokenizer._add_bos_token, tokenizer._add_eos_token = start is not None, end is not None
    return tokenizer


def _backend(vocabulary: Vocabulary) -> tuple[Any, int | None, int | None]:
    """With the ids that it puts before and after a text."""
    from packmul.models.language.algorithms import build_backend, splitting_rule

    rule, is_bert = splitting_rule(vocabulary), vocabulary.model == "bert"
    adds_bos = rule.adds_bos if rule else vocabulary.model == "llama"
    # BERT's two are there whatever the keys say.
    start = end = None
    if is_bert or vocabulary.get("add_bos_token", adds_bos):
        start = _needed_id(vocabulary, "bos")
    if is_bert or vocabulary.get("add_eos_token", vocabulary.model == "t5"):
        end = _needed_id(vocabulary, "seperator" if is_bert else "eos")
    try:
        backend = build_backend(vocabulary)
        backend.post_processor = _template(vocabulary, start, end)
    except Error:
        raise
    except Exception as error:
        raise Error(f"its tokenizer cannot be built: {cause_of(error)}") from error
    if backend.get_vocab() != vocabulary.ids:
        raise Error("its tokenizer cannot be built with the file's ids")
    return backend, start, end


def _needed_id(vocabulary: Vocabulary, role: str) -> int:
    if (index := vocabulary.token_id(role)) is None:
        raise vocabulary.bad_key(f"{role}_token_id", "must name the token that every text gets")
    return index


def _template(vocabulary: Vocabulary, start: int | None, end: int | None) -> Any:
    from tokenizers.processors import TemplateProcessing

    is_bert = vocabulary.model == "bert"
    separator = vocabulary.token_id("seperator") if vocabulary.get("add_sep_token", False) else None
    between = None if is_bert else start if separator is None else separator
    ids = {"start": start, "end": end, "between": between}
    present = {name: index for name, index in ids.items() if index is not None}
    first, second = (
        [piece for piece in pieces if piece in present or piece not in ids]
        for pieces in (("start", "$A", "end"), ("between", "$B", "end"))
    )
    return TemplateProcessing(
        single=first,
        pair=first + [f"{piece}:{int(is_bert)}" for piece in second],
        special_tokens=[
            {"id": name, "ids": [index], "tokens": [vocabulary.tokens[index]]}
            for name, index in present.items()
        ],
    )


def _special_ids(vocabulary: Vocabulary) -> dict[str, int]:
    ids = {name: vocabulary.token_id(role) for name, role in _ROLES.items()}
    if vocabulary.model == "bert":
        ids["cls_token"] = ids["bos_token"]
    # Some files pad with "!", which transformers would take whole once it is saved and loaded.
    if (pad := ids["pad_token"]) is not None and vocabulary.types[pad] == TokenType.NORMAL:
        eos = ids["eos_token"]
        if eos is not None and vocabulary.types[eos] == TokenType.CONTROL:
            ids["pad_token"] = eos
    return {name: index for name, index in ids.items() if index is not None}


def _options(hparams: Hyperparameters, vocabulary: Vocabulary) -> dict[str, Any]:
    type_ids = ["token_type_ids"] if vocabulary.model == "bert" else []
    options = {
        "clean_up_tokenization_spaces": vocabulary.get("clean_spaces", False),
        "model_input_names": ["input_ids", *type_ids, "attention_mask"],
    }
    if hparams.get("context_length"):
        options["model_max_length"] = hparams.count("context_length")
    # `save_pretrained` makes file names of the templates' names.
    templates = {
        re.sub(r"\W", "_", key[len(_TEMPLATE) + 1 :]) or "default": text
        for key, text in vocabulary.metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(text, str)
    }
    if templates:
        options["chat_template"] = (
            templates["default"] if [*templates] == ["default"] else templates
        )
    return options
