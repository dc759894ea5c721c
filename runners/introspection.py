"""What a rank can tell about itself: where it is, what it has sent, and what a job left changed."""

import ctypes
import itertools
import linecache
import operator
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from clipcheck import torch_private

_TORCH = str(Path(torch.__file__).parent) + "/"
_OUR_LOOP = str(Path(__file__).with_name("rank.py"))
_PLUMBING = (
    str(Path(__file__).with_name("staging.py")),
    str(Path(__file__).parent.with_name("sim")) + "/",
    torch_private.__file__,
)
"""Stacks leave out these files, which only call into torch, or stand where real GPUs would have its C++."""
_NOT_A_NAME = {"wrapper", "wait", "wait_tensor", "trigger_wait", "unwrap", "forward", "dispatch"}


def backend_name() -> str:
    """Return the default group's backend. Where the job has left that to torch, return what torch chose."""
    backend = str(dist.get_backend())
    return dist.get_backend_config() if backend == dist.Backend.UNDEFINED else backend


def groups() -> dict[str, Any]:
    """Return this rank's process groups of two or more ranks, under names that all their members share."""
    return {f"{name} {ranks}": group for group, name, ranks in torch_private.named_groups() if len(ranks) > 1}


def operations() -> dict[str, int]:
    """Return how many operations this rank has issued on each of its groups."""
    return {name: torch_private.sequence_number(group) for name, group in groups().items()}


def count_operations() -> int:
    """Return how many operations this rank has issued on all its groups of two or more ranks."""
    shared = (group for group, _, ranks in torch_private.named_groups() if len(ranks) > 1)
    return sum(map(torch_private.sequence_number, shared))


def _without_plumbing(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]


def connects(frames: list[traceback.FrameSummary]) -> bool:
    """Return whether the stack is inside one of torch's functions that make a process group."""
    return any(frame.name in torch_private.GROUP_MAKERS and frame.filename.startswith(_TORCH) for frame in frames)


def format_stack(frames: list[traceback.FrameSummary]) -> str:
    """Return the stack as text, from the job downwards, without the frames that started the rank."""
    start = max((i + 1 for i, frame in enumerate(frames) if frame.filename == _OUR_LOOP), default=0)
    return "".join(traceback.format_list(_without_plumbing(frames[start:])))


def stack_reader() -> Callable[[], list[traceback.FrameSummary]]:
    """Return a function with which another thread can read the calling thread's stack.

    Both public ways can crash CPython 3.11. `sys._current_frames` meets frames that are being torn down, and
    faulthandler walks the list of threads while gloo's threads join and leave it. So only this thread is dumped.
    """
    dump = getattr(ctypes.pythonapi, "_Py_DumpTraceback", None)
    if dump is None:  # later versions hide it, and unlink a frame before they tear it down
        thread = threading.get_ident()
        return lambda: traceback.extract_stack(sys._current_frames()[thread])
    state = ctypes.c_void_p(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())

    def read() -> list[traceback.FrameSummary]:
        with tempfile.TemporaryFile() as file:
            dump(file.fileno(), state)
            file.seek(0)
            frames = re.findall(r'File "(.*)", line (\d+) in (.*)', file.read().decode("unicode_escape", "replace"))
        return [traceback.FrameSummary(path, int(line), name, lookup_line=False) for path, line, name in frames[::-1]]

    return read


def locate(frames: list[traceback.FrameSummary]) -> tuple[str, str, str]:
    """Return the collective that a thread is inside (empty if none), the line that called it, and the stack."""
    frames = _without_plumbing(frames)
    if not frames:
        return "", "an unknown place", ""
    inner = list(itertools.takewhile(lambda f: f.filename.startswith(_TORCH), reversed(frames)))
    caller = frames[max(0, len(frames) - len(inner) - 1)]
    inner = [f for f in reversed(inner) if f.filename.startswith(_TORCH + "distributed/")]
    line = linecache.getline(caller.filename, caller.lineno or 0)
    collective = "wait" if ".wait(" in line else ""
    if inner:
        inner.sort(key=lambda f: not f.filename.endswith("distributed_c10d.py"))
        names = (f.name for f in inner if f.name not in _NOT_A_NAME and not f.name.startswith(("_", "<")))
        collective = next(names, "a DTensor operation")
    return collective, f"{Path(caller.filename).name}:{caller.lineno}", format_stack(frames)


def starved_seconds() -> float:
    """Return how long the main thread has waited for a core in all, or zero where the system does not say."""
    try:
        return int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


class TorchState:
    """Remembers the parts of torch that a job could patch, which would change the jobs after it."""

    def __init__(self) -> None:
        owners = [torch, torch.Tensor, torch.linalg, torch.nn.utils, torch.nn.utils.clip_grad, dist, DTensor]
        self._owners: list[tuple[Any, dict[str, Any]]] = [(owner, dict(vars(owner))) for owner in owners]
        self._switches = self._read_switches()
        self._groups = set(torch_private.process_groups())

    @staticmethod
    def _read_switches() -> dict[str, Any]:
        return {
            "the default dtype": torch.get_default_dtype(),
            "grad mode": torch.is_grad_enabled(),
            "inference mode": torch.is_inference_mode_enabled(),
            "the dispatch mode stack": torch_private.dispatch_mode_count(),
            "the function mode stack": torch_private.function_mode_count(),
        }

    def patched(self) -> str:
        """Return the names of what has been replaced since the snapshot, or an empty string."""
        changed = [name for name, value in self._read_switches().items() if value != self._switches[name]]
        for owner, before in self._owners:
            now = vars(owner)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            # A new name is a lazy import, unless it hides something that a class inherits.
            hidden = (n for n in now if n not in before and any(hasattr(b, n) for b in _bases(owner)))
            replaced = (n for n, value in before.items() if now.get(n) is not value and callable(value))
            changed += [f"{owner.__name__}.{name}" for name in itertools.chain(replaced, hidden)]
            before.clear()
            before.update(now)
        return ", ".join(changed)

    def damage(self) -> str:
        """Say what a job destroyed that later jobs need, or return an empty string."""
        if not dist.is_initialized() or not self._groups.issubset(torch_private.process_groups()):
            return "destroyed a process group that it did not make"
        return ""

    def protect_groups(self) -> None:
        """Count every group that exists now as the harness's own."""
        self._groups = set(torch_private.process_groups())


def _bases(owner: Any) -> tuple[type, ...]:
    return getattr(owner, "__bases__", ())
