"""Stands in for `torch.cuda` and `torch.accelerator`: the queries about devices and memory, streams, and events."""

import collections
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.cuda.nccl
from torch import Tensor

from clipcheck.core.layouts import MOST_RANKS
from clipcheck.core.rank_states import NotSimulated
from clipcheck.sim.device import NAME
from clipcheck.sim.random import GENERATOR

LEGACY_TYPES = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
    "ByteTensor": torch.uint8,
    "BoolTensor": torch.bool,
}
_MEMORY = 80 << 30
_NCCL_VERSION = (2, 27, 0)
_PROPERTIES = SimpleNamespace(
    name="simulated GPU",
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=1,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=40 << 20,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="00000000-0000-0000-0000-000000000000",
)
_MEMORY_COUNTS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_MEMORY_COMMANDS = ("empty_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats")
_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"], True),
    **dict.fromkeys(["_is_in_bad_fork", "is_current_stream_capturing", "can_device_access_peer"], False),
    **dict.fromkeys(["init", "set_device", "set_stream", "synchronize", "ipc_collect", "set_sync_debug_mode"], None),
    **dict.fromkeys([*_MEMORY_COMMANDS, "reset_max_memory_allocated", "reset_max_memory_cached"], None),
    **dict.fromkeys(["set_per_process_memory_fraction", "seed", "seed_all"], None),
    **dict.fromkeys([*_MEMORY_COUNTS, "memory_cached", "max_memory_cached", "device_memory_used"], 0),
    **dict.fromkeys(["current_device", "utilization", "memory_usage", "temperature", "power_draw", "clock_rate"], 0),
    "get_sync_debug_mode": 0,
    "memory_summary": "Simulated GPUs keep no account of memory.",
    "memory_snapshot": (),
    "mem_get_info": (_MEMORY, _MEMORY),
    "get_allocator_backend": "native",
    "get_amp_supported_dtype": [torch.float16, torch.bfloat16],
    "get_arch_list": ["sm_80"],
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_name": _PROPERTIES.name,
    "get_device_properties": _PROPERTIES,
}


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _do_nothing(*args: Any, **kwargs: Any) -> Any:
    return None


class Event:
    """Stands in for `torch.cuda.Event`. Work is done as it is issued, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = torch.device(NAME, 0)
        self.recorded_at = time.perf_counter()

    wait = synchronize = _do_nothing

    def record(self, stream: Any = None) -> None:
        """Note the time."""
        self.recorded_at = time.perf_counter()

    def query(self) -> bool:
        """Report that the event has happened."""
        return True

    def elapsed_time(self, end: "Event") -> float:
        """Return the milliseconds until another event."""
        return 1000 * (end.recorded_at - self.recorded_at)


class CudaStream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "CudaStream":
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


def _legacy_type(name: str, dtype: torch.dtype) -> type:
    """Return a class that can be called as in `torch.cuda.FloatTensor([0])`."""

    def construct(cls: type, *args: Any, device: Any = None) -> Tensor:
        return getattr(torch, name)(*args).to(NAME)

    return type(name, (), {"__new__": construct, "dtype": dtype, "__module__": "torch.cuda"})


def _refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotSimulated(f"the code needs {what}")

    return refuse


def device_module(gpus: int) -> ModuleType:
    """Return the stand-in for `torch.cuda`. It has that many GPUs, unless CUDA_VISIBLE_DEVICES lists some."""

    def device_count() -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible:
            return len(visible.split(","))
        # Given several GPUs and one process, the Trainer of transformers would multiply its batch, under DataParallel.
        return 1 if sys._getframe(1).f_globals.get("__name__") == "transformers.training_args" else gpus

    module = ModuleType(NAME)
    vars(module).update(
        {name: _answering(answer) for name, answer in _ANSWERS.items()},
        **{name: _legacy_type(name, dtype) for name, dtype in LEGACY_TYPES.items()},
        **dict.fromkeys(["current_stream", "default_stream"], functools.cache(lambda device=None: CudaStream())),
        **dict.fromkeys(["device", "device_of", "stream", "StreamContext"], _Scope),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], lambda seed: GENERATOR.manual_seed(seed) and None),
        Stream=CudaStream,
        Event=Event,
        device_count=device_count,
        memory_stats=lambda device=None: collections.defaultdict(int),
        initial_seed=GENERATOR.initial_seed,
        get_rng_state=lambda device=None: GENERATOR.get_state(),
        get_rng_state_all=lambda: [GENERATOR.get_state()] * device_count(),
        set_rng_state=lambda new_state, device=None: GENERATOR.set_state(new_state),
        set_rng_state_all=lambda new_states: GENERATOR.set_state(next(iter(new_states))),
        default_generators=(GENERATOR,) * MOST_RANKS,
    )
    return module


def install(module: ModuleType) -> None:
    """Put the functions of the device's module in the place of torch's own."""
    stand_ins = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    vars(torch.cuda).update(stand_ins, _lazy_init=_refusing("a part of CUDA that is not simulated"))
    vars(torch.cuda).update(_lazy_call=lambda function, **kwargs: function())
    for submodule in (torch.cuda.memory, torch.cuda.random, torch.cuda.streams):
        vars(submodule).update({name: value for name, value in stand_ins.items() if name in vars(submodule)})
    vars(torch.cuda.memory).update(_record_memory_history=_do_nothing, _set_allocator_settings=_do_nothing)
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], _answering(0)))
    vars(torch.cuda.profiler).update(start=_do_nothing, stop=_do_nothing)
    vars(torch.cuda.nccl).update(version=_answering(_NCCL_VERSION))

    shared = ("synchronize", "device_count", "current_stream", "set_stream", "memory_stats")
    for name in (*shared, *_MEMORY_COUNTS, *_MEMORY_COMMANDS):
        setattr(torch.accelerator, name, stand_ins[name])
    vars(torch.accelerator).update(
        current_device_index=stand_ins["current_device"],
        set_device_index=_do_nothing,
        device_index=_Scope,
        get_memory_info=stand_ins["mem_get_info"],
    )
