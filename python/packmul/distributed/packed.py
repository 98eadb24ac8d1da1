"""Importing this teaches `torch.distributed` about packed tensors."""

from packmul.distributed import checkpoint, frozen, placements, replicas, state_dicts  # noqa: F401
from packmul.distributed.plugging import plug

plug("torch.distributed", replicas.plug_into)
plug("torch.distributed.tensor.placement_types", placements.plug_into)
plug("torch.distributed._state_dict_utils", state_dicts.plug_into_broadcast)
plug("torch.distributed.checkpoint._state_dict_stager", state_dicts.plug_into_stager)
