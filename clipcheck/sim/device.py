"""Adds a second torch device, whose memory and arithmetic are the host's.

Its tensors are plain `torch.Tensor`s on torch's spare backend, PrivateUse1, so autograd, DDP, DTensor and FSDP
treat them as a GPU's. An operator relabels them as CPU tensors, which copies nothing, runs the CPU kernel, and
relabels the results.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from clipcheck import torch_private
from clipcheck.core.rank_states import NotSimulated
from clipcheck.core.simulated import DEVICE_TYPE
from clipcheck.sim.capturing import Capture, refuse, tensors_in
from clipcheck.sim.random import GENERATOR
from clipcheck.torch_private import Operator, aten_operator

NAME = DEVICE_TYPE
KEY = "PrivateUse1"

_CPU = torch.device("cpu")
_CPU_KERNEL = torch_private.dispatch_keys_of(_CPU)
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_DLPACK_DEVICE_OFFSET = 8
_DLPackDevice = ctypes.c_int32 * 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_MAY_BE_ON_THE_CPU = {"indices"}
"""CUDA takes these arguments of the indexing operators from either device."""
_METADATA_ONLY = ("set_.source_Storage_storage_offset", "set_.source_Storage", "set_.source_Tensor", "is_set_to")
_CHOOSE_BY_DEVICE = ("aten::convolution", "aten::convolution_backward")
"""These composite kernels know only the devices that torch ships with."""
_ACCUMULATE_IN_FP32 = {
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution", "convolution_backward"),
    *("native_layer_norm_backward", "embedding_dense_backward"),
}
"""A GPU adds up their 16-bit terms in fp32. The CPU's own 16-bit kernels are far slower, or round each partial sum."""
_WAIT_FOR_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_set_aside: list[BaseException] = []

aten = torch.ops.aten


def _relabel(tensor: Tensor, dlpack_device: int) -> Tensor:
    capsule = to_dlpack(tensor)
    device = _DLPackDevice.from_address(_capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET)
    device[0], device[1] = dlpack_device, 0
    return torch_private.from_dlpack(capsule, like=tensor)


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():  # a kernel may want to resize it, which borrowed memory forbids
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return _relabel(tensor, _DLPACK_CPU)


def _on_device(tensor: Tensor) -> Tensor:
    return _relabel(tensor, _DLPACK_EXTENSION)


def _take_over(tensor: Tensor, new: Tensor) -> None:
    """Give `tensor` the memory and shape of the CPU tensor `new`."""
    storage = _on_device(new).untyped_storage()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, 0, new.shape, new.stride())


class _Signature(NamedTuple):
    names: list[str]
    written: set[str]
    strictly_tensors: set[str]
    """torch hands a kernel Python numbers for these, as in `x % 2`, but takes none back."""
    is_random: bool
    accumulates_in_fp32: bool


@functools.cache
def _signature(operator: Operator) -> _Signature:
    arguments = torch_private.schema(operator).arguments
    takes_numbers = torch_private.takes_numbers_as_tensors(operator)
    return _Signature(
        [argument.name for argument in arguments],
        {argument.name for argument in arguments if argument.is_write},
        set() if takes_numbers else {argument.name for argument in arguments if str(argument.type) == "Tensor"},
        torch.Tag.nondeterministic_seeded in operator.tags,
        operator.name().removeprefix("aten::") in _ACCUMULATE_IN_FP32,
    )


def _check_device(operator: Operator, name: str, tensor: Tensor) -> None:
    """Refuse a CPU tensor beside GPU tensors, as CUDA does unless it is a scalar or an index."""
    is_read_scalar = tensor.dim() == 0 and name not in _signature(operator).written
    if not is_read_scalar and not (name in _MAY_BE_ON_THE_CPU and "index" in operator.name()):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {NAME}:0 and cpu! "
            f"(when checking argument {name} of {operator.name()})"
        )


