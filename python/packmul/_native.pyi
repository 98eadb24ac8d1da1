import enum
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

version: str
read_patterns: int
tile_layout_version: int

class Error(ValueError): ...

class Format:
    def __init__(self, name: str, /) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def base_name(self) -> str: ...
    @property
    def is_grouped(self) -> bool: ...
    @property
    def scaling(self) -> str: ...
    @property
    def scale_type(self) -> str: ...
    @property
    def has_zero_points(self) -> bool: ...
    @property
    def code_bits(self) -> int: ...
    @property
    def block_values(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def bits(self) -> float: ...
    @property
    def group_values(self) -> int: ...
    @property
    def levels(self) -> list[float]: ...
    @property
    def has_row_scales(self) -> bool: ...
    @property
    def is_sparse(self) -> bool: ...
    def row_bytes(self, columns: int, /) -> int: ...

class DType(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2

class Precision(enum.Enum):
    fast = 0
    exact = 1

# Address, rows, columns, type, row stride, column stride.
_Matrix: TypeAlias = tuple[int, int, int, DType, int, int]
# Address, size, type, stride.
_Vector: TypeAlias = tuple[int, int, DType, int]
# Address, rows, columns, scale, zero point, row stride, column stride.
_Codes: TypeAlias = tuple[int, int, int, float, int, int, int]
# Down, up and gains.
_LowRank: TypeAlias = tuple[_Matrix, _Matrix, _Vector]
_Bytes: TypeAlias = NDArray[np.uint8]

class _Product(Protocol):
    def __call__(
        self,
        x: _Matrix,
        bias: _Vector | None,
        y: _Matrix,
        precision: Precision,
        threads: int,
        low_rank: _LowRank | None = None,
        input_scale: _Vector | None = None,
    ) -> None: ...

class Weight:
    @staticmethod
    def quantize(
        values: _Matrix, format: Format, importance: _Matrix | None, threads: int, /
    ) -> Weight: ...
    @staticmethod
    def from_blocks(
        blocks: _Bytes, format: Format, rows: int, columns: int, threads: int, /
    ) -> Weight: ...
    @staticmethod
    def from_codes(
        codes: _Bytes,
        scales: _Matrix,
        zero_points: _Bytes | None,
        format: Format,
        rows: int,
        columns: int,
        threads: int,
        /,
    ) -> Weight: ...
    def to_codes(
        self, codes: _Bytes, scales: _Matrix, zero_points: _Bytes | None, threads: int, /
    ) -> None: ...
    @staticmethod
    def from_tiles(tiles: _Bytes, format: Format, rows: int, columns: int, /) -> Weight: ...
    def watch_writes(self, count: NDArray[np.uint64], /) -> None: ...
    @staticmethod
    def sparsify(
        values: _Matrix,
        block_rows: int,
        block_columns: int,
        sparsity: float,
        importance: _Vector | None,
        one_scale: bool,
        scales: _Vector | None,
        threads: int,
        /,
    ) -> Weight: ...
    def grids(self, steps: _Matrix, origins: _Matrix, threads: int, /) -> None: ...
    def rounded_from(self, values: _Matrix, threads: int, /) -> Weight: ...
    def converted(self, format: Format, threads: int, /) -> Weight: ...
    @property
    def format(self) -> Format: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    def tiles(self) -> _Bytes: ...
    def slice(self, first_row: int, rows: int, first_column: int, columns: int, /) -> Weight: ...
    def scaled(self, factor: float, /) -> Weight: ...
    @property
    def scale(self) -> float: ...
    def blocks_size(self) -> int: ...
    def to_blocks(self, blocks: _Bytes, threads: int, /) -> None: ...
    def dequantize(self, values: _Matrix, threads: int, /) -> None: ...
    def dequantize_rows(
        self, indices: NDArray[np.int64], values: _Matrix, threads: int, /
    ) -> None: ...
    def codes_to_codes(
        self, x: _Codes, bias: _Vector | None, y: _Codes, relu: bool, threads: int, /
    ) -> None: ...
    def codes_to_floats(
        self, x: _Codes, bias: _Vector | None, y: _Matrix, relu: bool, threads: int, /
    ) -> None: ...
    linear: _Product
    transposed_linear: _Product

class CodeType(enum.Enum):
    e4m3 = 0
    e5m2 = 1
    e2m3 = 2
    e3m2 = 3
    e2m1 = 4
    int8 = 5

class BlockScale(enum.Enum):
    e8m0 = 0
    e4m3 = 1
    float32 = 2

# The addresses of codes and scales, rows, columns, a block's rows and columns, types, tensor scale.
_Operand: TypeAlias = tuple[int, int, int, int, int, int, CodeType, BlockScale, float]

def quantize_operands(
    values: _Matrix,
    copies: list[tuple[_Operand, int]],
    rounds_up: bool,
    seed: int | None,
    first_row: int,
    threads: int,
    /,
) -> None: ...
def finite_peak(values: _Matrix, threads: int, /) -> float: ...
def dequantize_operand(operand: _Operand, values: _Matrix, threads: int, /) -> None: ...
def multiply_operands(
    a: _Operand | _Matrix,
    transpose_a: bool,
    b: _Operand | _Matrix,
    transpose_b: bool,
    bias: _Vector | None,
    y: _Matrix,
    threads: int,
    /,
) -> None: ...

# Key, type id and value. An array's value is its elements' type id and a list of their values.
_Entry: TypeAlias = tuple[str, int, Any]
# Name, type, shape, and the stored shape if orig_shape gives the other.
_Tensor: TypeAlias = tuple[str, str, list[int], list[int]]

class GGUFReader:
    def __init__(self, path: bytes, /) -> None: ...
    def parts(self) -> list[tuple[bytes, int, int, str, int]]: ...
    def metadata(self) -> list[_Entry]: ...
    def tensors(self) -> list[tuple[_Tensor, int]]: ...
    def read(self, name: str, bytes: _Bytes, offset: int, threads: int, /) -> None: ...
    def matrix(self, name: str, columns: int, threads: int, /) -> Weight: ...
    def close(self) -> None: ...

class GGUFWriter:
    def __init__(
        self,
        path: bytes,
        metadata: list[_Entry],
        tensors: list[_Tensor],
        version: int,
        is_big_endian: bool,
        split_bytes: int,
        /,
    ) -> None: ...
    def write(self, name: str, bytes: _Bytes, /) -> None: ...
    def commit(self) -> list[bytes]: ...
    def discard(self) -> None: ...

class InputFile:
    def __init__(self, path: bytes, /) -> None: ...
    def size(self) -> int: ...
    def read(self, offset: int, data: _Bytes | memoryview, /) -> bool: ...
    def require_unchanged(self) -> None: ...
    def close(self) -> None: ...

class OutputFile:
    def __init__(self, path: bytes, /) -> None: ...
    def write(self, offset: int, data: _Bytes | bytes, /) -> None: ...
    def finish(self, size: int, /) -> None: ...
    def put_in_place(self) -> None: ...
    def close(self) -> None: ...

class Digest:
    def __init__(self) -> None: ...
    def add(self, data: _Bytes | bytes, /) -> None: ...
    def text(self) -> str: ...

max_nesting: int

def gguf_block(type: str, /) -> tuple[int, int]: ...
def formats() -> list[Format]: ...
def backend() -> str: ...
def backends() -> list[str]: ...
def backend_statuses() -> list[tuple[str, str, bool]]: ...
def measure_limits(threads: int) -> dict[str, float]: ...
def spin(in_bfloats: bool, threads: int, /) -> float: ...
def read_each(weights: list[Weight], pattern: int, threads: int, /) -> int: ...
def multiply_by_each(weights: list[Weight], x: _Matrix, y: _Matrix, threads: int, /) -> None: ...
def borrow_threads(library: str, /) -> bool: ...
def dismiss_threads() -> None: ...

# For each quad, the line, shift and mask of each of its pieces.
_Pieces: TypeAlias = list[list[tuple[int, int, int]]]

class layouts:  # a submodule
    class Family(enum.Enum):
        codes = 0
        base_three = 1
        codebook = 2
        float16 = 3
        bfloat16 = 4
        float32 = 5

    class Offset(enum.Enum):
        none = 0
        added = 1
        subtracted = 2

    class Flags(enum.Enum):
        each_value = 0
        seven_of_eight = 1
        each_eight = 2
        each_group = 3

    class Layout:
        family: layouts.Family
        block: int
        group: int
        code_zero: int
        level_step: int
        scale_divisor: int
        sub_bits: int
        sub_zero: int
        offset: layouts.Offset
        has_table: bool
        levels: list[int]
        entry_values: int
        flags: layouts.Flags
        holds_integers: bool
        holds_small_floats: bool

    class Geometry:
        record_columns: int
        record_bytes: int
        subs_at: int
        high_indices_at: int
        flags_at: int
        steps_at: int
        step_bytes: int

    class Records:
        layout: layouts.Layout
        geometry: layouts.Geometry
        codes: _Pieces
        subs: _Pieces
        high_indices: _Pieces
        flags: _Pieces
        codebook: list[int]

    class GroupedHead:
        entry_bytes: int
        zero_points_at: int

    tile_rows: int
    line_bytes: int
    step_columns: int
    row_scales_at: int
    # First byte, bytes, first code and digits.
    digit_runs: list[tuple[int, int, int, int]]
    chunk_columns: int
    sparse_record_bytes: int
    distance_at: int
    batches_at: int
    shape_at: int
    # Height, quads, index bytes and batch bytes.
    strip_shapes: list[tuple[int, int, int, int]]

    @staticmethod
    def records(format: Format, /) -> layouts.Records: ...
    @staticmethod
    def grouped_head(format: Format, /) -> layouts.GroupedHead: ...
    @staticmethod
    def byte_scales(format: Format, /) -> list[float]: ...
    @staticmethod
    def code_values(format: Format, /) -> list[float]: ...
    @staticmethod
    def head_bytes(format: Format, columns: int, /) -> int: ...
    @staticmethod
    def tile_bytes(format: Format, columns: int, /) -> int: ...
