"""What runs a language model in `packmul bench MODEL`: packmul, llama.cpp and ik_llama.cpp.

Each keeps its own clock, since a case of generation does not count the reading of its context.
"""

import contextlib
import ctypes
import dataclasses
import math
import os
import re
import subprocess
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from packmul import Error
from packmul._base.imports import import_optional
from packmul._base.text import one_line
from packmul.bench import language
from packmul.bench.memory import filling_huge_pages
from packmul.bench.timing import WrongResultError, without_speculation

# Rounding adds up over the layers, to 0.13 with random weights. Unrelated logits differ by 1.4.
_TOLERANCE = 0.5
_HUGE_PAGE = 2 << 20
_LOG_ERROR = 4
_LOAD_WITHOUT_MAPPING = 0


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

    def repeats(self, seconds: float) -> int:
        """The calls in which packmul fills a turn of so many seconds."""
        return math.ceil(seconds / self.seconds)


class Setting(NamedTuple):
    """How a peer runs. A search starts from these values."""

    repacking: bool = True
    flash_attention: bool = True
    micro_batch: int = 512
    key_cache: str = "f16"
    value_cache: str = "f16"
    """That of the keys, or f16."""
    merging: bool = False
    """ik_llama.cpp's merged Q, K and V, merged up and gate of experts, and table of rotations."""

    def __str__(self) -> str:
        usual, parts = Setting(), "KV" if self.value_cache == self.key_cache else "K"
        words = {
            "repack": self.repacking,
            "flash": self.flash_attention,
            "merge": self.merging,
            f"batch {self.micro_batch}": self.micro_batch != usual.micro_batch,
            f"{parts} {self.key_cache}": self.key_cache != usual.key_cache,
        }
        return ", ".join(word for word, is_on in words.items() if is_on) or "plain"


class Peer(Protocol):
    name: str
    has_batches: bool
    has_merging: bool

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
        with without_speculation():
            return language.timed_generate(
                self._model, prompt, max_new_tokens=case.steps + 1, **options
            )


class LlamaCpp:
    """Through llama-cpp-python. Only its calls of `llama_decode` count."""

    name, has_batches, has_merging = "llama.cpp", True, False
    # The process has one log, however many models it has.
    _errors: ClassVar[list[bytes]] = []
    _loggers: ClassVar[list[Any]] = []

    def __init__(self, path: Path) -> None:
        self._api = import_optional("llama_cpp", "timing llama.cpp")
        self._path, self._prompts = path, torch.empty(0)
        self._states: dict[Setting, Any] = {}
        self._is_repacked: bool | None = None
        self._load(repacks=True)

    def time(self, rehearsal: Rehearsal, repeats: int, setting: Setting) -> list[float]:
        case, tokens, samples = rehearsal.case, rehearsal.tokens, []
        with self.context(case, setting) as context:
            for _ in range(repeats):
                if case.steps:
                    self.start_after(context, tokens[:, : case.prompt], setting)
                    positions = range(case.prompt, case.prompt + case.steps)
                    steps = (self.decode(context, tokens[:, it, None], it) for it in positions)
                    samples.append(sum(steps))
                else:
                    self.forget(context, 0)
                    samples.append(self.decode(context, tokens, 0))
            check_agreement(rehearsal, self.logits(context, case.sequences), setting)
        return samples

    @contextlib.contextmanager
    def context(self, case: Case, setting: Setting) -> Iterator[Any]:
        """A `llama_context` with room for the case. One at a time."""
        api = self._api
        if setting.repacking != self._is_repacked:
            self._free_model()
            self._is_repacked = None
            self._load(setting.repacking)
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = case.sequences * (case.prompt + case.steps)
        options.n_seq_max, options.flash_attn_type = case.sequences, int(setting.flash_attention)
        options.n_ubatch = setting.micro_batch
        options.type_k = getattr(api, f"GGML_TYPE_{setting.key_cache.upper()}")
        options.type_v = getattr(api, f"GGML_TYPE_{setting.value_cache.upper()}")
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.swa_full = options.op_offload = False
        with self._logged():
            with _allocating_huge_pages():
                context = api.llama_init_from_model(self._model, options)
            if not context:
                raise self._failure(f"run the {case} ({setting})")
            try:
                yield context
            finally:
                api.llama_free(context)

    def start_after(self, context: Any, prompts: Tensor, setting: Setting) -> None:
        """Leaves just these in the cache. Long ones would outlast the timing, so it is saved."""
        api = self._api
        if not torch.equal(prompts, self._prompts):
            self._prompts, self._states = prompts, {}
        self.forget(context, 0)
        if (state := self._states.get(setting)) is None:
            self.decode(context, prompts, 0)
            state = self._states[setting] = (ctypes.c_uint8 * api.llama_state_get_size(context))()
            api.llama_state_get_data(context, state, len(state))
        elif not api.llama_state_set_data(context, state, len(state)):
            raise self._failure("restore its cache")

    def forget(self, context: Any, start: int) -> None:
        """Drops the tokens from this position on."""
        memory = self._api.llama_get_memory(context)
        if start == 0:
            self._api.llama_memory_clear(memory, False)
        elif not self._api.llama_memory_seq_rm(memory, 0, start, -1):
            raise Error("llama.cpp cannot take tokens back in this model")

    def decode(self, context: Any, tokens: Tensor, start: int, all_logits: bool = False) -> float:
        """The seconds that it takes to read each sequence's tokens, from this position on."""
        batch = self._api.llama_batch_init(tokens.numel(), 0, 1)
        for sequence, row in enumerate(tokens.tolist()):
            for position, token in enumerate(row, start):
                i = batch.n_tokens
                batch.token[i], batch.pos[i] = token, position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.logits[i] = all_logits or position == start + len(row) - 1
                batch.n_tokens += 1
        began = time.perf_counter()
        status = self._api.llama_decode(context, batch)
        seconds = time.perf_counter() - began
        self._api.llama_batch_free(batch)
        if status:
            raise self._failure("decode")
        return seconds

    def logits(self, context: Any, rows: int) -> Tensor:
        """The last call of `decode` must have given so many rows."""
        width = self._api.llama_vocab_n_tokens(self._api.llama_model_get_vocab(self._model))
        found = np.ctypeslib.as_array(self._api.llama_get_logits(context), (rows, width))
        return torch.tensor(found)

    def _load(self, repacks: bool) -> None:
        options = self._api.llama_model_default_params()
        options.use_extra_bufts, options.n_gpu_layers = repacks, 0
        # A mapped file lies on small pages. Older releases have the first of these two fields.
        options.use_mmap, options.load_mode = False, _LOAD_WITHOUT_MAPPING
        with self._logged(), _allocating_huge_pages():
            model = self._api.llama_model_load_from_file(os.fsencode(self._path), options)
        if not model:
            raise self._failure("load the file")
        self._model, self._is_repacked = model, repacks
        self._free_model = weakref.finalize(self, self._api.llama_model_free, model)

    @contextlib.contextmanager
    def _logged(self) -> Iterator[None]:
        """It would print hundreds of lines for each model and context."""

        def keep_errors(level: int, text: bytes, _: Any) -> None:
            if level == _LOG_ERROR:
                self._errors.append(text)

        self._errors.clear()
        self._loggers.append(callback := self._api.llama_log_callback(keep_errors))
        self._api.llama_log_set(callback, None)
        try:
            yield
        finally:
            self._loggers.pop()
            self._api.llama_log_set(self._loggers[-1] if self._loggers else type(callback)(), None)

    def _failure(self, action: str) -> Error:
        cause = one_line(b"".join(self._errors[:1]).decode(errors="replace"))
        return Error(f"llama.cpp cannot {action}: {cause}")


