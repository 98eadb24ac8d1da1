"""Builds packmul for this machine's GPU, then tests and times it there. It needs no network.

Each stage writes its log as it goes, and a stage that fails does not stop the next.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_NEEDED = "torch numpy tqdm nanobind scikit_build_core pytest xdist transformers peft"
_SUMMARY_LINES = 20
_FAULT_MARKS = "FAILED", "ERROR", "MISSED", "========= Invalid"
_TESTS = "tests/python/devices"
_CONTRACT = f"{_TESTS}/test_device_contract.py", f"{_TESTS}/test_device_cuda.py"
# A kernel that fails its first check would otherwise only warn, and PyTorch would stand in.
_WARNINGS = "error:packmul:RuntimeWarning"
_ASK_FOR_KERNELS = """
import sys, packmul
if (backend := packmul.backend("cuda")) != "cuda":
    sys.exit(f"ERROR: the kernels do not run here: {backend.reason}")
print("the kernels load")
"""


def stages(folder: Path, results: Path) -> dict[str, list[list[str]]]:
    """The commands of each stage."""
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "-W", _WARNINGS, "-p", "no:cacheprovider"]
    parallel = ["env", "OMP_NUM_THREADS=1", *pytest, "-n", "auto", "--maxprocesses", "8"]
    install = "-m pip install --quiet --disable-pip-version-check --no-index --no-deps --upgrade"
    # PyTorch's allocator would hide an access just beyond a tensor.
    sanitizer = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1"
    return {
        "build": [
            [
                python,
                *install.split(),
                "--no-build-isolation",
                "--check-build-dependencies",
                f"--target={folder / 'site'}",
                f"--config-settings=build-dir={folder / 'cmake'}",
                "--config-settings=cmake.define.PACKMUL_CUDA=ON",
                ".",
            ]
        ],
        "contract": [[python, "-c", _ASK_FOR_KERNELS], [*parallel, *_CONTRACT]],
        "bench": [[python, "benchmarks/gpu.py", "--json", str(results / "bench.json")]],
        "tests": [[*parallel, _TESTS, *(f"--ignore={it}" for it in _CONTRACT)]],
        "operators": [["env", "PACKMUL_BACKEND=torch", *parallel, _TESTS]],
        "sanitizer": [
            [
                *sanitizer.split(),
                "--kernel-name=kns=packmul",
                *pytest,
                _CONTRACT[0],
                "-k",
                "a_view_both_scales or reference_values",
            ]
        ],
    }


def run_stage(commands: list[list[str]], log: Path, folder: Path) -> bool:
    search_path = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
    environment = {
        "CUDAARCHS": "native",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(search_path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": _WARNINGS,
        "PACKMUL_TEST_DEVICE": "cuda",
    }
    with log.open("w") as file:
        return not any(
            subprocess.call(it, cwd=_ROOT, env=environment, stdout=file, stderr=file)
            for it in commands
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(stages(Path(), Path()))
    parser.add_argument("folder", type=Path, help="for the build")
    parser.add_argument("stages", nargs="*", help=f"{', '.join(names)} (default: all)")
    parser.add_argument("--results", type=Path, help="default: FOLDER/results")
    arguments = parser.parse_args()
    if unknown := [it for it in arguments.stages if it not in names]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(names)}")
    if missing := [it for it in _NEEDED.split() if importlib.util.find_spec(it) is None]:
        parser.error(f"it installs nothing, and this Python lacks: {', '.join(missing)}")

    folder = arguments.folder.resolve()
    results = (arguments.results or folder / "results").resolve()
    results.mkdir(parents=True, exist_ok=True)
    chosen = arguments.stages or names
    if not (folder / "site").exists():
        chosen = list(dict.fromkeys(["build", *chosen]))

    verdicts, faults, has_failed = [], [], False
    for name in chosen:
        log, start = results / f"{name}.log", time.monotonic()
        print(f"{name}: writing {log}", flush=True)
        passed = run_stage(stages(folder, results)[name], log, folder)
        lines = log.read_text(errors="replace").splitlines() or [""]
        verdict = "passed" if passed else "FAILED"
        verdicts.append(f"{name:10} {verdict} {time.monotonic() - start:4.0f} s  {lines[-1]}")
        faults += [f"{name}: {it}" for it in lines if it.startswith(_FAULT_MARKS)]
        has_failed |= not passed
        if name == "build" and not passed:
            break
    summary = [*faults[: _SUMMARY_LINES - len(verdicts)], *verdicts]
    print("", *(it[:160] for it in summary), sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
