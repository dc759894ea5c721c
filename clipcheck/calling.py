"""`clipcheck.check`, `clipcheck.run` and `clipcheck.parity`: the commands, for use inside a test suite.

Each runs in a process of its own, so it shares no plugin, option or process group with the suite that calls it.
"""

import inspect
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clipcheck.core import exit_codes
from clipcheck.core.errors import InputError
from clipcheck.core.results import Result
from clipcheck.reports import reading, tally, writing
from clipcheck.reports.findings import ranked_findings


@dataclass(frozen=True)
class ReportedFinding:
    """One fault, and the cases that show it."""

    title: str
    cause: str
    """One of the names in docs/causes.md."""
    diagnosis: str
    cases: tuple[str, ...]
    known: bool
    fix: str = ""
    """What to change."""


@dataclass(frozen=True, repr=False)
class RunResult:
    """What a command found. It is true if `ok` is, and it prints as the command's output."""

    exit_code: int
    findings: tuple[ReportedFinding, ...]
    """The worst comes first."""
    results: tuple[Result, ...] = field(compare=False)
    """One for each case or job, as docs/formats.md describes them."""
    report_dir: Path
    output: str

    @property
    def ok(self) -> bool:
        """Whether everything was judged, and nothing failed but what is known."""
        return self.exit_code == exit_codes.PASSED

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.output


def run(*impls: str | Callable[..., Any], args: Sequence[str] = (), **options: Any) -> RunResult:
    """Run the conformance suite on some implementations, as `clipcheck run` does.

    An implementation is a name that `--impl` takes, or a function or class at the top level of its file. Each keyword
    is an option: `profile="quick"`, `layout=["fsdp2", "tp2"]`, `bitwise=True`. `args` holds further words, such as
    pytest's. The report goes to a new temporary folder, unless `report_dir` is given. Bad input raises `ValueError`.
    """
    if impls:
        options["impl"] = [impl if isinstance(impl, str) else _name_of(impl) for impl in impls]
    return _call(["run", "-q", *args], options)


def check(command: str | Sequence[str | os.PathLike], /, args: Sequence[str] = (), **options: Any) -> RunResult:
    """Judge one job from a few of its steps, as `clipcheck check` does.

    The command is a line for the shell, or a list of words. Keywords are options, as for `run`.
    """
    job = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
    return _call(["check", *args], options, ["--", *job])


def parity(
    runs: Mapping[str, str | Sequence[str | os.PathLike]], /, args: Sequence[str] = (), **options: Any
) -> RunResult:
    """Record some jobs and compare each with the first, as `clipcheck parity` does.

    Each command is a line for the shell, or a list of words. Keywords are options, as for `run`.
    """
    lines = {
        name: command if isinstance(command, str) else shlex.join(map(str, command)) for name, command in runs.items()
    }
    return _call(["parity", *(f"--run={name}={line}" for name, line in lines.items()), *args], options)


def _name_of(impl: Callable[..., Any]) -> str:
    module, name = inspect.getmodule(impl), getattr(impl, "__qualname__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not impl:
        raise InputError(f"the ranks cannot import {impl!r}. Define it at the top level of a file, or give its name.")
    return f"{module.__name__ if module.__package__ else file}:{name}"


def _words(options: Mapping[str, Any]) -> Iterator[str]:
    for keyword, value in options.items():
        name = keyword.replace("_", "-")
        if value is True:
            yield f"--{name}"
        elif value is False and name in ("measure", "align", "share-gpus"):
            yield f"--no-{name}"
        elif isinstance(value, list | tuple):
            yield from (f"--{name}={item}" for item in value)
        elif value is not None and value is not False:
            yield f"--{name}={value}"


def _call(words: Sequence[str], options: dict[str, Any], last: Sequence[str] = ()) -> RunResult:
    folder = Path(options.pop("report_dir", None) or tempfile.mkdtemp(prefix="clipcheck-"))
    file = folder / writing.FILE_NAME
    earlier = _written_at(file)
    done = subprocess.run(
        [sys.executable, "-m", "clipcheck", *words, *_words(options), f"--report-dir={folder}", *last],
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode == exit_codes.USAGE_ERROR:
        raise InputError(done.stdout.strip())
    results = reading.Results() if _written_at(file) in (earlier, None) else reading.read([file])
    findings = tuple(
        ReportedFinding(
            finding.heading,
            finding.example.cause,
            finding.example.diagnosis or "",
            tuple(result.id for result in finding.results),
            finding.example.known,
            finding.fix,
        )
        for finding in ranked_findings(tally.groups_of(results)[0])
    )
    return RunResult(done.returncode, findings, tuple(result for _, result in results), folder, done.stdout.strip())


def _written_at(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None
