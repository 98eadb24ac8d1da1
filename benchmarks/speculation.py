"""Times `generate` with and without speculation, on tasks that repeat their prompt or do not.

For a GGUF, llama.cpp runs beside it, plain and speculating, and with --ik, ik_llama.cpp plain.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llama_speculation
import script
import torch

import packmul
from packmul._base.text import table_lines
from packmul.bench import engines, ggml
from packmul.bench.engines import Case, Rehearsal
from packmul.bench.language import english_text, timed_generate
from packmul.bench.model import Result, load
from packmul.bench.search import Search
from packmul.bench.table import figure
from packmul.bench.timing import race_long_calls
from packmul.cli import options
from packmul.cli.run import DEFAULT_FORMAT

# About the middle of the tasks' lengths, for finding the peers' settings.
TRIAL = Case(prompt=160, steps=8)
TRIAL_SECONDS = 0.2
# Plain steps all cost about the same, so the peers take only the first ones.
PLAIN_STEPS = 24
OURS, LLAMA_CPP = "packmul", engines.LlamaCpp.name

CODE = """def read_rows(path):
    rows = []
    with open(path) as f:
        for line in f:
            name, count = line.strip().split(",")
            if int(count) > 0:
                rows.append({"name": name, "count": int(count)})
    return rows


def total_count(rows):
    total = 0
    for row in rows:
        total += row["count"]
    return total
