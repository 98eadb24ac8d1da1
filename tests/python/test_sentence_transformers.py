"""sentence-transformers as its users write it, on published models, against their float selves."""

import copy

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import packmul
from accuracy import error
from packmul.calibration import budget, driver, measure_importance
from tiny_models import formats

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A man is playing a guitar on the stage, and the crowd sings along with him.",
    "The bank raised its interest rates again.",
    "Rain.",
    "Borrowing money has become more expensive.",
]
PAIRS = [("What does a loan cost?", it) for it in TEXTS]
KINDS = pytest.mark.parametrize("kind", [SentenceTransformer, CrossEncoder])


def load(kind, **options):
    return kind(RERANKER if kind is CrossEncoder else EMBEDDER, device="cpu", **options)


def inputs(model):
    return PAIRS if isinstance(model, CrossEncoder) else TEXTS


def run(model, **options):
    call = model.predict if isinstance(model, CrossEncoder) else model.encode
    return call(inputs(model), convert_to_tensor=True, **options)


def shortened(kind, **options):
    """One layer is quick to calibrate."""
    return load(kind, config_kwargs={"num_hidden_layers": 1}, **options)


def last_layers(name, _):
    return "output.dense" in name or "linear" in name


@KINDS
def test_a_model_packs_as_it_loads_and_loads_as_it_was_saved(kind, tmp_path):
    model = load(kind, model_kwargs={"quantization_config": packmul.PackmulConfig("q8_0")})
    assert len(formats(model)) == 38
    assert error(run(model), run(load(kind))) < 0.04
    model.save(str(tmp_path), create_model_card=False)
    loaded = kind(str(tmp_path), device="cpu")
    assert formats(loaded) == formats(model)
    assert torch.equal(run(loaded), run(model))


@KINDS
def test_texts_give_the_inputs_that_the_library_does_without_padding(kind):
    model = shortened(kind, prompts={"short": "In short: "}, default_prompt_name="short")
    found, rows = measure_importance(model, iter(inputs(model) * 5), progress=False), []
    name, layer = next(it for it in model.named_modules() if it[0].endswith("0.output.dense"))
    layer.register_forward_pre_hook(lambda _, given: rows.append(given[0][0]))
    run(model, batch_size=1)
    assert error(found[f"{name}.weight"], torch.cat(rows).square().mean(0)) < 1e-4


@KINDS
def test_calibration_on_texts_lowers_the_error(kind):
    model, errors = shortened(kind), []
    for options in {}, {"calibration": inputs(model), "method": "gptq"}:
        packed = copy.deepcopy(model)
        packmul.quantize_model(packed, "q4_0", filter=last_layers, progress=False, **options)
        with packmul.precision("exact"):
            errors.append(error(run(packed), run(model)))
    assert errors[1] < errors[0] / 2


def test_a_budget_weighs_a_dense_module_by_the_sentence_embedding(monkeypatch):
    def measure(*args, **options):
        found.update(budget.measure_sensitivities(*args, **options))
        return found

    found = {}
    monkeypatch.setattr(driver, "measure_sensitivities", measure)
    model = shortened(SentenceTransformer)
    model.insert(2, modules.Dense(384, 384))
    packmul.quantize_model(model, bits=5, calibration=TEXTS, filter=last_layers, progress=False)
    assert "2.linear.weight" in formats(model)
    assert found["2.linear.weight"].columns.all()


@pytest.mark.parametrize(
    ("kind", "data", "complaint"),
    [
        (SentenceTransformer, [*TEXTS, None], "item 4 must be one text, not None"),
        (SentenceTransformer, PAIRS, "item 0 must be one text"),
        (CrossEncoder, TEXTS, "item 0 must be a pair of texts"),
    ],
)
def test_data_of_the_wrong_kind_is_refused(kind, data, complaint):
    with pytest.raises(packmul.Error, match=complaint):
        packmul.quantize_model(shortened(kind), "q8_0", calibration=data)
