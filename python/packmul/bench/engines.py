"""What runs a language model in `packmul bench MODEL`: packmul, llama.cpp and ik_llama.cpp.

Each keeps its own clock, since a case of generation does not count the reading of its context.
"""

import contextlib
import dataclasses
import os
import re
import subprocess
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from packmul import Error
from packmul._base.imports import import_optional
from packmul._base.text import one_line
from packmul.bench import language
from packmul.bench.timing import WrongResultError

# Rounding adds up over the layers, to 0.13 with random weights. Unrelated logits differ by 1.4.
_TOLERANCE = 0.5
_LOG_ERROR = 4


@dataclasses.dataclass(frozen=True)
class Case:
    """The reading of a prompt or, with `steps`, the generation of so many tokens after it."""

    prompt: int
    steps: int = 0
    sequences: int = 1

    @property
    def timed_tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt)

    def __str__(self) -> str:
        name = f"generation after {self.prompt:,}" if self.steps else f"prompt of {self.prompt:,}"
        return name if self.sequences == 1 else f"{name}, {self.sequences} sequences"


class Rehearsal(NamedTuple):
    """An untimed run of packmul, which the peers repeat."""

    case: Case
    tokens: Tensor
    """Each sequence's prompt, then the input of each step."""
    logits: Tensor
    """After each sequence's last token."""
    seconds: float


class Setting(NamedTuple):
    repacking: bool
    flash_attention: bool

    def __str__(self) -> str:
        repacking, flash = ("on" if it else "off" for it in self)
        return f"repacking {repacking}, flash {flash}"


class Peer(Protocol):
    name: str
    has_batches: bool

    def time(self, rehearsal: Rehearsal, repeats: int, setting: Setting) -> list[float]: ...