@contextlib.contextmanager
def _allocating_huge_pages() -> Iterator[None]:
    """Moves what the body allocates to huge pages, which llama.cpp does not ask for itself."""
    before = _anonymous_pages()
    yield
    for page in _anonymous_pages() - before:
        with filling_huge_pages(page * _HUGE_PAGE, _HUGE_PAGE):
            pass


def _anonymous_pages() -> set[int]:
    """The numbers of the huge pages that fit in this process's own writable memory."""
    maps = Path("/proc/self/maps")
    text = maps.read_text(errors="replace") if maps.exists() else ""
    found = re.findall(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap])?$", text, re.MULTILINE)
    bounds = ((int(start, 16) / _HUGE_PAGE, int(stop, 16) / _HUGE_PAGE) for start, stop in found)
    return {page for start, stop in bounds for page in range(math.ceil(start), int(stop))}


def check_agreement(rehearsal: Rehearsal, logits: Tensor, setting: Setting) -> None:
    # A shift of all logits means nothing, and a large one would hide any difference.
    ours, theirs = (it - it.mean(1, keepdim=True) for it in (rehearsal.logits, logits))
    if not (error := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
        raise WrongResultError(
            f"{rehearsal.case}: the logits of packmul and llama.cpp ({setting}) differ by "
            f"{error:.2g} of their size, and at most {_TOLERANCE} is allowed"
        )


class IkLlamaCpp:
    """Through its `llama-bench`, which draws its own tokens and shows no logits."""

    name, has_batches, has_merging = "ik_llama.cpp", False, True

    def __init__(self, path: Path, program: Path) -> None:
        self._command = [program.absolute(), "-m", path, "-ngl", 0, "-o", "json", "-n", 0]
        # Its `-thp` needs pages that root has reserved. So it reads the file into memory from
        # malloc, which this setting of glibc puts on huge pages.
        self._command += ["-mmp", 0]
        tunables = filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.hugetlb=1"])
        self._environment = os.environ | {"GLIBC_TUNABLES": ":".join(tunables)}

    def time(self, rehearsal: Rehearsal, repeats: int, setting: Setting) -> list[float]:
        case = rehearsal.case
        lengths = (0, "-gp", f"{case.prompt},{case.steps}") if case.steps else (case.prompt,)
        command = [*self._command, "-p", *lengths, "-r", repeats, "-t", torch.get_num_threads()]
        command += ["-rtr", int(setting.repacking), "-fa", int(setting.flash_attention)]
        command += ["-ub", setting.micro_batch, "-ctk", setting.key_cache]
        command += ["-ctv", setting.value_cache]
        command += ["-mqkv", 1, "-muge", 1, "-rcache", 1] * setting.merging
        done = subprocess.run(
            list(map(str, command)),
            env=self._environment,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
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
