"""In the ranks: record one call of a clip. Nothing is judged here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from clipcheck import torch_private
from clipcheck.capture.tensors import read_shard, settle
from clipcheck.capture.traffic import TrafficMeter
from clipcheck.core.observation import RankCapture, Reading, Traffic
from clipcheck.core.shards import Shard
from clipcheck.runners.introspection import count_operations

Gradients = Mapping[str, Tensor | None]


class Capture:
    """Call `before`, then the clip, then `after`. Either may be left out where the gradients cannot be seen."""

    def __init__(self, read: Callable[[str, Tensor], Shard] = read_shard) -> None:
        """`read` turns one gradient into a shard, and may keep only a sample of it."""
        self._read = read
        self._before: list[Shard] | None = None
        self._after: list[Shard] | None = None
        self._placements: dict[str, tuple[Placement, ...]] = {}
        self._operations: int | None = None
        self._collectives = 0
        self._traffic = Traffic()

    def before(self, gradients: Gradients, read_values: bool = True) -> None:
        """Record the gradients that the clip is given. A source that made the values need not have them read."""
        self._placements = {name: grad.placements for name, grad in gradients.items() if isinstance(grad, DTensor)}
        if read_values:
            self._before = [self._read(name, grad) for name, grad in gradients.items() if grad is not None]
        self._operations = count_operations()

    @contextlib.contextmanager
    def metering(self) -> Iterator[None]:
        """Record the traffic of the clip that is called in this block. That slows its collectives."""
        meter = TrafficMeter()
        with torch_private.watch_collectives(meter.note):
            yield
        self._traffic = meter.read()

    def after(self, gradients: Gradients) -> None:
        """Record what the clip made of them. This is a collective if the clip has changed placements."""
        if self._operations is not None:
            self._collectives = count_operations() - self._operations
        self._after = [
            self._read(name, settle(grad, self._placements.get(name)))
            for name, grad in gradients.items()
            if grad is not None
        ]

    def finish(self, reading: Reading) -> RankCapture:
        """Return the record, with what the clip returned."""
        reading = reading._replace(collectives=self._collectives, traffic=self._traffic)
        return RankCapture(reading, self._before, self._after)
