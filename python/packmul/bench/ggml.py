"""ggml as a peer: its quantizers, and its product on each path that it has for a format.

The library comes from llama-cpp-python and is loaded on first use. Build that from source, so that
it uses this processor's instructions.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
import weakref

import numpy as np
from numpy.typing import NDArray

from packmul import Error
from packmul.bench import ggml_library
from packmul.bench.memory import filling_huge_pages, huge_page_bytes

PLAIN = "CPU"
"""The buffer type that leaves weights in their public layout."""

_F32 = 0
_TYPE_IDS = {
    "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "q2_k": 10, "q3_k": 11,
    "q4_k": 12, "q5_k": 13, "q6_k": 14, "iq2_xxs": 16, "iq2_xs": 17, "iq3_xxs": 18, "iq1_s": 19,
    "iq4_nl": 20, "iq3_s": 21, "iq2_s": 22, "iq4_xs": 23, "iq1_m": 29, "bf16": 30, "tq1_0": 34,
    "tq2_0": 35, "mxfp4": 39, "nvfp4": 40, "q1_0": 41, "q2_0": 42, "f32": _F32,
}  # fmt: skip
_ALIGNMENT = 64
_GRAPH_NODES = 64


def has_format(fmt: str) -> bool:
    """Whether there is a usable ggml, and this is one of its formats."""
    with contextlib.suppress(Error):
        return fmt.lower() in _TYPE_IDS and bool(ggml_library.features())
    return False


def block_size(fmt: str) -> tuple[int, int]:
    """The values in a block, and its bytes."""
    values = int(ggml_library.load().ggml_blck_size(_type_id(fmt)))
    return values, _row_bytes(fmt, values)


def quantize(
    array: NDArray[np.float32], fmt: str, importance: NDArray[np.float32] | None = None
) -> NDArray[np.uint8]:
    """Quantizes along the last axis, which in the result holds each row's public bytes."""
    values = np.ascontiguousarray(array, dtype=np.float32)
    columns = values.shape[-1]
    blocks = np.empty((*values.shape[:-1], _row_bytes(fmt, columns)), dtype=np.uint8)
    library, kind, rows = ggml_library.load(), _type_id(fmt), math.prod(values.shape[:-1])
    weights = np.full(columns, 1 if importance is None else importance, np.float32)
    is_weighted = importance is not None or library.ggml_quantize_requires_imatrix(kind)
    if values.size:
        matrix = weights.ctypes.data if is_weighted else None
        source, target = values.ctypes.data, blocks.ctypes.data
        library.ggml_quantize_chunk(kind, source, target, 0, rows, columns, matrix)
    return blocks


def paths(fmt: str, shape: tuple[int, int]) -> list[str]:
    """The buffer types from which ggml can multiply such a weight, starting with `PLAIN`."""
    _row_bytes(fmt, shape[1])
    return [path for path in ggml_library.buffer_types() if _can_multiply(path, fmt, shape)]


class Weights:
    """Copies of one weight in one of ggml's buffer types, on huge pages."""

    def __init__(
        self,
        blocks: NDArray[np.uint8],
        fmt: str,
        shape: tuple[int, int],
        path: str = PLAIN,
        copies: int = 1,
    ) -> None:
        # ggml aborts the process on each of these.
        if path not in paths(fmt, shape):
            raise Error(f"ggml cannot multiply {shape[0]} x {shape[1]} {fmt} from a {path} buffer")
        size = shape[0] * _row_bytes(fmt, shape[1])
        if blocks.nbytes != size:
            raise Error(f"{shape[0]} x {shape[1]} {fmt} takes {size} bytes, not {blocks.nbytes}")

        library = ggml_library.load()
        blocks = np.ascontiguousarray(blocks)
        self.shape = shape
        self.path = path
        self.tensors, buffer = _allocate(_cleanup_of(self), path, fmt, shape, copies)
        address = library.ggml_backend_buffer_get_base(buffer)
        with filling_huge_pages(address, library.ggml_backend_buffer_get_size(buffer)):
            for tensor in self.tensors:
                library.ggml_backend_tensor_set(tensor, blocks.ctypes.data, 0, blocks.nbytes)


