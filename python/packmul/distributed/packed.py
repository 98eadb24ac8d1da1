"""Importing this teaches `torch.distributed` about packed tensors."""

import torch.distributed

from packmul._base.imports import plug
from packmul.distributed import checkpoint, frozen, placements, replicas, state_dicts  # noqa: F401

if torch.distributed.is_available():
    plug("torch.distributed", replicas.plug_into)
    plug("torch.distributed.tensor.placement_types", placements.plug_into)
    plug("torch.distributed._state_dict_utils", state_dicts.plug_into_broadcast)
    plug("torch.distributed.checkpoint._state_dict_stager", state_dicts.plug_into_stager)
