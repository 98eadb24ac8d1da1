"""A Llama-shaped model in transformers, against the same blocks in llama.cpp."""

import functools
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import packmul
from packmul.bench.grid import Cell, Grid
from packmul.bench.table import Table, figure, speed_over
from packmul.bench.timing import Contender, Timing, race
from packmul.bench.weights import pack_like, random_weight
from target_sections.section import case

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
_NEW_TOKENS = 32
_PROMPT_TOKENS = 512, 4096
_DISTINCT_ROWS = 509
# Rounding adds up over the layers. Unrelated logits would differ by 1.4.
_TOLERANCE = 0.2
_SECONDS_MULTIPLE = 10
# A call that takes longer is timed once.
_PATIENCE = 5

Runs = dict[str, Callable[[], Tensor]]


def against_llama_cpp(grid: Grid, options: Namespace) -> Table:
    def rate(name: str) -> Callable[[Cell], str]:
        return lambda cell: figure(cell.rows / cell.timings[name].seconds)

    model = _random_llama(_TINY_LLAMA if options.tiny_llama else _LLAMA_1B)
    caption = f"A Llama-shaped model of {model.num_parameters():,} random weights in {_FORMAT}"
    columns = {
        "case".ljust(28): lambda cell: cell.details["case"],
        "tokens": lambda cell: f"{cell.rows:,}",
        "tokens/s": rate("packmul"),
        "llama.cpp": rate("other"),
        "x llama.cpp": speed_over("other"),
        "its best setting": lambda cell: cell.details["beside"],
    }
    return Table(caption, columns, _cells(model, grid.seconds * _SECONDS_MULTIPLE))


@torch.inference_mode()
def _cells(model: Any, seconds: float) -> Iterator[Cell]:
    from target_sections import llama_cpp_peer

    with tempfile.TemporaryDirectory() as folder:
        llama_cpp_peer.save(model, path := Path(folder, "model.gguf"))
        cases = [(_generating(model), [1], _NEW_TOKENS, 1)]
        for length in _PROMPT_TOKENS:
            prompt = torch.arange(1, length + 1) % model.config.vocab_size
            cases.append((_reading(model, prompt[None]), prompt.tolist(), 1, 0.5))
        repackings = [True, False]
        for ours, first, steps, most in cases:
            with llama_cpp_peer.opened(
                path, max(len(first), _PROMPT_TOKENS[0]), repackings
            ) as peers:
                theirs = {name: functools.partial(it, first, steps) for name, it in peers.items()}
                timings = _timed(ours, theirs, seconds)
            shape = model.config.hidden_size, model.config.hidden_size
            cell = Cell(_FORMAT, shape, len(first) * steps, path.stat().st_size, 1, timings)
            best = cell.fastest(*theirs)
            yield from (case(cell, name, best, most, ours=name) for name in ours)
            if len(first) > 1:  # Repacking acts on the products, which a longer prompt repeats.
                repackings = ["repacking on" in best]


def _timed(ours: Runs, theirs: Runs, seconds: float) -> dict[str, Timing]:
    reference, *_ = [run() for run in ours.values()]  # A first call may compile.
    contenders = [
        Contender(name, it, reference, _TOLERANCE) for name, it in (ours | theirs).items()
    ]
    return race(contenders, seconds, _PATIENCE)


def _random_llama(sizes: dict[str, Any]) -> Any:
    """Rows are drawn from a few, since quantizing a billion values would outlast the timing."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        **sizes,
        max_position_embeddings=max(_PROMPT_TOKENS),
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    generator = torch.Generator().manual_seed(0)

    @functools.cache
    def few_rows(columns: int) -> Tensor:
        return pack_like(random_weight((_DISTINCT_ROWS, columns)), _FORMAT).to_blocks()

    def filled(shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        blocks = few_rows(shape[1])[torch.randint(_DISTINCT_ROWS, shape[:1], generator=generator)]
        return packmul.from_blocks(blocks, _FORMAT, shape, dtype=torch.bfloat16)

    values = {name: filled(it.shape) for name, it in model.named_parameters()}
    model.requires_grad_(False).load_state_dict(values, strict=False, assign=True)
    model.tie_weights()
    return model.eval()


def _generating(model: Any) -> Runs:
    """Each returns the first logits: later ones depend on which tokens were chosen."""
    from transformers import StaticCache

    start = torch.tensor([[1]])
    cache = StaticCache(model.config, max_cache_len=_NEW_TOKENS)

    def by_generate() -> Tensor:
        output = model.generate(
            start,
            attention_mask=torch.ones_like(start),
            do_sample=False,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            return_dict_in_generate=True,
            output_logits=True,
        )
        logits: Tensor = output.logits[0][0]
        return logits

    def step(token: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(token, cache=cache).logits[0, -1]
        return logits, logits.argmax().view(1, 1)

    step(start)  # The cache allocates on its first use.
    # Checking that nothing has changed takes a tenth of a step.
    unchecked = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe, "size_asserts": False}
    compiled = torch.compile(step, fullgraph=True, dynamic=False, options=unchecked)

    def by_steps() -> Tensor:
        cache.reset()
        first, token = compiled(start)
        for _ in range(_NEW_TOKENS - 1):
            _, token = compiled(token)
        return first

    return {"`generate`": by_generate, "Compiled steps, no guards": by_steps}


def _reading(model: Any, prompt: Tensor) -> Runs:
    """Fills a cache and gives the last token's logits, as `generate`'s first step does."""

    return {"A prompt": lambda: model(prompt, use_cache=True, logits_to_keep=1).logits[0, -1]}
