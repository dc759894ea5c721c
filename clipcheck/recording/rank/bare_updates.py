"""Finds the updates of a job that has no torch optimizer, by the first operator that writes to a weight."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clipcheck import torch_private
from clipcheck.capture.holders import Holder
from clipcheck.capture.tensors import has_values


class BareOptimizer:
    """Stands for the optimizer from the end of a backward pass. Its update lasts until the next pass begins."""

    def __init__(self, holders: Sequence[Holder], before_write: Callable[[Sequence[Any]], None]) -> None:
        self.param_groups = [{"params": [holder.tensor for holder in holders]}]
        self.is_updating = False
        weights = (torch_private.local(holder.tensor) for holder in holders)
        self._addresses = {weight.data_ptr() for weight in weights if has_values(weight) and weight.numel()}
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(torch_private.watch_updates(before_write))

    def is_written_by(self, args: Sequence[Any]) -> bool:
        """Return whether an operator begins the update. A forward pass may add to a weight too, under autograd."""
        first = args[0] if isinstance(args[0], Tensor) else next(iter(args[0]), None) if type(args[0]) is list else None
        if self.is_updating or first is None or not has_values(first):
            return False
        return first.data_ptr() in self._addresses and not (first.requires_grad and torch.is_grad_enabled())

    def close(self) -> None:
        """Stop listening."""
        self._listening.close()
