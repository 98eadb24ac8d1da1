"""Reaches other libraries late, so that importing packmul need not import them."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from packmul._native import Error

Action = Callable[[ModuleType], object]


def import_optional(module: str, purpose: str) -> Any:
    package = module.partition(".")[0]
    if complaint := _too_old(package):
        raise Error(f"{purpose} needs {complaint}")
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {package} (pip install -U {package}): {error}") from error


def lazy_names(
    package: str, homes: Mapping[str, Sequence[str]], submodules: Sequence[str] = ()
) -> Callable[[str], Any]:
    """A module's `__getattr__`. `homes` has the names that it takes from each module of packmul."""
    home_of = {name: home for home, names in homes.items() for name in names}

    def load(name: str) -> Any:
        if name in submodules:
            return import_module(f"{package}.{name}")
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(f"packmul.{home_of[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return load


@cache
def oldest_versions() -> dict[str, str]:
    """As pyproject.toml's extras declare them. Empty where packmul runs without being installed."""
    from importlib import metadata

    from packaging.requirements import Requirement

    try:
        requirements = map(Requirement, metadata.requires("packmul") or ())
    except metadata.PackageNotFoundError:
        return {}
    optional = (it for it in requirements if "extra" in str(it.marker))
    return {
        it.name: bound.version
        for it in optional
        for bound in it.specifier
        if bound.operator == ">="
    }


def _too_old(package: str) -> str | None:
    from importlib import metadata

    from packaging.version import Version

    if (oldest := oldest_versions().get(package.replace("_", "-"))) is None:
        return None
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
    if Version(Version(found).base_version) >= Version(oldest):
        return None
    return f"{package} {oldest} or later (pip install -U {package}), and {found} is installed"


def after_import(name: str, action: Action) -> None:
    """Calls `action` with the module: now if it is imported, else as soon as it is."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
        return
    _WATCHER.waiting.setdefault(name, []).append(action)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def plug(name: str, plug_into: Action) -> None:
    """Extends a module once it is imported. A release that lacks what we extend still imports."""

    def try_to(module: ModuleType) -> None:
        if complaint := _too_old(name.partition(".")[0]):
            warnings.warn(f"packmul needs {complaint}", stacklevel=1)
        try:
            plug_into(module)
        except (AttributeError, ImportError) as error:
            warnings.warn(f"packmul cannot plug into this {name}: {error}", stacklevel=2)

    after_import(name, try_to)


class _Watcher:
    """It finds nothing itself: it asks the other finders."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Action]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (actions := self.waiting.pop(name, None)) is None:
            return None
        try:
            spec = find_spec(name)
        finally:
            self.waiting[name] = actions  # a module may be looked for and not imported
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            # The loader may serve other modules too.
            if module.__name__ == name:
                for action in self.waiting.pop(name, ()):
                    action(module)

        loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_WATCHER = _Watcher()
