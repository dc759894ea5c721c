"""Makes "cuda" mean the simulated device: as an argument, in `torch.cuda`, and in what a tensor says of itself.

A rank has one GPU, so every index names that one.
"""

import contextlib
import ctypes
import functools
import gc
import os
import re
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.cuda.nccl
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from clipcheck import torch_private
from clipcheck.core.layouts import MOST_RANKS
from clipcheck.core.rank_states import NotSimulated
from clipcheck.sim.device import NAME, exceptions_of_hooks

_DEVICE_NAME = re.compile(rf"(?:cuda|{NAME})(:\d+)?")
_MEMORY = 80 << 30
_NCCL_VERSION = (2, 27, 0)
_LEGACY_TYPES = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
    "ByteTensor": torch.uint8,
    "BoolTensor": torch.bool,
}


class _DeviceType(str):
    """Names the device's type, and also compares equal to "cuda"."""

    __hash__ = str.__hash__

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
    if isinstance(device, str | torch.device) and (found := _DEVICE_NAME.fullmatch(str(device))):
        return f"{NAME}:0" if found[1] else NAME
    return device


class _CudaArguments(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.device:
            return _make_device(*args, **(kwargs or {}))
        if function is Tensor.to or torch_private.parses_to_arguments(function):
            args = tuple(map(_translate, args))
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


def _do_nothing(*args: Any, **kwargs: Any) -> Any:
    return None


class Event:
    """Stands in for `torch.cuda.Event`. Work is done as it is issued, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = torch.device(NAME, 0)

    record = wait = synchronize = _do_nothing

    def query(self) -> bool:
        """Report that the event has happened."""
        return True

    def elapsed_time(self, end: "Event") -> float:
        """Return zero, since the simulator keeps no time."""
        return 0.0


class Stream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stream":
        return super().__new__(cls, torch.device(NAME, 0))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Every stream is the same one, whatever its priority."""

    wait_stream = wait_event = synchronize = __enter__ = __exit__ = _do_nothing

    def query(self) -> bool:
        """Report that no work is outstanding."""
        return True

    def record_event(self, event: Any = None) -> Any:
        """Return the given event, or a new one."""
        return event or Event()


class _Scope(contextlib.nullcontext):
    """Selects a device or a stream. There is only one of each."""


def _device_count() -> int:
    return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def _properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(name="simulated GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)


def _legacy_type(name: str, dtype: torch.dtype) -> type:
    """Return a class that can be called as in `torch.cuda.FloatTensor([0])`."""

    def construct(cls: type, *args: Any, device: Any = None) -> Tensor:
        return getattr(torch, name)(*args).to(NAME)

    return type(name, (), {"__new__": construct, "dtype": dtype, "__module__": "torch.cuda"})


@functools.cache
def device_module() -> ModuleType:
    """Return the module that stands in for `torch.cuda`."""
    answers = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["_is_in_bad_fork", "is_current_stream_capturing"], False),
        **dict.fromkeys(["init", "set_device", "set_stream", "synchronize", "empty_cache", "ipc_collect"], None),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "reset_peak_memory_stats"], None),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        "current_device": 0,
        "memory_stats": {},
        "mem_get_info": (_MEMORY, _MEMORY),
        "get_amp_supported_dtype": [torch.float16, torch.bfloat16],
        "get_device_capability": (8, 0),
        "get_device_name": _properties().name,
    }
    module = ModuleType(NAME)
    vars(module).update(
        {name: lambda *args, _answer=answer, **kwargs: _answer for name, answer in answers.items()},
        **{name: _legacy_type(name, dtype) for name, dtype in _LEGACY_TYPES.items()},
        **dict.fromkeys(["current_stream", "default_stream"], functools.cache(lambda device=None: Stream())),
        **dict.fromkeys(["device", "stream"], _Scope),
        Stream=Stream,
        Event=Event,
        device_count=_device_count,
        get_device_properties=_properties,
        get_rng_state=lambda device=None: torch.get_rng_state(),  # the kernels draw from the CPU's generator
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        default_generators=(torch.default_generator,) * MOST_RANKS,
    )
    return module


def _refuse_real_cuda() -> NoReturn:
    raise NotSimulated("the code needs a part of CUDA that is not simulated")


def _replace_torch_cuda() -> None:
    vars(torch.cuda).update({name: value for name, value in vars(device_module()).items() if not name.startswith("__")})
    vars(torch.cuda).update(_lazy_init=_refuse_real_cuda)
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], lambda *args: 0))
    vars(torch.cuda.nccl).update(version=lambda: _NCCL_VERSION)
    vars(torch.accelerator).update(synchronize=torch.cuda.synchronize, device_count=_device_count)


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), "simulated_pin")


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    pinned = tensor if _is_pinned(tensor) else tensor.clone()
    vars(pinned.untyped_storage())["simulated_pin"] = True
    return pinned


def _replace_tensor_methods() -> None:
    real_type = Tensor.type

    def to_cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self.to(NAME, **options)

    def type_(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return real_type(self).replace(NAME, "cuda")
        name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else str(dtype)
        if name.startswith("torch.cuda."):
            return self.to(NAME, _LEGACY_TYPES[name.removeprefix("torch.cuda.")])
        return real_type(self, dtype, *args, **kwargs)

    tensor: Any = Tensor
    tensor.cuda, tensor.type = to_cuda, type_
    tensor.is_cuda = property(lambda self: self.device.type == NAME)
    tensor.pin_memory, tensor.is_pinned = _pin_memory, _is_pinned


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
    autograd: Any = torch.autograd
    run_backward = autograd._engine_run_backward

    def backward(*args: Any, **kwargs: Any) -> Any:
        with _CudaArguments(), exceptions_of_hooks():
            return run_backward(*args, **kwargs)

    autograd._engine_run_backward = backward
    _CudaArguments().__enter__()


def install() -> None:
    """Make "cuda" mean the simulated device in this process."""
    _replace_torch_cuda()
    _replace_tensor_methods()
    _let_the_device_type_equal_cuda()
    _translate_arguments()
