"""`generate` keeps its interface on a fused model, and speculation never changes a token."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch
import transformers

import packmul
from fused_models import (
    FAMILIES,
    assert_same,
    cache_of,
    continued,
    program_runs,
    tokens,
    twins,
    with_cache,
)
from packmul.fusion import choices, drafts, generation, steps

SAMPLING = {"do_sample": True, "temperature": 0.3, "top_k": 5}
REPEATS = tokens(1, 12).repeat(1, 4)


def generate(model, ids, **options):
    torch.manual_seed(3)
    options = {"max_new_tokens": 24, "attention_mask": torch.ones_like(ids)} | options
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"num_beams": 3},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 7},
    ],
    ids=lambda it: next(iter(it), "greedy"),
)
def test_a_padded_batch_gives_the_unfused_tokens(family, options):
    ids = tokens(2, 30)
    mask = (torch.arange(30) >= torch.tensor([[0], [11]])).long()
    ours, theirs = (generate(it, ids, attention_mask=mask, **options) for it in twins(family))
    assert torch.equal(ours.sequences, theirs.sequences)


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("options", [{"guidance_scale": 2.0}, {"prompt_lookup_num_tokens": 4}])
def test_loops_that_call_the_model_themselves(options):
    ours, theirs = (generate(it, REPEATS, **options) for it in twins("mistral"))
    assert torch.equal(ours.sequences, theirs.sequences)


def draft_from(monkeypatch, text):
    """Drafts of every length, of which each third has a wrong token."""

    def propose(self, so_far, most, costs):
        draft = text[len(so_far) :][: min(most, 1 + len(so_far) % 15)]
        if draft and len(so_far) % 3 == 0:
            draft[len(draft) // 2] ^= 1
        return draft, 1 + len(draft)

    monkeypatch.setattr(drafts.NgramDrafts, "propose", propose)


@contextlib.contextmanager
def step_lengths():
    lengths, original = [], steps.Steps.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            steps.Steps, "run", lambda it, new: lengths.append(len(new)) or original(it, new)
        )
        yield lengths


def plainly(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch, step_lengths() as lengths:
        patch.setenv("PACKMUL_SPECULATE", "0")
        output = generate(*arguments, **options)
    assert set(lengths) == {1}
    return output


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_speculation_gives_the_bits_of_plain_decoding(family, options, monkeypatch):
    model, ids = twins(family)[0], tokens(1, 230)
    options = options | {"max_new_tokens": 60}
    expected = plainly(monkeypatch, model, ids, **options)
    draft_from(monkeypatch, expected.sequences[0].tolist())
    with step_lengths() as lengths:
        output = generate(model, ids, **options)
    assert len(lengths) < 30
    assert torch.equal(output.sequences, expected.sequences)
    assert torch.equal(torch.cat(output.logits), torch.cat(expected.logits))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_stop_within_a_draft_leaves_a_cache_to_go_on_from(family, monkeypatch):
    model, ids = twins(family)[0], tokens(1, 58)
    text = plainly(monkeypatch, model, ids).sequences
    draft_from(monkeypatch, text[0].tolist())
    output = generate(
        model, ids, stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] > 62])]
    )
    assert cache_of(output).get_seq_length() == 62
    rest = generate(model, output.sequences, max_new_tokens=19, **with_cache(cache_of(output)))
    assert torch.equal(rest.sequences, text)


def test_a_weight_that_changes_within_a_draft_is_not_missed(monkeypatch):
    def run(how):
        model = twins()[0]

        def change(ids, scores):
            if ids.shape[1] == 25:
                model.model.norm.weight.data = -model.model.norm.weight.data
            return scores

        return how(model, tokens(), logits_processor=[change]).sequences

    expected = run(lambda *args, **options: plainly(monkeypatch, *args, **options))
    draft_from(monkeypatch, generate(twins()[0], tokens()).sequences[0].tolist())
    assert torch.equal(run(generate), expected)


def test_repeats_are_drafted_by_default():
    model = twins()[0]
    packmul.fuse(model)
    script = REPEATS[0].tolist() * 3

    def follow(_, ids):
        return [script[len(ids)]]

    with step_lengths() as lengths:
        output = generate(model, REPEATS, max_new_tokens=90, prefix_allowed_tokens_fn=follow)
    assert output.sequences[0].tolist() == script[:138]
    assert max(lengths) > 1


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_an_assistant_changes_no_token(options, monkeypatch):
    model, assistant = twins()
    expected = plainly(monkeypatch, model, tokens(), **options)
    calls = []
    assistant.register_forward_hook(lambda *_: calls.append(1))
    output = generate(model, tokens(), assistant_model=assistant, **options)
    assert calls
    assert torch.equal(torch.cat(output.logits), torch.cat(expected.logits))


def test_an_assistant_draws_what_the_model_will(monkeypatch):
    model, assistant = twins()
    packmul.fuse(assistant)
    propose, guesses = drafts.AssistantDrafts.propose, []

    def at_no_cost(self, text, most, costs):
        draft = propose(self, text, min(most, 4), costs)
        guesses.append((len(text), draft))
        return draft

    monkeypatch.setattr(drafts.AssistantDrafts, "propose", at_no_cost)
    monkeypatch.setattr(drafts.NgramDrafts, "propose", lambda *_: ([], 1))
    monkeypatch.setattr(drafts.Costs, "pays", lambda *_: True)
    options = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3}
    with packmul.precision("exact"):
        text = generate(model, tokens(), assistant_model=assistant, **options).sequences[0].tolist()
        assert sum(len(draft) for _, draft in guesses) > 15
        assert all(text[start:][: len(draft)] == draft for start, draft in guesses)

        assistant.model.norm.weight.data.fill_(torch.nan)
        output = generate(model, tokens(), assistant_model=assistant, **options)
    assert output.sequences[0].tolist() == text


def test_a_streamer_gets_each_token_once(monkeypatch):
    model, seen = twins()[0], []
    text = plainly(monkeypatch, model, tokens()).sequences[0].tolist()
    draft_from(monkeypatch, text)

    class Streamer:
        def put(self, ids):
            seen.extend(ids.flatten().tolist())

        def end(self):
            seen.append("end")

    generate(model, tokens(), streamer=Streamer())
    assert seen == [*text, "end"]


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("has_dense_head", [False, True])
def test_texts_of_any_lengths_share_a_step(family, has_dense_head, monkeypatch):
    monkeypatch.setattr(steps, "_TOKENS_AHEAD", 20)
    fused, plain = twins(family)
    if has_dense_head:
        fused.lm_head = plain.lm_head = torch.nn.Linear(64, 128)
    packmul.fuse(fused)
    texts = [tokens(1, it, seed=it)[0].tolist() for it in (50, 1, 35)]
    with program_runs() as runs:
        assert_same(*continued(fused, plain, texts))
    assert [length for _, length in runs] == [50, 1, 35]  # the prompts


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_long_prompt_is_read_in_chunks_unless_they_would_show(family, monkeypatch):
    def lengths(**more):
        with program_runs() as runs:
            ours = generate(fused, ids, **options, **more)
        assert_same(torch.cat(ours.logits), torch.cat(generate(plain, ids, **options).logits))
        return [length for _, length in runs if length > 1]

    monkeypatch.setattr(generation, "_PROMPT_CHUNK", 32)
    (fused, plain), ids = twins(family), tokens(2, 70)
    mask = (torch.arange(70) >= torch.tensor([[0], [11]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 3}
    packmul.fuse(fused)
    assert lengths() == [24, 24, 22]
    assert lengths(**with_cache(transformers.DynamicCache(config=fused.config))) == [70]
    assert lengths(inputs_embeds=fused.get_input_embeddings()(ids)) == [70]
    fused.get_input_embeddings().register_forward_hook(lambda *_: None)
    assert lengths() == [70]


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("writer", ["logits_processor", "stopping_criteria"])
def test_the_penalty_sees_what_the_users_code_writes_to_earlier_ids(writer):
    def run(model, **options):
        options["logits_processor"] = [*options.get("logits_processor", ()), penalty]
        return generate(model, tokens(1, 60), **options).sequences

    def write(ids, scores):
        ids[:, :-2] = 7
        return scores if writer == "logits_processor" else torch.tensor([False])

    penalty, (fused, plain) = transformers.RepetitionPenaltyLogitsProcessor(5.0), twins()
    ours = run(fused, **{writer: [write]})
    assert torch.equal(ours, run(plain, **{writer: [write]}))
    assert not torch.equal(ours[:, -2:], run(fused)[:, -2:])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_give_the_bits_of_calls_to_the_model(family, dtype, monkeypatch):
    monkeypatch.setattr(steps, "_TOKENS_AHEAD", 24)
    model, ids = twins(family, dtype)[0], tokens(3, 30)
    mask = (torch.arange(30) >= torch.tensor([[0], [11], [2]])).long()
    packmul.fuse(model)
    with program_runs() as runs:
        ours = generate(model, ids, attention_mask=mask)
    assert len(runs) == 1  # the prompt
    monkeypatch.setattr(generation, "_is_usual", lambda *_: False)
    theirs = generate(model, ids, attention_mask=mask)
    assert torch.equal(torch.cat(ours.logits), torch.cat(theirs.logits))


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 9},
        {"min_length": 30, "max_time": 100.0},
        {"repetition_penalty": 1.2, "min_new_tokens": 5},
        {"return_dict_in_generate": True, "output_scores": True, "repetition_penalty": 1.2},
    ],
    ids=lambda it: "-".join(it),
)
@pytest.mark.parametrize("batch", [1, 4])
def test_stops_and_scores_are_those_of_transformers_loop(options, batch, monkeypatch):
    model, ids = twins()[0], tokens(batch)
    options = options | {"max_new_tokens": 40, "eos_token_id": list(range(3, 128, 12))}
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(model.generate(ids, **options))
        monkeypatch.setattr(generation, "_is_usual", lambda *_: False)
    if "output_scores" in options:
        assert torch.equal(*(torch.cat(it.scores) for it in outputs))
        outputs = [it.sequences for it in outputs]
    assert torch.equal(*outputs)


def warpers(*filters):
    return {"top_k": 0, "logits_processor": list(filters)}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 20, "top_p": 0.7, "repetition_penalty": 1.2},
        {"top_k": 3, "min_new_tokens": 9, "eos_token_id": list(range(1, 60))},
        {"top_k": 0, "top_p": 0.6, "min_p": 0.2, "num_return_sequences": 2},
        {"repetition_penalty": 1.2, "no_repeat_ngram_size": 1, "temperature": 2.0},
        {"temperature": 0.7, "typical_p": 0.5},
        warpers(transformers.TopPLogitsWarper(0.5), transformers.TemperatureLogitsWarper(3.0)),
        warpers(transformers.TopKLogitsWarper(4, filter_value=-2.0)),
        warpers(
            transformers.TopPLogitsWarper(0.1, min_tokens_to_keep=6),
            transformers.MinPLogitsWarper(0.5, min_tokens_to_keep=2),
        ),
    ],
)
def test_samples_come_from_the_scores_of_transformers_processors(options, monkeypatch):
    def run(**more):
        torch.manual_seed(1)
        return model.generate(tokens(2), do_sample=True, max_new_tokens=12, **options, **more)

    model, lists = twins()[0], []
    make = model._get_logits_processor
    monkeypatch.setattr(
        model, "_get_logits_processor", lambda **it: lists.append(make(**it)) or lists[-1]
    )
    output = run(return_dict_in_generate=True, output_scores=True, output_logits=True)
    text = output.sequences
    assert len(output.scores) == text.shape[1] - 20
    for i, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True), 20):
        assert torch.equal(scores, lists[0](text[:, :i], logits))
        assert (scores.gather(1, text[:, i, None]).isfinite() | (text[:, i, None] == 0)).all()
    assert torch.equal(run(), text)
    monkeypatch.setattr(choices, "_WARPERS", {})  # the core then draws from transformers' scores
    assert torch.equal(run(), text)


def test_each_call_and_each_sequence_has_its_own_samples():
    model, options = twins()[0], {"do_sample": True, "num_return_sequences": 3}
    texts = torch.cat([model.generate(tokens(), max_new_tokens=8, **options) for _ in range(2)])
    assert len(texts.unique(dim=0)) == 6
    with pytest.raises(packmul.Error, match="no token is left"):
        generate(model, tokens(), suppress_tokens=list(range(128)), **options)


def test_ids_that_stand_for_no_token_are_never_drafted(monkeypatch):
    model, ids = twins()[0], tokens()
    options = {"inputs_embeds": model.get_input_embeddings()(ids)}
    expected = plainly(monkeypatch, model, ids, **options).sequences
    for placeholder in -100, model.config.vocab_size:
        draft_from(monkeypatch, [*expected[0, :25].tolist(), *[placeholder] * 20])
        assert torch.equal(generate(model, ids, **options).sequences, expected)


@pytest.mark.usefixtures("exact")
def test_the_core_penalizes_a_padded_batch_of_int32(monkeypatch):
    (fused, plain), ids = twins(), tokens(2, 30).int()
    mask = (torch.arange(30) >= torch.tensor([[0], [21]])).long()
    options = {"attention_mask": mask, "repetition_penalty": 3.0}
    expected = generate(plain, ids.long(), **options).sequences
    monkeypatch.setattr(transformers.RepetitionPenaltyLogitsProcessor, "__call__", None)
    torch.testing.assert_close(generate(fused, ids, **options).sequences, expected)


def test_a_call_takes_one_number_from_the_generator():
    model, ids = twins()[0], tokens(4, 9)
    generate(model, ids, do_sample=True)
    following = torch.rand(3)
    torch.manual_seed(3)
    choices.draw_seed()
    assert torch.equal(following, torch.rand(3))


def test_an_infinite_temperature_makes_the_kept_tokens_equal():
    options = {"do_sample": True, "temperature": float("inf"), "output_scores": True}
    output = generate(twins()[0], tokens(), **options)
    assert not torch.cat(output.scores).any()


def test_a_streamer_may_change_a_warper():
    warper = transformers.TopKLogitsWarper(100)

    def put(ids):
        warper.top_k = 100 if ids.ndim == 2 else 1

    model, streamer = twins()[0], SimpleNamespace(put=put, end=lambda: None)
    text = model.generate(
        tokens(), do_sample=True, max_new_tokens=9, streamer=streamer, **warpers(warper)
    )
    assert torch.equal(text, model.generate(text[:, :21], max_new_tokens=8))


@pytest.mark.parametrize("how", ["subclass", "attribute"])
def test_a_streamer_of_transformers_with_the_users_code_may_change_a_weight(how, monkeypatch):
    def run():
        model, texts = twins()[0], []

        def change(*_, **__):
            texts.append(None)
            if len(texts) == 5:
                model.model.norm.weight.data = -model.model.norm.weight.data

        kind = transformers.TextStreamer
        if how == "subclass":
            kind = type("Own", (kind,), {"on_finalized_text": change})
        streamer = kind(SimpleNamespace(decode=lambda _: "a"))
        if how == "attribute":
            streamer.on_finalized_text = change
        return model.generate(tokens(), max_new_tokens=12, streamer=streamer)

    ours = run()
    assert not torch.equal(ours, twins()[0].generate(tokens(), max_new_tokens=12))
    monkeypatch.setattr(generation, "_is_usual", lambda *_: False)
    assert torch.equal(ours, run())


def test_a_prompt_of_embeddings_and_a_hook_that_comes_later(monkeypatch):
    def run():
        model = twins()[0]

        def add_hook(ids, scores):
            if ids.shape[1] == 5:
                model.lm_head.register_forward_hook(lambda _, __, y: -y)
            return scores

        x = model.get_input_embeddings()(tokens())
        return model.generate(inputs_embeds=x, max_new_tokens=12, logits_processor=[add_hook])

    ours = run()
    monkeypatch.setattr(generation, "_is_usual", lambda *_: False)
    assert torch.equal(ours, run())


@pytest.mark.usefixtures("exact")
def test_the_models_own_forward_decides_the_logits(monkeypatch):
    models = twins(final_logit_softcapping=2.0)  # which Llama ignores
    assert_same(*(torch.cat(generate(it, tokens()).logits) for it in models))
    original = type(models[0]).forward

    @functools.wraps(original)
    def forward(*args, **kwargs):
        output = original(*args, **kwargs)
        output.logits[..., ::2] = -100
        return output

    monkeypatch.setattr(type(models[0]), "forward", forward)
    assert (generate(models[0], tokens()).sequences[0, 20:] % 2).all()


def test_a_processor_finds_no_draft_in_the_users_cache(monkeypatch):
    model = twins("mistral")[0]
    cache, surplus = transformers.DynamicCache(config=model.config), set()

    def look(ids, scores):
        surplus.add(cache.get_seq_length() - ids.shape[1])
        return scores + 0 * cache.layers[0].keys.sum()

    draft_from(monkeypatch, [1] * 100)
    generate(model, REPEATS, logits_processor=[look], **with_cache(cache))
    assert surplus == {0}


def test_a_draft_ends_at_the_last_position(monkeypatch):
    model = twins("gpt2", n_positions=40)[0]
    draft_from(monkeypatch, [1] * 100)
    text = model.generate(
        inputs_embeds=model.get_input_embeddings()(tokens()),
        max_new_tokens=100,
        stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] == 20])],
    )
    assert text.shape == (1, 20)
