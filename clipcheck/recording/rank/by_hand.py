"""Finds the gradients as a hand-written clip sees them, which is when it computes their norm.

A script may compute other norms too, for its log: before it sums or divides the gradients, or after the clip. So the
gradients are taken again whenever they have all changed, and the last state before the consumed one counts.
"""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipcheck.capture.chunks import chunks
from clipcheck.capture.holders import Holder
from clipcheck.capture.parameters import Parameters
from clipcheck.capture.tensors import has_values
from clipcheck.recording.rank import snapshots
from clipcheck.recording.rank.snapshots import Snapshot
from clipcheck.torch_private import FOREACH_MUL, local, stored_values, watch_exchanges, watch_reductions

_PROBED_ELEMENTS = 4096
_MOST_STATES = 5
_MOST_SCALARS = 256
_DIVISIONS = frozenset(
    {"div", "div_", "true_divide", "__truediv__", "__itruediv__", "__rdiv__", "__rtruediv__", "reciprocal"}
)
_READS = frozenset({"item", "__float__", "tolist"})


class _State(NamedTuple):
    snapshot: Snapshot
    probes: dict[Holder, float]
    """A figure of the first, the middle and the last gradient, by which a change shows."""

    def changes(self) -> list[bool]:
        return [_probe(holder) != figure for holder, figure in self.probes.items()]


def _probe(holder: Holder) -> float:
    with snapshots.reading():
        values = torch.zeros(0) if holder.gradient is None else stored_values(local(holder.gradient))
        first = chunks(values.shape, torch.device("cpu"), _PROBED_ELEMENTS)[:1]
        return float(values[first[0].key].abs().sum(dtype=torch.float32).nan_to_num()) if first else 0.0


def _number(tensor: Tensor) -> float | None:
    scalar = local(tensor)
    return float(scalar.detach()) if has_values(scalar) and scalar.numel() == 1 and scalar.is_floating_point() else None


def _first_with_values(holders: Sequence[Holder]) -> dict[Holder, float]:
    return next(({holder: figure} for holder in holders if (figure := _probe(holder))), {})


class NormWatcher:
    """Follows the gradients from the end of a backward pass to the update."""

    def __init__(self, parameters: Parameters) -> None:
        tensors = [local(holder.tensor) for holder in parameters]
        self._sizes = {tensor.numel() for tensor in tensors} - {0, 1}
        self._weights = {tensor.data_ptr() for tensor in tensors if has_values(tensor)}
        self._states: list[_State] = []
        self.scalars: deque[tuple[float, bool]] = deque(maxlen=_MOST_SCALARS)
        """The last numbers that the job divided with or read, and whether it read them. One is its norm."""

    def note_scalars(self, function: str, args: Sequence[Any]) -> None:
        """Keep the arguments of a division or a read that hold one number."""
        with snapshots.reading():
            for given in args if function in _DIVISIONS | _READS else ():
                if isinstance(given, Tensor) and (value := _number(given)) is not None and 0 < value < math.inf:
                    self.scalars.append((value, function in _READS))

    def may_be_of_gradients(self, args: Sequence[Any]) -> bool:
        """Return whether a reduction has an argument of the size of one gradient, or of several that are joined."""
        given = args[0] if isinstance(args[0], Tensor) else next(iter(args[0]), None)
        if given is None or not self._sizes or not has_values(given) or not given.is_floating_point():
            return False
        is_joined = given.ndim == 1 and given.numel() > max(self._sizes)
        return (given.numel() in self._sizes or is_joined) and given.data_ptr() not in self._weights

    def take(self, holders: Callable[[], list[Holder]], summarise: Callable[[list[Holder]], Snapshot]) -> None:
        """Keep the gradients, unless some are as they were last time. A clip of each tensor changes them one by one."""
        if self._states and (len(self._states) >= _MOST_STATES or not all(self._states[-1].changes() or [False])):
            return
        given = holders()
        probes: dict[Holder, float] = {}
        for searched in (given, given[len(given) // 2 :], given[::-1]):
            probes |= _first_with_values(searched)
        self._states.append(_State(summarise(given), probes))

    def before_the_clip(self) -> Snapshot | None:
        """Return the gradients before the clip, or None if no norm was computed. Call it just before the update."""
        if len(self._states) > 1 and not any(self._states[-1].changes()):
            return self._states[-2].snapshot
        return self._states[-1].snapshot if self._states else None


@contextlib.contextmanager
def before_norm_of_reduced(take: Callable[[], None]) -> Iterator[None]:
    """Return a context for a clip that may first reduce the gradients. If it does, `take` is called before its norm."""
    has_exchanged = has_begun_norm = False

    def note_exchange(_: int) -> None:
        nonlocal has_exchanged
        has_exchanged = True

    def note_reduction(args: Sequence[Any]) -> None:
        nonlocal has_begun_norm
        given = args[0] if isinstance(args[0], Tensor) else next(iter(args[0]), None)
        if not has_begun_norm and given is not None and has_values(given) and given.is_floating_point():
            has_begun_norm = True
            if has_exchanged:
                take()

    with watch_exchanges(note_exchange), watch_reductions(note_reduction):
        yield


class LateScaling:
    """Looks for a hand-written clip after the update: a call that multiplies a gradient by one positive number."""

    def __init__(self, holders: Sequence[Holder], found: Callable[[float], None]) -> None:
        gradients = (local(holder.gradient) for holder in holders if holder.gradient is not None)
        self._addresses = {gradient.data_ptr() for gradient in gradients if has_values(gradient) and gradient.numel()}
        self._gradients = [weakref.ref(holder.gradient) for holder in holders if holder.gradient is not None]
        self._found = found

    def note_call(self, function: str, args: Sequence[Any]) -> None:
        """Tell of the first such call. Once a gradient is freed, its address says nothing."""
        if function not in ("mul_", FOREACH_MUL, "__imul__") or len(args) != 2 or not self._addresses:
            return
        scaled, factor = next(iter(args[0]), None) if isinstance(args[0], list | tuple) else args[0], args[1]
        with snapshots.reading():
            is_gradient = (
                isinstance(scaled, Tensor) and has_values(local(scaled)) and local(scaled).data_ptr() in self._addresses
            )
            factor = _number(factor) if isinstance(factor, Tensor) else factor
        if (
            is_gradient
            and all(gradient() is not None for gradient in self._gradients)
            and isinstance(factor, float | int)
            and 0 < factor <= 1
        ):
            self._addresses = set()
            self._found(float(factor))
