"""The same logical gradients give the same norm, coefficient and gradients on every layout."""

import pytest

from clipcheck.fixtures.planted import catalogue
from clipcheck.fixtures.plugin.worker import Outcome


@pytest.mark.cases(family=catalogue.parity)
def test_layout_changes_nothing(outcome: Outcome) -> None:
    outcome.require()
