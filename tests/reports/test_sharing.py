"""What keeps results small in memory changes none of their values."""

import math

from clipcheck.core.results import CheckRecord
from clipcheck.reports.sharing import PackedLines, SharedValues
from clipcheck.reports.writing import to_line
from tests import samples


def test_equal_records_become_one_and_no_others():
    errors = [0.0, -0.0, None, math.nan, math.inf, 0.0]
    results = [samples.result(checks={"norm": CheckRecord(error=error)}, norms=[error]) for error in errors]
    shared = list(map(SharedValues().share, results))
    assert list(map(to_line, shared)) == list(map(to_line, results))
    assert [each.checks["norm"] is shared[0].checks["norm"] for each in shared] == [True, *[False] * 4, True]


def test_packed_lines_come_back_as_they_were():
    lines, packed = [f"line {number} × \u2028 \x0c" for number in range(450)], PackedLines()
    for line in lines:
        packed.append(line)
    assert list(packed) == lines
