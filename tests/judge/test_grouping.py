"""Rows are grouped as a dict would group them."""

import numpy as np
import pytest

from clipcheck.judge.joining.grouping import groups_in_order, numbered


@pytest.mark.parametrize("count", [0, 1, 300])
def test_groups_are_numbered_as_they_first_appear(count):
    columns = np.random.default_rng(count).integers(6, size=(2, count), dtype=np.int32) * 100_000
    groups, firsts = groups_in_order(*columns)
    expected = numbered(zip(*columns.tolist(), strict=True)).tolist()
    assert groups.tolist() == expected
    assert firsts.tolist() == [expected.index(group) for group in range(len(set(expected)))]
