"""Counts what a clip sends, and the process groups that it makes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from clipcheck import torch_private
from clipcheck.core.observation import Traffic


def _group_names() -> set[str]:
    return {name for _, name, _ in torch_private.named_groups()}


def _elements(argument: Any) -> int:
    return sum(leaf.numel() for leaf in torch_private.tree_leaves(argument) if isinstance(leaf, Tensor))


class TrafficMeter:
    """Is made just before a call of a clip, and read just after it."""

    def __init__(self) -> None:
        self._sent: list[int] = []
        self._earlier_groups = _group_names()
        self._seen_groups: set[str] = set()

    def note(self, group: ProcessGroup, args: Sequence[Any]) -> None:
        """Count one call of a c10d operator. The smaller of its input and its output is this rank's part."""
        self._seen_groups |= _group_names()  # a group may be destroyed before the clip returns
        if group.size() > 1:
            self._sent.append(min((size for size in map(_elements, args) if size), default=0))

    def read(self) -> Traffic:
        """Return what has been counted."""
        return Traffic(tuple(self._sent), len((self._seen_groups | _group_names()) - self._earlier_groups))
