"""ggml as a peer: its quantizers, and its product on each path that it has for a format.

The library comes from llama-cpp-python and is loaded on first use. Build that from source, so that
it uses this processor's instructions.
"""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import math
import mmap
import sys
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import Error
from packmul._base.internals import EXTENSION_FILE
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


class _InitParams(ctypes.Structure):
    """`ggml_init_params`."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    """`ggml_cplan`. Its later fields vary between releases, so they only get room."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_void_p * 30))


class _ThreadpoolParams(ctypes.Structure):
    """Room for `ggml_threadpool_params`, which ggml fills."""

    _fields_ = (("room", c_void_p * 512),)


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


_LogCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_WARNING_AND_ERROR = (3, 4)
_FEATURE_OF_BACKEND = {"avx2": "AVX2", "avxvnni": "AVX_VNNI", "avx512": "AVX512", "amx": "AMX_INT8"}

# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_log_set": (None, _LogCallback, c_void_p),
    "ggml_blck_size": (c_int64, c_int),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (
        c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p,
    ),
    "ggml_quantize_requires_imatrix": (c_bool, c_int),
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "ggml_graph_compute": (c_int, c_void_p, POINTER(_Plan)),
    "ggml_threadpool_params_init": (None, POINTER(_ThreadpoolParams), c_int),
    "ggml_threadpool_new": (c_void_p, POINTER(_ThreadpoolParams)),
    "ggml_threadpool_free": (None, c_void_p),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_get_size": (c_size_t, c_void_p),
    "ggml_backend_buffer_get_base": (c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
}  # fmt: skip


def _print_problem(level: int, text: bytes, _: int | None) -> None:
    if level in _WARNING_AND_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


_log = _LogCallback(_print_problem)


@functools.cache
def load() -> ctypes.CDLL:
    """ggml's CPU library, through which the base library's functions are found too.

    PyTorch is loaded by now, so ggml binds to PyTorch's OpenMP runtime if it is of the same kind.
    """
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise Error("llama-cpp-python is not installed")
    folder = Path(package.origin).parent / "lib"
    path = folder / ("libggml-cpu.dylib" if sys.platform == "darwin" else "libggml-cpu.so")
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise Error(f"llama-cpp-python has no usable ggml: {error}") from error
    library.ggml_log_set(_log, None)
    return library


def _cpu_device() -> int:
    """The `ggml_backend_dev_t` of the processor."""
    return int(load().ggml_backend_reg_dev_get(load().ggml_backend_cpu_reg(), 0))


def _buffer_types() -> dict[str, int]:
    """The processor's buffer types by name: the plain one, then those that repack weights."""
    library = load()
    extra = _extension("ggml_backend_dev_get_extra_bufts", POINTER(c_void_p))(_cpu_device())
    found = [library.ggml_backend_cpu_buffer_type(), *itertools.takewhile(bool, extra)]
    return {library.ggml_backend_buft_name(it).decode(): it for it in found}


def features() -> list[str]:
    """The instruction sets and options that this ggml was built with."""
    registry = load().ggml_backend_cpu_reg()
    found = _extension("ggml_backend_get_features", POINTER(_Feature))(registry)
    return [it.name.decode() for it in itertools.takewhile(lambda it: it.name, found)]


def describe(backend: str) -> str:
    """Whether there is a ggml, and one that is a fair peer for this back end of ours."""
    try:
        built = f"ggml {load().ggml_version().decode()}: built with {', '.join(features())}"
    except Error as error:
        advice = "pip install --no-binary llama-cpp-python llama-cpp-python"
        return f"ggml: not measured, as {error}. To add it: {advice}"
    if (needed := _FEATURE_OF_BACKEND.get(backend)) and needed not in features():
        return f"{built}. Without {needed} it is no fair peer; build it for this processor"
    return built


def shares_threads_with_torch() -> bool:
    """Whether both run on one OpenMP team, so that neither spins while the other works."""
    try:
        theirs = ctypes.CDLL(EXTENSION_FILE).omp_get_num_threads
        ours = load().omp_get_num_threads
    except (OSError, AttributeError):
        return False
    return ctypes.cast(theirs, c_void_p).value == ctypes.cast(ours, c_void_p).value


