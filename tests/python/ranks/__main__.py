"""Runs the named checks in turn, and names each that has passed on all ranks."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import packmul
from ranks.checks import CHECKS

folder, *names = sys.argv[1:]
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
packmul.set_fallbacks("error")
packmul.set_precision("exact")
warnings.simplefilter("error", packmul.DeltaWarning)
for name in names:
    torch.manual_seed(0)
    CHECKS[name](mesh, Path(folder))
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"passed: {name}", flush=True)
dist.destroy_process_group()
