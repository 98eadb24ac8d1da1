"""The tokenizer that a file describes, and the tokens that end an answer."""

from __future__ import annotations

import warnings
from typing import Any

from packmul import Error
from packmul._base.imports import import_optional
from packmul.models import hub
from packmul.models.language.header import Header

_SPECIAL_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
# A file names one end of text, and chat models often end their turn with another token.
_ENDS_OF_TURN = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
}

# Values of `tokenizer.ggml.pre`, by what transformers' table leaves out for them.
_SPLIT_AS_GPT2 = (None, "default", "gpt-2", "phi-2")
_SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
_COMPOSE_ACCENTS = ("qwen2",)


def build_tokenizer(header: Header, **settings: Any) -> Any:
    metadata = header.tensors.metadata
    kind, tokens = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.tokens")
    if not tokens or not isinstance(tokens, list):
        raise Error("it holds no tokenizer")
    transformers = hub.import_transformers()
    builders = import_optional(
        "transformers.integrations.gguf.gguf_tokenizer_mapping", "a GGUF file's tokenizer"
    )
    described, options = (
        {
            name: metadata[f"tokenizer.{key}"]
            for key, name in builders.GGUF_TOKENIZER_MAPPING[group].items()
            if f"tokenizer.{key}" in metadata
        }
        for group in ("tokenizer", "tokenizer_config")
    )
    splitter = described.get("pre_tokenizer_type")
    options.setdefault("add_bos_token", kind == "llama" or splitter in _LIKE_LLAMA3)
    options.setdefault("add_eos_token", kind == "t5")
    for name, role in _SPECIAL_TOKENS.items():
        index = header.token_id(role)
        options[name] = None if index is None else tokens[index]
    try:
        backend, _ = builders.convert_gguf_tokenizer(header.architecture, described)
        if kind == "gpt2":
            _correct_byte_level(backend, splitter, builders.GGUF_PRE_TOKENIZER_SPLITS)
        else:
            _correct_sentencepiece(backend, described)
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options | settings)
    except Exception as error:
        raise Error(f"its tokenizer cannot be built: {error!r}") from error


def stop_tokens(header: Header) -> list[int]:
    """The ids that end generation, as llama.cpp finds them."""
    named = [header.token_id(role) for role in ("eos", "eot", "eom")]
    tokens = header.tensors.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list):
        named += [index for index, token in enumerate(tokens) if str(token) in _ENDS_OF_TURN]
    return [index for index in dict.fromkeys(named) if index is not None]


def _correct_byte_level(backend: Any, splitter: str | None, known: dict[str, str]) -> None:
    from tokenizers import normalizers, pre_tokenizers

    if splitter in _SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif splitter not in (*known, *_SPLIT_AS_GPT2):
        warnings.warn(
            f"packmul does not know how {splitter!r} splits text, and splits it as GPT-2 does. "
            "The model's own tokenizer may give other tokens.",
            stacklevel=4,
        )
    backend.model.ignore_merges = splitter in _LIKE_LLAMA3
    if splitter in _COMPOSE_ACCENTS:
        backend.normalizer = normalizers.NFC()


def _correct_sentencepiece(backend: Any, described: dict[str, Any]) -> None:
    from tokenizers import decoders, normalizers, pre_tokenizers

    if table := described.get("precompiled_charsmap"):
        backend.normalizer = normalizers.Precompiled(bytes(value % 256 for value in table))
    is_prefixed = isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace)
    if is_prefixed and not described.get("add_prefix_space", True):
        backend.pre_tokenizer.prepend_scheme = "never"
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
