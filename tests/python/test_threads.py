"""Python threads, PyTorch's threads and forked children."""

import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from platform import machine

import pytest
import torch
import torch.nn.functional as F

import packmul


@pytest.fixture
def weight():
    return packmul.quantize(torch.randn(512, 1024), "q4_0")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("mode", ["fast", "exact"])
def test_no_result_depends_on_the_number_of_threads(mode, set_threads):
    values, inputs = torch.randn(512, 1024), torch.randn(136, 1024).split([1, 5, 130])

    def compute(threads):
        set_threads(threads)
        weight = packmul.quantize(values, "q4_k")
        with packmul.precision(mode):
            return torch.cat([F.linear(x, weight) for x in inputs])

    assert torch.equal(compute(1), compute(3))


def test_python_threads_share_a_weight(weight):
    inputs = [torch.randn(rows, 1024) for rows in (1, 3, 40, 130)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: F.linear(x, weight), inputs))
    assert all(torch.equal(y, F.linear(x, weight)) for x, y in zip(inputs, results, strict=True))


def test_a_precision_block_is_local_and_set_precision_is_not(weight):
    x = torch.randn(1024)

    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(F.linear, x, weight).result()

    fast = F.linear(x, weight)
    with packmul.precision("exact"):
        exact = F.linear(x, weight)
        assert not torch.equal(exact, fast)
        with packmul.precision("fast"):
            assert torch.equal(F.linear(x, weight), fast)
        assert torch.equal(F.linear(x, weight), exact)
        assert torch.equal(in_another_thread(), fast)
    assert torch.equal(F.linear(x, weight), fast)
    packmul.set_precision("exact")
    try:
        assert torch.equal(in_another_thread(), exact)
    finally:
        packmul.set_precision("fast")


@pytest.mark.parametrize("kernel", ["linear", "quantize", "dequantize"])
def test_the_gil_is_released_while_a_kernel_runs(weight, kernel):
    """With switching off, this thread can run only while the worker has let go of the GIL.
    PyTorch lets go too, so the worker's calls are watched for which line it is waiting in."""
    x = torch.randn(512, 1024)
    call, native_call = {
        "linear": (lambda: F.linear(x, weight), "kernel("),
        "quantize": (lambda: packmul.quantize(x, "q4_k"), "Weight.quantize("),
        "dequantize": (weight.dequantize, "weight.dequantize("),
    }[kernel]
    seen = threading.Event()

    def work():
        for _ in range(2000):
            if not seen.is_set():
                call()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        while frame := sys._current_frames().get(worker.ident):
            if native_call in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                seen.set()
            worker.join(0.0001)
    finally:
        sys.setswitchinterval(interval)
    assert seen.is_set()


COUNTING = """
    import ctypes, os, signal, packmul, torch
    def started_by(action):
        before = set(os.listdir("/proc/self/task"))
        action()
        return len(set(os.listdir("/proc/self/task")) - before)
    def kernels():
        torch.nn.functional.linear(values, packmul.quantize(values, "q8_0"))
    if late := os.environ.get("LOADED_LATE"):
        ctypes.CDLL(late, os.RTLD_GLOBAL)
    torch.set_num_threads(1)
    values = torch.randn(512, 1024)
    alone = started_by(kernels)
    torch.set_num_threads(3)
    print(alone, started_by(kernels), started_by(values.exp), started_by(kernels), flush=True)
    if os.fork() == 0:
        signal.alarm(60)
        kernels()
        print("the child computes", flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_kernels_borrow_pytorchs_threads(run_python):
    assert run_python(COUNTING) == "0 2 0 0\nthe child computes"


@pytest.mark.skipif((sys.platform, machine()) != ("linux", "x86_64"), reason="Intel's is for those")
@pytest.mark.parametrize("variable", ["LD_PRELOAD", "LOADED_LATE"])
def test_beside_intels_openmp_there_is_still_one_team(variable, run_python):
    """PyTorch's operators call it if it is preloaded, and not if it comes after their own."""
    (runtime,) = (it.locate() for it in files("intel-openmp") if it.name == "libiomp5.so")
    # scikit-learn sets the second, and transformers imports scikit-learn.
    environment = {variable: str(runtime), "KMP_INIT_AT_FORK": "FALSE"}
    assert run_python(COUNTING, **environment) == "0 2 0 0\nthe child computes"


def test_a_forked_child_and_its_parent_both_compute(run_python):
    code = """
        import os, signal, packmul, torch
        torch.set_num_threads(2)
        values, x = torch.randn(512, 1024), torch.randn(64, 4, 1024).transpose(0, 1)
        def compute():
            weight = packmul.quantize(values, "q4_0")
            return torch.nn.functional.linear(x, weight.clone()) + (weight * 2).sum()
        def in_child(action):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if action() else 1)
            return os.waitpid(child, 0)[1] == 0
        expected = compute()
        def is_right():
            return torch.equal(compute(), expected)
        print(in_child(lambda: is_right() and in_child(is_right)), is_right())
    """
    assert run_python(code) == "True True"


def test_a_child_computes_although_its_openmp_team_is_lost(run_python):
    code = """
        import os, signal, packmul, torch
        torch.set_num_threads(2)
        values = torch.randn(512, 1024).tanh()  # starts the team before packmul can dismiss it
        expected = (values[:2] @ values.t()).numpy()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            y = torch.nn.functional.linear(values[:2], packmul.quantize(values, "q8_0"))
            os._exit(0 if abs(y.numpy() - expected).max() < 1 else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0"
