"""Python runs this at start-up in every process of a recorded job, since `record` puts its folder on PYTHONPATH.

It loads clipcheck from where this file lies, so the job's environment need not have it. It must parse on any Python.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).absolute().parent


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start_recording(folder: Path) -> None:
    try:
        _load(importlib.machinery.PathFinder.find_spec("clipcheck", [str(_HERE.parents[2])]))
        importlib.import_module("clipcheck.in_job").install(folder)
    except Exception as error:  # the job goes on without a recording, and the report says why
        sys.modules.pop("clipcheck", None)
        (folder / "not-loaded.txt").write_text(f"{sys.executable} (Python {sys.version.split()[0]}): {error!r}")


sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
if Path(os.environ.get("PYTHON_CLIPCHECK_RECORDING", ""), "launch.json").is_file():
    _start_recording(Path(os.environ["PYTHON_CLIPCHECK_RECORDING"]))
_load(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this file hides
