"""Groups the rows of arrays by a key."""

from collections.abc import Hashable, Iterable

import numpy as np


def first_rows(keys: np.ndarray, count: int) -> np.ndarray:
    """Return, for each key below `count`, the first row that has it, or else the number of rows."""
    first = np.full(count, len(keys))
    np.minimum.at(first, keys, np.arange(len(keys)))
    return first


def groups_in_order(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of some columns as they first appear. Return each row's number, and each first row."""
    sizes = [int(column.max(initial=0)) + 1 for column in columns]
    _, firsts, groups = np.unique(np.ravel_multi_index(columns, sizes), return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return np.argsort(order)[groups], firsts[order]


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """Return a number for each key, which equal keys share."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)
