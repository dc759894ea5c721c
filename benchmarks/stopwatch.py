"""This pytest plugin times the probes, and each case with all that pytest and clipcheck do around it."""

import time
from collections.abc import Generator
from typing import Any

import pytest

from benchmarks.launching import tell
from clipcheck import diagnosis

_seen: dict[str, Any] = {"cases": [], "probes": 0.0, "failed": 0}
_start = time.perf_counter()
_diagnose = diagnosis.diagnose_call


def _timed_diagnose(*arguments: Any) -> Any:
    start = time.perf_counter()
    try:
        return _diagnose(*arguments)
    finally:
        _seen["probes"] += time.perf_counter() - start


def pytest_configure() -> None:
    """Put a timer around the diagnosis."""
    vars(diagnosis)["diagnose_call"] = _timed_diagnose


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol() -> Generator[None, object, object]:
    """Time one case, from its set-up to its teardown."""
    start = time.perf_counter()
    outcome = yield
    _seen["cases"].append(time.perf_counter() - start)
    return outcome


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Count the failures."""
    if report.failed:
        _seen["failed"] += 1


def pytest_unconfigure() -> None:
    """Report the measurements."""
    tell(_seen | {"seconds": time.perf_counter() - _start})
