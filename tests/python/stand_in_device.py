"""The device "standin": host memory that PyTorch takes for an accelerator's.

As on a GPU, operators refuse tensors of mixed devices and NumPy cannot read its tensors. It counts
the operators for which a GPU would make the host wait. It has no allocator, so `deepcopy` of its
dense tensors crashes.
"""

from functools import partial

import torch
from torch._C import DispatchKey
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
NAME = "standin"
waits = []

_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_METADATA_ONLY = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
)
# The fallback does not get to see these, or not under a dispatch mode.
_WHOLE = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.empty_strided.default,
    aten.empty.memory_format,
)
_AUTOCAST = (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.convolution)
_libraries = []


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    everything.fallback(_run, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in _METADATA_ONLY:
        operators.impl(operator, partial(operator._op_dk, DispatchKey.CPU), "PrivateUse1")
    for operator in _WHOLE:
        operators.impl(operator, partial(_run, operator), "PrivateUse1")
    for packet in _AUTOCAST:
        operators.impl(packet.default, partial(_autocast, packet.default), "AutocastPrivateUse1")
    torch.serialization.register_package(
        0, lambda _: None, lambda host, tag: _memory(host) if tag.startswith(NAME) else None
    )
    operators.impl(aten.histc.default, _histc, "PrivateUse1")
    operators.impl(aten._copy_from.default, _copy, "PrivateUse1")
    operators.impl(aten.resize_.default, _resize, "PrivateUse1")
    _libraries.extend([everything, operators])


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _place(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    return host.set_(value.untyped_storage().host, *_place(value))


def _memory(host):
    memory = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )
    memory.host = host
    return memory


def _to_device(value, target=None):
    if not isinstance(value, torch.Tensor):
        return value
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), value.dtype)
    set_ = aten.set_.source_Storage_storage_offset
    return set_._op_dk(DispatchKey.CPU, target, _memory(value.untyped_storage()), *_place(value))


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target) and source.numel():
        waits.append(f"a copy from {source.device} to {target.device}")
    _to_host(target).copy_(_to_host(source))
    return target


def _histc(values, *bins):
    """Only the CPU's takes no integers."""
    return _to_device(_to_host(values).float().histc(*bins).to(values.dtype))


def _resize(tensor, size, memory_format=None):
    return _to_device(_to_host(tensor).resize_(size, memory_format=memory_format), tensor)


def _autocast(operator, *args):
    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(torch.get_autocast_dtype(NAME)) if is_float else value

    with torch._C._DisableAutocast():
        return operator(*map(cast, args))


def _wrapped(value, argument):
    """PyTorch hands over `x % 16` with a number where the operator takes a tensor."""
    is_number = isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
    return torch.tensor(value) if is_number else value


def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    leaves, structure = torch.utils._pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(it.is_cpu and it.ndim for it in tensors) or (name in _INDEXING and args[0].is_cpu):
        if name not in _INDEXING or args[0].is_cpu:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        waits.append(f"{name} with indices from the host")
    has_mask = name in _INDEXING and any(
        it.dtype == torch.bool for it in tree_leaves(args[1]) if it is not None
    )
    if name in _WAITING or has_mask:
        waits.append(name)
    on_host = list(map(_to_host, leaves))
    originals = {
        id(host): leaf for host, leaf in zip(on_host, leaves, strict=True) if _is_ours(leaf)
    }

    def returned(value):
        original = originals.get(id(value))
        if original is not None and _place(original) == _place(value):
            return original
        return _to_device(value, original)

    args, kwargs = structure.unflatten(on_host)
    args = map(_wrapped, args, operator._schema.arguments)
    return tree_map(returned, operator(*args, **kwargs))
