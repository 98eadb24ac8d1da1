"""Fine-tunes a LoRA on a packed language model, with PEFT as it is.

    python examples/finetune_lora.py --output my-lora   # then packmul.add_lora(model, "my-lora")
    python examples/finetune_lora.py --compare          # also in float32, for its peak memory
    python examples/finetune_lora.py --bake             # how much of the gain baking keeps

The text is Python's language reference. Needs `pip install 'packmul[models]' peft`.
"""

import argparse
import copy
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

HELD_OUT_WINDOWS = 16

# PyTorch is imported late, so that the process that starts a comparison stays small: a child's
# peak memory starts at its parent's.


class Result(NamedTuple):
    loss_before: float
    loss_after: float
    seconds: float
    imports_mb: float
    peak_mb: float


def peak_mb() -> float:
    """The most that this process has had resident, mapped files included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def load_model(name: str, format: str) -> Any:
    import torch
    import transformers

    import packmul

    if format == "float32":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # from_pretrained(name, format) maps the whole checkpoint while it packs, and mapped pages
    # count as resident. Converting reads a few rows at a time.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        packmul.convert(name, path, format, progress=False)
        model = packmul.from_pretrained(path, progress=False)
    model.name_or_path = name  # what the saved adapter gives as its base model
    return model


def text_windows(tokenizer: Any, length: int, count: int) -> Any:
    """Shuffled pieces of the text. No paragraph is in it twice."""
    import torch

    paragraphs = dict.fromkeys(
        part for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    tokens = torch.tensor([token for it in paragraphs for token in tokenizer.encode(it + "\n\n")])
    windows = tokens.unfold(0, length, length)
    if len(windows) < count:
        sys.exit(f"The text has only {len(windows)} windows of {length} tokens, not {count}.")
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order[:count], None]


def finetune(options: argparse.Namespace, format: str) -> Result:
    import peft
    import torch
    import transformers

    imports_mb = peak_mb()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    windows = text_windows(tokenizer, options.tokens, HELD_OUT_WINDOWS + options.steps)
    held_out, batches = windows[:HELD_OUT_WINDOWS], windows[HELD_OUT_WINDOWS:]

    model = load_model(options.model, format)
    # transformers is renaming this method.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=options.rank, lora_alpha=2 * options.rank))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.rate)

    def loss_of(model: Any, tokens: torch.Tensor) -> Any:
        return model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    def held_out_loss(model: Any) -> float:
        model.eval()
        return sum(float(loss_of(model, tokens)) for tokens in held_out) / len(held_out)

    loss_before = held_out_loss(model)
    model.train()
    start = time.perf_counter()
    for step, tokens in enumerate(batches, 1):
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{format} step {step}/{len(batches)}: loss {loss.item():.3f}", file=sys.stderr)
    seconds = time.perf_counter() - start
    if options.output and format == options.format:
        model.save_pretrained(options.output, save_embedding_layers=False)
    result = Result(loss_before, held_out_loss(model), seconds, imports_mb, peak_mb())
    if options.bake and format != "float32":
        print_baked(model, format, result, held_out_loss)
    return result


def print_baked(model: Any, own: str, result: Result, loss_of: Callable[[Any], float]) -> None:
    import packmul

    gain = result.loss_before - result.loss_after
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", packmul.DeltaWarning)
        warnings.simplefilter("ignore", packmul.LoraWarning)
        merged = model.merge_and_unload()
        for format in (None, own):
            baked = copy.deepcopy(merged)
            report = packmul.bake_lora(baked, format)
            kept = (result.loss_before - loss_of(baked)) / gain
            print(f"bake_lora(model, {format!r}) keeps {kept:.0%} of the gain")
            print(f"  {str(report).splitlines()[0]}")


def in_new_process(options: argparse.Namespace, format: str) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(finetune, options, format).result()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M", help="a Hub name or a folder")
    add("--format", default="q4_0", help="a packed format, or float32")
    add("--steps", type=int, default=40)
    add("--tokens", type=int, default=64, help="in each step")
    add("--rank", type=int, default=8)
    add("--rate", type=float, default=1e-3, help="the learning rate")
    add("--output", help="a folder for the adapter")
    add("--compare", action="store_true", help="repeat the run in float32")
    add("--bake", action="store_true", help="bake the adapter in, by default and into --format")
    options = parser.parse_args()
    if min(options.steps, options.tokens - 1, options.rank) < 1:
        parser.error("--steps and --rank must be at least 1, and --tokens at least 2")
    return options


def main() -> None:
    options = parse_options()
    if options.compare:
        results = {it: in_new_process(options, it) for it in (options.format, "float32")}
    else:
        results = {options.format: finetune(options, options.format)}

    print(f"{'weights':<9}{'held-out loss':>16}{'training':>11}{'peak memory':>14}{'imports':>10}")
    for format, it in results.items():
        print(
            f"{format:<9}{it.loss_before:>7.3f} -> {it.loss_after:.3f}{it.seconds:>9.1f} s"
            f"{it.peak_mb:>11.0f} MB{it.imports_mb:>7.0f} MB"
        )
    if options.compare:
        share = results[options.format].peak_mb / results["float32"].peak_mb
        print(f"The packed run's peak memory is {share:.0%} of float32's.")


if __name__ == "__main__":
    main()
