"""Launches the checks in ranks/ with torchrun. Each compares with the result of one process.

Starting the processes costs more than the checks, so the chosen ones share a launch for each number
of ranks. Only a failure, which may leave other ranks waiting, starts new ones for the rest.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ranks import checkpoints
from ranks.checks import CHECKS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SLOW = "peft|compiled"
ALSO_AT_TWO = "every_format|share|bits|as_one_process|half|world_size"
CASES = [(2, name) for name in CHECKS if re.search(f"{SLOW}|{ALSO_AT_TWO}", name)]
CASES += [(3, name) for name in CHECKS if not re.search(SLOW, name)]
#: Each loads what it saved at fewer ranks.
CHAINED = {(ranks, name) for ranks, name in CASES if "world_size" in name}


def launch(ranks, folder, names):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    if not Path(torch.__cached__).exists():  # or each process would compile all of PyTorch
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "pyc")}
    return subprocess.run(
        [*command, *loopback, "-m", "ranks", str(folder), *names],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )


def outcomes_at(ranks, folder, names):
    """Each case, with None or the output of its failure."""
    while names:
        result = launch(ranks, folder, names)
        passed = re.findall(r"^passed: (\w+)$", result.stdout, re.MULTILINE)
        if result.returncode != 0:  # the last check answers for the way in which they end
            passed = passed[: len(names) - 1]
        yield from (((ranks, name), None) for name in passed)
        if names := names[len(passed) :]:
            yield (ranks, names.pop(0)), result.stdout + result.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    checkpoints.save_in_one_process(folder)
    return folder


@pytest.fixture(scope="module")
def outcomes(request, folder):
    chosen = set()
    for item in request.session.items:
        if item.function is test_ranks_match_one_process:
            chosen.add((item.callspec.params["ranks"], item.callspec.params["name"]))
        if chosen & CHAINED or item.function is test_one_process_loads_what_ranks_saved:
            chosen |= CHAINED
    outcomes = {}
    for ranks in (2, 3):
        names = [name for name in CHECKS if (ranks, name) in chosen]
        outcomes.update(outcomes_at(ranks, folder, names))
    return outcomes


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_ranks_match_one_process(outcomes, ranks, name):
    if (output := outcomes[ranks, name]) is not None:
        pytest.fail(output, pytrace=False)


@pytest.mark.usefixtures("outcomes")
def test_one_process_loads_what_ranks_saved(folder):
    checkpoints.load_in_one_process(folder)
