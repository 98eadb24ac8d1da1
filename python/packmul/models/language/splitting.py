"""The rules by which BPE tokenizers split text before merging, by `tokenizer.ggml.pre`.

Patterns are the models' own, as their tokenizer.json spells them. llama.cpp rewrites some for
its regex engine.
"""

from __future__ import annotations

from dataclasses import dataclass

from packmul import Error


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]
    """Each in turn cuts every piece at both ends of its matches."""
    ignores_merges: bool = False
    """Whether a piece that is in the vocabulary is taken whole."""
    adds_bos: bool = False
    """Where the file does not say."""
    is_byte_level: bool = True
    """Else the tokens are plain text with SentencePiece's space and byte tokens."""


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
NUMBER = r"\p{N}+"

_TRIPLES = r"\p{N}{1,3}"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LINES = r"[^\n]+|[\n]+"
_PHRASES = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2"
    "\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_BAILING = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)


def _words(numbers: str, letters: str = r"\p{L}+", signs: str = _SIGNS + r"[\r\n]*") -> str:
    return "|".join((_CONTRACTIONS, _LEAD + letters, numbers, signs, _SPACES))


def _cased_words(suffix: str, numbers: str) -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}")
    return "|".join((*words, numbers, _SIGNS + r"[\r\n/]*", _SPACES))


_GPT4O = _cased_words(f"{_CONTRACTIONS}?", _TRIPLES)

# Names that share a rule stand together, and `convert` writes the first.
_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum modern-bert "
    "exaone4 roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Rule(
        (GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Rule((DIGIT, GPT2)),
    "default": Rule((r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, "[0-9][0-9][0-9]")),
    "falcon": Rule((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Rule(
        (_words(_TRIPLES),), ignores_merges=True, adds_bos=True
    ),
    "glm4 glm5": Rule((_words(_TRIPLES),), ignores_merges=True),
    "dbrx smaug-bpe chatglm-bpe": Rule((_words(_TRIPLES),)),
    "minicpm5": Rule((_TRIPLES, _words(NUMBER)), ignores_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo f2llmv2 domyn-edge grok-2": (
        Rule((_words(DIGIT),))
    ),
    "qwen35": Rule((_words(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": Rule((_words(r"\p{N}{1}", signs=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "bailingmoe bailingmoe2 llada-moe": Rule((_BAILING,)),
    "tekken pixtral": Rule((_cased_words("", DIGIT),), ignores_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Rule((_GPT4O,)),
    "granite-embed-multi-97m inkling2": Rule((_GPT4O,), ignores_merges=True),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, DIGIT)),
    "deepseek-llm": Rule(
        (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", _DEEPSEEK_SIGNS, r"\s+$", _IDEOGRAPHS, NUMBER)
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Rule((_TRIPLES, _HAN_AND_KANA, _DEEPSEEK3)),
    "bloom poro-chat gpt3-finnish": Rule((_PHRASES,)),
    "viking": Rule((_PHRASES, DIGIT)),
    "gemma4 granite-embed-multi-311m": Rule((_LINES,), adds_bos=True, is_byte_level=False),
    "sarvam-moe domyn-small": Rule((_LINES,), is_byte_level=False),
}
RULES = {name: rule for names, rule in _NAMES.items() for name in names.split()}


def rule_named(name: str) -> Rule:
    if name not in RULES:
        raise Error(
            f"its tokenizer splits text by the rule {name!r:.60}, which packmul lacks. Load the "
            "tokenizer from the original model's repository"
        )
    return RULES[name]
