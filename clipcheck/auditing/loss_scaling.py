"""Knows which gradients carry a GradScaler's loss scale, and keeps every scaler that the clip uses as it was.

A clip may use a scaler that the audit was not given. So all scalers are watched while it runs, and each is saved
before its first change.
"""

import contextlib
import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from clipcheck import torch_private
from clipcheck.auditing.clip_state import SavedState
from clipcheck.auditing.saved import SavedTensor, save
from clipcheck.capture.parameters import tensors_of


class LossScaling:
    """The loss scale of the audited parameters, on this rank."""

    def __init__(self, scaler: GradScaler | None, parameters: Iterable[Tensor]) -> None:
        self._given = scaler
        self._audited = set(map(id, parameters))
        self._exits = contextlib.ExitStack()
        self._scalers: dict[int, SavedState] = {}
        self._other_grads: dict[int, SavedTensor] = {}
        """The gradients that the clip unscales because they share an optimizer with the audited ones."""
        self._unscaled_at_start: set[int] = set()
        self._unscaled_by_clip: set[int] = set()
        self.scale: float | None = None
        """None until a scaler is known to have scaled these gradients."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch all scalers, and put back those that were used, whatever happens inside."""
        with self._exits:
            self._exits.enter_context(torch_private.before_any_scaler_changes(self._watch))
            if self._given is not None:
                self._watch(self._given)
                self._adopt(self._given)
            try:
                yield
            finally:
                self.rewind()

    def rewind(self) -> None:
        """Undo what the last call of the clip did through any scaler."""
        self._unscaled_by_clip.clear()
        for scaler in self._scalers.values():
            scaler.restore()
        for grad in self._other_grads.values():
            grad.write_back()

    def at_start(self, parameter: Tensor) -> float:
        """Return the scale that a gradient carried when the audit began."""
        if self.scale is None or id(parameter) in self._unscaled_at_start:
            return 1.0
        return self.scale

    def now(self, parameter: Tensor) -> float:
        """Return the scale by which the scaler's step would still divide a gradient, after a call of the clip."""
        return 1.0 if id(parameter) in self._unscaled_by_clip else self.at_start(parameter)

    def _watch(self, scaler: GradScaler) -> None:
        if id(scaler) not in self._scalers:
            listener = functools.partial(self._on_unscaling, scaler)
            self._exits.enter_context(torch_private.before_unscaling(scaler, listener))
            self._scalers[id(scaler)] = SavedState([scaler])

    def _adopt(self, scaler: GradScaler) -> None:
        self.scale = scaler.get_scale()
        # A scaler keeps only the ids of its optimizers.
        wanted = torch_private.unscaled_optimizer_ids(scaler)
        if not wanted:
            return
        optimizers = [thing for thing in gc.get_objects() if id(thing) in wanted and hasattr(thing, "param_groups")]
        self._unscaled_at_start = {id(parameter) for optimizer in optimizers for parameter in tensors_of(optimizer)}
        if len(optimizers) < len(wanted):  # `gc.freeze` has hidden one, which is most likely these parameters' own
            self._unscaled_at_start = self._audited

    def _on_unscaling(self, scaler: GradScaler, optimizer: Any, factor: Tensor) -> None:
        if float(factor) == 1:  # it only looks for overflow
            return
        parameters = tensors_of(optimizer)
        others = [parameter.grad for parameter in parameters if id(parameter) not in self._audited]
        unsaved = [grad for grad in others if grad is not None and id(grad) not in self._other_grads]
        saved = save(list(map(torch_private.stored_values, unsaved)))
        self._other_grads.update(zip(map(id, unsaved), saved, strict=True))
        self._unscaled_by_clip.update(map(id, parameters))
        if self.scale is None and not self._audited.isdisjoint(self._unscaled_by_clip):
            self._adopt(scaler)
