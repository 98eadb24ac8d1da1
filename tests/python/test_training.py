"""A prepared layer: its three products, what it quantizes and saves, and PyTorch's tools on it."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import packmul
from accuracy import error
from packmul.operands.schemes import SCHEMES
from packmul.training import quantize_operand, reuse_weights
from training_layers import (
    TORCHAO_ELEMENTS,
    TORCHAO_RULES,
    Quantizations,
    assert_same,
    by_torchao,
    expected_products,
    products,
    rounded,
)

BOTH, ROWS, COLUMNS = [True, False], [True], [False]
WEIGHT, INPUT, GRADIENT = (48, 70), (33, 70), (33, 48)


def prepared(recipe="mxfp8", inputs=70, outputs=48, **options):
    return packmul.prepare_training(nn.Linear(inputs, outputs), recipe, **options)


def batch():
    return torch.randn(INPUT), torch.randn(GRADIENT)


def assert_right(layer, x, gradient, call=None):
    expected = expected_products(layer.weight, layer.bias, x, gradient, layer.recipe)
    for result, reference in zip(products(layer, x, gradient, call), expected, strict=True):
        assert result.shape == reference.shape
        assert error(result, reference) < 1e-5


@pytest.mark.parametrize("name", SCHEMES)
def test_products_match_float64_on_the_same_operands(name):
    assert_right(prepared(name, 150, 131), torch.randn(3, 45, 150), torch.randn(3, 45, 131))


@pytest.mark.parametrize("seed", range(40))
def test_any_recipe_on_any_sizes(seed):
    choose = random.Random(seed).choice
    formats = [choose([*SCHEMES, *[None] * 5]) for _ in range(3)]
    inputs, outputs, rows = (choose([1, 2, 15, 16, 31, 33, 64, 97]) for _ in range(3))
    leading = choose([(rows,), (2, rows), (2, 1, rows), ()])
    layer = prepared(formats, inputs, outputs, scale_rule=choose(["floor", "ceil"]))
    assert_right(layer, torch.randn(*leading, inputs), torch.randn(*leading, outputs))


@pytest.mark.parametrize("rule", TORCHAO_RULES)
@pytest.mark.parametrize("name", TORCHAO_ELEMENTS)
def test_products_match_those_of_torchao_operands(name, rule):
    layer = prepared(name, 96, 64, scale_rule=rule)
    x, gradient = torch.randn(32, 96), torch.randn(32, 64)
    expected = expected_products(layer.weight, layer.bias, x, gradient, layer.recipe, by_torchao)
    assert max(map(error, products(layer, x, gradient), expected)) < 1e-5


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "fp8_block", (None, "mxfp8", "mxfp8")])
def test_conv1d_is_a_linear_layer_with_its_weight_transposed(name):
    layer, conv = prepared(name), packmul.prepare_training(Conv1D(48, 70), name)
    conv.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    x, gradient = batch()
    y, of_input, of_weight, of_bias = products(conv, x, gradient)
    results = y, of_input, of_weight.T, of_bias
    assert max(map(error, results, products(layer, x, gradient))) < 1e-6


def test_strided_inputs_and_gradients_are_like_contiguous_ones():
    layer = prepared()
    x, gradient = torch.randn(140, 33).T[:, ::2], torch.randn(48, 33).T
    assert_right(layer, x, gradient)
    assert_right(layer, x, torch.tensor(0.3).expand(GRADIENT))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8", "fp8_tensor"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 8, 4), (3, 0, 4), (3, 8, 0)])
def test_empty_sizes(name, rows, inputs, outputs):
    plain = nn.Linear(inputs, outputs)
    layer = packmul.prepare_training(copy.deepcopy(plain), name)
    x, gradient = torch.randn(2, rows, inputs), torch.ones(2, rows, outputs)
    assert_same(products(layer, x, gradient), products(plain, x, gradient))


def test_results_have_the_types_of_the_float_layer(dtype):
    layer = prepared().to(dtype)
    x, gradient = (it.to(dtype) for it in batch())
    expected = expected_products(layer.weight, layer.bias, x, gradient, layer.recipe)
    for result, reference in zip(products(layer, x, gradient), expected, strict=True):
        assert result.dtype == dtype
        assert error(result, reference) < max(1e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_sets_only_the_type_of_the_output(low):
    layer, (x, gradient) = prepared(), batch()
    y, *gradients = products(layer, x, gradient, torch.autocast("cpu", low)(layer))
    expected = expected_products(layer.weight, layer.bias, x, gradient.to(low), layer.recipe)
    assert y.dtype == low
    assert error(y, expected[0]) < torch.finfo(low).eps
    assert all(it.dtype == torch.float32 for it in gradients)
    assert max(map(error, gradients, expected[1:])) < 1e-5


def test_the_output_may_be_changed_in_place():
    layer, x, gradient = prepared(), torch.randn(3, 11, 70), torch.randn(3, 11, 48)
    in_place = products(layer, x, gradient, lambda x: layer(x).relu_())
    assert_same(in_place, products(layer, x, gradient, lambda x: layer(x).relu()))


@pytest.mark.parametrize(
    ("of_input", "of_weight", "passes"),
    [
        (True, True, [(WEIGHT, BOTH), (INPUT, BOTH), (GRADIENT, BOTH)]),
        (True, False, [(WEIGHT, BOTH), (INPUT, ROWS), (GRADIENT, ROWS)]),
        (False, True, [(WEIGHT, ROWS), (INPUT, BOTH), (GRADIENT, COLUMNS)]),
        (False, False, [(WEIGHT, ROWS), (INPUT, ROWS)]),
    ],
)
def test_only_the_copies_that_are_needed_are_made(of_input, of_weight, passes):
    layer, (x, gradient) = prepared(), batch()
    layer.weight.requires_grad_(of_weight)
    with Quantizations() as made:
        layer(x.requires_grad_(of_input)).backward(gradient)
    assert made.passes == passes
    assert (x.grad is not None, layer.weight.grad is not None) == (of_input, of_weight)
    assert error(layer.bias.grad, gradient.double().sum(0)) < 1e-6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_are_no_backward_copies(mode):
    layer, x = prepared(), torch.randn(INPUT, requires_grad=True)
    with mode(), Quantizations() as made:
        y = layer(x)
    assert made.passes == [(WEIGHT, ROWS), (INPUT, ROWS)]
    assert torch.equal(y, layer(x))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


@pytest.mark.parametrize("wrap", [lambda it: it, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("name", "bits"), [("mxfp8", 8.25), ("mxfp4", 4.25)])
def test_what_is_saved_for_backward_is_packed(name, bits, wrap):
    layer, x, saved = wrap(prepared(name, 64, 32)), torch.randn(128, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        layer(x)
    assert sum(it.nbytes for it in saved) == (128 + 32) * 64 * bits / 8


def fused_step(layer):
    torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step()


def write_without_grad(layer):
    with torch.no_grad():
        layer.weight.mul_(-1.3)


COUNTED_WRITES = {
    "fused": fused_step,
    "in place": write_without_grad,
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(WEIGHT)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(WEIGHT))),
    "state dict": lambda layer: layer.load_state_dict(prepared().state_dict()),
    "new recipe": lambda layer: packmul.prepare_training(layer, "mxfp4"),
}
WRITES = COUNTED_WRITES | {
    "data": lambda layer: layer.weight.data.mul_(-1.3),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(0.3),
}


@pytest.mark.parametrize("write", WRITES)
def test_copies_are_never_stale(write):
    layer = prepared()
    with reuse_weights(layer):
        products(layer, *batch())
    products(layer, *batch())
    WRITES[write](layer)
    assert_right(layer, *batch())


@pytest.mark.parametrize("write", COUNTED_WRITES)
def test_reused_copies_follow_steps_and_counted_writes(write):
    layer = prepared()
    with reuse_weights(layer):
        products(layer, *batch())
        COUNTED_WRITES[write](layer)
        with torch.inference_mode():
            layer(torch.randn(INPUT))
        with Quantizations() as made:
            products(layer, *batch())
        assert made.count(WEIGHT) == 0
        assert_right(layer, *batch())


def test_accumulation_reuses_one_quantization():
    layer, batches = prepared(), [batch() for _ in range(3)]

    def accumulated():
        layer.zero_grad()
        for x, gradient in batches:
            layer(x.requires_grad_()).backward(gradient)
        return layer.weight.grad

    with Quantizations() as made, reuse_weights(layer):
        with reuse_weights(layer):
            accumulated()
        reusing, twin = accumulated(), copy.deepcopy(layer)
    assert made.count(WEIGHT) == 1
    assert torch.equal(reusing, accumulated())
    twin.weight.data.neg_()
    assert_right(twin, *batch())


def test_a_compiled_layer_reuses_its_copies_until_a_step():
    layer, graphs = prepared(), []
    call = compiled(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        with reuse_weights(layer):
            assert_right(layer, *batch(), call)
        layer.weight.data.mul_(1.3)
    (graph,) = graphs
    targets = [node.target for part in graph.modules() for node in part.graph.nodes]
    assert targets.count(torch.ops.packmul.quantize_operand) == 2  # the input and the gradient
    with reuse_weights(layer):
        fused_step(layer)
        assert_right(layer, *batch(), call)
    with reuse_weights(layer):
        COUNTED_WRITES["state dict"](layer)
        assert_right(layer, *batch(), call)


def test_a_weight_may_supply_its_copies():
    asked, other = [], torch.randn(WEIGHT)

    class Supplier(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def quantized_copy(self, along_rows):
            asked.append(along_rows)
            return quantize_operand(other, "mxfp8")[0] if along_rows else None

    layer, (x, gradient) = prepared(), batch()
    _, of_input, *_ = products(layer, x, gradient)
    layer._parameters["weight"] = layer.weight.detach().as_subclass(Supplier)
    y = layer(x.requires_grad_())
    assert asked == [True]
    y.backward(gradient)
    assert asked == [True, False]
    assert error(y, rounded(x, "mxfp8") @ rounded(other, "mxfp8").T + layer.bias) < 1e-5
    assert torch.equal(x.grad, of_input)


def seeded(seed, *arguments):
    torch.manual_seed(seed)
    return products(*arguments)


@pytest.mark.parametrize(
    ("role", "differs"),
    [("weight", [1, 1, 0]), ("activation", [1, 0, 1]), ("gradient", [0, 1, 1]), (True, [1, 1, 1])],
)
def test_stochastic_rounding_follows_the_seed(role, differs):
    layer, (x, gradient) = prepared("mxfp4", stochastic=role), batch()
    first = seeded(1, layer, x, gradient)
    later = products(layer, x, gradient)
    assert [not torch.equal(a, b) for a, b in zip(first, later, strict=True)] == [*differs, 0]
    assert_same(first, seeded(1, layer, x, gradient))
    with reuse_weights(layer):
        assert_right(layer.eval(), x, gradient)


def test_stochastic_rounding_averages_to_the_float_products():
    plain, (x, gradient) = nn.Linear(70, 48), batch()
    layer = packmul.prepare_training(copy.deepcopy(plain), "mxfp4", scale_rule="ceil")
    exact = products(plain, x, gradient)[:3]
    nearest = min(map(error, products(layer, x, gradient), exact))
    packmul.prepare_training(layer, layer.recipe, stochastic=True)
    draws = zip(*(products(layer, x, gradient) for _ in range(64)), strict=True)
    assert max(map(error, (sum(it) / 64 for it in draws), exact)) < nearest / 4


def test_rounding_to_nearest_draws_no_random_numbers():
    layer, (x, gradient) = prepared(), batch()
    state = torch.get_rng_state()
    products(layer, x, gradient)
    assert torch.equal(state, torch.get_rng_state())


def network(**options):
    shared = nn.Linear(40, 40)
    layers = nn.Linear(70, 40), nn.Dropout(0.1), shared, nn.ReLU(), shared, nn.Linear(40, 48, False)
    return packmul.prepare_training(nn.Sequential(*layers), "mxfp4", **options)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reproduces_stochastic_rounding(reentrant):
    model, (x, gradient) = network(stochastic=True), batch()

    def in_two_parts(x):
        for part in (model[:3], model[3:]):
            x = checkpoint(part, x, use_reentrant=reentrant)
        return x

    assert_same(seeded(1, model, x, gradient, in_two_parts), seeded(1, model, x, gradient))
    results = []
    for call in (in_two_parts, model):
        with reuse_weights(model):
            for weight in model.parameters():
                weight.detach().add_(0)  # so that the copies are made inside the checkpoint
            results.append(seeded(1, model, x, gradient, call))
    assert_same(*results)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8", ("fp8_tensor", None, "fp8_block")])
def test_compiles_whole_for_any_batch(name):
    layer = prepared(name)
    call = compiled(layer, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (21, 48, 37):  # PyTorch specializes on a size of 1, so on one block
            assert_right(layer, torch.randn(2, length, 70), torch.randn(2, length, 48), call)


def test_inductor_with_checkpointing_autocast_and_stochastic_rounding():
    model, (x, gradient) = network(stochastic=True), batch()
    del model[1]

    @torch.autocast("cpu")
    def call(x):
        return checkpoint(model, x, use_reentrant=False)

    with torch._inductor.config.patch(fallback_random=True):
        results = seeded(1, model, x, gradient, compiled(call, backend="inductor"))
    assert max(map(error, results, seeded(1, model, x, gradient, call))) < 1e-5


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), through_torch_save]
)
@pytest.mark.parametrize("kind", [lambda: nn.Linear(70, 48), lambda: Conv1D(48, 70)])
def test_copies_of_a_layer_keep_its_recipe(duplicate, kind):
    layer, (x, gradient) = packmul.prepare_training(kind(), "mxfp4", scale_rule="ceil"), batch()
    twin = duplicate(layer)
    assert type(twin) is type(layer)
    assert twin.weight.data_ptr() != layer.weight.data_ptr()
    assert_same(products(twin, x, gradient), products(layer, x, gradient))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_gradient_that_is_not_finite_stays_so(name, bad):
    layer, (x, gradient) = prepared(name, stochastic="gradient"), batch()
    gradient[32, 5] = bad
    _, of_input, of_weight, _ = products(layer, x, gradient)
    assert not of_input[32].isfinite().any()
    assert not of_weight[5].isfinite().any()


def test_a_loss_scaler_skips_steps_until_the_gradients_fit():
    layer, x = packmul.prepare_training(nn.Linear(70, 48, False), "mxfp8"), torch.randn(INPUT)
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), layer.weight.clone()
    scaler, has_moved = torch.amp.GradScaler("cpu", init_scale=2.0**17), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(layer(x).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        has_moved.append(not torch.equal(layer.weight, before))
    assert has_moved == [False, False, True]
    assert layer.weight.isfinite().all()


def test_misuse_of_a_layer_is_named():
    layer, x = prepared(), torch.randn(INPUT, requires_grad=True)
    with pytest.raises(packmul.Error, match=r"70 inputs.*\[33, 48\]"):
        layer(torch.randn(GRADIENT))
    with pytest.raises(packmul.Error, match="float64"):
        layer(x.double())
    with pytest.raises(packmul.Error, match="second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    for unusual in (x.to_sparse(), torch.nested.as_nested_tensor([x, x[1:]], layout=torch.jagged)):
        with pytest.raises(packmul.Error, match="nested or sparse"):
            layer(unusual)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_parameter_without_values_is_refused(name):
    layer = prepared()
    setattr(layer, name, nn.Parameter(getattr(layer, name).to("meta")))
    with pytest.raises(packmul.Error, match="on cpu, and another on meta"):
        layer(torch.randn(INPUT))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_derivatives_are_refused_and_not_zero():
    layer, x = prepared().requires_grad_(False), torch.randn(INPUT)
    with pytest.raises(packmul.Error, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert layer(x).isfinite().all()
        with pytest.raises(packmul.Error, match="forward-mode"):
            layer(torch.autograd.forward_ad.make_dual(x, x))
