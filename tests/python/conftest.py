import contextlib
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import packmul

DEVICE = os.environ.get("PACKMUL_TEST_DEVICE") or "cpu"
if DEVICE == "standin":
    import stand_in_device

    stand_in_device.register()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """PACKMUL_TEST_DEVICE names it, and PACKMUL_BACKEND=torch forces the plain engine."""
    return torch.empty(0, device=DEVICE).device


@pytest.fixture(params=packmul.formats())
def format(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=[torch.enable_grad, torch.no_grad, torch.inference_mode])
def grad_mode(request):
    return request.param


@pytest.fixture
def exact():
    with packmul.precision("exact"):
        yield


@pytest.fixture
def forbid_dequantize():
    """After the returned function is called, an operator that is not fused fails the test."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(packmul.fallbacks("error"))


@pytest.fixture
def run_python(monkeypatch):
    """Runs code in a new interpreter and returns what it printed."""

    def run(code, **environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            command = [sys.executable, "-c", textwrap.dedent(code)]
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run
