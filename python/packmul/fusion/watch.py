"""What a program was built from. It is checked before every run, so that no change is missed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from packmul._native import Facts
from packmul._storage.storage import Storage


class Watch:
    def __init__(self) -> None:
        self._facts: list[tuple[Any, ...]] = []
        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []
        self._answers: list[tuple[Callable[[], object], object]] = []
        self._checker: tuple[int, Facts] | None = None

    def size(self, table: dict[Any, Any]) -> int:
        self._facts.append((table, len(table)))
        return len(table)

    def item(self, table: dict[str, Any], key: str) -> Any:
        """None if it has no such key."""
        self._facts.append((table, key, value := table.get(key)))
        return value

    def attribute(self, holder: object, name: str) -> Any:
        self._facts.append((holder, name, value := getattr(holder, name)))
        return value

    def storage(self, storage: Storage) -> None:
        """Every write gives a storage a new table of operands."""
        self.attribute(storage, "_operands")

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
        for name in "_facts", "_tensors", "_aliases", "_addresses", "_answers":
            getattr(self, name).extend(getattr(other, name))

    def holds(self) -> bool:
        if (checker := self._checker) is None or checker[0] != len(self._facts):
            checker = self._checker = len(self._facts), Facts(self._facts)
        return (
            checker[1].hold()
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            and all(question() == answer for question, answer in self._answers)
        )
