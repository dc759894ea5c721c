"""Makes "cuda" mean the simulated device: as an argument, and in what a tensor says of itself.

A rank has one GPU, so every index names that one.
"""

import ctypes
import functools
import gc
import re
import threading
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from clipcheck import torch_private
from clipcheck.sim.cuda_module import LEGACY_TYPES
from clipcheck.sim.device import NAME, exceptions_of_hooks

_DEVICE_NAME = re.compile(rf"(?:cuda|{NAME})(:\d+)?")


class _DeviceType(str):
    """Names the device's type, and also compares equal to "cuda"."""

    def __hash__(self) -> int:
        return hash("cuda")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (NAME, "cuda")

    def __ne__(self, other: object) -> bool:
        return not self == other

    def isalpha(self) -> bool:
        """`init_device_mesh` takes any other type for one with an index."""
        return True

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (NAME,)


_TYPE = _DeviceType(NAME)


def _translate(device: Any) -> Any:
    if type(device) is int:
        return f"{NAME}:0"
    if isinstance(device, str | torch.device) and (match := _DEVICE_NAME.fullmatch(str(device))):
        return f"{NAME}:0" if match[1] else NAME
    return device


class _CudaArguments(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.device:
            return _make_device(*args, **(kwargs or {}))
        if function is Tensor.to or torch_private.parses_to_arguments(function):
            args = tuple(map(_translate, args))
        function = torch_private.without_the_jobs_wrapper(function)
        if not kwargs:
            return function(*args)
        if "device" in kwargs:
            kwargs["device"] = _translate(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


def _make_device(type: Any = None, index: int | None = None, *, device: Any = None) -> torch.device:
    name = _translate(type if device is None else device)
    if index is None:
        return torch.device(name)
    return torch.device(name, 0 if name == NAME else index)


def _replace_tensor_methods() -> None:
    real_type = Tensor.type

    def to_cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self.to(NAME, **options)

    def type_(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return real_type(self).replace(NAME, "cuda")
        name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else str(dtype)
        if name.startswith("torch.cuda."):
            return self.to(NAME, LEGACY_TYPES[name.removeprefix("torch.cuda.")])
        return real_type(self, dtype, *args, **kwargs)

    tensor: Any = Tensor
    tensor.cuda, tensor.type = to_cuda, type_
    tensor.is_cuda = property(lambda self: self.device.type == NAME)


def _let_the_device_type_equal_cuda() -> None:
    """`torch.device` is immutable, so its `type` is replaced in the dictionary behind the class."""
    attributes = gc.get_referents(vars(torch.device))[0]
    read = attributes["type"].__get__
    attributes["type"] = property(lambda self: _TYPE if read(self) == NAME else read(self))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))

    # A mesh keeps the name that it was given, and uses it where no mode translates.
    mesh: Any = DeviceMesh
    real_init = mesh.__init__

    @functools.wraps(real_init)
    def init(self: DeviceMesh, device_type: str, *args: Any, **kwargs: Any) -> None:
        real_init(self, _TYPE if device_type == _TYPE else device_type, *args, **kwargs)

    mesh.__init__ = init


def _translate_arguments() -> None:
    """A mode is off inside the call that it handles. It is turned on again for `backward`, which runs users' hooks."""

    def backward(run_backward: Any, *args: Any, **kwargs: Any) -> Any:
        with _CudaArguments(), exceptions_of_hooks():
            return run_backward(*args, **kwargs)

    thread: Any = threading.Thread
    run_thread = thread._bootstrap_inner

    def run_with_mode(self: threading.Thread) -> None:
        with _CudaArguments():
            run_thread(self)

    torch_private.wrap_backward(backward)
    thread._bootstrap_inner = run_with_mode
    _CudaArguments().__enter__()


def install() -> None:
    """Make "cuda" mean the simulated device in this process."""
    _replace_tensor_methods()
    _let_the_device_type_equal_cuda()
    _translate_arguments()
