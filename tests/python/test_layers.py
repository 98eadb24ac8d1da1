"""Imports point one way: down this list of the package's parts. Those in functions count too."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch

import packmul

#: Parts on one line do not import each other.
LAYERS = [
    "__main__ _unpickling",
    "cli",
    "bench converter compat",
    "pretrained quantizing",
    "integrations",
    "calibration fusion lora training",
    "models",
    "checkpoints",
    "recipe sparse",
    "quantizers",
    "codes integer",
    "blocks",
    "operands tensor",
    "_storage _backends",
    "devices",
    "_base",
    "_native",
]
DEPTHS = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}

ROOT = Path(packmul.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
MODULES = {*FILES, "packmul._native"}


def dotted_names(node):
    """All that is imported, or reached as an attribute of the package."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Attribute | ast.Name):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from dotted_names(child)


def parsed_names(module):
    names = dotted_names(ast.parse(FILES[module].read_text(encoding="utf-8")))
    return [name for name in names if name.startswith("packmul.")]


@pytest.fixture(scope="module")
def imports():
    """Pairs of modules. A name from the package's root counts for the module that it is from."""
    exported = {name.rpartition(".")[2]: name for name in parsed_names("packmul")}
    pairs = set()
    for module in FILES.keys() - {"packmul"}:
        for name in parsed_names(module):
            if (first := name.split(".")[1]) in packmul.__all__:
                name = exported[first]
            while name not in MODULES:
                name = name.rpartition(".")[0]
            if name not in ("packmul", module):
                pairs.add((module.removeprefix("packmul."), name.removeprefix("packmul.")))
    return pairs


def part_of(module):
    return module.partition(".")[0]


def test_each_part_has_a_layer():
    assert {name.split(".")[1] for name in MODULES - {"packmul"}} == DEPTHS.keys()


def test_imports_point_down(imports):
    def is_allowed(importer, imported):
        return importer == imported or DEPTHS[importer] < DEPTHS[imported]

    assert [it for it in imports if not is_allowed(*map(part_of, it))] == []


def test_modules_form_no_cycle(imports):
    needs = defaultdict(set)
    for importer, imported in imports:
        needs[importer].add(imported)
    assert set(TopologicalSorter(needs).static_order()) >= needs.keys()  # it raises on a cycle


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_of_pytorch(source, *, of_objects=True):
    """Its modules' and its objects'. Not the operators', nor methods that a subclass extends."""
    layer, operator = torch.nn.Linear(1, 1), torch.ops.aten.mm.default
    objects = layer, layer.weight, layer.weight.untyped_storage(), operator
    attributes = {"_local_tensor", "_is_param", *(name for it in objects for name in dir(it))}
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = [it for node in imports for it in dotted_names(node) if re.match(r"torch\b", it)]
    roots = {"torch", "dist", "F", *(name.rpartition(".")[2] for name in imported)}
    found = {name for name in imported if any(map(is_private, name.split(".")))}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in roots or owner == "aten":
                is_theirs = not hasattr(torch.ops.aten, node.attr)
            else:
                is_theirs = of_objects and node.attr in attributes and owner != "super()"
            found |= {ast.unparse(node)} if is_theirs and owner != "self" else set()
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C",
        "torch._C.DispatchKey",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "layer.inner._parameters",
        "weight._version",
    ],
)
def test_a_private_name_is_found(source):
    assert private_names_of_pytorch(source)


def test_private_names_of_pytorch_are_in_one_file():
    found = {
        module: private_names_of_pytorch(
            path.read_text("utf-8"), of_objects=path.parent.name != "distributed"
        )
        for module, path in FILES.items()
    }
    assert found.pop("packmul._base.internals")
    assert {module: names for module, names in found.items() if names} == {}


#: The folders of the C++ core. Each may include only those on later lines.
CPP_LAYERS = [
    "cuda program",
    "operators",
    "operands matmul gguf",
    "kernels",
    "weight",
    "quantize",
    "tiles",
    "formats",
]


def test_includes_of_the_core_point_one_way():
    lines = [*CPP_LAYERS, "runtime", "packmul"]
    depths = {folder: depth for depth, line in enumerate(lines) for folder in line.split()}
    source = Path(__file__).parents[2] / "src"
    includes = {
        (path.relative_to(source).parts[0], included)
        for path in source.rglob("*.*")
        for included in re.findall(r'#include "(\w+)/', path.read_text("utf-8"))
    }
    assert ("matmul", "kernels") in includes
    assert not {(a, b) for a, b in includes if a != b and depths[a] >= depths[b]}
