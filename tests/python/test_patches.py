"""The functions of other libraries that packmul replaces."""

import sys
import weakref
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

import packmul
from packmul.checkpoints.resuming import unflatten_in_place
from packmul.checkpoints.safetensors import flat
from packmul.integrations import patches

TABLES = [table for name, table in vars(patches).items() if name.startswith(("FOR_", "FROM_"))]
PATCHES = [
    (module, path, replacement)
    for table in TABLES
    for module, replacements in table.items()
    for path, replacement in replacements.items()
]


@pytest.mark.parametrize(("module", "path", "replacement"), PATCHES)
def test_the_replacement_fits_the_installed_library(module, path, replacement):
    found = reduce(getattr, path.split("."), import_module(module))
    original = getattr(found, "fget", getattr(found, "__func__", found))
    assert patches.choose(path, replacement, original) is not original


def test_the_architecture_page_lists_each():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    assert [path for _, path, _ in PATCHES if f"`{path.rpartition('.')[2]}`" not in page] == []


def test_a_library_is_left_alone_until_there_is_a_need(run_python):
    code = """
        import torch, torch.distributed.fsdp
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        def functions():
            ddp = torch.distributed._broadcast_coalesced
            moving = torch.nn.modules.module.is_traceable_wrapper_subclass
            return moving, ddp, FSDPParamGroup.unshard

        def show():
            print(*(int(now is not then) for now, then in zip(functions(), before)), sep="")

        before = functions()
        import packmul

        packmul.PackedTensor, packmul.quantize_model, packmul.training
        show()
        packmul.quantize(torch.randn(2, 32), "q8_0")
        show()
        packmul.prepare_training(torch.nn.Sequential(torch.nn.Linear(64, 64)), "mxfp8")
        show()
    """
    assert run_python(code).split() == ["000", "110", "111"]


def test_a_function_that_was_imported_by_name_still_pickles(run_python):
    code = """
        import pickle, torch, packmul
        from safetensors.torch import save_file

        packmul.quantize(torch.randn(2, 32), "q8_0")
        print(pickle.loads(pickle.dumps(save_file)) is save_file)
    """
    assert run_python(code) == "True"


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", module := ModuleType("library"))
    return module


def test_a_function_that_is_gone_is_named(library):
    library.kept = kept = lambda t: True
    with pytest.warns(UserWarning, match="cannot plug into this library: .* 'gone'"):
        patches.apply({"library": dict.fromkeys(("gone", "kept"), "for_torch.is_swapped")})
    assert library.kept is not kept


def test_a_function_with_other_parameters_is_named_and_still_works(library):
    library.function = lambda module, t: t
    patches.apply({"library": {"function": "for_torch.is_swapped"}})
    with pytest.warns(UserWarning, match=r"library\.function: it takes \['module', 't'\]"):
        assert library.function(None, 7) == 7


@pytest.mark.parametrize(
    "refer", [lambda _: None, torch.t, weakref.ref], ids=["no", "view", "weak"]
)
def test_a_module_converts_whatever_refers_to_its_weight(refer):
    layer = nn.Linear(32, 4)
    weight = layer.weight = nn.Parameter(packmul.quantize(layer.weight, "q8_0"), False)
    weight.note, values, reference = "kept", weight.dequantize(), refer(weight)
    assert layer.bfloat16().weight is weight
    assert (weight.dtype, weight.format, weight.note) == (torch.bfloat16, "q8_0", "kept")
    assert torch.equal(weight.dequantize(torch.float32), values)
    assert layer.to("meta").weight.is_meta
    assert (layer.weight is weight) == (reference is None)


def test_the_hook_in_an_older_pickle_is_not_given_its_module():
    layer, weight = nn.Linear(32, 4, bias=False), packmul.quantize(torch.randn(4, 32), "q8_0")
    layer._register_load_state_dict_pre_hook(unflatten_in_place)
    layer.load_state_dict(flat.flatten({"weight": weight}))
    assert torch.equal(layer.weight, weight.dequantize())
