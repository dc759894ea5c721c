"""Sets up each Python process of a user's job: the simulated GPUs, the recorder, and the changes of a trial.

`recording/inject/sitecustomize.py` calls this as Python starts. Nothing more happens until the process imports torch.
"""

import functools
import json
import os
import sys
from pathlib import Path
from types import ModuleType

from clipcheck import sim
from clipcheck.aligning.rank import writes
from clipcheck.core.importing import after_import
from clipcheck.core.memory import without_collections
from clipcheck.core.version import is_too_old
from clipcheck.recording.rank import ray_workers


def install(folder: Path) -> None:
    """Have this process recorded into the folder of a launch, if it ever imports torch."""
    os.open(folder / "launch.json", os.O_RDONLY)  # while this is open, `record` knows that it has reached the process
    if writes.VARIABLE in os.environ:  # a rank of a trial has started this process, perhaps to save a checkpoint
        writes.divert(Path(os.environ[writes.VARIABLE]), folder)
    ray_workers.pass_on({"PYTHON_CLIPCHECK_RECORDING": str(folder)})
    if not _only_starts_ranks():
        after_import("torch", functools.partial(_hook_into, folder))


def _only_starts_ranks() -> bool:
    """Return whether this is torchrun's own process, and need not count the GPUs. Loading nothing saves it a second."""
    is_torchrun = any(Path(word).name in ("torchrun", "torch.distributed.run") for word in sys.orig_argv[1:3])
    return is_torchrun and not any(word.rpartition("=")[2] in ("gpu", "auto") for word in sys.orig_argv)


@without_collections()
def _hook_into(folder: Path, torch: ModuleType) -> None:
    where = f"{sys.executable} (torch {torch.__version__})"
    if is_too_old(torch.__version__):
        (folder / "not-loaded.txt").write_text(f"{where}: it is too old")
        return
    try:
        _set_up(folder, where)
    except Exception as error:  # the job goes on without a recording, and the report says why
        (folder / "not-loaded.txt").write_text(f"{where}: {error!r}")


def _set_up(folder: Path, where: str) -> None:
    """What needs NumPy is imported only now, since a script may first set the variables that NumPy reads."""
    from clipcheck.core import recording_format as records

    settings = records.settings_of(json.loads((folder / records.LAUNCH_FILE).read_text(encoding="utf-8")))
    if settings.device == "sim":
        try:
            sim.install(max(settings.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
        except Exception as error:
            why = str(error) if isinstance(error, sim.Unavailable) else repr(error)
            message = f"simulated GPUs cannot work in {where}: {why}. Use another torch, or a machine with GPUs."
            (folder / records.REFUSED_FILE).write_text(message, encoding="utf-8")
            raise SystemExit(f"clipcheck: {message}") from error
    from clipcheck.aligning.rank.trial import Trial
    from clipcheck.recording.rank import gpu_questions
    from clipcheck.recording.rank.hooks import Hooks

    hooks = Hooks(folder, settings)
    hooks.install()
    (folder / records.HOOKED_FILE).touch()
    if settings.device == records.CPU_UNLESS_NEEDED:
        gpu_questions.watch(folder)
    if settings.trial:
        Trial(Path(settings.trial), folder, hooks).install()
