"""Multimodal Gemma 3 runs its language model fused, except over the tokens of an image."""

import copy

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
    with_cache,
)
from packmul.fusion import steps

ALL = [0, 1, 2]
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}


@pytest.fixture(autouse=True)
def _inference(exact):
    with torch.no_grad():
        yield


def twins(image_token=127):
    """The model with images ignores the cap on logits."""
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3_text"] | {"final_logit_softcapping": 1.0},
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=image_token,
        initializer_range=0.15,
    )
    fused = transformers.Gemma3ForConditionalGeneration(config).eval()
    fused.model.multi_modal_projector.mm_input_projection_weight.normal_()
    plain = copy.deepcopy(fused)
    packmul.quantize_model(fused, "q8_0", progress=False)
    packmul.quantize_model(plain, "q8_0", fuse=False, progress=False)
    report = packmul.fuse(fused)
    assert (len(report.fused), report.unfused) == (3, {})
    return fused, plain


def prompt(batch=2, image_token=None):
    """As the processor makes it. The last text is padded, and all are longer than the window."""
    ids, images = tokens(batch, 50).clamp(max=126), {}
    mask = torch.ones_like(ids)
    mask[-1, :7] = 0
    if image_token is not None:
        ids[:, 40:44] = image_token
        images["pixel_values"] = torch.randn(batch, 3, 16, 16)
    types = (ids > 126).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, **images}


@pytest.mark.parametrize("dropped", ["", "token_type_ids", "attention_mask"])
@pytest.mark.parametrize("kept", [0, 2])
def test_text_runs_as_one_program(dropped, kept):
    fused, plain = twins()
    inputs = {name: it for name, it in prompt().items() if name != dropped}
    with program_runs() as runs:
        ours, theirs = (it(**inputs, logits_to_keep=kept).logits for it in (fused, plain))
    assert runs == [(ALL, 50)]
    assert_same(ours[:, -43:], theirs[:, -43:])


def test_only_the_call_with_an_image_runs_unfused():
    fused, plain = twins()
    inputs, results = prompt(image_token=127), []
    with program_runs() as runs:
        for model in fused, plain:
            first = model(**inputs)
            longer = {
                name: torch.nn.functional.pad(inputs[name], (0, 5), value=value)
                for name, value in (("attention_mask", 1), ("token_type_ids", 0))
            }
            second = model(tokens(2, 5, 1), **longer, **with_cache(cache_of(first)))
            results.append(torch.cat([first.logits, second.logits], 1))
    assert runs == [(ALL, 5)]
    assert_same(*results)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("image_token", [None, 127, 128])
def test_generation_gives_the_unfused_logits(batch, image_token, monkeypatch):
    inputs, in_core = prompt(batch, image_token), []
    run = steps.CoreSteps.run
    monkeypatch.setattr(steps.CoreSteps, "run", lambda *a: in_core.append(1) or run(*a))
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (it.generate(**inputs, **options) for it in twins(image_token or 127))
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert bool(in_core) == (image_token != 128)  # that one lies beyond the embedding


def test_an_image_in_a_later_chunk_of_the_prompt():
    inputs = prompt(image_token=127)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    fused, plain = twins()
    with program_runs() as runs:
        ours, theirs = (
            it.generate(**inputs, **options, prefill_chunk_size=15) for it in (fused, plain)
        )
    assert [length for _, length in runs] == [15, 15, 5]
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))


def test_hooks_see_what_they_would_without_fusing():
    seen = []
    for model in twins():
        hook = model.model.register_forward_hook(lambda _, __, y: seen.append(y[0].shape[1]))
        model(**prompt(), logits_to_keep=1)
        hook.remove()
        model.model.language_model.register_forward_pre_hook(
            lambda _, __, given: seen.append(sorted(given["attention_mask"])), with_kwargs=True
        )
        model(**prompt())
    assert seen == [50, ["full_attention", "sliding_attention"]] * 2


def test_a_compiled_language_model_gets_its_masks(monkeypatch):
    fused, seen = twins()[0], []

    def compile(call):  # a real trace takes seconds
        return lambda **given: seen.extend(given["attention_mask"]) or call(**given)

    monkeypatch.setattr(torch, "compile", compile)
    fused.model.language_model.compile()
    fused(**prompt())
    assert sorted(seen) == ["full_attention", "sliding_attention"]


def test_the_texts_of_a_server_share_a_pass():
    texts, (fused, plain) = [tokens(1, it)[0].clamp(max=126).tolist() for it in (40, 3)], twins(127)
    packmul.fuse(fused)
    with program_runs() as runs:
        assert_same(*continued(fused, plain, texts))
    assert [length for _, length in runs] == [40, 3]  # the prompts
