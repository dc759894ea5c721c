"""`clipcheck list`."""

import re

import pytest

from clipcheck import cli


@pytest.mark.parametrize("topic", ["impls", "layouts", "features"])
def test_the_second_column_stands_apart_and_is_aligned(capsys, topic):
    assert cli.main(["list", topic]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if not line.endswith(":")]
    starts = {re.match(r" *\S+ {2,}", row).end() for row in rows}
    assert len(starts) == 1
