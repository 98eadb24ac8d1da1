"""The tensor subclass. What operators do with it is in `packmul.tensor.ops`."""

import copy
from collections.abc import Callable, Sequence
from math import ceil, prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from packmul._base.events import FIRST_PACKED_TENSOR, announce
from packmul._base.formats import has_own_rows, options_of
from packmul._base.internals import DisableTorchFunctionSubclass
from packmul._base.tensors import DTYPES, inverse_permutation
from packmul._native import Error
from packmul._storage import input_orders, input_scales, operators
from packmul._storage.additions import Adapters, Additions
from packmul._storage.geometry import Geometry
from packmul._storage.signature import Signature, plain_context
from packmul._storage.storage import Storage, checked_scale
from packmul.tensor import biases
from packmul.tensor.wrapper import Wrapper, stable_hash

#: The types that a packed tensor may have. Kernels take activations in the first three.
COMPUTE_TYPES = (*DTYPES, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)

#: What `packmul.tensor.ops` answers itself before PyTorch's dispatcher sees the call.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


class PackedTensor(Wrapper):
    """A weight that stays packed, with the shape and float dtype of the values it stands for.

    `packmul.quantize` and `packmul.from_blocks` make one.
    """

    __module__ = "packmul.tensor"

    _storage: Storage
    _geometry: Geometry
    _shape: torch.Size
    _ndim: int
    _dtype: torch.dtype
    _device: torch.device
    _is_concatenation: bool = False
    _is_data: bool = False

    if not TYPE_CHECKING:
        # Models read these on every call, and Tensor's own go through __torch_function__.
        shape = property(attrgetter("_shape"))
        ndim = property(attrgetter("_ndim"))
        dtype = property(attrgetter("_dtype"))
        device = property(attrgetter("_device"))

    def __new__(cls, data: Tensor, requires_grad: bool | None = None) -> "PackedTensor":
        """As `nn.Parameter`: libraries rebuild a parameter p as `type(p)(data, requires_grad)`.

        Dense data, as disk offload reads it back, gives an ordinary parameter.
        """
        if not isinstance(data, Tensor if requires_grad is not None else PackedTensor):
            raise Error("PackedTensor: make one with packmul.quantize or packmul.from_blocks.")
        return torch.nn.Parameter(data, bool(requires_grad))  # type: ignore[return-value]

    @staticmethod
    def _wrap(storage: Storage, geometry: Geometry, dtype: torch.dtype) -> "PackedTensor":
        if geometry.end() > storage.rows * storage.columns:
            raise Error(
                f"a view of shape {list(geometry.shape)} reaches beyond its "
                f"{storage.rows} x {storage.columns} packed weight."
            )
        if FIRST_PACKED_TENSOR:
            announce(FIRST_PACKED_TENSOR)
        shape, strides, offset = geometry
        tensor = PackedTensor._hollow(
            shape, dtype, storage.device, strides=strides, storage_offset=offset
        )
        tensor._bind(storage, geometry, dtype)
        return tensor

    def _bind(self, storage: Storage, geometry: Geometry, dtype: torch.dtype) -> None:
        self._storage = storage
        self._geometry = geometry
        self._shape = torch.Size(geometry.shape)
        self._ndim = len(geometry.shape)
        self._dtype = dtype
        self._device = storage.device

    @property
    def format(self) -> str:
        """The format's name, such as "q4_k" or "int4", without its options."""
        return self._storage.format.base_name

    @property
    def format_options(self) -> dict[str, Any]:
        """The keywords that go with `format`, such as its `group_size`."""
        return options_of(self._storage.format)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The packed size: these values' share of the public bytes, delta and adapters."""
        return ceil(prod(self._geometry.shape) * self._storage.bytes_per_value())

    @property
    def scale(self) -> float:
        """The factor between the blocks' values and this tensor's. `to_blocks` leaves it out."""
        return self._storage.scale

    def scaled(self, factor: float | Tensor) -> "PackedTensor":
        """The values times `factor`, from the same bytes."""
        storage = self._storage.scaled(checked_scale("scaled", factor))
        return PackedTensor._wrap(storage, self._geometry, self.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a new dense tensor, in `dtype` or else in this tensor's own."""
        dtype = self.dtype if dtype is None else dtype
        if torch.compiler.is_compiling():  # tracers must see an operator on the tensor itself
            decoded = dtype if dtype in DTYPES else torch.float32
            values: Tensor = torch.ops.aten.dequantize.self(self.detach().to(decoded))
            return values.to(dtype)
        return operators.dequantize(self._storage, self._geometry, dtype)

    def to_blocks(self) -> Tensor:
        """The public bytes as uint8, with one row of blocks in place of each row of values.

        Where blocks span rows, the result has a row for each block instead. In sparse_int8 it has
        one dimension. Neither `scale` nor `input_scale` is in it.
        """
        if self._storage.additions is not None and self._storage.additions.has_changes:
            raise Error(
                "to_blocks: blocks cannot hold this weight's delta or adapters. Take its base(), "
                "or quantize it again."
            )
        if self._storage.input_order is not None:
            raise Error(
                "to_blocks: blocks cannot hold this weight's input order. Save it to .safetensors, "
                "or quantize it again."
            )
        if (blocks := self._storage.public_bytes("to_blocks", self._geometry)) is not None:
            return blocks.to(self.device)
        if self.ndim > 0 and self.shape[-1] > 1 and self.stride(-1) != 1:
            raise Error(
                "to_blocks: this view's rows are not rows of blocks. If it is transposed, "
                "call t() first."
            )
        format = self._storage.format
        if has_own_rows(format):
            raise Error(
                f"to_blocks: this view's rows are not those that {format.name} has scales for."
            )
        block = format.block_values
        raise Error(f"to_blocks: this view's edges cut through {self.format}'s blocks of {block}.")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        named = {"format": self.format, **self.format_options}
        named |= {"shape": list(self.shape), "dtype": self.dtype}
        notes = [f"{name}={value!r}" for name, value in named.items()]
        if self.scale != 1:
            notes.append(f"scale={self.scale:g}")
        if self._storage.input_scale is not None:
            notes.append("input_scale=True")
        if self._storage.input_order is not None:
            notes.append("input_order=True")
        if self._storage.terms:
            notes.append(f"adapters={list(dict(self._storage.terms))}")
        if self._storage.additions is not None and self._storage.additions.delta is not None:
            notes.append("delta=True")
        if self.device.type != "cpu":
            notes.append(f"device='{self.device}'")
        return f"PackedTensor({', '.join(notes)})"

    # What it carries beside the blocks

    @property
    def input_scale(self) -> Tensor | None:
        """A copy of what divides each input channel of this view, if anything does."""
        if (scale := self._storage.input_scale) is None:
            return None
        for view in self._either_way_round():
            if (along := input_scales.of_columns(scale, view)) is not None:
                return along.clone()
        raise Error("input_scale: this view has no dimension of input channels.")

    def with_input_scale(self, scale: Tensor | float) -> "PackedTensor":
        """These values over `scale`, from the same bytes: `linear` then takes `x / scale`."""
        first, count, length = self._input_channels("with_input_scale")
        new = input_scales.checked("with_input_scale", scale, count).to(self.device)
        storage = self._storage.duplicate()
        if count > 0:
            new = torch.constant_pad_nd(new, (first, length - first - count), 1)
            if storage.input_scale is not None:
                new = new * storage.input_scale
            storage.additions = Additions(input_scale=new, input_order=storage.input_order)
        return PackedTensor._wrap(storage, self._geometry, self.dtype)

    @property
    def input_order(self) -> Tensor | None:
        """A copy of the input channel of each stored column, if they have an order of their own."""
        if (order := self._storage.input_order) is None:
            return None
        for view in self._either_way_round():
            if (along := input_orders.of_columns(order, view)) is not None:
                return along.clone()
        raise Error("input_order: this view's input channels are no range of the stored columns.")

    def with_input_order(self, order: Tensor | Sequence[int]) -> "PackedTensor":
        """Column j as column `order[j]`, from the same bytes: `linear` takes `x[..., order]`."""
        first, count, length = self._input_channels("with_input_order")
        new = input_orders.checked("with_input_order", order, count).to(self.device)
        storage = self._storage.duplicate()
        if count > 0:
            new = input_orders.placed(new, first, length)
            scale, old = storage.input_scale, storage.input_order
            storage.additions = Additions(
                input_scale=None if scale is None else scale[inverse_permutation(new)],
                input_order=new if old is None else new[old],
            )
        return PackedTensor._wrap(storage, self._geometry, self.dtype)

    def _either_way_round(self) -> tuple[Geometry, ...]:
        matrix = self._geometry.without_window()
        return (matrix, matrix.swapped()) if len(matrix.shape) > 1 else (matrix,)

    def _input_channels(self, operation: str) -> tuple[int, int, int]:
        """This view's first, how many it has, and how many the whole weight has."""
        view, storage = self._geometry.without_window(), self._storage
        additions, count = storage.additions or Additions(), view.columns
        if additions.has_changes:
            raise Error(f"{operation}: it takes a weight without a delta or adapters.")
        length = additions.input_channels or (
            count if storage.is_filled_by(view) else storage.columns
        )
        if view.in_rows(length) is None:
            raise Error(f"{operation}: this view's rows are not the weight's. Is it transposed?")
        return view.offset % max(1, length), count, length

    @property
    def delta(self) -> Tensor | None:
        """A copy of the dense change that `+=` or a merge has left beside the blocks."""
        delta = self._storage.additions and self._storage.additions.delta_at(self._geometry)
        return None if delta is None else delta.clone()

    @property
    def adapters(self) -> dict[str, float]:
        """Each low-rank adapter's name and scale."""
        adapters = self._storage.additions and self._storage.additions.adapters
        return {} if adapters is None else adapters.scales()

    def add_adapter(self, name: str, down: Tensor, up: Tensor, scale: float = 1.0) -> None:
        """Adds `scale * up @ down` in place, and keeps it as its two factors."""
        storage, view = self._storage, self._geometry
        if not isinstance(name, str):
            raise Error(f"add_adapter: the name must be a string, not {name!r}.")
        if name in dict(storage.terms):
            raise Error(f"add_adapter: the weight already has an adapter named {name!r}.")
        if len(view.shape) < 2 or any(size != 1 for size in view.shape[2:]):
            raise Error(f"add_adapter: the weight must be a matrix, not {list(view.shape)}.")
        matrix = view.without_window()
        scale = checked_scale("add_adapter", scale)
        new = Adapters.checked(matrix, name, down, up, scale, storage.device)
        if matrix.shape[1] > 1 and matrix.strides[1] != 1:
            matrix, new = matrix.transposed(), new.transposed()

        present = storage.additions and storage.additions.adapters
        values = storage.rows * storage.columns
        row_length = present.row_length if present else max(matrix.strides[0], matrix.shape[1])
        rectangle = matrix.rectangle(row_length)
        if rectangle is None or values % row_length:
            raise Error("add_adapter: the view must be a range of its weight's rows and columns.")
        new = new.placed(rectangle, values // row_length, row_length)
        self._set_adapters("add_adapter", present.joined(new) if present else new)

    def rescale_adapter(self, name: str, scale: float) -> None:
        adapters = self._adapters_with("rescale_adapter", name)
        scale = checked_scale("rescale_adapter", scale)
        self._set_adapters("rescale_adapter", adapters.rescaled(name, scale))

    def remove_adapter(self, name: str) -> None:
        adapters = self._adapters_with("remove_adapter", name)
        self._set_adapters("remove_adapter", adapters.without(name))

    def _adapters_with(self, operation: str, name: str) -> Adapters:
        adapters = self._storage.additions and self._storage.additions.adapters
        if adapters is None or name not in dict(adapters.terms):
            names = list(dict(self._storage.terms))
            raise Error(f"{operation}: the weight has no adapter named {name!r}, only {names}.")
        return adapters

    def _set_adapters(self, operation: str, adapters: Adapters | None) -> None:
        storage = self._storage
        storage.check_is_private(operation)
        storage.additions = (storage.additions or Additions())._replace(adapters=adapters).or_none()

    def base(self) -> "PackedTensor":
        """The values without delta and adapters, from the same bytes."""
        storage = self._storage.duplicate()
        storage.additions = storage.additions and storage.additions.without_changes()
        return PackedTensor._wrap(storage, self._geometry, self.dtype)

    # Copying. `state` has the pickling.

    def __copy__(self) -> "PackedTensor":
        result: PackedTensor = self.detach()  # type: ignore[assignment]
        result.__dict__.update(self._foreign_attributes())
        result.requires_grad_(self.requires_grad)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        # In a state dict, tied weights are separate tensors with one storage.
        copies = memo.setdefault(id(PackedTensor.__deepcopy__), {})
        if (key := (self._storage, self._geometry, self.dtype)) not in copies:
            copies[key] = self.detach().clone()
        result: PackedTensor = copies[key].detach()
        memo[id(self)] = result.requires_grad_(self.requires_grad)
        result.__dict__.update(copy.deepcopy(self._foreign_attributes(), memo))
        return result

    # PyTorch's protocols

    @property
    def _tiles(self) -> Tensor:
        return self._storage.tiles

    _picks = property(attrgetter("_storage.picks"))
    _delta = property(attrgetter("_storage.additions.delta"))
    _input_scale = property(attrgetter("_storage.input_scale"))
    _input_order = property(attrgetter("_storage.input_order"))
    _down = property(attrgetter("_storage.additions.adapters.down"))
    _up = property(attrgetter("_storage.additions.adapters.up"))
    _gains = property(attrgetter("_storage.additions.adapters.gains"))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        storage = self._storage
        if type(storage) is Storage and storage.additions is None and storage.weight is not None:
            # A compiled model asks this of each weight twice a call.
            return ["_tiles"], (*plain_context(storage.header, self._geometry), self._dtype)
        layout = Signature.of(storage)
        view = tuple(n if type(n) is int else None for n in self._geometry.numbers())
        return [f"_{name}" for name in layout.parts], (layout.text(), view, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: Any, outer_stride: Any
    ) -> "PackedTensor":
        text, view, dtype = context
        layout = Signature.parse(text)
        if view[-1] is None:
            raise Error("a packed view whose start varies cannot leave a traced graph.")
        if None in view:  # symbolic numbers, which the tracer knows
            outer = *outer_size, *outer_stride, None
            view = [known if n is None else n for n, known in zip(view, outer, strict=True)]
        storage = layout.storage([inner[f"_{name}"] for name in layout.parts])
        return PackedTensor._wrap(storage, Geometry.of_numbers(view), dtype)

    _stable_hash_for_caching = stable_hash

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Not through `_intercept`, since each product comes this way."""
        if not is_dynamo_compiling() and (handler := FUNCTIONS.get(func)) is not None:
            result = handler(*args, **kwargs) if kwargs else handler(*args)
            if result is not NotImplemented:
                return result
        with DisableTorchFunctionSubclass():
            if func in biases.FUNCTIONS:
                return biases.call(func, *args, **(kwargs or {}))
            return func(*args, **kwargs) if kwargs else func(*args)