class Linear:
    """`x @ weight.T` from float32 to float32, with graphs, plan and threads made ahead.

    With `rotate`, each product takes the next copy of the weight. The copies share their input,
    output and work memory, which therefore stay in the cache. A call is a graph of `products`.
    """

    def __init__(
        self,
        weights: Weights,
        x: NDArray[np.float32],
        threads: int,
        rotate: bool = True,
        products: int = 1,
        output: NDArray[np.float32] | None = None,
    ) -> None:
        outputs, inputs = weights.shape
        if x.ndim != 2 or x.shape[0] < 1 or x.shape[1] != inputs:
            raise Error(f"ggml needs activations of shape (rows, {inputs}), not {x.shape}")
        if threads < 1:
            raise Error(f"ggml needs at least one thread, not {threads}")
        if not 0 < products < _GRAPH_NODES or (rotate and products > len(weights.tensors)):
            raise Error(f"ggml's graph cannot hold {products} products")

        library = ggml_library.load()
        cleanup = _cleanup_of(self)
        tensors = weights.tensors if rotate else weights.tensors[:1] * products
        context = _new_context(cleanup, tensors=1 + len(tensors), graphs=len(tensors))
        self._weights = weights
        self._input = np.ascontiguousarray(x, np.float32)
        if self._input.ctypes.data % _ALIGNMENT:
            self._input = _floats(len(x), inputs)
            self._input[:] = x
        self.output = _floats(len(x), outputs) if output is None else output
        activations = library.ggml_new_tensor_2d(context, _F32, inputs, len(x))
        library.ggml_backend_tensor_alloc(
            _buffer_over(cleanup, self._input), activations, self._input.ctypes.data
        )

        output_buffer, graphs = _buffer_over(cleanup, self.output), []
        for index, weight in enumerate(tensors[: len(tensors) // products * products]):
            if index % products == 0:
                graphs.append(library.ggml_new_graph_custom(context, _GRAPH_NODES, False))
            product = library.ggml_mul_mat(context, weight, activations)
            library.ggml_backend_tensor_alloc(output_buffer, product, self.output.ctypes.data)
            library.ggml_build_forward_expand(graphs[-1], product)
        self._graphs = itertools.cycle(graphs)

        plan = library.ggml_graph_plan(graphs[0], threads, _new_threadpool(cleanup, threads))
        self._work = huge_page_bytes(max(plan.work_size, 1))
        self._work[:: mmap.PAGESIZE] = 0  # A call that is timed once must fault no page in.
        plan.work_data = self._work.ctypes.data
        self._plan = ctypes.pointer(plan)
        self._compute = library.ggml_graph_compute

    def __call__(self) -> NDArray[np.float32]:
        """Multiplies, and returns `output`, which the next call overwrites."""
        if status := self._compute(next(self._graphs), self._plan):
            raise Error(f"ggml's product failed with status {status}")
        return self.output


def _type_id(fmt: str) -> int:
    if fmt.lower() not in _TYPE_IDS:
        raise Error(f"ggml has no format {fmt!r}")
    return _TYPE_IDS[fmt.lower()]


def _row_bytes(fmt: str, columns: int) -> int:
    library = ggml_library.load()
    block = library.ggml_blck_size(_type_id(fmt))
    if columns % block:
        raise Error(f"{fmt} stores rows in blocks of {block} values, but a row has {columns}")
    return int(library.ggml_row_size(_type_id(fmt), columns))


def _can_multiply(path: str, fmt: str, shape: tuple[int, int]) -> bool:
    library = ggml_library.load()
    with contextlib.ExitStack() as cleanup:
        (weight,), _ = _allocate(cleanup, path, fmt, shape, copies=1)
        context = _new_context(cleanup, tensors=2)
        x = library.ggml_new_tensor_2d(context, _F32, shape[1], 1)
        product = library.ggml_mul_mat(context, weight, x)
        return bool(library.ggml_backend_dev_supports_op(ggml_library.cpu_device(), product))


def _allocate(
    cleanup: contextlib.ExitStack, path: str, fmt: str, shape: tuple[int, int], copies: int
) -> tuple[list[int], int]:
    """Unfilled weight tensors, and the one new buffer that holds them."""
    library, kind = ggml_library.load(), _type_id(fmt)
    context = _new_context(cleanup, tensors=copies)
    tensors = [library.ggml_new_tensor_2d(context, kind, *shape[::-1]) for _ in range(copies)]
    buffer_type = ggml_library.buffer_types()[path]
    if not (buffer := library.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)):
        raise MemoryError(f"ggml could not allocate {copies} weights of {shape[0]} x {shape[1]}")
    cleanup.callback(library.ggml_backend_buffer_free, buffer)
    return tensors, buffer


def _floats(rows: int, columns: int) -> NDArray[np.float32]:
    return huge_page_bytes(rows * columns * 4).view(np.float32).reshape(rows, columns)


def _buffer_over(cleanup: contextlib.ExitStack, array: NDArray[np.float32]) -> int:
    library = ggml_library.load()
    buffer = library.ggml_backend_cpu_buffer_from_ptr(array.ctypes.data, array.nbytes)
    cleanup.callback(library.ggml_backend_buffer_free, buffer)
    return int(buffer)


def _new_context(cleanup: contextlib.ExitStack, tensors: int, graphs: int = 0) -> int:
    library = ggml_library.load()
    size = tensors * library.ggml_tensor_overhead()
    size += graphs * library.ggml_graph_overhead_custom(_GRAPH_NODES, False)
    context = library.ggml_init(ggml_library.InitParams(size, None, True))
    cleanup.callback(library.ggml_free, context)
    return int(context)


def _new_threadpool(cleanup: contextlib.ExitStack, threads: int) -> int:
    library = ggml_library.load()
    params = ggml_library.ThreadpoolParams()
    library.ggml_threadpool_params_init(params, threads)
    threadpool = library.ggml_threadpool_new(params)
    cleanup.callback(library.ggml_threadpool_free, threadpool)
    return int(threadpool)


def _cleanup_of(owner: object) -> contextlib.ExitStack:
    """A stack that unwinds when `owner` is collected."""
    cleanup = contextlib.ExitStack()
    weakref.finalize(owner, cleanup.close)
    return cleanup
