"""Frozen packed weights under FSDP2, tensor parallelism and DDP."""

import copy
import gc
import weakref
from functools import partial
from itertools import product

import torch
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import packmul
from ranks.layers import (
    KINDS,
    assert_same_weight,
    case,
    column_wise,
    fsdp,
    held_bytes,
    packed_linear,
    packer,
    refused,
    row_wise,
    whole,
)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def output_and_gradient(layer, x):
    x = x.detach().requires_grad_()
    y = whole(layer(x))
    y.square().sum().backward()
    return y, whole(x.grad)


def assert_same_products(layer, reference, x, prepare=lambda x: x):
    expected = output_and_gradient(reference, x)
    assert_close(output_and_gradient(layer, prepare(x)), expected, atol=2e-5, rtol=1e-4)


def assert_trains_as_one_process(model, reference, mesh, loss_of, batches):
    """Each rank gets its part of each batch."""
    for one in (model, reference):
        optimizer = torch.optim.SGD([p for p in one.parameters() if p.requires_grad], lr=0.5)
        for batch in batches:
            own = batch if one is reference else batch.chunk(mesh.size())[mesh.get_local_rank()]
            loss_of(one, own).backward()
            optimizer.step()
            optimizer.zero_grad()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        if isinstance(expected, packmul.PackedTensor):
            assert_same_weight(found, expected)
        else:
            assert_close(whole(found), expected)


def check_fsdp_gathers_every_format(mesh):
    """Shards of 47 or 48 rows are whole tiles at 3 ranks, and those of 31 or 32 at 2."""
    rows = 16 * mesh.size() - 1
    for format in packmul.formats():
        with case(format):
            pack = KINDS["sparse"] if format == "sparse_int8" else packer(format)
            reference = packed_linear(pack, rows, 256)
            layer = fsdp(copy.deepcopy(reference), mesh)
            layer.unshard()
            assert torch.equal(layer.weight.dequantize(), reference.weight.dequantize())


def check_fsdp_holds_a_share_and_multiplies_as_one_process(mesh):
    for (kind, pack), rows in product(KINDS.items(), (96, 100, 2)):
        with case(kind, rows):
            reference = packed_linear(pack, rows)
            layer = fsdp(copy.deepcopy(reference), mesh)
            for _ in range(2):
                assert_same_products(layer, reference, torch.randn(5, 512))
            assert_same_weight(layer.weight, reference.weight)
            if rows == 96:
                assert held_bytes(layer.weight) <= 1.1 * held_bytes(reference.weight) / mesh.size()


def check_fsdp_keeps_no_whole_weight_between_the_passes(mesh):
    layer, tiles = packed_linear(KINDS["q4_k"], 100), []
    tiles.append(weakref.ref(layer.weight._storage.tiles))
    fsdp(layer, mesh)
    layer.register_forward_pre_hook(lambda m, _: tiles.append(weakref.ref(m.weight._storage.tiles)))
    y = layer(torch.randn(2, 512, requires_grad=True))
    gc.collect()
    assert [alive() for alive in tiles] == [None, None]
    y.sum().backward()

    layer.unshard()
    gathered = layer.weight
    with refused("would lose this change"):
        gathered += 1
    layer.reshard()
    with refused("has resharded"):
        gathered.dequantize()


def check_fsdp_shards_other_shapes(mesh):
    spanning = packmul.quantize(torch.randn(45, 256), "q4_k").to_blocks()
    weights = [
        packmul.quantize(torch.randn(5, 20, 64), "q4_0"),
        packmul.quantize(torch.randn(4, 16, 48), "int4", group_size=32),
        packmul.quantize(torch.randn(20, 64, 1, 1), "q8_0"),
        packmul.quantize(torch.randn(20, 40, 1, 1), "int8"),
        packmul.quantize(torch.randn(21, 50), "f16"),
        packmul.quantize(torch.randn(192), "q8_0"),
        packmul.quantize(torch.randn(60, 64), "q4_0")[20:40],
        packmul.from_blocks(spanning[:30], "q4_k", (24, 320)),
    ]
    for weight in weights:
        with case(weight):
            module = nn.Module()
            module.weight = nn.Parameter(weight, False)
            fsdp(module, mesh).unshard()
            assert_same_weight(module.weight, weight)
            module.reshard()
            assert_same_weight(module.weight, weight)


def check_fsdp_refuses_what_it_cannot_shard(mesh):
    blocks = packmul.quantize(torch.randn(25, 256), "q4_k").to_blocks()
    with refused("cut through the blocks"):
        fsdp(packed_linear(lambda _: packmul.from_blocks(blocks, "q4_k", (20, 320)), 20), mesh)
    with refused(r"only Shard\(0\)"):
        fsdp(
            packed_linear(KINDS["q8_0"], 8, 768),
            mesh,
            shard_placement_fn=lambda p: Shard(p.ndim - 1),
        )
    layer = packed_linear(KINDS["q8_0"], 8)
    layer.weight.add_adapter("style", torch.randn(2, 512), torch.randn(8, 2))
    with refused("adapters of its own"):
        fsdp(layer, mesh)
    torch.manual_seed(mesh.get_local_rank())
    with refused("same packed model"):
        fsdp(packed_linear(KINDS["input_scale"], 8), mesh)(torch.randn(1, 512))


def check_fsdp_follows_mixed_precision_and_casts(mesh):
    reference, x = packed_linear(KINDS["q4_k"], 50), torch.randn(3, 512)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    mixed = fsdp(copy.deepcopy(reference), mesh, mp_policy=policy)
    cast = fsdp(copy.deepcopy(reference), mesh).bfloat16()
    expected = reference.bfloat16()(x.bfloat16())
    assert torch.equal(mixed(x), expected)
    assert torch.equal(cast(x.bfloat16()), expected)


