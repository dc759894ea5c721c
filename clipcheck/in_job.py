"""Sets up each Python process of a user's job: the simulated GPUs, the recorder, and the changes of a trial.

`recording/inject/sitecustomize.py` calls this as Python starts. Nothing more happens until the process imports torch.
"""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from clipcheck import sim
from clipcheck.aligning.rank import graphs, writes
from clipcheck.core.importing import after_import
from clipcheck.recording.records import (
    COUNTED_GPUS_FILE,
    CPU_UNLESS_NEEDED,
    LAUNCH_FILE,
    LOOKED_FOR_GPUS_FILE,
    NOT_LOADED_FILE,
    REFUSED_FILE,
    Settings,
    settings_of,
)


def install(folder: Path) -> None:
    """Have this process recorded into the folder of a launch, if it ever imports torch."""
    settings = settings_of(json.loads((folder / LAUNCH_FILE).read_text(encoding="utf-8")))
    if writes.VARIABLE in os.environ:  # a rank has started this process, perhaps to save a checkpoint
        writes.divert(Path(os.environ[writes.VARIABLE]), folder)
    if not _only_starts_ranks():
        after_import("torch", functools.partial(_hook_into, folder, settings))


def _only_starts_ranks() -> bool:
    """Return whether this is torchrun's own process, and need not count the GPUs. Loading nothing saves it a second."""
    is_torchrun = any(Path(word).name in ("torchrun", "torch.distributed.run") for word in sys.orig_argv[1:3])
    return is_torchrun and not any(word.rpartition("=")[2] in ("gpu", "auto") for word in sys.orig_argv)


def _hook_into(folder: Path, settings: Settings, torch: ModuleType) -> None:
    where = f"{sys.executable} (torch {torch.__version__})"
    if settings.device == "sim":
        try:
            sim.install(max(settings.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
        except Exception as error:
            why = str(error) if isinstance(error, sim.Unavailable) else repr(error)
            message = f"simulated GPUs cannot work in {where}: {why}. Use another torch, or a machine with GPUs."
            (folder / REFUSED_FILE).write_text(message, encoding="utf-8")
            raise SystemExit(f"clipcheck: {message}") from error
    try:
        from clipcheck.aligning.rank.trial import Trial
        from clipcheck.recording.rank.hooks import Hooks

        hooks = Hooks(folder, settings)
        hooks.install()
        if settings.device == "sim":
            graphs.turn_off(hooks.say)
        if settings.device == CPU_UNLESS_NEEDED:
            _watch_for_questions_about_gpus(torch, folder)
        if settings.trial:
            Trial(Path(settings.trial), folder, hooks).install()
    except Exception as error:  # the job goes on without a recording, and the report says why
        (folder / NOT_LOADED_FILE).write_text(f"{where}: {error!r}", encoding="utf-8")


def _watch_for_questions_about_gpus(torch: ModuleType, folder: Path) -> None:
    """Leave a mark when the job itself, and not torch, asks whether there are GPUs, or how many."""

    def marking(function: Callable[[], Any], mark: Path) -> Callable[[], Any]:
        @functools.wraps(function)
        def asked() -> Any:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "clipcheck.")):
                with contextlib.suppress(OSError):
                    mark.touch()
            return function()

        return asked

    for module in (torch.cuda, torch.accelerator):
        module.is_available = marking(module.is_available, folder / LOOKED_FOR_GPUS_FILE)
        module.device_count = marking(module.device_count, folder / COUNTED_GPUS_FILE)
