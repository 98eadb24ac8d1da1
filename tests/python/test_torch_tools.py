"""PyTorch's own tools, on a packed model against its dense twin."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import packmul

pytestmark = [
    pytest.mark.usefixtures("exact"),
    pytest.mark.filterwarnings("ignore::packmul.DeltaWarning"),
]


@pytest.fixture
def models():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64))
    dense = copy.deepcopy(model)
    packmul.quantize_model(model, "q4_k", pure=True, progress=False)
    dense.load_state_dict(model.state_dict())
    return model, dense


def pruned(model, x):
    prune.remove(prune.l1_unstructured(model[0], "weight", 0.3), "weight")
    return model(x), model[0].weight == 0


def through_one_vector(model, x):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector * 2, model.parameters())
    return model(x)


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        return model(x), counter.get_total_flops()


def averaged(model, x):
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        average.update_parameters(model)
    return average(x)


def renormalized(model, x):
    rows = F.embedding(torch.tensor([1, 3]), model[0].weight, max_norm=0.1)
    return rows, model(x)


TOOLS = {
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jacobian": lambda model, x: torch.func.jacrev(model)(x[0]),
    "checkpoint": lambda model, x: torch.autograd.grad(
        checkpoint(model, x.requires_grad_(), use_reentrant=False).sum(), x
    ),
    "make_fx": lambda model, x: make_fx(model)(x)(2 * x),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "weight_norm": lambda model, x: parametrizations.weight_norm(model[0])(x),
    "spectral_norm": lambda model, x: parametrizations.spectral_norm(model[0])(x),
    "prune": pruned,
    "parameters_to_vector": through_one_vector,
    "flop counter": counted,
    "averaging": averaged,
    "max_norm": renormalized,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_gives_the_dense_result(models, tool):
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(TOOLS[tool](model, torch.randn(3, 256)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_collectives_leave_a_weight_packed_or_change_it(models):
    (model, dense), x, values = models, torch.randn(3, 256), torch.randn(256, 256)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_close(nn.parallel.DistributedDataParallel(model)(x), dense(x))
        dist.broadcast(model[0].weight, 0)
        assert model[0].weight.format == "q4_k"
        dist.scatter(model[0].weight, [values])
    finally:
        dist.destroy_process_group()
    assert torch.equal(model[0].weight.dequantize(), values)
