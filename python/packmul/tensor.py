"""The tensor subclass. What operators do with it is in `packmul.ops`."""

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from packmul import _kernels, _unpickling
from packmul._geometry import Geometry, Rectangle
from packmul._native import Error, Format, Weight, tile_layout_version
from packmul._storage import Storage, checked_scale

_NO_DENSE_MEMORY = (
    "packmul: a packed tensor has no dense memory. Call dequantize() for its values. To give a "
    "layer a packed weight, replace the parameter instead of assigning to its .data."
)

#: What `packmul.ops` answers itself before PyTorch's dispatcher sees the call.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def forbid_dense_memory(wrapper: Tensor) -> None:
    """Code that goes around the dispatcher then raises instead of following a null pointer."""
    with torch._C.DisableTorchFunctionSubclass():
        memory = wrapper.untyped_storage()
    torch._C._set_storage_data_ptr_access_error_msg(memory._cdata, _NO_DENSE_MEMORY)


class PackedTensor(Tensor):
    """A weight that stays packed, with the shape and float dtype of the values it stands for.

    `packmul.quantize` and `packmul.from_blocks` make one.
    """

    _storage: Storage
    _geometry: Geometry
    _shape: torch.Size
    _ndim: int
    _dtype: torch.dtype
    _device: torch.device

    if not TYPE_CHECKING:
        # Models read these on every call, and Tensor's own go through __torch_function__.
        shape = property(attrgetter("_shape"))
        ndim = property(attrgetter("_ndim"))
        dtype = property(attrgetter("_dtype"))
        device = property(attrgetter("_device"))

    def __new__(cls, data: "PackedTensor", requires_grad: bool = False) -> "PackedTensor":
        """As `nn.Parameter`: libraries rebuild a parameter p as `type(p)(data, requires_grad)`."""
        if not isinstance(data, PackedTensor):
            raise Error("PackedTensor: make one with packmul.quantize or packmul.from_blocks.")
        return torch.nn.Parameter(data, requires_grad)  # type: ignore[return-value]

    def __init__(self, data: "PackedTensor", requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def _wrap(storage: Storage, geometry: Geometry, dtype: torch.dtype) -> "PackedTensor":
        if geometry.end() > storage.rows * storage.columns:
            raise Error(
                f"a view of shape {list(geometry.shape)} reaches beyond its "
                f"{storage.rows} x {storage.columns} packed weight."
            )
        tensor: PackedTensor = Tensor._make_wrapper_subclass(
            PackedTensor,
            geometry.shape,
            strides=geometry.strides,
            storage_offset=geometry.offset,
            dtype=dtype,
            device=storage.tiles.device,
        )
        tensor._bind(storage, geometry, dtype)
        forbid_dense_memory(tensor)
        return tensor

    def _bind(self, storage: Storage, geometry: Geometry, dtype: torch.dtype) -> None:
        self._storage = storage
        self._geometry = geometry
        self._shape = torch.Size(geometry.shape)
        self._ndim = len(geometry.shape)
        self._dtype = dtype
        self._device = storage.tiles.device

    @property
    def format(self) -> str:
        """The format's name, such as "q4_k"."""
        return self._storage.format.name

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The packed size: these values' share of the public bytes."""
        format = self._storage.format
        return -(-self.numel() * format.block_bytes // format.block_values)

    @property
    def scale(self) -> float:
        """The factor between the blocks' values and this tensor's. `to_blocks` leaves it out."""
        return self._storage.scale

    def scaled(self, factor: float | Tensor) -> "PackedTensor":
        """The values times `factor`, from the same bytes."""
        scale = checked_scale("scaled", self.scale * checked_scale("scaled", factor))
        return PackedTensor._wrap(self._storage.with_scale(scale), self._geometry, self.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a new dense tensor, in `dtype` or else in this tensor's own."""
        dtype = self.dtype if dtype is None else dtype
        if dtype not in _kernels.DTYPES:
            return self.dequantize(torch.float32).to(dtype)
        if self._storage.tiles.is_meta:
            return torch.empty(self._geometry.shape, dtype=dtype, device="meta")
        values = self._storage.values("dequantize", self._geometry, dtype)
        return values if values.nbytes == values.untyped_storage().nbytes() else values.clone()

    def to_blocks(self) -> Tensor:
        """The public bytes as uint8, with one row of blocks in place of each row of values.

        Where blocks span rows, the result has a row for each block instead.
        """
        blocks = self._storage.blocks("to_blocks", self._geometry)
        if blocks is None:
            blocks = self._storage.run_of_blocks("to_blocks", self._geometry)
        if blocks is not None:
            return blocks
        if self.ndim > 0 and self.shape[-1] > 1 and self.stride(-1) != 1:
            raise Error(
                "to_blocks: this view's rows are not rows of blocks. If it is transposed, "
                "call t() first."
            )
        block = self._storage.format.block_values
        raise Error(f"to_blocks: this view's edges cut through {self.format}'s blocks of {block}.")

    def _weight(self, operation: str, rectangle: Rectangle) -> Weight:
        return self._storage.readable(operation).slice(*rectangle)

    def _own_blocks(self, operation: str) -> tuple[Weight, Geometry]:
        """The blocks that hold this tensor's values, and where in them the values lie."""
        storage = self._storage
        rectangle, geometry = self._geometry.crop(storage.columns, storage.format.block_values)
        return self._weight(operation, rectangle), geometry

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        device = "" if self.is_cpu else f", device='{self.device}'"
        scale = "" if self.scale == 1 else f", scale={self.scale:g}"
        return (
            f"PackedTensor(format='{self.format}', shape={list(self.shape)}, "
            f"dtype={self.dtype}{scale}{device})"
        )

    # Copying and saving

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        result: PackedTensor = self.detach().clone()  # type: ignore[assignment]
        memo[id(self)] = result.requires_grad_(self.requires_grad)
        result.__dict__.update(copy.deepcopy(self._foreign_attributes(), memo))
        return result

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        storage = self._storage
        rectangle, geometry = self._geometry.crop(storage.columns, storage.format.block_values)
        state = {
            "format": self.format,
            "rows": rectangle.rows,
            "columns": rectangle.columns,
            "scale": self.scale,
            "blocks": storage.blocks_to_save(rectangle),
            "geometry": tuple(geometry),
            "dtype": self.dtype,
            "requires_grad": self.requires_grad,
            "attributes": self._foreign_attributes(),
        }
        return _unpickling.rebuild, (_unpickling.STATE_VERSION, state)

    @staticmethod
    def _from_state(state: dict[str, Any]) -> "PackedTensor":
        blocks, geometry = state["blocks"], Geometry(*state["geometry"])
        scale = checked_scale("load", state["scale"])
        header = Format(state["format"]), state["rows"], state["columns"], scale
        _kernels.check_dtype("load", "the dtype", state["dtype"])
        if min(geometry.offset, *geometry.shape, *geometry.strides, 0) < 0:
            raise Error(f"load: a packed tensor cannot have {geometry}.")
        storage = Storage.of_saved_blocks(blocks, header)
        tensor = PackedTensor._wrap(storage, geometry, state["dtype"])
        tensor.__dict__ = state["attributes"] | tensor.__dict__
        tensor.requires_grad_(state["requires_grad"])
        return tensor

    def _foreign_attributes(self) -> dict[str, Any]:
        """What others have attached, such as the mark of a parameter."""
        ours = PackedTensor.__annotations__
        return {name: value for name, value in self.__dict__.items() if name not in ours}

    # PyTorch's protocols

    @property
    def _tiles(self) -> Tensor:
        return self._storage.tiles

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        stored = self.format, self._storage.rows, self._storage.columns, self.scale
        return ["_tiles"], (tile_layout_version, stored, tuple(self._geometry), self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: object, outer_stride: object
    ) -> "PackedTensor":
        version, (format, rows, columns, scale), geometry, dtype = context
        if version != tile_layout_version:
            raise Error(
                f"these tiles are in layout {version}, and this release of packmul uses layout "
                f"{tile_layout_version}. Pack the weight again."
            )
        storage = Storage.of_tiles(inner["_tiles"], (Format(format), rows, columns, scale))
        return PackedTensor._wrap(storage, Geometry(*geometry), dtype)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if (handler := FUNCTIONS.get(func)) is not None:
            return handler(*args, **kwargs) if kwargs else handler(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs) if kwargs else func(*args)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return packmul.ops.dispatch(func, args, kwargs or {})


import packmul.ops  # noqa: E402 (its handlers need the class)
