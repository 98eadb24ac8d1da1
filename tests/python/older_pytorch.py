"""For what an older PyTorch cannot trace. The manual's limits list each case."""

import pytest
import torch


def skip_before(version, reason):
    if torch.__version__ < version:  # compares as versions
        pytest.skip(f"PyTorch {torch.__version__} {reason}")
