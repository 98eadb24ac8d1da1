"""What a program was built from. It is checked before every run, so that no change is missed."""

from collections.abc import Callable
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from packmul._storage.storage import Storage

_operands_of = attrgetter("_operands")


class Watch:
    """Facts are kept in flat lists, since a loop in Python would take as long as a small layer."""

    def __init__(self) -> None:
        self._tables: list[dict[Any, Any]] = []
        self._sizes: list[int] = []
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._storages: list[Storage] = []
        self._operands: list[object] = []
        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []
        self._answers: list[tuple[Callable[[], object], object]] = []

    def size(self, table: dict[Any, Any]) -> int:
        self._tables.append(table)
        self._sizes.append(len(table))
        return len(table)

    def item(self, table: dict[str, Any], key: str) -> Any:
        """None if it has no such key."""
        self._holders.append(table)
        self._keys.append(key)
        self._values.append(value := table.get(key))
        return value

    def storage(self, storage: Storage) -> None:
        """Every write gives a storage a new table of operands."""
        self._storages.append(storage)
        self._operands.append(_operands_of(storage))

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
        for name, facts in vars(self).items():
            facts.extend(getattr(other, name))

    def holds(self) -> bool:
        return (
            list(map(len, self._tables)) == self._sizes
            and all(map(is_, map(dict.get, self._holders, self._keys), self._values))
            and all(map(is_, map(_operands_of, self._storages), self._operands))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            and all(question() == answer for question, answer in self._answers)
        )
