"""A Llama-shaped model in transformers, packed against bf16."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import packmul
from packmul.bench.contenders import gaussian, on_huge_pages
from packmul.bench.report import figure
from packmul.bench.timing import Contender, Timing, race
from target_sections.section import Options, Table, Target

_FORMAT = "q4_k"
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_TINY_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
_NEW_TOKENS = 16
_PROMPT_TOKENS = 512
# A prime, so that rows cut from the repeated values differ.
_RANDOM_VALUES = 4_194_301
# Rounding adds up over the layers. Unrelated logits would differ by 1.4.
_TOLERANCE = 0.2
_SECONDS_MULTIPLE = 20
_GENERATION = Target("x bf16", "at least", 3.5)
_PROMPT = Target("x bf16", "at least", 1.4)


def against_bf16(options: Options) -> Iterator[Table]:
    dense = _random_llama(_TINY_LLAMA if options.tiny_llama else _LLAMA_1B)
    packed = copy.deepcopy(dense)
    packmul.quantize_model(packed, _FORMAT, progress=False)
    _take_values(dense, packed)
    table = Table(
        f"A Llama-shaped model in {_FORMAT}",
        f"{dense.num_parameters() / 1e6:,.0f} million random parameters in transformers, with "
        f"bfloat16 activations. Generation is `generate`, greedy, for {_NEW_TOKENS} tokens from a "
        "prompt of one.",
        ["Case", f"{_FORMAT}, tokens/s", "bf16, tokens/s", "x bf16", "Target", "Runs of each"],
    )
    cases = [
        ("Generation", _generate, _NEW_TOKENS, _GENERATION),
        (f"A {_PROMPT_TOKENS}-token prompt", _read_prompt, _PROMPT_TOKENS, _PROMPT),
    ]
    for name, case, tokens, target in cases:
        ours, theirs = _timings(case, packed, dense, options.seconds * _SECONDS_MULTIPLE)
        table.add(
            name,
            figure(tokens / ours.seconds),
            figure(tokens / theirs.seconds),
            target.judge(theirs.seconds / ours.seconds),
            f"{target.relation} {target.bound}",
            f"{ours.samples}, {theirs.samples}",
        )
    yield table


def _random_llama(sizes: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**sizes, tie_word_embeddings=True, pad_token_id=0)
    # transformers' own initialization would draw every one of a billion values.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    values = (gaussian(1, _RANDOM_VALUES)[0] * 0.02).bfloat16()
    for index, parameter in enumerate(model.parameters()):
        if parameter.ndim == 1:
            filled = torch.ones(parameter.shape, dtype=torch.bfloat16)
        else:
            repeated = values.roll(index * 7919).repeat(parameter.numel() // len(values) + 1)
            (filled,) = on_huge_pages(repeated[: parameter.numel()].view(parameter.shape))
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(filled, requires_grad=False))
    return model.eval()


def _take_values(dense: Any, packed: Any) -> None:
    """Gives the dense model the dequantized weights, so that it can check the packed one."""
    for name, parameter in dense.named_parameters():
        if parameter.ndim == 2:
            weight = packed.get_parameter(name)
            if not isinstance(weight, packmul.PackedTensor) or weight.format != _FORMAT:
                raise packmul.Error(f"quantize_model did not pack {name} as {_FORMAT}")
            parameter.copy_(weight.dequantize())


def _timings(
    case: Callable[[Any], torch.Tensor], packed: Any, dense: Any, seconds: float
) -> list[Timing]:
    with torch.no_grad():
        reference = case(dense)
    contenders = [
        Contender(name, functools.partial(case, model), reference, _TOLERANCE, torch.no_grad)
        for name, model in (("the packed model", packed), ("the bf16 model", dense))
    ]
    return list(race(contenders, seconds).values())


def _generate(model: Any) -> torch.Tensor:
    """Generates, and returns the first logits: later ones depend on which tokens were chosen."""
    prompt = torch.tensor([[1]])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        return_dict_in_generate=True,
        output_logits=True,
    )
    logits: torch.Tensor = output.logits[0]
    return logits


def _read_prompt(model: Any) -> torch.Tensor:
    """Fills the cache and gives the last token's logits, as the first step of `generate` does."""
    prompt = torch.arange(1, _PROMPT_TOKENS + 1).unsqueeze(0)
    logits: torch.Tensor = model(prompt, use_cache=True, logits_to_keep=1).logits
    return logits
