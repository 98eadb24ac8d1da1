"""Every private name of PyTorch that packmul uses, so that a new release is met in one place.

They are bound and not wrapped, since a small product calls several. Those of `torch.distributed`'s
objects are in `integrations/distributed`.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DisableTorchFunctionSubclass as DisableTorchFunctionSubclass
from torch._C import DispatchKey as DispatchKey
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

EXTENSION_FILE = torch._C.__file__

# Modes
DisableAutocast = torch._C._DisableAutocast
DisableTorchDispatch = torch._C._DisableTorchDispatch
InferenceMode = torch._C._InferenceMode
SetExcludeDispatchKeyGuard = torch._C._SetExcludeDispatchKeyGuard
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
current_graph_task_id = torch._C._current_graph_task_id
disable_current_modes = _python_dispatch._disable_current_modes
forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
len_torch_dispatch_stack = torch._C._len_torch_dispatch_stack


def are_operators_observed() -> bool:
    """Whether something records or transforms operators, and so must get to see each."""
    return bool(
        len_torch_dispatch_stack()
        or are_functorch_transforms_active()
        or is_jit_tracing()
        or forward_ad_level() >= 0
    )


def has_torch_function_modes() -> bool:
    """Other than the one that makes the CPU the default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(it).__name__ != "DeviceContext" or it.device.type != "cpu" for it in modes)


# Operators
dispatch_has_kernel = torch._C._dispatch_has_kernel
dispatch_has_kernel_for_key = torch._C._dispatch_has_kernel_for_dispatch_key
dispatch_key_for_device = torch._C._dispatch_key_for_device
kernel_by_key_of: Callable[[OpOverload], Callable[..., Any]] = attrgetter("_op_dk")
schema_of: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")

# Tensors
cdata_of: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
disabled_torch_function = torch._C._disabled_torch_function_impl
has_compatible_shallow_copy_type = torch._has_compatible_shallow_copy_type
make_wrapper_subclass = Tensor._make_wrapper_subclass
set_storage_data_ptr_access_error_msg = torch._C._set_storage_data_ptr_access_error_msg
use_count = Tensor._use_count
version_of: Callable[[Tensor], int] = attrgetter("_version")
#: Names of attributes that only some objects have.
IS_PARAMETER, LOCAL_TENSOR, IS_UNDER_FSDP = "_is_param", "_local_tensor", "_is_fsdp_managed_module"

# Modules
ConvNd = nn.modules.conv._ConvNd
#: The public one holds the module weakly, which breaks a shallow copy of it.
register_load_pre_hook: Callable[..., object] = nn.Module._register_load_state_dict_pre_hook


def without_compilation(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def has_global_forward_hooks() -> bool:
    return bool(
        nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    )


def without_hooks(module: nn.Module) -> Any:
    """A shallow copy that calls its class's `forward`. Its children and buffers may be replaced."""
    twin = object.__new__(type(module))
    tables = {"_modules": dict(module._modules), "_buffers": dict(module._buffers)}
    vars(twin).update(vars(module), **tables, _forward_hooks={}, _forward_pre_hooks={})
    vars(twin).pop("forward", None)
    return twin


Table = Callable[[nn.Module], dict[Any, Any]]
buffers_of: Table = attrgetter("_buffers")
forward_hooks_of: Table = attrgetter("_forward_hooks")
forward_pre_hooks_of: Table = attrgetter("_forward_pre_hooks")
load_pre_hooks_of: Table = attrgetter("_load_state_dict_pre_hooks")
modules_of: Table = attrgetter("_modules")
parameters_of: Table = attrgetter("_parameters")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

# CUDA
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # by the build
exchange_device = torch.cuda._exchange_device
maybe_exchange_device = torch.cuda._maybe_exchange_device
