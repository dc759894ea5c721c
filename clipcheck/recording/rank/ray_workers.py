"""Passes the recorder on to Ray's workers. Those of a cluster that was started earlier inherit nothing from the job."""

import functools
import os
from pathlib import Path
from typing import Any

from clipcheck.core.wrapping import Function, wrap_on_import

_INJECT = Path(__file__).absolute().parents[1] / "inject"


def _with_recorder(runtime_env: Any, variables: dict[str, str]) -> dict[str, Any]:
    """Ray itself expands the worker's own PYTHONPATH."""
    own = dict(runtime_env or {}).get("env_vars") or {}
    path = os.pathsep.join([str(_INJECT), own.get("PYTHONPATH", "${PYTHONPATH}")])
    return dict(runtime_env or {}) | {"env_vars": {**own, **variables, "PYTHONPATH": path}}


def _connect(variables: dict[str, str], connect: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Every way to join a cluster ends here, once the runtime environment of the job is settled."""
    if (config := kwargs.get("job_config")) is not None and kwargs.get("mode") == 0:  # the mode of a driver
        config.set_runtime_env(_with_recorder(config.runtime_env, variables))
    return connect(*args, **kwargs)


def pass_on(variables: dict[str, str]) -> None:
    """Give the workers of each Ray job that this process starts the recorder, and these variables."""
    wrap_on_import("ray._private.worker", "connect", functools.partial(_connect, variables))