"""
ORDERS = "".join(
    f"Order {4100 + 37 * i} was placed by {name} and ships to {city}. "
    for i, (name, city) in enumerate(
        [
            ("Harbour Supplies Limited", "Rotterdam"),
            ("Northern Timber Company", "Trondheim"),
            ("Blue River Bakery", "Lyon"),
            ("Castle Hill Books", "Edinburgh"),
            ("Orange Grove Exports", "Valencia"),
        ]
    )
)


def tasks() -> dict[str, str]:
    passage = english_text()[:700]
    return {
        "editing": f"Rename `rows` to `records` in this code, and give all of it:\n\n{CODE}",
        "quoting": f"Repeat this passage word for word:\n\n{passage}",
        "extraction": f"List each order as JSON with number, customer and city:\n\n{ORDERS}",
        "chat": "Why is the sky blue, and why are sunsets red?",
        "story": "Write a short story about a lighthouse keeper.",
    }


class Task:
    """A prompt, and the text that every way to generate must give for it."""

    def __init__(self, name: str, model: Any, prompt: torch.Tensor, tokens: int) -> None:
        self._name, self._generate = name, partial(timed_generate, model, prompt)
        self._options = {"max_new_tokens": tokens}
        os.environ["PACKMUL_SPECULATE"] = "1"
        self._text = self._generate(**self._options)[0]
        inputs = self._text[:, :-1]
        case = Case(prompt.shape[1], inputs.shape[1] - prompt.shape[1])
        if not case.steps:
            raise packmul.Error(f"the task {name} ended at its first token, so nothing is timed")
        with torch.no_grad():
            logits = model(inputs, use_cache=False).logits.float()

        def first(steps: int) -> Rehearsal:
            end = case.prompt + steps
            last = logits[:, end - 1].clone()
            return Rehearsal(Case(case.prompt, steps), inputs[:, :end], last, seconds=1)

        self.rehearsal, self.opening = first(case.steps), first(min(case.steps, PLAIN_STEPS))

    def time_peer(self, peer: engines.Peer, setting: engines.Setting) -> list[float]:
        """As if it had taken all steps."""
        (seconds,) = peer.time(self.opening, 1, setting)
        return [seconds * self.rehearsal.case.steps / self.opening.case.steps]

    def time(self, speculates: bool, assistant: Any = None) -> list[float]:
        os.environ["PACKMUL_SPECULATE"] = str(int(speculates))
        text, times = self._generate(assistant_model=assistant, **self._options)
        if not torch.equal(text, self._text):
            raise packmul.Error(f"speculation changed the tokens of the task {self._name}")
        return [times[-1] - times[1]]


class Peers:
    """Each at its best setting for plain generation."""

    def __init__(self, arguments: argparse.Namespace, model: Any, path: Path | None) -> None:
        self.plain: dict[engines.Peer, engines.Setting] = {}
        self._path = path
        if path is None and arguments.ik:
            raise packmul.Error("--ik: the peers need a GGUF")
        if path and not arguments.no_llama_cpp:
            peer = engines.LlamaCpp(path)
            self.plain[peer] = best_setting(peer, model)
            print(f"- {ggml.describe(packmul.backend())}")
        if arguments.ik:
            peer = engines.IkLlamaCpp(path, arguments.ik)
            self.plain[peer] = best_setting(peer, model)
        for peer, setting in self.plain.items():
            print(f"- {peer.name}: {setting}", flush=True)

    def speculation(
        self, sample: Rehearsal, assistant: Any, assistant_path: Path | None
    ) -> llama_speculation.Speculation | None:
        engine = next((it for it in self.plain if it.name == LLAMA_CPP), None)
        if engine is None:
            return None
        # One row may not gain by repacking, but several do.
        model = llama_speculation.Model(engine, self.plain[engine]._replace(repacking=True))
        if not self.plain[engine].repacking:
            model = model._replace(engine=engines.LlamaCpp(self._path))
        helper = None
        if assistant_path:
            engine = engines.LlamaCpp(assistant_path)
            helper = llama_speculation.Model(engine, best_setting(engine, assistant))
        return llama_speculation.Speculation(model, helper, sample)


def best_setting(peer: engines.Peer, model: Any) -> engines.Setting:
    search = Search(peer, cache(engines.Packmul(model).rehearse), TRIAL_SECONDS)
    return search.best(TRIAL, *search.finalists(TRIAL))


def run(arguments: argparse.Namespace) -> int:
    torch.set_num_threads(arguments.threads)
    model, path = load(arguments.model, None, None, DEFAULT_FORMAT)
    assistant, assistant_path = None, None
    if arguments.assistant:
        assistant, assistant_path = load(arguments.assistant, None, None, DEFAULT_FORMAT)
    tokenizer, work = packmul.load_tokenizer(arguments.model), {}
    for name, text in tasks().items():
        turn = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        work[name] = Task(name, model, prompt.input_ids, arguments.tokens)
    peers = Peers(arguments, model, path)
    theirs = peers.speculation(next(iter(work.values())).rehearsal, assistant, assistant_path)

    rates, drafts = {}, {}
    for name, task in work.items():
        ways = {OURS: partial(task.time, False), f"{OURS}, n-grams": partial(task.time, True)}
        if assistant:
            ways[f"{OURS}, assistant"] = partial(task.time, True, assistant)
        for peer, setting in peers.plain.items():
            ways[peer.name] = partial(task.time_peer, peer, setting)
        found = {f"{LLAMA_CPP}, n-grams": theirs.with_lookup(task.rehearsal)} if theirs else {}
        if theirs and assistant_path:
            found[f"{LLAMA_CPP}, assistant"] = theirs.with_assistant(task.rehearsal)
        ways |= {way: it.time for way, it in found.items()}
        turns = race_long_calls({way: {None: it} for way, it in ways.items()}, arguments.rounds)
        rates[name] = {way: Result(task.rehearsal.case, turns).rate(way) for way in ways}
        drafts[name] = {way: it.description for way, it in found.items()}
    report(rates, drafts, [it.name for it in peers.plain])
    return 0


def report(
    rates: dict[str, dict[str, float]], drafts: dict[str, dict[str, str]], peers: list[str]
) -> None:
    """Both are by task, and then by way."""
    ways = list(next(iter(rates.values())))
    ours = [it for it in ways if it.startswith(f"{OURS},")]
    theirs = [it for it in ways if it.startswith(f"{LLAMA_CPP},")]

    def show(heading: str, names: list[str], cell: Callable[[str, str], str]) -> None:
        if names:
            rows = [(heading, *rates), *((it, *(cell(on, it) for on in rates)) for it in names)]
            print("", *table_lines(rows, "<" + ">" * len(rates)), sep="\n")

    def over(*others: str) -> Callable[[str, str], str]:
        return lambda task, way: f"{rates[task][way] / max(map(rates[task].get, others)):.2f}"

    show("Tokens a second", ways, lambda task, way: figure(rates[task][way]))
    show("x packmul's plain", ours, over(OURS))
    show("x the best peer's plain", [OURS, *ours, *theirs] * bool(peers), over(*peers))
    show("x llama.cpp's best speculation", ours * bool(theirs), over(*theirs))
    show("Longest draft, and n-gram or least probability", theirs, lambda on, it: drafts[on][it])


def main(argv: list[str] | None = None) -> int:
    parser = script.parser(__doc__)
    add = parser.add_argument
    add("model", help="a chat model, such as a GGUF")
    add("--assistant", help="a smaller one with the same vocabulary")
    add("--ik", type=Path, metavar="PATH", help="ik_llama.cpp's llama-bench")
    add("--no-llama-cpp", action="store_true", help="leave out llama.cpp")
    add("--tokens", type=options.count, default=80, metavar="N")
    add("--rounds", type=options.count, default=2, metavar="N")
    add("--threads", type=options.threads, default=torch.get_num_threads(), metavar="N")
    return script.run(parser, argv, run)


if __name__ == "__main__":
    sys.exit(main())
