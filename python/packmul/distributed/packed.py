"""Importing this teaches `torch.distributed` about packed tensors."""

from packmul.distributed import checkpoint, frozen, placements, replicas  # noqa: F401
from packmul.distributed.plugging import plug

plug("torch.distributed", replicas.plug_into)
plug("torch.distributed.tensor.placement_types", placements.plug_into)
