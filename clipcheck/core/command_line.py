"""What all commands share: the types of their numeric options, and how they take SIGTERM."""

import contextlib
import math
import signal
import threading
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    """Return the argparse type of a whole number in that range."""

    def number(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        end = "up" if most == math.inf else f"to {most}"
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} {end}")

    return number


def seconds(text: str) -> float:
    """Return a time in seconds. This is an argparse type."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Have SIGTERM act as Ctrl-C, so that a CI job that is cancelled still ends its ranks and writes its report."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield
