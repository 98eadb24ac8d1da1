"""What runs in place of a fused block's `forward`. Unlike `for_fusion`, it loads no library."""

from packmul.fusion.kinds import block_forward

__all__ = ["block_forward"]
