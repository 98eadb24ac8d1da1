"""GGUF's typed values as ordinary Python values.

A value whose type is not the one that `save` would choose for it is read as a subclass of int,
float or list that remembers the type. So a file's values keep their types in any dict.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from packmul._native import Error, max_nesting

# In the order of their ids.
_TYPES = (
    *("u8", "i8", "u16", "i16", "u32", "i32", "f32"),
    *("bool", "string", "array", "u64", "i64", "f64"),
)
_INTEGER_RANGES = {
    **{f"u{bits}": range(2**bits) for bits in (8, 16, 32, 64)},
    **{f"i{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
}
# The first that fits is chosen. llama.cpp wants counts as u32 and lists as i32.
_SCALAR_INTEGERS = ("u32", "i32", "u64", "i64")
_ARRAY_INTEGERS = ("i32", "u32", "i64", "u64")
_UNAMBIGUOUS = frozenset({"f32", "bool", "string", "array"})
# From here on, a double rounds to infinity in f32.
_F32_OVERFLOW = 2.0**128 - 2.0**103


class TypedInt(int):
    gguf_type: str


class TypedFloat(float):
    gguf_type: str


class TypedList(list[Any]):
    #: Of the elements.
    gguf_type: str


def decode(type_id: int, value: Any) -> Any:
    """The Python value of what the extension read."""
    name = _TYPES[type_id]
    typed: TypedInt | TypedFloat | TypedList
    if name == "array":
        element_id, items = value
        name = _TYPES[element_id]
        if name == "array":
            items = [decode(element_id, item) for item in items]
        if items and (name in _UNAMBIGUOUS or name == _ARRAY_INTEGERS[0]):
            return items
        typed = TypedList(items)
    elif name in _UNAMBIGUOUS or name == _SCALAR_INTEGERS[0]:
        return value
    else:
        typed = TypedFloat(value) if name == "f64" else TypedInt(value)
    typed.gguf_type = name
    return typed


def encode(value: Any) -> tuple[int, Any]:
    """The type's id and the value, as the extension takes them."""
    name, (item,) = _encode_all([value], _SCALAR_INTEGERS, None, 0)
    return _TYPES.index(name), item


def type_name(value: Any) -> str:
    """The GGUF type that a value is saved with, such as "u32", "string" or "[f32]"."""
    name = _common_type([value], _SCALAR_INTEGERS)
    if name != "array":
        return name
    items, element = _elements(value)
    return f"[{element or _common_type(items, _ARRAY_INTEGERS)}]"


def _encode_all(
    items: Sequence[Any], integers: Sequence[str], name: str | None, depth: int
) -> tuple[str, list[Any]]:
    """The type that the items share, which is `name` if given, and their values."""
    found = _common_type(items, integers if name not in _INTEGER_RANGES else [name])
    if name is None or not items:
        name = name or found
    elif _family(found) != _family(name) and (_family(found), _family(name)) != (int, float):
        raise Error(f"a list of {name} cannot hold {found}")
    if name == "array":
        if depth == max_nesting:
            raise Error(f"its lists are nested deeper than the limit of {max_nesting}")
        arrays = (_encode_array(item, depth + 1) for item in items)
        return name, [(_TYPES.index(element), values) for element, values in arrays]
    return name, list(map(_family(name), items))


def _encode_array(value: Any, depth: int) -> tuple[str, list[Any]]:
    items, name = _elements(value)
    return _encode_all(items, _ARRAY_INTEGERS, name, depth)


def _elements(value: Any) -> tuple[Sequence[Any], str | None]:
    """An array's items, and their type if the array states one."""
    if isinstance(value, bytes | bytearray):
        return value, "u8"
    if isinstance(value, list | tuple):
        return value, getattr(value, "gguf_type", None)
    return (value.tolist(), _numpy_type(value)) if value.ndim == 1 else (list(value), "array")


def _family(name: str) -> type:
    families = {"f32": float, "f64": float, "bool": bool, "string": str, "array": list}
    return families.get(name, int)


def _common_type(items: Sequence[Any], integers: Sequence[str]) -> str:
    names = {_own_type(item) for item in _representatives(items)}
    if len(names) <= 1 and not names & {"int", "float"}:
        return names.pop() if names else "string"
    if names <= {"int", *_INTEGER_RANGES}:
        least, most = int(min(items)), int(max(items))
        for name in integers:
            if least in _INTEGER_RANGES[name] and most in _INTEGER_RANGES[name]:
                return name
        raise Error(f"{max(least, most, key=abs)} does not fit in {' or '.join(integers)}")
    if names <= {"int", "float", "f32", "f64", *_INTEGER_RANGES}:
        is_wide = "f64" in names or any(_F32_OVERFLOW <= abs(it) < math.inf for it in items)
        return "f64" if is_wide else "f32"
    raise Error(f"a list must hold one type, not {' and '.join(sorted(names))}")


def _representatives(items: Sequence[Any]) -> Iterable[Any]:
    """Enough of the items to show all their types: a vocabulary needs only one."""
    return items[:1] if set(map(type, items)) in ({str}, {int}, {float}) else items


def _own_type(value: Any) -> str:
    """A GGUF type, or "int" or "float" where the value leaves the width open."""
    if isinstance(value, TypedInt | TypedFloat):
        return value.gguf_type
    if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
        return "array" if value.ndim else _numpy_type(value) or _own_type(value.item())
    kinds = {bool: "bool", int: "int", float: "float", str: "string"}
    for kind, name in kinds.items():
        if isinstance(value, kind):
            return name
    if isinstance(value, list | tuple | bytes | bytearray):
        return "array"
    raise Error(f"GGUF holds numbers, booleans, strings and lists, not {type(value).__name__}")


def _numpy_type(value: Any) -> str | None:
    name = f"{value.dtype.kind}{value.dtype.itemsize * 8}"
    return name if name in _TYPES else {"b8": "bool", "f16": "f32"}.get(name)
