"""A second device, `sim`, whose values lie in the CPU's memory. Importing this makes it, for the whole process.

It is as strict as a real one: it refuses an operation that mixes its tensors with the CPU's, as CUDA does, and FP64, as
`mps` does. Each refusal is also noted in `REFUSED`, since a search may swallow the error. It shows nothing of a GPU's
own kernels or rounding.
"""

import traceback

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
SIM, CPU, aten = torch.device("sim", 0), torch.device("cpu"), torch.ops.aten
REFUSED = []
LARGEST = [0]
"""The most values that any one tensor on it has had."""

_CROSSING = {aten.copy_, aten._to_copy, aten.expand_as, aten.view_as}
_INDEXED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def refuse(kind, why):
    ours = [
        f"{one.filename.rpartition('driftmatrix/')[2]}:{one.lineno} {one.name}"
        for one in traceback.extract_stack()
        if "/driftmatrix/" in one.filename
    ]
    if not ours[-1:] or not ours[-1].endswith(" widest"):  # which asks whether the device has FP64
        REFUSED.append(f"{why}, at {ours[-3:]}")
    raise kind(why)


class OnSim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def holding(values):
        if values.dtype in (torch.float64, torch.complex128):
            refuse(TypeError, "sim has no FP64")
        LARGEST[0] = max(LARGEST[0], values.untyped_storage().nbytes() // values.element_size())
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(OnSim, values.shape, **layout, device=SIM)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), named=None):
        if operation.overloadpacket in (aten.to, aten.type_as, aten.scaled_dot_product_attention):
            return operation.decompose(
                *args, **named or {}
            )  # attention then holds all scores, as CUDA's math kernel does
        return computed(operation, args, named or {})

    def tolist(self):
        return self.on_cpu.tolist()

    def __repr__(self):
        return f"sim {self.on_cpu!r}"

    def __deepcopy__(self, _memo):
        copy = OnSim.holding(self.on_cpu.clone())
        vars(copy).update(vars(self) | {"on_cpu": copy.on_cpu})
        return copy


def computed(operation, args, named):
    kind, tensors = operation.overloadpacket, [one for one in tree_leaves((args, named)) if torch.is_tensor(one)]
    if any(type(one).__name__ in ("StreamedWeight", "LazyMask") for one in tensors):
        return NotImplemented  # they stand for tensors on this device, and make those themselves
    if kind is aten._has_compatible_shallow_copy_type:
        return False
    if kind is aten.set_ and args[0] is args[1]:
        return args[0]
    on_sim = any(isinstance(one, OnSim) for one in tensors)
    indices = args[1] if kind in _INDEXED and isinstance(args[0], OnSim) else ()
    foreign = [
        one for one in tensors if not isinstance(one, OnSim) and one.ndim and all(one is not at for at in indices)
    ]
    if on_sim and foreign and kind not in _CROSSING:
        refuse(RuntimeError, f"{operation} mixes sim and the CPU")
    if named.get("device") is not None:
        on_sim, named = named["device"].type == "sim", named | {"device": CPU}
    given = {id(getattr(one, "on_cpu", one)): one for one in tensors}  # an operation in place returns its argument
    args, named = tree_map_only(OnSim, lambda one: one.on_cpu, (args, named))
    with torch._C.DisableTorchFunction():
        is_count = kind is aten.histc and not args[0].is_floating_point()  # which only a GPU has for integers
        result = (
            operation(args[0].float(), *args[1:], **named).to(args[0].dtype) if is_count else operation(*args, **named)
        )
        return tree_map_only(
            torch.Tensor,
            lambda one: given[id(one)] if id(one) in given else OnSim.holding(one) if on_sim else one,
            result,
        )


def _copied(source, target, _non_blocking=False):
    getattr(target, "on_cpu", target).copy_(getattr(source, "on_cpu", source))
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copied, "PrivateUse1")
for _maker in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    *(getattr(aten.arange, name) for name in ("default", "start", "start_step")),
):
    _library.impl(_maker, lambda *args, maker=_maker, **named: computed(maker, args, named), "PrivateUse1")
