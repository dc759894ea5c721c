"""Leaves a mark when the job itself, and not torch, asks whether there are GPUs, or how many."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from clipcheck.core.recording_format import COUNTED_GPUS_FILE, LOOKED_FOR_GPUS_FILE


def _marking(function: Callable[[], Any], mark: Path) -> Callable[[], Any]:
    @functools.wraps(function)
    def asked() -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "clipcheck.")):
            with contextlib.suppress(OSError):
                mark.touch()
        return function()

    return asked


def watch(launch: Path) -> None:
    """Leave the marks in the folder of a launch."""
    for module in (torch.cuda, torch.accelerator):
        vars(module).update(
            is_available=_marking(module.is_available, launch / LOOKED_FOR_GPUS_FILE),
            device_count=_marking(module.device_count, launch / COUNTED_GPUS_FILE),
        )
