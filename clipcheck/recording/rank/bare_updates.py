"""Finds the updates of a job that has no torch optimizer, by the first call that writes to a weight."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from clipcheck import torch_private
from clipcheck.capture.holders import Holder
from clipcheck.capture.tensors import has_values
from clipcheck.recording.rank import snapshots
from clipcheck.recording.rank.calls import Listener, watch_calls

_WRITES = frozenset({"data=", "__iadd__", "__isub__", "__imul__", "__setitem__"})
_IN_PLACE = ("add_", "sub_", "mul_", "addcdiv_", "addcmul_", "lerp_", "copy_")


class BareOptimizer:
    """Stands for the optimizer from the end of a backward pass. Its update lasts until the next pass begins."""

    def __init__(self, holders: Sequence[Holder], before_write: Listener) -> None:
        self.param_groups = [{"params": [holder.tensor for holder in holders]}]
        self.is_updating = False
        weights = (torch_private.local(holder.tensor) for holder in holders)
        self._addresses = {weight.data_ptr() for weight in weights if has_values(weight) and weight.numel()}
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(watch_calls(before_write))

    def is_written_by(self, function: str, args: Sequence[Any]) -> bool:
        """Return whether a call begins the update."""
        if self.is_updating or not (function in _WRITES or function.endswith(_IN_PLACE)):
            return False
        first = next(iter(args[0]), None) if isinstance(args[0], list | tuple) else args[0]
        with snapshots.reading():
            written = torch_private.local(first) if isinstance(first, Tensor) else None
            return written is not None and has_values(written) and written.data_ptr() in self._addresses

    def close(self) -> None:
        """Stop listening."""
        self._listening.close()
