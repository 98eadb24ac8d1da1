import re
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import packmul
from ranks import checkpoints, frozen, prepared

folder, pattern = Path(sys.argv[1]), "".join(sys.argv[2:])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
packmul.set_fallbacks("error")
packmul.set_precision("exact")
warnings.simplefilter("error", packmul.DeltaWarning)
for module in (frozen, prepared, checkpoints):
    for name, check in vars(module).items():
        if name.startswith("check_") and re.search(pattern, name):
            torch.manual_seed(0)
            check(mesh, folder) if module is checkpoints else check(mesh)
            if dist.get_rank() == 0:
                print(f"{name}: done after {time.process_time():.1f} core-seconds", flush=True)
dist.barrier()
dist.destroy_process_group()
print("all checks passed")
