"""Finds and declares the ggml library that llama-cpp-python installs."""

import ctypes
import functools
import importlib.util
import itertools
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from packmul import Error
from packmul._base.internals import EXTENSION_FILE


class InitParams(ctypes.Structure):
    """`ggml_init_params`."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Plan(ctypes.Structure):
    """`ggml_cplan`. Its later fields vary between releases, so they only get room."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_void_p * 30))


class ThreadpoolParams(ctypes.Structure):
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
    "ggml_init": (c_void_p, InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_plan": (Plan, c_void_p, c_int, c_void_p),
    "ggml_graph_compute": (c_int, c_void_p, POINTER(Plan)),
    "ggml_threadpool_params_init": (None, POINTER(ThreadpoolParams), c_int),
    "ggml_threadpool_new": (c_void_p, POINTER(ThreadpoolParams)),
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


def _log(level: int, text: bytes, _: int | None) -> None:
    if level in _WARNING_AND_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


_log_callback = _LogCallback(_log)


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
    library.ggml_log_set(_log_callback, None)
    return library


def cpu_device() -> int:
    """The `ggml_backend_dev_t` of the processor."""
    library = load()
    return int(library.ggml_backend_reg_dev_get(library.ggml_backend_cpu_reg(), 0))


def buffer_types() -> dict[str, int]:
    """The processor's buffer types by name: the plain one, then those that repack weights."""
    library = load()
    extra = _extension("ggml_backend_dev_get_extra_bufts", POINTER(c_void_p))(cpu_device())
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
