"""The choice of drafts, against a simulated machine, so that nothing is timed."""

import math
import random

import pytest

from packmul.fusion.drafts import Drafts

#: What a step costs with so many drafted tokens.
MACHINES = {
    "waits for memory": lambda drafted: max(1, (drafted + 1) / 6),
    "computes slowly": lambda drafted: 1 + 0.25 * drafted,
    "loads other experts": lambda drafted: 1 + 0.55 * drafted**0.85,
}


def gain(text, prompt_length, cost, noise):
    drafts, known, spent = Drafts(len(text), None), text[: prompt_length + 1], 0
    while len(known) < len(text):
        draft = drafts.propose(known, 15)
        spent += cost(len(draft))
        drafts.costs.note(cost(len(draft)) * math.exp(noise.gauss(0, 0.12)), len(draft))
        for guess in [*draft, None]:
            known.append(text[len(known)])
            if known[-1] != guess:
                break
    return (len(text) - prompt_length - 1) / spent


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("vocabulary", [3, 10, 300])
def test_a_text_that_cannot_be_guessed_costs_next_to_nothing(machine, vocabulary):
    noise = random.Random(vocabulary)
    text = noise.choices(range(vocabulary), k=800)
    assert gain(text, 200, MACHINES[machine], noise) > 0.97


@pytest.mark.parametrize("machine", MACHINES)
def test_a_quotation_gets_most_of_what_the_best_length_would_give(machine):
    noise, cost = random.Random(0), MACHINES[machine]
    passage = noise.choices(range(1000), k=400)
    best = max((drafted + 1) / cost(drafted) for drafted in range(16))
    assert gain(passage * 2, len(passage), cost, noise) > 0.7 * best
