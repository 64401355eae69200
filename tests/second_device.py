"""An emulated accelerator, called `npu`, whose tensors keep their numbers on the CPU.

Like a real one, it refuses to mix its tensors with the CPU's, and it notes each operation for which the host would have
to wait. torch cannot unregister a device, so it lives in a process of its own: call `on_second_device`.
"""

import contextlib
import functools
import os
import traceback
import types
from collections import Counter

import numpy as np
import ranks
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
NAME = "npu"
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
READ_BACK = {
    "_local_scalar_dense",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
}

state = types.SimpleNamespace(free=2**36, waits=[], products=Counter(), masks=set(), fetched=0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=torch.device(NAME, 0), **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})

    def __tensor_flatten__(self):  # with these two, `Module.to` keeps each parameter's identity
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return DeviceTensor(inner["host"])

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().cpu().numpy()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()


def _wait(operator):
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    caller = next(frame for frame in reversed(frames) if frame.filename != __file__)
    state.waits.append(f"{operator} at {'/'.join(caller.filename.split('/')[-3:])}:{caller.lineno}")


def _on_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    return value.host if isinstance(value, DeviceTensor) else value


def _observe(operator, args, kwargs, tensors, destination):
    """Refuse what a real device refuses, and note what makes the host wait."""
    name, here = operator.overloadpacket.__name__, [isinstance(tensor, DeviceTensor) for tensor in tensors]
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        leaves = isinstance(source, DeviceTensor) and destination != NAME
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        state.fetched += source.nbytes * leaves
        blocks = leaves or (not isinstance(source, DeviceTensor) and not non_blocking)
        if blocks and source.numel():  # torch returns from an empty copy before it reaches the device
            _wait(operator)
        return
    strangers = [tensor for tensor, ours in zip(tensors, here, strict=True) if not ours and tensor.ndim]
    if operator in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or not isinstance(index, DeviceTensor) for index in indices):
            _wait(operator)
        strangers = [tensor for tensor in strangers if not any(tensor is index for index in indices)]
    if any(here) and (strangers or (operator._schema.is_mutable and not here[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME} and cpu")
    if any(tensor.dtype == torch.float64 for tensor, ours in zip(tensors, here, strict=True) if ours):
        raise RuntimeError(f"{NAME} has no float64, which {operator} got")
    if name in READ_BACK:
        _wait(operator)
    if name in ("mm", "addmm", "bmm", "_grouped_mm"):
        state.products[name, tensors[-1].dtype if name != "_grouped_mm" else tensors[0].dtype] += 1


def execute(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    involved = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if operator is aten.copy_.default:
        destination = args[0].device.type
    else:
        destination = kwargs["device"].type if kwargs.get("device") else NAME if involved else "cpu"
    if not involved and destination != NAME:
        return operator(*args, **kwargs)
    _observe(operator, args, kwargs, tensors, destination)
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    if operator is aten.mm.dtype:
        result = host_args[0].float() @ host_args[1].float()
    elif operator is aten.histc.default:  # the CPU counts floats only
        result = operator(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype)
    elif operator is aten._to_copy.default:
        result = operator(*host_args, **{**host_kwargs, "non_blocking": False})
    else:
        result = operator(*host_args, **host_kwargs)
    if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
        return None if result is None else kwargs.get("out", args[0])
    if destination != NAME:
        return result
    result = tree_map(lambda leaf: DeviceTensor(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
    aliases = involved and (operator.is_view or operator._schema.is_mutable)
    return return_and_correct_aliasing(operator, args, kwargs, result) if aliases else result


class _Operators(TorchDispatchMode):
    """Catches the operators that make a tensor on the device out of none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Catches the functions that make tensors out of Python values, where no dispatch mode sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = kwargs.get("device")
        if function in (torch.tensor, torch.as_tensor) and device is not None and torch.device(device).type == NAME:
            return function(*args, **{**kwargs, "device": None}).to(device)
        if function is torch.Tensor.__getitem__ and isinstance(args[0], DeviceTensor):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.as_tensor(i) if isinstance(i, list | np.ndarray) else i for i in indices)
        elif function in (torch.where, torch.Tensor.where) and len(args) == 3 and isinstance(args[0], DeviceTensor):
            values = [
                each for each in args[function is torch.where :] if torch.is_tensor(each) and each.dtype != torch.bool
            ]
            dtype = values[0].dtype if values else torch.float32
            args = [each if torch.is_tensor(each) else args[0].new_full((), each, dtype=dtype) for each in args]
        elif function is torch.nn.functional.scaled_dot_product_attention and isinstance(args[0], DeviceTensor):
            mask = kwargs.get("attn_mask", args[3] if len(args) > 3 else None)
            state.masks.add(None if mask is None else mask.dtype)
        return function(*args, **kwargs)


@functools.cache
def _register():
    from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

    class Backend(_DummyBackendModule):
        set_device = empty_cache = synchronize = staticmethod(lambda *_: None)
        is_bf16_supported = staticmethod(lambda: False)
        get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
        get_device_name = staticmethod(lambda device: "Emulator")
        max_memory_reserved = staticmethod(lambda device: 0)
        mem_get_info = staticmethod(lambda device: (state.free, 2**36))
        get_rng_state = staticmethod(lambda device: torch.get_rng_state())  # its random numbers are the CPU's
        set_rng_state = staticmethod(lambda value, device: torch.set_rng_state(value))
        device = staticmethod(lambda device: contextlib.nullcontext())

    _setup_privateuseone_for_python_backend(NAME, Backend())
    casts = torch.library.Library("aten", "IMPL")  # a device brings its own autocast rules
    for name in ("linear", "mm", "addmm", "bmm", "matmul", "scaled_dot_product_attention"):
        casts.impl(name, functools.partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    through = torch.library.Library("_", "IMPL")
    through.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return casts, through


def _autocast(operator, *args, **kwargs):
    def cast(value):
        is_real = isinstance(value, DeviceTensor) and value.is_floating_point()
        return value.to(torch.get_autocast_dtype(NAME)) if is_real else value

    args, kwargs = tree_map(cast, (args, kwargs))
    with torch.autocast(NAME, enabled=False):
        return operator(*args, **kwargs)


def _emulated(function, arguments, settings):
    _register()
    os.environ["PREFNB_DEVICE"] = NAME
    vars(state).update(free=2**36, waits=[], products=Counter(), masks=set(), fetched=0)
    with _Functions(), _Operators(), torch.autograd.set_multithreading_enabled(False):
        return function(*arguments, **settings)


_KEPT = []


def on_second_device(function, *arguments, **settings):
    """The result of the call, in a process whose accelerator is the emulated one."""
    if not (_KEPT and _KEPT[-1].processes):
        _KEPT.append(ranks.Ranks(1))
    return _KEPT[-1](_emulated, function, arguments, settings)[0]
