"""The core's sampler, against transformers' processors and the softmax of their scores."""

import functools
import random

import numpy as np
import pytest
import torch
import transformers

from packmul._base.tensors import native_matrix
from packmul.fusion.sampler import Sampler


@pytest.fixture(autouse=True)
def stable_sort(monkeypatch):
    """Which of several equal tokens transformers' top-p keeps is otherwise up to `torch.sort`."""
    monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))


def warped(logits, it, text=None):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(it.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(it.temperature)),
        transformers.TopKLogitsWarper(it.top_k or logits.shape[1]),
    ]
    if it.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(it.top_p, min_tokens_to_keep=it.min_kept))
    processors.append(transformers.MinPLogitsWarper(it.min_p, min_tokens_to_keep=it.min_kept))
    return transformers.LogitsProcessorList(processors)(torch.tensor([text or [0]]), logits.float())


def scores_of(logits, sampler, text=None):
    scores = torch.empty(logits.shape)
    sampler.pick(native_matrix(logits), [text or [0]], scores.numpy())
    return scores


def draws(logits, sampler, count):
    """With as many seeds."""
    return np.array(sampler.pick(native_matrix(logits.expand(count, -1)), [[]] * count))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_scores_are_those_of_transformers(dtype):
    torch.manual_seed(0)
    choose = random.Random(0).choice
    for _ in range(120):
        size = choose([1, 7, 300, 5000])
        logits = choose([0.1, 2, 30]) * torch.randn(1, size)
        logits[0, 1:][torch.rand(size - 1) < choose([0, 0.5, 0.999])] = -torch.inf
        logits, text = logits.to(dtype), torch.randint(size + 1, (40,)).tolist()
        sampler = Sampler(
            0,
            temperature=choose([0.3, 0.7, 1, 1.9]),
            top_k=choose([0, 0, 1, 50, 2000]),
            top_p=choose([0, 0.31, 0.9, 0.99, 1]),
            min_p=choose([0, 0, 0.05, 1]),
            repetition_penalty=choose([1, 1.05, 0.5]),
        )
        # Which of several equal tokens min-p keeps for this is up to `torch.topk`.
        sampler.min_kept = choose([1, 4]) if dtype is torch.float32 or not sampler.min_p else 1
        assert torch.equal(scores_of(logits, sampler, text), warped(logits, sampler, text)), sampler


@pytest.mark.parametrize("top_p", [0.25, 0.5, 0.9])
@pytest.mark.parametrize("size", [4, 10, 1024])
def test_top_p_cuts_through_equal_tokens_as_transformers_does(size, top_p):
    logits, sampler = torch.zeros(1, size), Sampler(0, temperature=1, top_p=top_p)
    assert torch.equal(scores_of(logits, sampler), warped(logits, sampler))


@pytest.mark.parametrize("spread", [1, 4])
def test_top_p_of_a_large_vocabulary_differs_only_by_rounding(spread):
    logits = spread * torch.randn(1, 128256, generator=torch.Generator().manual_seed(0))
    sampler = Sampler(0, temperature=0.8, top_p=0.95)
    differs = scores_of(logits, sampler) != warped(logits, sampler)
    assert (logits / 0.8).softmax(1)[differs].sum() < 1e-5


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 30}, {"top_p": 0.8}, {"min_p": 0.03}], ids=lambda it: "".join(it)
)
@pytest.mark.parametrize("varies", ["seed", "position"])
def test_frequencies_are_the_softmax_of_transformers_scores(settings, varies):
    logits = 1.2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(1))
    sampler, count = Sampler(0, seed=5, temperature=0.8, **settings), 20_000
    if varies == "seed":
        tokens = draws(logits, sampler, count)
    else:
        matrix, text = native_matrix(logits), []
        for _ in range(count):
            text += sampler.pick(matrix, [text])
        tokens = np.array(text)
    expected = count * warped(logits, sampler)[0].double().softmax(0).numpy()
    seen = np.bincount(tokens, minlength=600)
    assert not seen[expected == 0].any()
    # The test needs large counts, so the rare tokens join the first common one.
    is_common = expected >= 5
    groups = np.where(is_common, is_common.cumsum() - 1, 0)
    seen, expected = (torch.tensor(np.bincount(groups, it)) for it in (seen, expected))
    chi_square = ((seen - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), chi_square / 2) > 1e-3


def test_similar_logits_mostly_draw_the_same_token():
    torch.manual_seed(0)
    logits, sampler = torch.randn(1, 300), Sampler(0, temperature=1)
    other = logits + 0.3 * torch.randn(1, 300)
    distance = (logits.softmax(1) - other.softmax(1)).abs().sum().item() / 2
    agreed = (draws(logits, sampler, 2000) == draws(other, sampler, 2000)).mean()
    assert agreed > (1 - distance) / (1 + distance)  # the least that shared Gumbel noise gives