def _extension(name: str, result: Any) -> Any:
    library = load()
    registry = library.ggml_backend_cpu_reg()
    address = library.ggml_backend_reg_get_proc_address(registry, name.encode())
    if address is None:
        raise Error(f"llama-cpp-python has no usable ggml: it lacks {name}")
    return ctypes.CFUNCTYPE(result, c_void_p)(address)


def has_format(fmt: str) -> bool:
    """Whether there is a usable ggml, and this is one of its formats."""
    with contextlib.suppress(Error):
        return fmt.lower() in _TYPE_IDS and bool(features())
    return False


def block_size(fmt: str) -> tuple[int, int]:
    """The values in a block, and its bytes."""
    values = int(load().ggml_blck_size(_type_id(fmt)))
    return values, _row_bytes(fmt, values)


def quantize(
    array: NDArray[np.float32], fmt: str, importance: NDArray[np.float32] | None = None
) -> NDArray[np.uint8]:
    """Quantizes along the last axis, which in the result holds each row's public bytes."""
    values = np.ascontiguousarray(array, dtype=np.float32)
    columns = values.shape[-1]
    blocks = np.empty((*values.shape[:-1], _row_bytes(fmt, columns)), dtype=np.uint8)
    library, kind, rows = load(), _type_id(fmt), math.prod(values.shape[:-1])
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
    return [path for path in _buffer_types() if _can_multiply(path, fmt, shape)]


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

        library = load()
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

        library = load()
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

        params = _ThreadpoolParams()
        library.ggml_threadpool_params_init(params, threads)
        threadpool = library.ggml_threadpool_new(params)
        cleanup.callback(library.ggml_threadpool_free, threadpool)
        plan = library.ggml_graph_plan(graphs[0], threads, threadpool)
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
    library = load()
    block = library.ggml_blck_size(_type_id(fmt))
    if columns % block:
        raise Error(f"{fmt} stores rows in blocks of {block} values, but a row has {columns}")
    return int(library.ggml_row_size(_type_id(fmt), columns))


def _can_multiply(path: str, fmt: str, shape: tuple[int, int]) -> bool:
    library = load()
    with contextlib.ExitStack() as cleanup:
        (weight,), _ = _allocate(cleanup, path, fmt, shape, copies=1)
        context = _new_context(cleanup, tensors=2)
        x = library.ggml_new_tensor_2d(context, _F32, shape[1], 1)
        product = library.ggml_mul_mat(context, weight, x)
        return bool(library.ggml_backend_dev_supports_op(_cpu_device(), product))


def _allocate(
    cleanup: contextlib.ExitStack, path: str, fmt: str, shape: tuple[int, int], copies: int
) -> tuple[list[int], int]:
    """Unfilled weight tensors, and the one new buffer that holds them."""
    library, kind = load(), _type_id(fmt)
    context = _new_context(cleanup, tensors=copies)
    tensors = [library.ggml_new_tensor_2d(context, kind, *shape[::-1]) for _ in range(copies)]
    buffer_type = _buffer_types()[path]
    if not (buffer := library.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)):
        raise MemoryError(f"ggml could not allocate {copies} weights of {shape[0]} x {shape[1]}")
    cleanup.callback(library.ggml_backend_buffer_free, buffer)
    return tensors, buffer


def _floats(rows: int, columns: int) -> NDArray[np.float32]:
    return huge_page_bytes(rows * columns * 4).view(np.float32).reshape(rows, columns)


def _buffer_over(cleanup: contextlib.ExitStack, array: NDArray[np.float32]) -> int:
    library = load()
    buffer = library.ggml_backend_cpu_buffer_from_ptr(array.ctypes.data, array.nbytes)
    cleanup.callback(library.ggml_backend_buffer_free, buffer)
    return int(buffer)


def _new_context(cleanup: contextlib.ExitStack, tensors: int, graphs: int = 0) -> int:
    library = load()
    size = tensors * library.ggml_tensor_overhead()
    size += graphs * library.ggml_graph_overhead_custom(_GRAPH_NODES, False)
    context = library.ggml_init(_InitParams(size, None, True))
    cleanup.callback(library.ggml_free, context)
    return int(context)


def _cleanup_of(owner: object) -> contextlib.ExitStack:
    """A stack that unwinds when `owner` is collected."""
    cleanup = contextlib.ExitStack()
    weakref.finalize(owner, cleanup.close)
    return cleanup