class Packmul:
    """Greedy `generate`, without speculation."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._vocabulary = model.config.get_text_config().vocab_size

    def rehearse(self, case: Case) -> Rehearsal:
        shape, generator = (case.sequences, case.prompt), torch.Generator().manual_seed(0)
        prompt = torch.randint(self._vocabulary, shape, generator=generator)
        start = time.perf_counter()
        output = self._generate(prompt, case, return_dict_in_generate=True, output_logits=True)[0]
        tokens = torch.cat([prompt, output.sequences[:, -case.steps - 1 : -1]], 1)
        return Rehearsal(case, tokens, output.logits[-1], time.perf_counter() - start)

    def time(self, rehearsal: Rehearsal, repeats: int) -> list[float]:
        case, samples = rehearsal.case, []
        for _ in range(repeats):
            start = time.perf_counter()
            _, times = self._generate(rehearsal.tokens[:, : case.prompt], case)
            samples.append(times[-1] - times[1] if case.steps else time.perf_counter() - start)
        return samples

    def _generate(self, prompt: Tensor, case: Case, **options: Any) -> tuple[Any, list[float]]:
        # No logit stands for this end token. `min_new_tokens` would add work to each step.
        options |= {"eos_token_id": self._vocabulary, "pad_token_id": 0}
        with _without_speculation():
            return language.timed_generate(
                self._model, prompt, max_new_tokens=case.steps + 1, **options
            )


@contextlib.contextmanager
def _without_speculation() -> Iterator[None]:
    name = "PACKMUL_SPECULATE"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class LlamaCpp:
    """Through llama-cpp-python. Only its calls of `llama_decode` count."""

    name, has_batches = "llama.cpp", True

    def __init__(self, path: Path) -> None:
        self._api = import_optional("llama_cpp", "timing llama.cpp")
        self._path, self._errors = path, list[bytes]()
        self._models = {repacks: self._load(repacks) for repacks in (False, True)}

    def time(self, rehearsal: Rehearsal, repeats: int, setting: Setting) -> list[float]:
        api, case, samples = self._api, rehearsal.case, []
        with self._logged(), self._context(case, setting) as context:
            for _ in range(repeats):
                api.llama_memory_clear(api.llama_get_memory(context), False)
                prompt = self._decode(context, rehearsal.tokens, 0, case.prompt)
                positions = range(case.prompt, case.prompt + case.steps)
                steps = sum(self._decode(context, rehearsal.tokens, it, it + 1) for it in positions)
                samples.append(steps if case.steps else prompt)
            logits = np.ctypeslib.as_array(api.llama_get_logits(context), rehearsal.logits.shape)
            _check_agreement(rehearsal, torch.tensor(logits), setting)
        return samples

    def _load(self, repacks: bool) -> Any:
        options = self._api.llama_model_default_params()
        options.use_extra_bufts, options.n_gpu_layers = repacks, 0
        with self._logged():
            model = self._api.llama_model_load_from_file(os.fsencode(self._path), options)
        if not model:
            raise self._failure("load the file")
        weakref.finalize(self, self._api.llama_model_free, model)
        return model

    @contextlib.contextmanager
    def _context(self, case: Case, setting: Setting) -> Iterator[Any]:
        options = self._api.llama_context_default_params()
        options.n_ctx = options.n_batch = case.sequences * (case.prompt + case.steps)
        options.n_seq_max, options.flash_attn_type = case.sequences, int(setting.flash_attention)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.swa_full = options.op_offload = False
        context = self._api.llama_init_from_model(self._models[setting.repacking], options)
        if not context:
            raise self._failure(f"run the {case}")
        try:
            yield context
        finally:
            self._api.llama_free(context)

    def _decode(self, context: Any, tokens: Tensor, start: int, stop: int) -> float:
        """The seconds that it takes to read these positions of each sequence."""
        batch = self._api.llama_batch_init(len(tokens) * (stop - start), 0, 1)
        for sequence, row in enumerate(tokens[:, start:stop].tolist()):
            for position, token in enumerate(row, start):
                i = batch.n_tokens
                batch.token[i], batch.pos[i] = token, position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.logits[i] = position == stop - 1
                batch.n_tokens += 1
        began = time.perf_counter()
        status = self._api.llama_decode(context, batch)
        seconds = time.perf_counter() - began
        self._api.llama_batch_free(batch)
        if status:
            raise self._failure("decode")
        return seconds

    @contextlib.contextmanager
    def _logged(self) -> Iterator[None]:
        """It would print hundreds of lines for each model and context."""

        def keep_errors(level: int, text: bytes, _: Any) -> None:
            if level == _LOG_ERROR:
                self._errors.append(text)

        self._errors.clear()
        self._api.llama_log_set(callback := self._api.llama_log_callback(keep_errors), None)
        try:
            yield
        finally:
            self._api.llama_log_set(type(callback)(), None)

    def _failure(self, action: str) -> Error:
        cause = one_line(b"".join(self._errors[:1]).decode(errors="replace"))
        return Error(f"llama.cpp cannot {action}: {cause}")


def _check_agreement(rehearsal: Rehearsal, logits: Tensor, setting: Setting) -> None:
    # A shift of all logits means nothing, and a large one would hide any difference.
    ours, theirs = (it - it.mean(1, keepdim=True) for it in (rehearsal.logits, logits))
    if not (error := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
        raise WrongResultError(
            f"{rehearsal.case}: the logits of packmul and llama.cpp ({setting}) differ by "
            f"{error:.2g} of their size, and at most {_TOLERANCE} is allowed"
        )


class IkLlamaCpp:
    """Through its `llama-bench`, which draws its own tokens and shows no logits."""

    name, has_batches = "ik_llama.cpp", False

    def __init__(self, path: Path, program: Path) -> None:
        self._command = [program.absolute(), "-m", path, "-ngl", 0, "-o", "json", "-n", 0]

    def time(self, rehearsal: Rehearsal, repeats: int, setting: Setting) -> list[float]:
        case = rehearsal.case
        lengths = (0, "-gp", f"{case.prompt},{case.steps}") if case.steps else (case.prompt,)
        command = [*self._command, "-p", *lengths, "-r", repeats, "-t", torch.get_num_threads()]
        command += ["-rtr", int(setting.repacking), "-fa", int(setting.flash_attention)]
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace", check=False
        )
        # It prints notes in the middle of its JSON.
        found = re.search(r'"samples_ns": \[([\d, ]+)\]', done.stdout)
        if done.returncode or not found:
            cause = one_line(done.stderr)[-300:] or "it printed no times"
            raise Error(
                f"{str(command[0])!r} should be ik_llama.cpp's llama-bench, but for the {case} "
                f"({setting}) it ended with status {done.returncode}: {cause}"
            )
        return [int(it) / 1e9 for it in found[1].split(",")]
