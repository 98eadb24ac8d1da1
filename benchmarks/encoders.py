"""Times encoders, speech and image models beside PyTorch, OpenVINO and CTranslate2.

python benchmarks/encoders.py --peer-models peers
python benchmarks/encoders.py bert flux --json results.json
"""

import argparse
import copy
import gc
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import script
import torch
import transformers

import packmul
from packmul._base.text import one_line
from packmul.bench import calls, encoders
from packmul.bench.table import to_json
from packmul.bench.workloads import Forward, Peer
from packmul.cli import options

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Denoising(Forward):
    """A step with random weights, so only the arithmetic is judged: against `exact`.

    The model is in bfloat16, since a float32 one would double the memory.
    """

    def models(self, format: str) -> dict[str, Any]:
        packed = copy.deepcopy(self.model)
        packmul.quantize_model(packed, format, progress=False)
        self.model.load_state_dict(packed.state_dict())
        with packmul.precision("exact"):
            self.reference = self.call(packed.float())()
        return {"packmul": packed, "torch-bf16": self.model}

    def peers(self) -> dict[str, Peer]:
        return {}


def random_model(kind: str, **config: Any) -> Any:
    import diffusers

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        return getattr(diffusers, kind)(**config).eval()
    finally:
        torch.set_default_dtype(torch.float32)


def flux() -> Forward:
    model = random_model("FluxTransformer2DModel", num_layers=1, num_single_layers=1)
    inputs = {
        "hidden_states": torch.randn(1, 1024, 64),
        "encoder_hidden_states": torch.randn(1, 256, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0)),
        "txt_ids": torch.zeros(256, 3),
    }
    return Denoising("one block of each kind, 1,024 + 256 tokens", model, inputs)


def unet() -> Forward:
    """Stable Diffusion 1.5's."""
    model = random_model("UNet2DConditionModel", cross_attention_dim=768)
    inputs = {
        "sample": torch.randn(1, 4, 32, 32),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 77, 768),
    }
    return Denoising("32 x 32 latents", model, inputs)


CASES: dict[str, Callable[[], Forward]] = {
    "minilm_short": partial(encoders.workload, MINILM, 1, 16),
    "minilm": partial(encoders.workload, MINILM, 32, 128),
    "sentences": partial(encoders.workload, MINILM),
    "bert": partial(encoders.workload, "google-bert/bert-base-uncased", 8, 256),
    "vit": partial(encoders.workload, "google/vit-base-patch16-224"),
    "whisper": partial(encoders.workload, "openai/whisper-base"),
    "resnet": partial(encoders.workload, "microsoft/resnet-50"),
    "flux": flux,
    "unet": unet,
}


def results_of(name: str, arguments: argparse.Namespace) -> list[calls.Result]:
    workload = CASES[name]()
    workload.case = f"{name}: {workload.case}"
    bench = calls.Bench(workload, arguments.format, arguments.peer_models)
    results = bench.table(arguments.seconds, isinstance(workload, Denoising)).show()
    print("", *(f"- {one_line(it)}" for it in bench.notes), sep="\n", flush=True)
    return results


def measure(arguments: argparse.Namespace) -> None:
    if arguments.json:
        options.check_writable(arguments.json)
    here, results = script.start(arguments), []
    transformers.logging.disable_progress_bar()
    for name in arguments.cases or CASES:
        results += results_of(name, arguments)
        gc.collect()  # The last case's models hold gigabytes.
        if arguments.json:
            settings = {"format": arguments.format, "seconds": arguments.seconds}
            options.write_whole(arguments.json, to_json(here, settings, results))


if __name__ == "__main__":
    parser, names = script.parser(__doc__), f"any of {', '.join(CASES)}"
    known, add = options.expecting(names, str, CASES.__contains__), parser.add_argument
    add("cases", nargs="*", type=known, help=f"{names}; by default all")
    add("--format", default="q8_0", help="what to pack the models in (default: %(default)s)")
    add("--peer-models", type=Path, metavar="FOLDER", help="keep the peers' converted models here")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    script.add_timing(parser, seconds=1.5)
    sys.exit(script.run(parser, None, measure))
