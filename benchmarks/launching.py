"""Starts the processes that the benchmarks time."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MARK = "measured: "
LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def tell(value: Any) -> None:
    """Hand a measurement from a started process to the caller of `python`."""
    print(f"\n{MARK}{json.dumps(value)}", flush=True)


def python(*arguments: str | Path) -> Any:
    """Run Python with these arguments, and return the value that the process passed to `tell`."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | VARIABLES, capture_output=True, text=True)
    for line in done.stdout.splitlines():
        if line.startswith(MARK):
            return json.loads(line.removeprefix(MARK))
    raise SystemExit(f"{arguments[:4]} measured nothing:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def torchrun(ranks: int, module: str, *arguments: str | Path) -> Any:
    """Run a module under torchrun on loopback, and return the value that it passed to `tell`."""
    return python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOOPBACK, "-m", module, *arguments)


def suite(*arguments: str) -> Any:
    """Run pytest in one process, and return what `benchmarks.stopwatch` measured."""
    with tempfile.TemporaryDirectory() as folder:
        return python("-m", "pytest", "-q", "-p", "benchmarks.stopwatch", f"--report-dir={folder}", *arguments)
