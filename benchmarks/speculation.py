"""Times `generate` with and without speculation, on tasks that repeat their prompt or do not."""

import argparse
import os
import sys

import script
import torch

import packmul
from packmul._base.text import table_lines
from packmul.bench.language import english_text, timed_generate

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


def run(arguments: argparse.Namespace) -> int:
    model = packmul.from_pretrained(arguments.model)
    tokenizer = packmul.load_tokenizer(arguments.model)
    ways = {"plain": ("0", None), "n-grams": ("1", None)}
    if arguments.assistant:
        ways["assistant"] = "1", packmul.from_pretrained(arguments.assistant)

    rows = [("task", "plain, tokens/s", *(f"x with {it}" for it in list(ways)[1:]))]
    for name, task in tasks().items():
        turn = [{"role": "user", "content": task}]
        prompt = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        rates, texts = {way: [] for way in ways}, set()
        for _ in range(arguments.rounds):
            for way, (switch, assistant) in ways.items():
                os.environ["PACKMUL_SPECULATE"] = switch
                options = {"max_new_tokens": arguments.tokens, "assistant_model": assistant}
                text, (_, first, *later) = timed_generate(model, prompt.input_ids, **options)
                texts.add(tuple(text[0].tolist()))
                rates[way].append(len(later) / (later[-1] - first))
        if len(texts) > 1:
            raise packmul.Error(f"speculation changed the tokens of the task {name}")
        plain, *others = map(torch.tensor, rates.values())
        gains = (f"{(it / plain).median():.2f}" for it in others)
        rows.append((name, f"{plain.median():.1f}", *gains))
    print(*table_lines(rows, "<" + ">" * len(ways)), sep="\n")
    return 0


if __name__ == "__main__":
    parser = script.parser(__doc__)
    parser.add_argument("model", help="a packed chat model, such as a GGUF")
    parser.add_argument("--assistant", help="a smaller one with the same vocabulary")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(script.run(parser, None, run))
