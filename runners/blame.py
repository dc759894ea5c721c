"""Marks the stretches of a job that run the code under test."""

from collections.abc import Iterator
from contextlib import contextmanager

_MARK = "_raised_by_code_under_test"


@contextmanager
def under_test() -> Iterator[None]:
    """An exception in this block is charged to the code under test. Any other is the harness's fault."""
    try:
        yield
    except BaseException as error:
        vars(error)[_MARK] = True
        raise


def is_charged(error: BaseException) -> bool:
    return _MARK in vars(error)
