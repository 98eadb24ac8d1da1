"""What runs in place of the `forward` of a fused block. Unlike `for_fusion`, it loads no library."""

from packmul.fusion.kinds import block_forward

__all__ = ["block_forward"]
