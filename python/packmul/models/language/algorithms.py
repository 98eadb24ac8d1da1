"""llama.cpp's kinds of tokenizer, on the `tokenizers` library. Import this module late."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from packmul import Error
from packmul.models.language.splitting import Rule, rule_named
from packmul.models.language.vocabulary import SPACE, TokenType, Vocabulary

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_NO_PIECES = (*_CONTROL, TokenType.BYTE)
# The search for a word's pieces takes cubic time. A longer word is unknown.
_LONGEST_WORD = 1000


def build_backend(vocabulary: Vocabulary) -> Any:
    """All but the tokens that are put around a text."""
    if vocabulary.model not in _BUILDERS:
        raise vocabulary.bad_key(
            "model", f"is {vocabulary.model!r:.60}, and packmul knows {', '.join(_BUILDERS)}"
        )
    backend = _BUILDERS[vocabulary.model](vocabulary)
    backend.add_tokens(_whole_tokens(vocabulary))
    return backend


def splitting_rule(vocabulary: Vocabulary) -> Rule | None:
    if vocabulary.model == "gpt2":
        return rule_named(vocabulary.get("pre", "") or "default")
    return rule_named("gemma4") if vocabulary.model == "gemma4" else None


def _whole_tokens(vocabulary: Vocabulary) -> list[Any]:
    """Those that are cut out of a text first. No key says which ones take spaces with them."""
    name = str(vocabulary.metadata.get("general.name")).lower()
    family = f"{name} {vocabulary.metadata.get('general.architecture')} {vocabulary.get('pre', '')}"
    is_phi3 = "phi-3" in name or "phi3" in name
    masks = ("jina-v2-", "jina-bert-v3", "nomic-bert-moe", "modern-bert")
    has_wide_mask = any(part in family for part in masks)
    return [
        AddedToken(
            token,
            normalized=False,
            special=kind in _CONTROL,
            lstrip=has_wide_mask and token in ("<mask>", "[MASK]"),
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in (*_CONTROL, TokenType.USER_DEFINED)
    ]


def _assembled(
    model: Any, normalizing: list[Any], splitting: list[Any], decoding: list[Any]
) -> Any:
    backend = Tokenizer(model)
    if normalizing:
        backend.normalizer = normalizers.Sequence(normalizing)
    if splitting:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _stated_normalizers(vocabulary: Vocabulary) -> list[Any]:
    steps = {
        "nfc": normalizers.NFC,
        "strip_accents": normalizers.StripAccents,
        "lowercase": normalizers.Lowercase,
    }
    return [step() for key, step in steps.items() if vocabulary.get(f"normalizer.{key}", False)]


def _piece_decoders(*, has_prefix: bool) -> list[Any]:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return [*steps, decoders.Strip(" ", left=1)] if has_prefix else steps


def _unknown(vocabulary: Vocabulary) -> str | None:
    index = vocabulary.token_id("unknown")
    return None if index is None else vocabulary.tokens[index]


def _bpe(vocabulary: Vocabulary) -> Any:
    rule = splitting_rule(vocabulary)
    assert rule is not None
    if vocabulary.model == "gpt2" and not vocabulary.get("pre", ""):
        warnings.warn(
            "the file does not say how its tokenizer splits text, so llama.cpp's default rule is "
            "taken. Give the model's own as pre_tokenizer=.",
            stacklevel=5,
        )
    model = models.BPE(
        vocabulary.ids,
        _stored_merges(vocabulary),
        ignore_merges=rule.ignores_merges,
        byte_fallback=not rule.is_byte_level,
    )
    normalizing = _stated_normalizers(vocabulary)
    splitting: list[Any] = [pre_tokenizers.Split(Regex(it), "isolated") for it in rule.patterns]
    scheme = vocabulary.get("metaspace.prepend_scheme", "never")
    if scheme != "never" and (scheme != "first" or rule.is_byte_level):
        raise vocabulary.bad_key("metaspace.prepend_scheme", f"cannot be {scheme!r:.60} here")
    if rule.is_byte_level:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        decoding = [*_spelled_in_bytes(vocabulary, to_bytes), decoders.ByteLevel()]
        return _assembled(model, normalizing, [*splitting, to_bytes], decoding)
    splitting.insert(0, pre_tokenizers.Metaspace(SPACE, scheme, split=False))
    return _assembled(model, normalizing, splitting, _piece_decoders(has_prefix=scheme == "first"))


def _stored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Without those of tokens that the converter has respelled, such as NeoX's runs of spaces."""
    if not vocabulary.has("merges"):
        raise vocabulary.bad_key("merges", "is missing")
    ids, merges = vocabulary.ids, []
    # Of a merge that is listed twice the first counts here, and in `tokenizers` the last.
    for merge in dict.fromkeys(vocabulary.items("merges", str)):
        start, space, right = merge[1:].partition(" ")
        left = merge[:1] + start
        if not space:
            raise vocabulary.bad_key("merges", f"has {merge!r:.60}, which is no pair")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _spelled_in_bytes(vocabulary: Vocabulary, to_bytes: Any) -> list[Any]:
    """A whole token is plain text, but the decoder would read the letters of "é" as bytes."""
    letters, steps = set(pre_tokenizers.ByteLevel.alphabet()), []
    for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if kind == TokenType.USER_DEFINED and not token.isascii() and letters.issuperset(token):
            ((spelled, _),) = to_bytes.pre_tokenize_str(token)
            literal = "".join(f"\\x{{{ord(letter):x}}}" for letter in token)
            steps.append(decoders.Replace(Regex(rf"\A{literal}\z"), spelled))
    return steps


