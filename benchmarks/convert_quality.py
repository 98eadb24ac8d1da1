"""Compares `packmul convert` with llama-quantize: size, perplexity and KL divergence.

python benchmarks/convert_quality.py --llama-quantize /path/to/llama-quantize
python benchmarks/convert_quality.py distilbert/distilgpt2 --formats q4_k_m --tokens 2048
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import torch
from held_out import WINDOW, compared, losses

import packmul
from packmul.bench.language import english_text


def log_probabilities(path: Path, windows: torch.Tensor, threads: int) -> Iterator[torch.Tensor]:
    """For each window, what llama.cpp predicts after every token but the last."""
    model = llama_cpp.Llama(
        str(path), n_ctx=WINDOW, logits_all=True, n_threads_batch=threads, verbose=False
    )
    for window in windows[:, :-1].tolist():
        model.reset()
        model.eval(window)
        yield torch.from_numpy(model.scores[: len(window)]).log_softmax(-1)
    model.close()


def score(
    path: Path, windows: torch.Tensor, reference: list[torch.Tensor], threads: int
) -> tuple[torch.Tensor, float]:
    """Each token's loss, and the mean KL divergence from the reference."""
    token_losses, divergences = compared(
        log_probabilities(path, windows, threads), reference, windows
    )
    return token_losses, float(divergences.mean())


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    exact, ours, theirs = (folder / f"{name}.gguf" for name in ("f16", "ours", "theirs"))
    packmul.convert(arguments.model, exact, "f16", progress=False)
    vocabulary = llama_cpp.Llama(str(exact), vocab_only=True, verbose=False)
    tokens = vocabulary.tokenize(english_text().encode(), add_bos=False)[: arguments.tokens]
    windows = torch.tensor(tokens).unfold(0, WINDOW, WINDOW)
    reference = list(log_probabilities(exact, windows, arguments.threads))
    perplexity = torch.cat(list(map(losses, reference, windows))).mean().exp()
    print(f"{arguments.model}, {windows.numel()} tokens. Perplexity in f16: {perplexity:.3f}\n")
    print("| Format | MB | MB, llama-quantize | Perplexity | Perplexity, llama-quantize ", end="")
    print("| Difference | KL | KL, llama-quantize |\n" + "|---" * 8 + "|")
    for format in arguments.formats.split(","):
        packmul.convert(exact, ours, format, progress=False)
        command = [arguments.llama_quantize, exact, theirs, format.upper(), str(arguments.threads)]
        subprocess.run(command, check=True, capture_output=True)
        our_losses, our_kl = score(ours, windows, reference, arguments.threads)
        their_losses, their_kl = score(theirs, windows, reference, arguments.threads)
        change = our_losses - their_losses
        cells = (
            f"`{format}`",
            *(f"{path.stat().st_size / 1e6:.1f}" for path in (ours, theirs)),
            *(f"{each.mean().exp():.2f}" for each in (our_losses, their_losses)),
            f"{change.mean().expm1():+.1%} ± {change.std() / len(change) ** 0.5:.1%}",
            *(f"{each:.4f}" for each in (our_kl, their_kl)),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", default="q3_k_m,iq4_xs,q4_k_m,q5_k_m,q8_0")
    parser.add_argument("--tokens", type=int, default=4096, help="each takes 200 kB of memory")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--llama-quantize", default="llama-quantize", metavar="PATH")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
