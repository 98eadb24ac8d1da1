"""Models prepared for training, under FSDP2 and DDP."""

import copy
import weakref
from functools import partial
from itertools import product

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import packmul
from packmul.operands.schemes import SCHEMES
from packmul.training import Recipe, quantize_operand, reuse_weights
from ranks.layers import KINDS, case, column_wise, fsdp, packed_linear, refused, whole
from ranks.traffic import Traffic


class Conv1D(nn.Module):
    """As GPT-2's, whose weight is [in, out]."""

    def __init__(self, nx, nf):
        super().__init__()
        self.nx, self.nf = nx, nf
        self.weight = nn.Parameter(torch.randn(nx, nf) / nx**0.5)
        self.bias = nn.Parameter(torch.zeros(nf))

    def forward(self, x):
        return x @ self.weight + self.bias


def float_model():
    """At 2 and 3 ranks its shards are uneven, and cut through blocks. One rank gets no head."""
    return nn.Sequential(
        nn.Sequential(nn.Linear(40, 101), nn.Tanh(), Conv1D(101, 70)),
        nn.Sequential(nn.LayerNorm(70), nn.Linear(70, 200), nn.Tanh(), nn.Linear(200, 33)),
        nn.Linear(33, 1),
    )


def pair(recipe="mxfp8", **options):
    reference = packmul.prepare_training(float_model(), recipe, **options)
    return copy.deepcopy(reference), reference


