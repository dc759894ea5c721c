"""Gradients are planted on sharded parameters, so a failure here belongs to the clip function alone."""

import pytest

from clipcheck.fixtures.planted import catalogue
from clipcheck.fixtures.plugin.worker import Outcome


@pytest.mark.cases(family=catalogue.basics)
def test_clips_as_one_device_would(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.placements)
def test_counts_each_element_once(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.thresholds)
def test_scales_only_above_the_threshold(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.dtypes)
def test_keeps_range_and_precision(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.shapes)
def test_takes_any_shape_and_stride(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.absences)
def test_copes_with_absent_gradients(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.peaks)
def test_finds_the_peak_anywhere(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.nonfinite)
def test_tells_every_rank_of_nan_and_inf(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.calls)
def test_answers_however_it_is_called(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.inputs)
def test_takes_whatever_one_device_takes(outcome: Outcome) -> None:
    outcome.require()
