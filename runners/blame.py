"""Marks the stretches of a job that run the code under test."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MARK = "clipcheck_raised_by_code_under_test"
_STATELESS_MARK = "clipcheck_raised_by_stateless_code"

tell_pool: Callable[[bool], None] | None = None
"""A rank sets this to a function that tells the pool whether the rank is excused."""


def excuse(is_excused: bool) -> None:
    """Say that the code under test is not to blame for what follows in this job, or that it is again.

    While every rank is excused, a hang or a crash counts as the harness's fault too.
    """
    if tell_pool is not None:
        tell_pool(is_excused)


@contextmanager
def under_test() -> Iterator[None]:
    """Charge any exception in this block to the code under test. Any other is the harness's fault."""
    try:
        yield
    except BaseException as error:
        vars(error)[_MARK] = True
        raise


def is_charged(error: BaseException) -> bool:
    """Return whether the exception came out of an `under_test` block."""
    return _MARK in vars(error)


@contextmanager
def stateless() -> Iterator[None]:
    """Vouch that the code in this block keeps nothing between calls, so an exception leaves nothing half done.

    Only an adapter can know that, from its framework's source. It lets ranks that all raised take the next job.
    """
    try:
        yield
    except Exception as error:
        vars(error)[_STATELESS_MARK] = True
        raise


def is_stateless(error: BaseException) -> bool:
    """Return whether the exception came out of a `stateless` block."""
    return _STATELESS_MARK in vars(error)