def _sentencepiece(vocabulary: Vocabulary) -> Any:
    model = models.BPE(
        vocabulary.ids,
        _merges_from_scores(vocabulary),
        unk_token=_unknown(vocabulary),
        byte_fallback=True,
    )
    has_prefix = vocabulary.get("add_space_prefix", True)
    normalizing = _stated_normalizers(vocabulary) + _space_normalizers(vocabulary, has_prefix)
    return _assembled(model, normalizing, [], _piece_decoders(has_prefix=has_prefix))


def _space_normalizers(vocabulary: Vocabulary, has_prefix: bool) -> list[Any]:
    """Normalizers see each stretch between whole tokens alone, so each gets the prefix."""
    steps: list[Any] = []
    if vocabulary.get("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if has_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return [*steps, normalizers.Replace(" ", SPACE)]


def _merges_from_scores(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores best, and of equals the leftmost."""
    ids, found = vocabulary.ids, []
    for token, score, kind in zip(
        vocabulary.tokens, _finite_scores(vocabulary), vocabulary.types, strict=True
    ):
        if kind not in _NO_PIECES:
            # The leftmost pair of a run is the one whose left part has grown.
            found += [
                (-score, -cut, token[:cut], token[cut:])
                for cut in range(1, len(token))
                if token[:cut] in ids and token[cut:] in ids
            ]
    return [merge[2:] for merge in sorted(found)]


def _finite_scores(vocabulary: Vocabulary) -> list[float]:
    if not all(map(math.isfinite, vocabulary.scores)):
        raise vocabulary.bad_key("scores", "must be finite")
    return vocabulary.scores


def _unigram(vocabulary: Vocabulary) -> Any:
    pieces = list(zip(vocabulary.tokens, _finite_scores(vocabulary), vocabulary.types, strict=True))
    lowest = min((score for _, score, kind in pieces if kind == TokenType.NORMAL), default=0.0)
    # `tokenizers` matches every entry, so one that is no piece must lose to any spelling of it.
    scored = [
        (token, len(token) * (lowest - 10) if kind in _NO_PIECES else float(score))
        for token, score, kind in pieces
    ]
    model = models.Unigram(scored, vocabulary.token_id("unknown"), byte_fallback=False)
    normalizing = _stated_normalizers(vocabulary)
    if table := bytes(value % 256 for value in vocabulary.items("precompiled_charsmap", int)):
        if not 1024 <= int.from_bytes(table[:4], "little") < len(table) - 4:
            raise vocabulary.bad_key("precompiled_charsmap", "is damaged")
        mapping = normalizers.Precompiled(table)
        # `tokenizers` would map the two as one character.
        if mapping.normalize_str("\r") == mapping.normalize_str("\n"):
            normalizing.append(normalizers.Replace("\r", "\n"))
        normalizing.append(mapping)
    has_prefix = vocabulary.get("add_space_prefix", True)
    normalizing += _space_normalizers(vocabulary, has_prefix)
    return _assembled(model, normalizing, [], _piece_decoders(has_prefix=has_prefix))


def _wordpiece(vocabulary: Vocabulary) -> Any:
    """The file marks the pieces that start a word, and BERT's own vocabulary the others."""
    if (unknown := _unknown(vocabulary)) is None:
        raise Error("its tokenizer has no unknown token")
    model = models.WordPiece(
        vocabulary.ids,
        unk_token=unknown,
        continuing_subword_prefix="",
        max_input_chars_per_word=_LONGEST_WORD,
    )
    lowers = vocabulary.get("normalizer.lowercase", True)
    strips = vocabulary.get("normalizer.strip_accents", lowers)
    normalizing = [normalizers.NFC()] if vocabulary.get("normalizer.nfc", False) else []
    normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
    splitting = [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace(SPACE, split=False)]
    decoding = _piece_decoders(has_prefix=True)
    return _assembled(model, [*normalizing, normalizer], splitting, decoding)


# By `tokenizer.ggml.model`.
_BUILDERS: dict[str, Callable[[Vocabulary], Any]] = {
    "gpt2": _bpe,
    "gemma4": _bpe,
    "llama": _sentencepiece,
    "t5": _unigram,
    "bert": _wordpiece,
}
