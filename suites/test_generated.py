"""A case that `clipcheck fuzz` generated is run again if `--case` gives its id."""

import pytest

from clipcheck.fixtures import registry
from clipcheck.fixtures.plugin.worker import Outcome


@pytest.mark.cases(family=registry.generated)
def test_clips_as_one_device_would(outcome: Outcome) -> None:
    outcome.require()