def _in_fp32(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Run an operator on 16-bit tensors as if they were fp32, and round only its results."""
    dtype = args[0].dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return operator(*args, **kwargs)

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

    result = operator(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
    return torch_private.map_tensors(lambda tensor: tensor.to(dtype), result)


def _has_one_float_dtype(args: list[Any]) -> bool:
    return len({arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()}) == 1


def _run_on_host(operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
    signature = _signature(operator)
    if signature.is_random and kwargs.get("generator") is None:
        with GENERATOR.drawing():
            return operator(*args, **kwargs)
    if signature.accumulates_in_fp32 and _has_one_float_dtype(args):
        return _in_fp32(operator, *args, **kwargs)
    return operator(*args, **kwargs)


def _compute(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    if operator.is_view:
        return operator.redispatch(_CPU_KERNEL, *args, **kwargs)
    signature = _signature(operator)
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def lower(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu:
                _check_device(operator, name, value)
                return value
            host = on_host(value)
            originals[id(host)] = value, host
            return host
        if isinstance(value, list | tuple):
            return [lower(name, item) for item in value]
        if name in signature.strictly_tensors and isinstance(value, int | float | complex):
            peer = next(arg for arg in args if isinstance(arg, Tensor))
            return torch.tensor(value, dtype=torch.result_type(peer, value))
        return _CPU if isinstance(value, torch.device) else value

    def lift(value: Any) -> Any:
        if isinstance(value, Tensor):
            return originals[id(value)][0] if id(value) in originals else _on_device(value)
        return type(value)(map(lift, value)) if isinstance(value, list | tuple) else value

    host_args = list(map(lower, signature.names, args))
    try:
        result = _run_on_host(operator, host_args, {name: lower(name, value) for name, value in kwargs.items()})
    except NotImplementedError as error:
        if "'CPU' backend" in str(error):
            raise NotSimulated(f"{operator.name()} has no CPU kernel") from error
        raise
    if signature.written:
        for original, host in originals.values():
            if original.shape != host.shape:  # an out= argument was resized
                _take_over(original, host)
    return lift(result)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    on_host(target).copy_(on_host(source))
    return target


def _fill(target: Tensor, value: Tensor) -> Tensor:
    """Like a copy, this may cross between devices."""
    on_host(target).fill_(on_host(value))
    return target


def _to_copy(tensor: Tensor, *, device: torch.device | None = None, **options: Any) -> Tensor:
    """Copy between devices. torch's own kernel would pin the memory of a non-blocking copy."""
    options |= {"pin_memory": None, "non_blocking": False}
    if device is not None and device.type == "meta":
        return torch_private.to_copy(on_host(tensor), device=device, **options)
    copy = torch_private.to_copy(on_host(tensor), **options)
    return copy if device is not None and device.type == "cpu" else _on_device(copy)


def _resize(tensor: Tensor, size: list[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    if list(tensor.shape) != list(size):
        new = torch.empty(size, dtype=tensor.dtype)
        kept = min(new.numel(), tensor.numel())
        new.view(-1)[:kept] = on_host(tensor).reshape(-1)[:kept]
        _take_over(tensor, new)
    return tensor


def _waits_for_the_gpu(name: str, args: tuple[Any, ...], result: Any) -> bool:
    """Return whether the host needs an operator's values, or copies between the GPU and memory that is not pinned."""
    if name in ("copy_", "_to_copy"):
        source = tensors_in(args)[-1]
        is_a_constant = source.is_cpu and not source.dim()  # compiled code has those, and it runs eagerly here
        return not is_a_constant and any(one.is_cpu and not one.is_pinned() for one in tensors_in(args, result))
    if name.startswith("index."):
        return any(index.dtype == torch.bool for index in tensors_in(args[1:]))
    return name.partition(".")[0] in _WAIT_FOR_VALUES


def alias(tensor: Tensor) -> Tensor:
    """Return a tensor over the same memory, which stays so whatever becomes of this one."""
    return tensor if tensor.is_cpu or tensor.is_meta else _on_device(on_host(tensor))


def _captured(
    capture: Capture, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    with capture.paused():
        kept_args, kept_kwargs = torch_private.map_tensors(alias, (args, kwargs))
        capture.keep(tensors_in(kept_args, kept_kwargs))
        result = function(*args, **kwargs)
        outputs = [alias(tensor) for tensor in tensors_in(result)]
        capture.keep(outputs, are_new=True)
    if _waits_for_the_gpu(name, args, result):
        refuse(f"aten::{name} waits for the GPU")

    def again() -> None:
        for output, values in zip(outputs, tensors_in(function(*kept_args, **kept_kwargs)), strict=True):
            if output.numel() and output.data_ptr() != values.data_ptr():
                _copy(output, values)

    if not name.startswith(("empty", "set_", "resize_", "record_stream")):
        capture.work.append(again)
    return result


def _as_kernel(function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    """Hide the function's own calls from autograd, and from the mode that translates "cuda"."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch_private.without_torch_function(), torch_private.below_autograd():
            if Capture.current is None:
                return function(*args, **kwargs)
            return _captured(Capture.current, name or args[0].name(), function, args, kwargs)

    return kernel


def register(name: str, kernel: Callable[..., Any], key: str = KEY) -> None:
    """Give the device a kernel for one of aten's operators, in place of any that it has."""
    torch_private.set_kernel(name, key, _as_kernel(kernel, name) if key == KEY else kernel)


def _register_kernels() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "copy_": _copy,
        "fill_.Tensor": _fill,
        "_to_copy": _to_copy,
        "resize_": _resize,
        "record_stream": lambda tensor, stream: None,
    }
    for name in _METADATA_ONLY:
        kernels[name] = functools.partial(aten_operator(name).redispatch, _CPU_KERNEL)
    # Left to the fallback, many of these would first be taken apart by a composite kernel, which is slower.
    for qualified in (*torch_private.operators_with_kernels("CPU"), *_CHOOSE_BY_DEVICE):
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and name not in kernels:
            kernels[name] = lambda *args, _name=name, **kwargs: _compute(aten_operator(_name), *args, **kwargs)
    torch_private.set_fallback(KEY, _as_kernel(_compute))
    for name, kernel in kernels.items():
        register(name, kernel)
    for key in (KEY, f"Autograd{KEY}"):  # this lets `cpu_weight.data = gpu_tensor` through, as CUDA does
        register("_has_compatible_shallow_copy_type", _are_both_dense, key)


def _are_both_dense(one: Tensor, other: Tensor) -> bool:
    return all(tensor.layout == torch.strided and not tensor.is_meta for tensor in (one, other))


def _set_exception_aside() -> None:
    """When a hook raises, autograd leaves the device with that exception pending, and Python code would then abort."""
    try:
        ctypes.pythonapi.PyErr_Occurred()  # ctypes raises a pending exception
    except BaseException as error:
        _set_aside.append(error)


@contextlib.contextmanager
def exceptions_of_hooks() -> Iterator[None]:
    """Around a backward pass, raise what a hook raised. torch only finds that the exception has gone."""
    try:
        yield
    except SystemError:
        if _set_aside:
            raise _set_aside.pop() from None
        raise


def install(module: ModuleType) -> None:
    """Register the device and its kernels. `module` becomes its counterpart of `torch.cuda`."""
    torch_private.register_python_device(NAME, module, _set_exception_aside)
    torch.autograd.set_multithreading_enabled(False)  # a device that is written in Python has no thread to offer
    torch.compiler.set_stance("force_eager")  # no compiler knows this device
    _register_kernels()
