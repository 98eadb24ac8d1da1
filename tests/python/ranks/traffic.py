"""Counts the bytes of collectives where they reach the dispatcher."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """The size of the result of each but the reduce-scatters, which carry the gradients."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and "reduce_scatter" not in func.name():
            self.bytes += sum(it.nbytes for it in tree_leaves(args[0]) if isinstance(it, Tensor))
        return func(*args, **(kwargs or {}))
