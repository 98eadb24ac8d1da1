"""Uses the stand-in for the Hub, through outages. It runs as a program, given a folder of files.

The Hub's client reads its address on import, so this needs a process of its own. It prints each
step's result, or the message of its error, as JSON.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from hub_stand_in import serving

V1 = {"revision": "v1"}


def steps(scratch):
    import torch

    import packmul

    def lora(folder="lora", **options):
        model = torch.nn.ModuleDict({"a": torch.nn.Linear(32, 32, bias=False)})
        torch.nn.init.zeros_(model.a.weight)
        packmul.add_lora(model, "org/model", folder, **V1, **options)
        return model.a(torch.ones(1, 32))[0, 0].item()

    def penalty(folder, **options):
        model = packmul.from_pretrained("org/model", subfolder=folder, **V1, **options)
        return model.generation_config.repetition_penalty

    def scaled(**options):
        model = packmul.from_pretrained("org/model", subfolder="scaled", **V1, **options)
        return getattr(model.lm_head.weight, "format", "float")

    def template(**options):
        return packmul.load_tokenizer("org/model", subfolder="float", **V1, **options).chat_template

    def weight(**options):
        file = packmul.load("org/model", "model.safetensors", subfolder="fp8", **V1, **options)
        return file["a.weight"][0, 0].item()

    def converted():
        penalty("float")  # leaves the weights in the cache, without the tokenizer
        packmul.convert("org/model", scratch / "m.gguf", "q8_0", filename="float", **V1)
        return packmul.load(scratch / "m.gguf").metadata["tokenizer.chat_template"]

    def layers(folder):
        model = packmul.from_pretrained("org/model", gguf_file="m.gguf", subfolder=folder, **V1)
        return model.config.num_hidden_layers

    def unnamed():
        tokenizer = packmul.load_tokenizer("org/model", subfolder="Q8", **V1)
        model = packmul.from_pretrained("org/model", subfolder="Q8", **V1)
        return model.config.num_hidden_layers, len(tokenizer)

    def tagged():
        packmul.convert("org/model:Q8_0", scratch / "m.gguf", "f16", **V1)
        return packmul.from_pretrained("org/model:Q8_0", **V1).config.num_hidden_layers

    yield "lora", "adapter_config.json", lora
    yield "model", "generation_config.json", lambda **options: penalty("float", **options)
    yield "tokenizer", "chat_template.jinja", template
    yield "load", "fp8/config.json", weight
    yield "scaled", "scaled/generation_config.json", scaled
    yield "convert", ("tree/v1", "1" * 40, "chat_template.jinja"), converted
    yield "tagged", None, tagged
    yield "subfolder", (), lambda: len(packmul.load("org/model", subfolder="Q8", **V1))
    yield "unnamed", (), unnamed
    yield "mirror", None, lambda: lora("mirror")
    yield "named", None, lambda: layers("Q8")


def outcome(step, **options):
    from packmul import Error

    try:
        return step(**options)
    except Error as error:
        return f"Error: {error}"


def main(folder, scratch):
    paths = (it for it in folder.rglob("*") if it.is_file())
    files = {it.relative_to(folder).as_posix(): it.read_bytes() for it in paths}
    failing, results = [], {}
    time.sleep = lambda seconds: None  # between the client's retries
    with serving(files, scratch, failing) as variables:
        os.environ.update(variables)
        for name, flaky, step in steps(scratch):
            results[name] = result = {}
            shutil.rmtree(variables["HF_HUB_CACHE"], ignore_errors=True)
            if flaky is not None:
                failing[:] = [flaky] if isinstance(flaky, str) else flaky
                result["outage"] = outcome(step)
            if name == "lora":
                result["offline after the outage"] = outcome(step, local_files_only=True)
            failing[:] = []
            result["online"] = outcome(step)
            failing[:] = [""]
            if flaky is not None:
                result["all down"] = outcome(step)
            if isinstance(flaky, str):
                result["offline"] = outcome(step, local_files_only=True)
            failing[:] = []
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
