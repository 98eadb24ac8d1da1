"""Distributed checkpoints. A folder's name starts with the number of ranks that wrote it."""

import copy

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor, Shard

import packmul
from ranks.layers import (
    KINDS,
    assert_same_weight,
    case,
    column_wise,
    fsdp,
    packed_linear,
    refused,
    row_wise,
    whole,
)
from ranks.prepared import float_model, loss_of, shard_blocks

STYLES = {"fsdp": fsdp, "columns": column_wise, "rows": row_wise}


def frozen_models(seed):
    """The layer of one row leaves ranks without any. An input order cannot be cut row-wise."""
    for name in ("cut", "uncut"):
        torch.manual_seed(seed)
        kinds = ["input_order"] if name == "uncut" else [k for k in KINDS if k != "input_order"]
        layers = {kind: packed_linear(KINDS[kind], 37) for kind in kinds}
        yield name, nn.ModuleDict(layers | {"one_row": packed_linear(KINDS["input_scale"], 1)})


def sharded(model, style, mesh):
    for layer in model.values():
        STYLES[style](layer, mesh)
    return model


def load(model, path):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=path)
    model.load_state_dict(state)


def assert_same_model(model, reference):
    for name, layer in model.items():
        with case(name):
            assert_same_weight(layer.weight, reference[name].weight)
            if hasattr(layer, "unshard"):
                x = torch.randn(2, 512)
                torch.testing.assert_close(layer(x), reference[name](x))


def check_frozen_weights_load_at_another_world_size(mesh, folder):
    pairs = zip(frozen_models(seed=0), frozen_models(seed=1), strict=True)
    for (name, reference), (_, other) in pairs:
        earlier = sorted(folder.glob(f"[1-{mesh.size() - 1}]-{name}*"))
        assert len(earlier) >= mesh.size() - 1
        for turn, style in enumerate(STYLES if name == "cut" else ("fsdp", "columns")):
            for index, path in enumerate(earlier):
                if index == (turn + 1) % 4:  # some other style reads this one
                    continue
                with case(style, path.name):
                    model = copy.deepcopy(other)
                    if index % 2 == mesh.size() % 2:
                        sharded(model.to("meta"), style, mesh).to_empty(device="cpu")
                    else:
                        sharded(model, style, mesh)
                    load(model, path)
                    assert_same_model(model, reference)
            dcp.save(model.state_dict(), checkpoint_id=folder / f"{mesh.size()}-{name}-{style}")


def check_full_state_dicts_stay_packed(mesh, _):
    reference, other = (dict(frozen_models(seed))["cut"] for seed in (0, 1))
    for style, broadcasts in zip(STYLES, (True, False, True), strict=True):
        with case(style):
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
            model = sharded(copy.deepcopy(other), style, mesh)
            state = {} if broadcasts and mesh.get_local_rank() else reference.state_dict()
            set_model_state_dict(model, state, options=options)
            assert_same_model(model, reference)
            for name, value in get_model_state_dict(model, options=options).items():
                if name.endswith("weight"):
                    assert_same_weight(value, reference.get_parameter(name))


def check_a_save_in_the_background_holds_the_weights_of_its_start(mesh, folder):
    reference, path = packed_linear(KINDS["q4_k"], 800), folder / f"background-{mesh.size()}"
    layer = fsdp(copy.deepcopy(reference), mesh)
    saving = dcp.async_save(layer.state_dict(), checkpoint_id=path)
    shard = layer.weight.to_local()
    shard.copy_(KINDS["q8_0"](torch.randn(shard.shape)))
    saving.result()
    assert (
        sum(file.stat().st_size for file in path.glob("*.distcp")) < 1.1 * reference.weight.nbytes
    )
    load(layer, path)
    assert_same_weight(layer.weight, reference.weight)


def check_a_checkpoint_brings_its_format_and_floats_are_quantized(mesh, folder):
    values, path = torch.randn(37, 512), folder / f"other-{mesh.size()}"
    saved = {"packed": KINDS["q4_k"](values), "floats": values}
    dcp.save(saved, checkpoint_id=path)
    state = {name: fsdp(packed_linear(KINDS["q8_0"], 37), mesh).weight.detach() for name in saved}
    dcp.load(state, checkpoint_id=path)
    assert_same_weight(state["packed"], saved["packed"])
    assert_same_weight(state["floats"], KINDS["q8_0"](values))


def check_shards_that_were_quantized_apart_are_not_joined_wrongly(mesh, folder):
    torch.manual_seed(mesh.get_local_rank())
    shards = DTensor.from_local(packmul.quantize(torch.randn(8, 32), "int8"), mesh, [Shard(1)])
    path = folder / f"apart-{mesh.size()}"
    dcp.save({"weight": shards}, checkpoint_id=path)
    with refused("formats or scales differ"):
        dcp.load(
            {"weight": packmul.quantize(torch.randn(shards.shape), "int8")}, checkpoint_id=path
        )
    with packmul.fallbacks("allow"):
        own = shards.full_tensor().chunk(mesh.size(), 1)[mesh.get_local_rank()]
    assert torch.equal(own, shards.to_local().dequantize())


class Run:
    """Every rank gets the same batch, so that the number of ranks changes no gradient."""

    def __init__(self, model):
        self.model = packmul.prepare_training(model, "mxfp8")
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(self, number):
        x = torch.randn(9, 40, generator=torch.Generator().manual_seed(number))
        loss_of(self.model, x).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def state_dict(self):
        return dict(enumerate(get_state_dict(self.model, self.optimizer)))

    def load_state_dict(self, state):
        parts = {"model_state_dict": state[0], "optim_state_dict": state[1]}
        set_state_dict(self.model, self.optimizer, **parts)


def uninterrupted_run(steps):
    torch.manual_seed(0)
    run = Run(float_model())
    for number in range(1, steps + 1):
        run.step(number)
    return run


def resume(model, folder, steps):
    """The step after the checkpoint of so many, which as many ranks wrote."""
    run = Run(model)
    dcp.load({"run": run}, checkpoint_id=folder / f"{steps}-run")
    found = [whole(p) for p in run.step(steps + 1).model.parameters()]
    torch.testing.assert_close(found, list(uninterrupted_run(steps + 1).model.parameters()))
    return run


def check_training_resumes_at_another_world_size(mesh, folder):
    model = shard_blocks(float_model().to("meta"), mesh).to_empty(device="cpu")
    run = resume(model, folder, mesh.size() - 1)
    dcp.save({"run": run}, checkpoint_id=folder / f"{mesh.size()}-run")


def save_in_one_process(folder):
    for name, model in frozen_models(seed=0):
        dcp.save(model.state_dict(), checkpoint_id=folder / f"1-{name}", no_dist=True)
    dcp.save({"run": uninterrupted_run(1)}, checkpoint_id=folder / "1-run", no_dist=True)


def load_in_one_process(folder):
    resume(float_model(), folder, 3)
    pairs = zip(frozen_models(seed=0), frozen_models(seed=1), strict=True)
    for (name, reference), (_, other) in pairs:
        paths = sorted(folder.glob(f"[23]-{name}-*"))
        assert len(paths) >= 4
        for path in paths:
            model = copy.deepcopy(other)
            load(model, path)
            assert_same_model(model, reference)
