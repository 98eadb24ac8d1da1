"""Streams, graphs and many thread blocks at once, which only a real card has."""

import pytest
import torch
import torch.nn.functional as F

import packmul
from accuracy import error
from device_weights import INPUTS, OUTPUTS, gaussian


@pytest.fixture(autouse=True)
def _needs_cuda(device):
    if device.type != "cuda":
        pytest.skip("PACKMUL_TEST_DEVICE is not cuda")


def passes(x, indices, weight):
    gradient = x[:, :OUTPUTS]
    return (
        F.linear(x[:2], weight),
        F.linear(x, weight),
        gradient @ weight,
        F.embedding(indices, weight),
    )


def assert_passes(results, x, indices, values):
    references = passes(x.cpu().double(), indices.cpu(), values)
    for y, reference in zip(results, references, strict=True):
        assert error(y, reference) <= 0.012


def test_work_runs_on_the_current_stream(format, device):
    weight, values = gaussian(format, device)
    source, x = torch.randn(130, INPUTS).to(device), torch.zeros(130, INPUTS, device=device)
    indices, stream = torch.zeros(2, dtype=torch.int64, device=device), torch.cuda.Stream()
    passes(x, indices, weight)  # loading a kernel for the first time waits for all streams
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # work on another stream would still find the zeros
        x.copy_(source)
        results = passes(x, indices.add_(40), weight)
    stream.synchronize()
    assert_passes(results, source, indices, values)


def captured(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function()
    return graph, results


def test_a_graph_replays_products_and_lookups(format, device):
    weight, values = gaussian(format, device)
    x = torch.zeros(130, INPUTS, dtype=torch.bfloat16, device=device)
    indices = torch.zeros(2, dtype=torch.int64, device=device)
    graph, results = captured(lambda: passes(x, indices, weight))
    x.copy_(torch.randn(130, INPUTS))
    indices.copy_(torch.tensor([82, 17]))
    graph.replay()
    assert_passes(results, x, indices, values)


def test_a_graph_replays_a_backward_pass_with_an_adapter(device):
    weight, values = gaussian("q4_k", device)
    down, up = torch.randn(4, INPUTS), torch.randn(OUTPUTS, 4)
    weight.add_adapter("style", down, up)
    source = torch.zeros(5, INPUTS, device=device)

    def gradient():
        x = source.clone().requires_grad_()
        return torch.autograd.grad(F.linear(x, weight).square().sum() / 2, x)[0]

    graph, result = captured(gradient)
    source.copy_(torch.randn(5, INPUTS))
    graph.replay()
    values += up.double() @ down.double()
    assert error(result, source.cpu().double() @ values.t() @ values) <= 0.02


def test_a_graph_replays_more_picked_experts_than_one_slab_holds(device):
    weight, values = gaussian("q8_0", device, (4, 1024, 1024))
    x, picks = torch.randn(40, 1024, 1).to(device), torch.zeros(40, dtype=torch.int64).to(device)
    graph, y = captured(lambda: torch.bmm(weight[picks], x))
    picks.copy_(torch.randint(4, (40,)))
    graph.replay()
    assert error(y, torch.bmm(values[picks.cpu()], x.cpu().double())) <= 0.012


def test_a_graph_replays_training_with_new_random_numbers(device):
    layer = torch.nn.Linear(96, 64, device=device)
    x = torch.randn(40, 96).to(device)
    expected = F.linear(x, layer.weight, layer.bias).detach().cpu().double()
    packmul.prepare_training(layer, "nvfp4", stochastic=True)
    graph, y = captured(lambda: layer(x).detach())
    total = torch.zeros_like(y)
    for _ in range(100):
        graph.replay()
        total += y
    assert error(total / 100, expected) < 0.25 * error(y, expected)


def test_pinned_tiles_move_without_blocking(device):
    weight, values = gaussian("q4_k", "cpu")
    moved = weight.pin_memory().cuda(non_blocking=True)
    moved.record_stream(torch.cuda.current_stream())
    assert torch.equal(moved.dequantize().cpu(), values.float())


@pytest.mark.parametrize("shape", [(1000, 8192), (4200, 1024)])
def test_products_that_fill_the_card_are_right_and_repeat(device, shape):
    weight, values = gaussian("q4_k", device, shape)
    for rows in (1, 7, 16, 17, 33, 100, 129, 500, 2100):
        x = torch.randn(rows, shape[1]).to(device, torch.bfloat16)
        y, reference = F.linear(x, weight), x.double() @ values.to(device).t()
        assert ((y - reference).norm(dim=1) <= 0.005 * reference.norm(dim=1)).all(), rows
        assert all(torch.equal(F.linear(x, weight), y) for _ in range(20)), rows
