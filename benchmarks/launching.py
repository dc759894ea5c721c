"""Starts the processes that the benchmarks time."""

import argparse
import compileall
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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


def add_against(parser: argparse.ArgumentParser) -> None:
    """Add the option that `trees` takes."""
    parser.add_argument("--against", metavar="COMMIT", help="also measure that commit, in the same run")


@contextlib.contextmanager
def trees(against: str | None) -> Iterator[dict[str, Path]]:
    """Give the folders whose code is to be measured, by label: that of a commit, if one is named, and this one."""
    with tempfile.TemporaryDirectory() as folder:
        found = {"now": ROOT}
        if against:
            archive = subprocess.run(["git", "archive", against], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            found = {against: Path(folder), **found}
        for tree in found.values():
            for package in ("clipcheck", "fixtures", "reports", "runners"):
                compileall.compile_dir(tree / package, quiet=1)
        yield found


class Used(NamedTuple):
    """What a process gave, and what it took."""

    code: int
    output: str
    seconds: float
    mebibytes: float
    """The peak of its resident memory, on Linux."""


def measured(tree: Path, *arguments: str | Path) -> Used:
    """Run Python on the clipcheck in a folder."""
    start, environment = time.perf_counter(), os.environ | VARIABLES | {"PYTHONPATH": str(tree)}
    with subprocess.Popen([sys.executable, *arguments], cwd=tree, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read().decode()
        _, status, used = os.wait4(process.pid, 0)
    return Used(os.waitstatus_to_exitcode(status), output, time.perf_counter() - start, used.ru_maxrss / 1024)
