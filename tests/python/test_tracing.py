"""torch.compile and torch.export keep weights packed and give eager's values."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close

import packmul
from older_pytorch import skip_before
from packmul import Error, PackedTensor
from packmul._storage.signature import Signature
from test_fused import CALLS, packed

pytestmark = pytest.mark.filterwarnings("ignore::packmul.DeltaWarning")


@pytest.fixture(autouse=True)
def _strict(exact):
    torch._dynamo.reset()
    with packmul.fallbacks("error"):
        yield


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(512, 256), nn.Linear(256, 512, bias=False)
        self.head.weight = self.embedding.weight
        self.layer, self.convolution = nn.Linear(256, 256), nn.Conv1d(256, 256, 1)
        self.attention = nn.MultiheadAttention(256, 4, batch_first=True)
        packmul.quantize_model(self.eval(), "q4_k", pure=True, progress=False)
        self.layer.weight.add_adapter("a", torch.randn(4, 256) / 8, torch.randn(256, 4) / 8)

    def forward(self, tokens):
        x = self.layer(self.embedding(tokens).to(self.layer.weight.dtype)).relu()
        x = self.convolution(self.attention(x, x, x)[0].mT).mT
        return self.head(x) / self.head.weight.shape[1]


def tokens(*shape):
    return torch.randint(512, shape)


def compiled(function, graphs=None, **options):
    """Runs all of the tracing, and generates no code."""

    def record(graph, inputs):
        if graphs is not None:
            graphs.append(graph)
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=record, bw_compiler=lambda graph, _: make_boxed_func(graph))
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_a_model_compiles_whole(grad_mode):
    model, graphs, batch = Model(), [], tokens(2, 5)
    with grad_mode():
        assert_close(compiled(model, graphs)(batch), model(batch))
    called = {str(node.target) for node in graphs[0].graph.nodes if "packmul" in str(node.target)}
    assert called == {f"packmul.{it}.default" for it in ("convolution", "embedding", "linear")}


def test_one_graph_serves_every_shape():
    model, graphs = Model(), []
    run = compiled(model, graphs, dynamic=True)
    for batch in (tokens(2, 5), tokens(3, 70), tokens(7, 2)):
        with torch.no_grad():
            assert_close(run(batch), model(batch))
    assert len(graphs) == 1


FOLLOWING_THE_INPUT = {
    "expand": lambda w, x: torch.bmm(x[:, None], w[0].t().expand(len(x), -1, -1)),
    "first rows": lambda w, x: F.linear(x, w[0, : len(x)]),
    "later rows": lambda w, x: x + w[1, len(x) : 2 * len(x)].dequantize(),
    "picks": lambda w, x: torch.bmm(w[(x[:, 0] > 0).long()], x[:, :, None]),
    "transposed picks": lambda w, x: torch.bmm(x[:, None], w.mT[(x[:, 0] > 0).long()]),
    "decoded picks": lambda w, x: w[(x[:, 0] > 0).long()][:, 3].clone().dequantize() * x,
}


@pytest.mark.parametrize("name", FOLLOWING_THE_INPUT)
def test_a_view_that_follows_the_input_leaves_it_dynamic(name):
    weight, call, graphs = packed(2, 48, 64), FOLLOWING_THE_INPUT[name], []
    run = compiled(lambda x: call(weight, x), graphs, dynamic=True)
    for rows in (5, 7):
        x = torch.randn(rows, 64, requires_grad=True)
        ys = run(x), call(weight.dequantize(), x)
        assert_close(*ys)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in ys), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


AT_A_TENSOR = {
    "expert": lambda w, x, index: F.linear(x, w[index]),
    "transposed expert": lambda w, x, index: x @ w.mT[index][:, 8:],
    "row": lambda w, x, index: x * w[0][index].dequantize(),
}


@pytest.mark.parametrize("name", AT_A_TENSOR)
def test_a_graph_serves_other_values_of_a_0d_index(name, monkeypatch):
    skip_before("2.16", "may not trace this for dense tensors either")
    weight, call, graphs = packed(3, 48, 64), AT_A_TENSOR[name], []
    run, x = compiled(call, graphs), torch.randn(5, 64, requires_grad=True)
    monkeypatch.setattr("packmul.devices.cpu.to_blocks", lambda _: pytest.fail("it was copied"))
    for index in torch.tensor([1, 0, 2, -1, -3]):
        ys = run(weight, x, index.clone()), call(weight.dequantize(), x, index)
        assert_close(*ys)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in ys), atol=1e-4, rtol=1e-4)
    assert len(graphs) <= 2  # PyTorch tells negative indices from the others


def test_the_default_compiler_with_gradients():
    weight, bias = packed(48, 64), torch.randn(48, requires_grad=True)
    x = torch.randn(2, 5, 64, requires_grad=True)

    def loss(x):
        return (F.linear(x, weight, bias).relu() @ weight).square().sum()

    run = torch.compile(loss, fullgraph=True, dynamic=True)
    assert_close(*(torch.autograd.grad(f(x), (x, bias)) for f in (run, loss)), atol=1e-4, rtol=1e-4)


# A traced graph can neither copy blocks nor take a view at a tensor's index, so these decode.
DECODING = ("broadcast", "expert")


@pytest.mark.parametrize("name", CALLS)
def test_a_product_and_its_gradient_compile(name):
    weight_shape, input_shape, call = CALLS[name]
    dtype = torch.bfloat16 if name.startswith("grouped") else torch.float32  # as PyTorch demands
    weight = packed(*weight_shape).to(dtype)
    x = torch.randn(input_shape, dtype=dtype, requires_grad=True)
    with packmul.fallbacks("allow" if name.startswith(DECODING) else "error"):
        ys = [function(weight, x) for function in (compiled(call), call)]
        assert_close(*ys)
        assert_close(*(torch.autograd.grad(y, x, torch.ones_like(y)) for y in ys))


def test_compiled_code_follows_the_weight_and_the_precision():
    model, graphs, batch = Model(), [], tokens(2, 5)
    run, weight = compiled(model, graphs), model.layer.weight
    changes = [
        (1, lambda: weight.rescale_adapter("a", 3)),
        (2, lambda: weight.remove_adapter("a")),
        (2, lambda: weight.copy_(torch.randn(256, 256) / 16)),
        (3, lambda: weight.add_(0.01)),
        (4, lambda: model.bfloat16()),
    ]
    with torch.no_grad():
        run(batch)
        for count, change in changes:
            change()
            assert_close(run(batch), model(batch))
            assert len(graphs) == count
        model.float()
        with packmul.precision("fast"):
            fast = run(batch)
            assert torch.equal(fast, model(batch))
        assert not torch.equal(fast, model(batch))


def test_views_casts_and_fallbacks_within_a_graph():
    def function(x, weight):
        first, second = weight.chunk(2)
        y = F.linear(x.half(), second.half()) + F.linear(x, first.clone()[:, :])
        return y + weight.dequantize()[:24, 0] + (weight.t() * 2).sum(), weight[3:].t()

    x, weight = torch.randn(3, 64), packed(60, 64)[12:]
    with packmul.fallbacks("allow"):
        actual, expected = compiled(function, dynamic=True)(x, weight), function(x, weight)
    assert_close(actual[0], expected[0])
    assert torch.equal(actual[1].t().to_blocks(), expected[1].t().to_blocks())


@pytest.mark.parametrize("write", [lambda w: w.add_(1), lambda w: w[0].zero_()])
def test_a_write_in_a_graph_raises(write):
    with pytest.raises(Exception, match="cannot be changed in a traced program"):
        compiled(write)(packed(48, 64))


@pytest.mark.parametrize(("strict", "decomposed"), [(False, False), (False, True), (True, False)])
def test_an_exported_program_is_saved_packed(strict, decomposed):
    if decomposed:
        skip_before("2.13", "decomposes matmul only for fixed sizes")
    model, sizes = Model(), {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (tokens(2, 5),), dynamic_shapes=(sizes,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions() if decomposed else program, file)
    assert file.tell() < sum(p.numel() for p in model.parameters()) * 1.5  # float32 takes 4
    file.seek(0)
    batch = tokens(3, 9)
    assert_close(torch.export.load(file).module()(batch), model(batch))


def test_a_new_process_runs_an_exported_program(tmp_path, run_python):
    layer, x = nn.Linear(256, 48), torch.ones(2, 256)
    packmul.quantize_model(layer, "q4_k", pure=True, progress=False)
    torch.export.save(torch.export.export(layer, (x,)).run_decompositions(), tmp_path / "a.pt2")
    code = f"""
        import packmul, torch
        packmul.set_precision("exact")
        print(torch.export.load({str(tmp_path / "a.pt2")!r}).module()(torch.ones(2, 256)).tolist())
    """
    assert run_python(code) == str(layer(x).tolist())


def test_tiles_of_another_layout_are_refused():
    weight = packed(48, 64)
    names, (layout, *rest) = weight.__tensor_flatten__()
    inner, future = (
        {name: getattr(weight, name) for name in names},
        layout.replace("[1,", "[99,", 1),
    )
    with pytest.raises(Error, match="layout 99"):
        PackedTensor.__tensor_unflatten__(inner, (future, *rest), None, None)


OPERATORS = {
    "linear": ((48, 64), lambda: (torch.randn(2, 3, 64), torch.randn(48))),
    "batched_linear": ((2, 48, 64), lambda: (torch.randn(2, 3, 64),)),
    "grouped_linear": ((2, 48, 64), lambda: (torch.randn(5, 64), torch.tensor([2, 5]))),
    "embedding": ((48, 64), lambda: (torch.tensor([[0, 5, 5]]), torch.bfloat16)),
    "dequantize": ((48, 64), lambda: (torch.float32,)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    shape, make_arguments = OPERATORS[name]
    weight, arguments = packed(*shape).add_(0.1), make_arguments()
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.is_floating_point():
            argument.requires_grad_()
    parts, layout = weight._storage.parts(), Signature.of(weight._storage)
    operator = getattr(torch.ops.packmul, name).default
    torch.library.opcheck(
        operator, (list(parts.values()), layout.text(), weight._geometry.numbers(), *arguments)
    )
