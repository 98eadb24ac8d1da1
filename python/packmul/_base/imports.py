"""Acts once another library is imported, so that importing packmul need not import it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

Action = Callable[[ModuleType], object]


def after_import(name: str, action: Action) -> None:
    """Calls `action` with the module: now if it is imported, else as soon as it is."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
        return
    _WATCHER.waiting[name] = action
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


class _Watcher:
    """It finds nothing itself: it asks the other finders."""

    def __init__(self) -> None:
        self.waiting: dict[str, Action] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (action := self.waiting.pop(name, None)) is None:
            return None
        try:
            spec = find_spec(name)
        finally:
            self.waiting[name] = action  # a module may be looked for and not imported
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            # The loader may serve other modules too.
            if module.__name__ == name and self.waiting.pop(name, None) is not None:
                action(module)

        loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_WATCHER = _Watcher()