def shard_blocks(model, mesh, **options):
    for module in (*model[:2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def loss_of(model, x):
    return model(x).float().square().mean()


def assert_same_steps(model, reference, mesh, loss_of=loss_of, steps=2, batch_of=None):
    """After each step the reference takes the model's weights, lest a last bit flip a code."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    for _ in range(steps):
        batch = batch_of() if batch_of else torch.randn(mesh.size(), 9, 40)
        loss_of(model, batch[mesh.get_local_rank()]).backward()
        for x in batch:
            loss_of(reference, x).backward()
        pairs = list(zip(model.parameters(), reference.parameters(), strict=True))
        for found, expected in pairs:
            assert_close(whole(found.grad), expected.grad / mesh.size(), atol=1e-6, rtol=1e-5)
        optimizer.step()
        for found, expected in pairs:
            expected.data.copy_(whole(found.detach()))
            found.grad = expected.grad = None


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def check_gathered_copies_have_the_bits_of_one_process(mesh):
    formats = [name for name in SCHEMES if "e5m2" not in name or name == "mxfp8_e5m2"]
    shapes = (192, 64), (301, 131), (20, 33), (1, 5)
    for turn, (format, shape) in enumerate(product(formats, shapes)):
        rule, stochastic, is_spoilt = ("floor", "ceil")[turn % 3 == 0], turn % 5 < 2, turn % 7 < 2
        with case(format, shape, rule, stochastic, is_spoilt):
            values = torch.randn(shape) * torch.randn(shape[0], 1).mul(2).exp()
            if is_spoilt:
                values[shape[0] // 2, 0], values[shape[0] // 3, -1] = torch.nan, -torch.inf
            layer = nn.Linear(*shape[::-1], bias=False)
            layer.weight.data = values.to(torch.bfloat16 if turn % 2 else torch.float32)
            values = layer.weight.detach().clone()
            packmul.prepare_training(layer, Recipe(format, None, None, rule, stochastic))
            fsdp(layer, mesh).unshard()
            seed = torch.randint(2**62, (3,))[0] if stochastic else None
            copies = quantize_operand(
                values, format, along_columns=True, scale_rule=rule, seed=seed
            )
            for along_rows, expected in zip((True, False), copies, strict=True):
                found = layer.weight.quantized_copy(along_rows)
                assert (found.shape, found.block) == (expected.shape, expected.block)
                assert torch.equal(found.codes, expected.codes)
                assert torch.equal(bits(found.scales), bits(expected.scales))
                assert found.tensor_scale == expected.tensor_scale


def check_fsdp_trains_as_one_process(mesh):
    recipes = "mxfp8", "nvfp4", "fp8_block", ("fp8_row", None, "mxint8"), (None, "mxfp8", None)
    for recipe, reshards in zip(recipes, (None, True, False, True, None), strict=True):
        with case(recipe, reshards):
            model, reference = pair(recipe)
            shard_blocks(model, mesh, reshard_after_forward=reshards)
            assert_same_steps(model, reference, mesh)
            assert {type(p.to_local()) for p in model.state_dict().values()} == {torch.Tensor}


def traffic_of_passes(recipe, mesh, rows, reshards=True):
    model = nn.Sequential(nn.Linear(256, rows), nn.Linear(rows, 256))
    if recipe:
        packmul.prepare_training(model, recipe)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
    with Traffic() as forward:
        loss = loss_of(model, torch.randn(4, 256, requires_grad=True))
    with Traffic() as backward:
        loss.backward()
    return forward.bytes, backward.bytes


def check_each_pass_moves_about_half_the_bytes_of_bf16(mesh):
    limits = dict.fromkeys(("mxfp8", "fp8_row", "fp8_tensor", "fp8_block"), 0.55)
    for rows in (384, 403):
        plain = traffic_of_passes(None, mesh, rows)
        assert min(plain) >= 2 * 2 * 256 * rows
        for format, limit in (limits | {"mxfp4": 0.3, "nvfp4": 0.3}).items():
            for found, expected in zip(traffic_of_passes(format, mesh, rows), plain, strict=True):
                assert 0.25 < found / expected <= limit, (format, rows, found / expected)


def check_a_module_that_stays_unsharded_gathers_no_copy_twice(mesh):
    plain, _ = traffic_of_passes(None, mesh, 403, reshards=False)
    assert max(traffic_of_passes("mxfp8", mesh, 403, reshards=False)) <= 0.55 * plain
    assert traffic_of_passes("fp8_block", mesh, 403, reshards=False)[1] == 0

    model, _ = pair()
    shard_blocks(model, mesh, reshard_after_forward=False).set_reshard_after_backward(False)
    loss_of(model, torch.randn(9, 40)).backward()
    with Traffic() as again:
        loss_of(model, torch.randn(9, 40)).backward()
    assert again.bytes == 0


def check_recomputing_gathers_one_more_copy(mesh):
    def traffic(format):
        layer = nn.Linear(256, 384, dtype=torch.bfloat16)
        block = nn.Sequential(
            packmul.prepare_training(layer, format) if format else layer, nn.Tanh()
        )
        block = fsdp(checkpoint_wrapper(block), mesh)
        with Traffic() as step:
            loss_of(block, torch.randn(4, 256).bfloat16().requires_grad_()).backward()
        return step.bytes

    assert 0.75 < traffic("mxfp8") / traffic(None) < 0.8


def check_weights_gathered_as_floats_are_neither_reused_nor_packed(mesh):
    """FSDP2 refills them without counting a write, and would drop a packed one."""
    reference = packmul.prepare_training(nn.Linear(48, 48, bias=False), "mxfp8")
    layer, x = copy.deepcopy(reference), torch.randn(4, 48)
    fully_shard(layer, mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    with reuse_weights(layer), torch.no_grad():
        for _ in range(8):
            assert torch.equal(layer(x), reference(x))
            assert layer._reused is None  # the values differ only if an address comes again
            layer.reshard()
            for one in (layer, reference):
                one.weight.mul_(1.3)
    layer.unshard()
    with refused("it is sharded"):
        packmul.finish_training(layer)


def check_no_copy_outlives_its_pass(mesh):
    layer, codes = fsdp(packmul.prepare_training(nn.Linear(40, 70), "mxfp8"), mesh), []
    layer.register_forward_pre_hook(
        lambda module, _: codes.append(weakref.ref(module.weight.quantized_copy(True).codes))
    )
    y = layer(torch.randn(2, 40, requires_grad=True))
    y.register_hook(lambda _: codes.append(weakref.ref(layer.weight.quantized_copy(False).codes)))
    assert codes[0]() is None
    y.sum().backward()
    assert codes[1]() is None


def check_activation_checkpoints_inside_and_around_fsdp(mesh):
    def around(model, x, reentrant):
        x = x.detach().requires_grad_()
        return checkpoint(model, x, use_reentrant=reentrant).square().mean()

    for reentrant in (False, True):
        model, reference = pair()
        shard_blocks(model, mesh)
        assert_same_steps(model, reference, mesh, partial(around, reentrant=reentrant))
    model, reference = pair()
    model[0], model[1] = checkpoint_wrapper(model[0]), checkpoint_wrapper(model[1])
    assert_same_steps(shard_blocks(model, mesh), reference, mesh)


def check_stochastic_weights_are_drawn_anew_and_alike_when_recomputed(mesh):
    def gradient(model, x):
        model.zero_grad()
        loss_of(model, x).backward()
        return whole(next(model.parameters()).grad)

    plain, recomputing = pair(Recipe("mxfp4", stochastic=True))
    recomputing[1] = checkpoint_wrapper(recomputing[1])
    x, found = torch.randn(9, 40), []
    for model in (plain, recomputing):
        torch.manual_seed(1)
        shard_blocks(model, mesh)
        found.append([gradient(model, x), gradient(model, x)])
    assert_close(*found, atol=0, rtol=0)
    assert not torch.equal(*found[0])
    with torch.no_grad():
        assert torch.equal(plain.eval()(x), plain(x))


def check_fsdp_options(mesh):
    model, reference = pair()
    assert_same_steps(
        shard_blocks(model, mesh, offload_policy=CPUOffloadPolicy(False)), reference, mesh
    )

    if torch.__version__ >= "2.16":  # an older one refuses uneven columns, for floats too
        model, reference = pair()
        shard_blocks(model, mesh, shard_placement_fn=lambda p: Shard(int(p.shape == (200, 70))))
        assert_same_steps(model, reference, mesh)

    model, reference = pair()
    shard_blocks(model, mesh, reshard_after_forward=True)
    model.set_modules_to_forward_prefetch([model[0], model[1]])
    model._set_unshard_async_op(True)
    assert_same_steps(model, reference, mesh)

    for sizes in ((1, mesh.size()), (mesh.size(), 1)):
        model, reference = pair()
        hybrid = init_device_mesh("cpu", sizes, mesh_dim_names=("replicas", "shards"))
        assert_same_steps(shard_blocks(model, hybrid), reference, mesh)


def check_mixed_precision_quantizes_the_cast_weights(mesh):
    model, reference = pair()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    shard_blocks(model, mesh, mp_policy=policy)
    x = torch.randn(9, 40)
    loss_of(model, x).backward()
    loss_of(reference.bfloat16(), x.bfloat16()).backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(found.grad), expected.grad.float())


def check_recipes_may_come_after_sharding_and_change(mesh):
    reference = float_model()
    model = shard_blocks(copy.deepcopy(reference), mesh)
    x = torch.randn(3, 40)
    for recipe in ("mxfp8", "fp8_tensor", (None, None, "mxfp8"), "mxfp4"):
        with case(recipe):
            for one in (model, reference):
                packmul.prepare_training(one, recipe)
            assert_same_steps(model, reference, mesh, steps=1)
            with torch.no_grad():  # which leaves the root unsharded
                assert torch.equal(model(x), reference(x))
    model.set_requires_gradient_sync(False)
    loss_of(model, x).backward()
    with refused("between two steps"):
        packmul.prepare_training(model, "mxfp8")(x)


def check_tied_weights(mesh):
    reference = nn.Sequential(
        nn.Embedding(50, 40), *(nn.Linear(40, 40) for _ in range(3)), nn.Linear(40, 50)
    )
    reference[4].weight, reference[2].weight = reference[0].weight, reference[1].weight
    packmul.prepare_training(reference, "mxfp8")
    model = fsdp(copy.deepcopy(reference), mesh)
    assert_same_steps(model, reference, mesh, batch_of=lambda: torch.randint(50, (mesh.size(), 7)))


def check_compiled_blocks(mesh):
    model, reference = pair("nvfp4")
    model[1] = checkpoint_wrapper(model[1])
    for block in model[:2]:
        block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
    assert_same_steps(shard_blocks(model, mesh), reference, mesh)


def check_what_cannot_work_is_refused(mesh):
    layer = fsdp(packmul.prepare_training(nn.Linear(8, 8), "mxfp8"), mesh)
    layer.unshard()
    gathered = layer.weight
    with refused("only quantized copies"):
        gathered.norm()
    layer.reshard()
    with refused("has resharded"):
        gathered.quantized_copy(True)
    with refused("packed already"):
        packmul.prepare_training(fsdp(packed_linear(KINDS["q8_0"], 8), mesh), "mxfp8")
    with refused("tensor parallel"):
        column_wise(packmul.prepare_training(nn.Linear(8, 8), "mxfp8"), mesh)(torch.randn(2, 8))


def check_ddp_trains_as_one_process(mesh):
    model, reference = pair()
    assert_same_steps(DistributedDataParallel(model), reference, mesh)
