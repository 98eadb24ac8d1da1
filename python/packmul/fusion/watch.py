"""What a program was built from. It is checked before every run, so that no change is missed.

It keeps neither modules nor packed tensors alive, so it can tell when the user drops one.
"""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor, nn

from packmul._native import Facts


class Watch:
    def __init__(self) -> None:
        self._facts: list[tuple[Any, ...]] = []
        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []
        self._answers: list[tuple[Callable[[], object], object]] = []
        self._owners: list[ref[Any]] = []
        #: The way to each dict of a module, by its id.
        self._paths: dict[int, tuple[Any, ...]] = {}
        self._checker: tuple[int, Facts] | None = None

    def reach_through(self, module: nn.Module | None) -> None:
        """To hold its dicts would keep it alive, where a hook or a `forward` refers to it."""
        if module is not None:
            state = vars(module)
            path = self._paths[id(state)] = ref(module), "__dict__"
            tables = {id(it): (*path, name) for name, it in state.items() if isinstance(it, dict)}
            self._paths.update(tables)

    def size(self, table: dict[Any, Any]) -> int:
        self._facts.append((*self._path(table), None, len(table)))
        return len(table)

    def item(self, table: dict[str, Any], key: str) -> Any:
        """None if it has no such key."""
        self._facts.append((*self._path(table), key, self._held(value := table.get(key))))
        return value

    def attribute(self, holder: object, name: str) -> Any:
        self._facts.append((self._held(holder), name, value := getattr(holder, name)))
        return value

    def packed(self, table: dict[str, Any], key: str) -> None:
        """By its place, since `swap_tensors` refuses a tensor that has a weak reference."""
        storage, state = table[key]._storage, (*self._path(table), key, "__dict__")
        # Every write gives a storage a new table of operands. Dicts are the quickest to check.
        self._facts.append((*state, "_storage", "_operands", storage._operands))
        self._facts.append((*state, "_geometry", table[key]._geometry))
        self._owners.append(ref(storage.tiles))

    def memory(self, tensor: Tensor) -> None:
        """Its values may change, since programs read them in place. This keeps them alive."""
        self._tensors.append(tensor)
        self._aliases.append(tensor.detach())
        self._addresses.append(tensor.data_ptr())

    def answer(self, question: Callable[[], Any]) -> Any:
        """For what changes in place. Answers are compared by value."""
        self._answers.append((question, answer := question()))
        return answer

    def include(self, other: "Watch") -> None:
        for name in "_facts", "_tensors", "_aliases", "_addresses", "_answers", "_owners":
            getattr(self, name).extend(getattr(other, name))

    def alarms(self, callback: Callable[[object], None]) -> list[ref[Any]]:
        """For as long as they live, they call back when a module or packed tiles are freed."""
        return [ref(owner, callback) for it in self._owners if (owner := it()) is not None]

    def holds(self) -> bool:
        if (checker := self._checker) is None or checker[0] != len(self._facts):
            checker = self._checker = len(self._facts), Facts(self._facts)
        return (
            checker[1].hold()
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            and all(question() == answer for question, answer in self._answers)
        )

    def _path(self, table: dict[Any, Any]) -> tuple[Any, ...]:
        return self._paths.get(id(table), (table,))

    def _held(self, value: object) -> object:
        if not isinstance(value, nn.Module):
            return value
        self._owners.append(weak := ref(value))
        return weak
