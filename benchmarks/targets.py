"""Measures the speed targets that campaign.py does not, and prints the figures as Markdown.

python benchmarks/targets.py                        everything
python benchmarks/targets.py small exact --formats q4_k,q8_0
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence

import torch
from target_sections import activations, adapting, calls, input_scale, model, operators
from target_sections.section import Options, Table

import packmul
from packmul.bench import machine, report
from packmul.cli import bench as arguments_of_bench

SECTIONS: dict[str, Callable[[Options], Iterable[Table]]] = {
    "activations": activations.against_gaussian,
    "exact": calls.exact,
    "small": calls.small_weight,
    "backward": adapting.backward,
    "adapters": adapting.adapters,
    "input_scale": input_scale.added_time,
    "operators": operators.against_diffusers,
    "model": model.against_llama_cpp,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    torch.set_num_threads(arguments.threads)
    try:
        formats = arguments_of_bench.choose_formats(arguments.formats, arguments.shape[1])
        if arguments.formats is None:
            formats = [name for name in formats if packmul.format_info(name).block_values > 1]
        if not formats:
            raise packmul.Error(f"no quantized format fits rows of {arguments.shape[1]} values")
        options = Options(
            machine=machine.survey(),
            formats=formats,
            shape=arguments.shape,
            seconds=arguments.seconds,
            recorded_model=arguments.recorded_model,
            tiny_llama=arguments.tiny_llama,
        )
        print("\n".join(f"- {line}" for line in report.describe(options.machine)), flush=True)
        for name in arguments.sections or SECTIONS:
            for table in SECTIONS[name](options):
                print(f"\n{table.markdown()}", flush=True)
    except (packmul.Error, OSError) as error:
        print(f"targets.py: error: {error}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--formats", nargs=1, metavar="NAME,...", help="default: every quantized format")
    add("--shape", type=arguments_of_bench.parse_shape, default="4096x4096", metavar="NxK")
    add("--threads", type=arguments_of_bench.parse_threads, default=2)
    add(
        "--seconds",
        type=arguments_of_bench.parse_seconds,
        default=0.5,
        help="how long each contender runs for each figure",
    )
    add(
        "--recorded-model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="NAME",
        help="the Llama-like model, or its folder, whose activations are recorded",
    )
    add("--tiny-llama", action="store_true", help="try the model section on a tiny model")
    arguments = parser.parse_args(argv)
    for name in arguments.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name!r}; choose from {', '.join(SECTIONS)}")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
