"""Whole models in training: preparing them, PyTorch's and transformers' loops, and packing them."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import packmul
import tiny_models
from accuracy import error
from packmul import PackedTensor
from packmul.operands.schemes import SCHEMES
from packmul.training import Recipe, TrainingLayer, reuse_weights
from training_layers import Quantizations, expected_products, rounded

TOKENS = torch.randint(1, 100, (8, 9), generator=torch.Generator().manual_seed(2))


def two_layers():
    return nn.Sequential(nn.Linear(70, 40), nn.Tanh(), nn.Linear(40, 5))


def recipes(model):
    return {name: it.recipe for name, it in model.named_modules() if isinstance(it, TrainingLayer)}


def loss_of(model):
    return model(TOKENS, labels=TOKENS, use_cache=False).loss


def gradients(model, call=loss_of):
    model.zero_grad()
    call(model).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("MXFP8", Recipe("mxfp8", "mxfp8", "mxfp8")),
        (("mxfp4", None, "fp8_e5m2"), Recipe("mxfp4", None, "fp8_e5m2")),
        ({"gradient": "nvfp4", "stochastic": True}, Recipe(None, None, "nvfp4", "floor", True)),
        (Recipe("mxint8", scale_rule="ceil"), Recipe("mxint8", None, None, "ceil")),
    ],
)
def test_ways_to_give_a_recipe(given, expected):
    model = two_layers()
    assert packmul.prepare_training(model, given) is model
    assert recipes(model) == {"0": expected, "2": expected}
    assert f"weight={expected.weight}" in repr(model)


def fails_late(name, _):
    return 1 / (name == "0")


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("q4_k", {}, "'q4_k' is no format for training.*mxfp8"),
        (None, {}, "A recipe is"),
        (("mxfp8", "mxfp8"), {}, "A recipe is"),
        (("mxfp8", "mxfp8", "mxfp5"), {}, "the gradient: 'mxfp5'"),
        (("mxfp8", 8, None), {}, "the activation: 8"),
        ({"weights": "mxfp8"}, {}, "'weights' is none of weight"),
        ("mxfp8", {"scale_rule": "up"}, "scale_rule"),
        ({"weight": "mxfp8"}, {"stochastic": "gradient"}, "stochastic"),
        ("mxfp8", {"filter": "0"}, "filter must be"),
        ("mxfp8", {"filter": fails_late}, "ZeroDivisionError.*'2'"),
        ("mxfp8", {"filter": lambda *_: False}, "no linear layer"),
    ],
)
def test_a_bad_recipe_is_refused_before_the_model_is_touched(recipe, options, message):
    model, x = two_layers(), torch.randn(3, 70)
    before = model(x)
    with pytest.raises(packmul.Error, match=message):
        packmul.prepare_training(model, recipe, **options)
    assert type(model[0]) is type(model[2]) is nn.Linear
    assert torch.equal(model(x), before)


def test_filters_give_layers_their_own_recipes():
    model = packmul.prepare_training(two_layers(), "mxfp4", filter=lambda name, _: name == "0")
    assert type(model[2]) is nn.Linear
    packmul.prepare_training(model, "fp8", filter=lambda _, layer: layer.out_features == 5)
    assert [recipe.weight for recipe in recipes(model).values()] == ["mxfp4", "fp8"]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def packed_layer():
    layer = nn.Linear(32, 4)
    packmul.quantize_model(layer, "q8_0", pure=True, progress=False)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(4, 4), "own forward"),
        (lambda: nn.MultiheadAttention(4, 1), "without calling"),
        (lambda: tiny_models.build("mixtral").model.layers[0].mlp.experts, "without calling"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "parametrized"),
        (lambda: nn.LazyLinear(4), "not initialized"),
        (lambda: nn.Linear(4, 4).double(), "float64"),
        (packed_layer, "packed already"),
    ],
)
def test_layers_that_stay_as_they_are_get_a_warning(make, reason):
    model = nn.ModuleDict({"plain": nn.Linear(4, 4), "odd": make()})
    with pytest.warns(UserWarning, match=f"odd: .*{reason}"):
        packmul.prepare_training(model, "mxfp8")
    assert list(recipes(model)) == ["plain"]


@pytest.mark.filterwarnings("ignore:prepare_training leaves")
def test_pytorch_encoder_is_quantized_in_evaluation_too():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, 0, batch_first=True), 1)
    packmul.prepare_training(model, "mxfp4")
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    in_training = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert error(model.eval()(x, src_key_padding_mask=padding), in_training) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_parameters_ties_and_state_dict_are_the_float_models(family, tmp_path):
    model = tiny_models.build(family)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    before = tiny_models.output(model, family)
    packmul.prepare_training(model, "mxfp8")
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert 1e-3 < error(tiny_models.output(model, family), before) < 0.2
    gradients(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny_models.output(type(model).from_pretrained(tmp_path), family), before)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_recipe_without_formats_gives_the_float_models_gradients(family):
    plain = tiny_models.build(family)
    model = packmul.prepare_training(copy.deepcopy(plain), Recipe())
    assert max(map(error, gradients(model), gradients(plain))) < 1e-5


def test_a_tied_weight_gets_the_sum_of_its_gradients():
    table, head = nn.Embedding(50, 70), nn.Linear(70, 50)
    head.weight = table.weight
    model = packmul.prepare_training(nn.Sequential(table, head), "mxfp4")
    tokens, gradient = torch.randint(50, (33,)), torch.randn(33, 50)
    model(tokens).backward(gradient)
    x = table(tokens).detach()
    _, of_x, of_head, _ = expected_products(head.weight, head.bias, x, gradient, head.recipe)
    assert error(table.weight.grad, of_head.index_add(0, tokens, of_x)) < 1e-5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.3, "momentum": 0.9, "fused": True}),
        ("AdamW", {"lr": 0.01, "fused": True}),
        ("Adam", {"lr": 0.01, "foreach": True}),
        ("Adafactor", {"lr": 0.1}),
        ("LBFGS", {"lr": 0.3, "max_iter": 3}),
    ],
)
def test_optimizers_learn_alike_with_and_without_reuse(name, options):
    x, target = torch.randn(33, 70), torch.randn(33, 5) / 2

    def losses(model):
        optimizer = getattr(torch.optim, name)(model.parameters(), **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)

        def closure():
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), target)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return loss.detach()

        for _ in range(20):
            yield float(optimizer.step(closure))
            schedule.step()

    model = packmul.prepare_training(two_layers(), "mxfp8")
    alone = list(losses(copy.deepcopy(model)))
    with reuse_weights(model):
        assert list(losses(model)) == alone
    assert alone[-1] < alone[0] / 5


def test_trainer_accumulates_checkpoints_and_resumes(tmp_path):
    def train(model, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=rows).train(resume)

    model = packmul.prepare_training(tiny_models.build("llama"), "mxfp8", stochastic="gradient")
    resumed, before = copy.deepcopy(model), loss_of(model)
    with Quantizations() as made, reuse_weights(model):
        train(model)
    assert made.count(model.lm_head.weight.shape) == 4
    assert loss_of(model.eval()) < before - 1
    train(resumed, str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_language_model_compiles_whole():
    model = packmul.prepare_training(tiny_models.build("gpt2"), "mxfp8")
    model.loss_type = "ForCausalLM"  # or transformers logs, which breaks the graph
    torch.compiler.reset()
    call = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    assert max(map(error, gradients(model, call), gradients(model))) < 1e-5


@pytest.mark.parametrize("inputs", [128, 150])
@pytest.mark.parametrize("name", SCHEMES)
def test_finishing_keeps_the_values_that_training_used(name, inputs, exact, forbid_dequantize):
    model = nn.ModuleList([nn.Linear(inputs, 131), Conv1D(131, inputs)])
    model[0].weight.data[3] = 0
    packmul.prepare_training(model, {"weight": name, "scale_rule": "ceil"})
    x = torch.randn(5, inputs)
    used = [rounded(it, name, "ceil") for it in (model[0].weight, model[1].weight.T)]
    outputs = [layer(x) for layer in model]
    assert packmul.finish_training(model) is model
    assert [type(layer) for layer in model] == [nn.Linear, Conv1D]
    for weight, values in zip((model[0].weight, model[1].weight.T), used, strict=True):
        assert torch.equal(weight.dequantize(), values.float())
        assert name.startswith(weight.format) or (inputs == 150 and "fp4" in name)
    forbid_dequantize()
    assert max(map(error, (layer(x) for layer in model), outputs)) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_finished_model_saves_and_loads(family, tmp_path, exact):
    model = packmul.prepare_training(tiny_models.build(family), {"weight": "mxfp4"})
    trained = tiny_models.output(model, family)
    packmul.finish_training(model)
    model.tie_weights()
    assert type(model.get_input_embeddings().weight) is nn.Parameter
    assert error(tiny_models.output(model, family), trained) < 1e-5
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert tiny_models.formats(loaded) == tiny_models.formats(model)
    assert error(tiny_models.output(loaded, family), trained) < 1e-5


def test_finishing_keeps_ties_types_and_float_weights():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).bfloat16()
    model[1].weight, master = model[0].weight, model[2].weight
    packmul.prepare_training(model, "mxfp8")
    packmul.prepare_training(model[2], {"activation": "mxfp8"})
    packmul.finish_training(model)
    assert isinstance(model[0].weight, PackedTensor)
    assert model[0].weight.dtype == torch.bfloat16
    assert model[1].weight is model[0].weight
    assert model[2].weight is master
    assert not recipes(model)


def test_finishing_a_model_that_diverged_changes_nothing():
    model = packmul.prepare_training(two_layers(), "mxfp8")
    model[2].weight.data[3, 7] = torch.nan
    with pytest.raises(packmul.Error, match=r"cannot pack 2 .*row 3, column 7"):
        packmul.finish_training(model)
    assert list(recipes(model)) == ["0", "2"]
    assert type(model[0].weight) is nn.Parameter


def test_calls_on_a_model_that_is_not_prepared_say_so():
    with pytest.raises(packmul.Error, match="prepare_training first"):
        packmul.finish_training(two_layers())
    with pytest.raises(packmul.Error, match="prepare_training first"), reuse_weights(two_layers()):
        pass


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "MXFP6_E2M3", "fp8_e4m3"])
def test_formats_have_the_names_that_they_have_in_quantize(name):
    layer = packmul.prepare_training(nn.Linear(64, 8), name)
    assert layer.recipe.gradient == packmul.format_info(name).name
    assert packmul.finish_training(layer).weight.format == packmul.format_info(name).name


def test_an_empty_recipe_gives_the_float_model_back():
    model = packmul.prepare_training(nn.Sequential(nn.Linear(64, 8)), "mxfp4")
    weight = model[0].weight
    packmul.finish_training(packmul.prepare_training(model, {}))
    assert type(model[0]) is nn.Linear
    assert model[0].weight is weight
