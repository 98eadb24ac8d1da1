"""Launches the checks in ranks/ with torchrun. Each compares with the result of one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ranks import checkpoints


def launch(ranks, folder, pattern):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    if not Path(torch.__cached__).exists():  # or each process would compile all of PyTorch
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "pyc")}
    result = subprocess.run(
        [*command, *loopback, "-m", "ranks", str(folder), pattern],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("all checks passed") == ranks


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_and_three_ranks_match_one_process_and_load_each_others_checkpoints(tmp_path):
    """One test, since starting the processes costs more than the checks."""
    checkpoints.save_in_one_process(tmp_path)
    slow = "peft|compiled"
    launch(2, tmp_path, f"{slow}|every_format|share|bits|as_one_process|half|world_size")
    launch(3, tmp_path, f"^(?!.*({slow}))")
    checkpoints.load_in_one_process(tmp_path)