def adapted_model():
    sizes = ("q4_k", 100, 512), ("sparse", 64, 100), ("input_scale", 7, 64)
    return nn.Sequential(*(Adapted(packed_linear(KINDS[kind], *size)) for kind, *size in sizes))


def check_adapters_train_under_fsdp(mesh):
    def recomputed_loss(model, x):
        return checkpoint(model, x, use_reentrant=False).square().mean()

    for loss_of in (lambda model, x: model(x).square().mean(), recomputed_loss):
        reference = adapted_model()
        model = copy.deepcopy(reference)
        for module in (*model, model):
            fsdp(module, mesh)
        assert_trains_as_one_process(model, reference, mesh, loss_of, torch.randn(3, 6, 512))


def check_peft_trains_a_language_model_under_fsdp(mesh):
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    base = transformers.LlamaForCausalLM(config)
    packmul.quantize_model(base, "q4_0", pure=True)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(base, lora)
    model = copy.deepcopy(reference)
    for module in (*model.base_model.model.model.layers, model):
        fsdp(module, mesh)
    batches = torch.randint(101, (2, 4, 9))
    assert_trains_as_one_process(model, reference, mesh, lambda m, x: m(x, labels=x).loss, batches)


def check_ddp_starts_from_the_first_ranks_weights(mesh):
    reference = adapted_model()
    torch.manual_seed(mesh.get_local_rank())
    model = DistributedDataParallel(adapted_model())
    batches = torch.randn(2, 6, 512, generator=torch.Generator().manual_seed(1))
    assert_trains_as_one_process(model, reference, mesh, lambda m, x: m(x).square().mean(), batches)


def check_replicate_takes_packed_weights(mesh):
    for rows in (1, 37):
        reference = packed_linear(KINDS["q4_k"], rows)
        assert_same_products(replicate(copy.deepcopy(reference)), reference, torch.randn(2, 512))


def check_tensor_parallel_layers_hold_a_share_and_multiply_as_one_process(mesh):
    """At 3 ranks, 512 inputs are cut within blocks."""
    styles = (column_wise, Replicate()), (row_wise, Shard(1))
    for (kind, pack), (style, inputs), source in product(KINDS.items(), styles, (0, None)):
        if source is None and kind not in ("q4_k", "int4"):
            continue
        with case(kind, style.__name__, source):
            reference = packed_linear(pack, 95, {"q4_k": 2048, "sparse": 1536}.get(kind, 512))
            x = torch.randn(5, reference.in_features)
            layer = copy.deepcopy(reference)
            if source is not None and mesh.get_local_rank() != source:
                layer.weight = nn.Parameter(layer.weight.scaled(2), False)
            if kind == "input_order" and style is row_wise:
                with refused("input order"):
                    style(layer, mesh, src_data_rank=source)
                continue
            style(layer, mesh, src_data_rank=source)
            spread = partial(distribute_tensor, device_mesh=mesh, placements=[inputs])
            assert_same_products(layer, reference, x, spread)
            assert_same_weight(layer.weight, reference.weight)
            assert held_bytes(layer.weight) <= 1.7 * held_bytes(reference.weight) / mesh.size()


def check_other_layouts_are_distributed(mesh):
    stack = packmul.quantize(torch.randn(4, 20, 128), "q4_0")
    transposed = packmul.quantize(torch.randn(50, 160), "int4", group_size=32).t()
    few_rows = packmul.quantize(torch.randn(2, 64), "q8_0")
    cases = [(stack, Shard(0)), (stack, Shard(2)), (stack, Replicate()), (few_rows, Shard(0))]
    for weight, placement in [*cases, (transposed, Shard(0)), (transposed, Shard(1))]:
        with case(weight, placement):
            shards = distribute_tensor(weight, mesh, [placement])
            expected = distribute_tensor(weight.dequantize(), mesh, [placement], src_data_rank=None)
            assert torch.equal(shards.to_local().dequantize(), expected.to_local())
            assert_same_weight(shards, weight)


def check_rows_that_two_meshes_cut_are_distributed(mesh):
    placement = _StridedShard(0, split_factor=2)
    for kind, pack in KINDS.items():
        with case(kind):
            weight = pack(torch.randn(37, 512))
            shards = distribute_tensor(weight, mesh, [placement])
            expected = distribute_tensor(weight.dequantize(), mesh, [placement], src_data_rank=None)
            assert torch.equal(shards.to_local().dequantize(), expected.to_local())
            if torch.__version__ >= "2.16":  # an older one cannot gather these, nor floats
                assert_same_weight(shards, weight)


def check_a_tensor_parallel_block_also_runs_under_fsdp(mesh):
    reference = nn.Sequential(
        nn.Embedding(50, 512),
        packed_linear(KINDS["q4_k"], 192),
        nn.ReLU(),
        packed_linear(KINDS["q8_0"], 40, 192),
    )
    reference[0].weight = nn.Parameter(KINDS["q8_0"](reference[0].weight), False)
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "1": ColwiseParallel(),
        "3": RowwiseParallel(),
    }
    tokens = torch.randint(50, (2, 6))
    for sizes in ((1, mesh.size()), (mesh.size(), 1)):
        both = init_device_mesh("cpu", sizes, mesh_dim_names=("data", "tensor"))
        model = parallelize_module(copy.deepcopy(reference), both["tensor"], plan)
        assert_close(model(tokens), reference(tokens))
        fsdp(model, both["data"])
        for _ in range(2):
            assert_close(model(tokens), reference(tokens))
