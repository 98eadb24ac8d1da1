"""The layers whose products have fused kernels, and how each keeps its weights."""

from __future__ import annotations

import sys

from torch import nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# With fewer channels, a convolution's weight is tiny beside its work. Each group is a product of
# its own, and so needs more.
_LEAST_CHANNELS, _LEAST_IN_A_GROUP = 16, 128
# In a file, a weight with so long a window cannot be told from a stack of matrices.
_TOO_LONG_A_WINDOW = 32
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_EXPERT_WEIGHTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight")

# transformers' `use_experts_implementation` makes a module say whether its stacks are
# [experts, in, out]. These classes of transformers and diffusers do without it.
_EXPERTS_ARE_TRANSPOSED = {
    "InklingSharedExperts": False,
    "JetMoeParallelExperts": False,
    "Llama4TextExperts": True,
    "SwiGLUExperts": True,
}


def is_supported_layer(module: nn.Module) -> bool:
    return bool(weight_names(module))


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """The attributes under which the module may hold a weight that can be packed."""
    if is_experts(module):
        return _EXPERT_WEIGHTS
    if isinstance(module, nn.MultiheadAttention):
        return _ATTENTION_WEIGHTS
    if convolution_obstacle(module):
        return ()
    return () if _known_base(module) is None else ("weight",)


def weight_dimensions(module: nn.Module) -> int:
    if isinstance(module, _CONVOLUTIONS):
        return 2 + len(module.kernel_size)
    return 3 if is_experts(module) else 2


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, _CONVOLUTIONS)


def convolution_obstacle(module: nn.Module) -> str | None:
    """Why the layer is a convolution that is not worth packing, if it is."""
    if not isinstance(module, _CONVOLUTIONS) or is_pointwise(module):
        return None
    kind = type(module).__name__
    channels = min(module.in_channels, module.out_channels) // module.groups
    if channels < (least := _LEAST_CHANNELS if module.groups == 1 else _LEAST_IN_A_GROUP):
        where = "" if module.groups == 1 else " in a group"
        return f"a {kind} with under {least} channels{where}, which is quicker in float"
    if module.kernel_size[-1] >= _TOO_LONG_A_WINDOW:
        return f"a {kind} whose window is {_TOO_LONG_A_WINDOW} or more wide"
    return None


def is_pointwise(module: nn.Module) -> bool:
    """Whether it is a convolution that multiplies each position by one matrix."""
    if not isinstance(module, _CONVOLUTIONS):
        return False
    return set(module.kernel_size) == {1} and module.groups == 1


def is_experts(module: nn.Module) -> bool:
    return _experts_are_transposed(module) is not None


def is_transposed(module: nn.Module) -> bool:
    """Whether the layer keeps its matrices as [in, out]."""
    return isinstance(module, _conv1d_types()) or bool(_experts_are_transposed(module))


def has_custom_forward(module: nn.Module) -> bool:
    """Whether a subclass may do more with its weight than look it up or multiply by it."""
    kind, base = type(module), _known_base(module)
    if base is None:
        return False
    # Those in transformers only wrap the product, as Gemma's scaled embedding does. But BiT's
    # convolutions standardize their weight on each call.
    if kind.__module__.startswith("transformers.") and base not in _CONVOLUTIONS:
        return False
    return kind.forward is not base.forward


def _experts_are_transposed(module: nn.Module) -> bool | None:
    settings = vars(module)
    if "is_transposed" in settings and "has_gate" in settings:
        return bool(settings["is_transposed"])
    names = (kind.__name__ for kind in type(module).__mro__)
    return next((_EXPERTS_ARE_TRANSPOSED[n] for n in names if n in _EXPERTS_ARE_TRANSPOSED), None)


def _known_base(module: nn.Module) -> type[nn.Module] | None:
    bases = (nn.Linear, nn.Embedding, nn.MultiheadAttention, *_CONVOLUTIONS, *_conv1d_types())
    return next((base for base in bases if isinstance(module, base)), None)


def _conv1d_types() -> tuple[type[nn.Module], ...]:
    # A model can hold a Conv1D only if its module is loaded, so there is no need to import it.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return () if conv1d is None else (conv1d,)
