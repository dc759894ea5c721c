"""Real training steps: gradients, norms and weights match one device. The last four are named scenarios."""

import pytest

from clipcheck.fixtures.plugin.worker import Outcome
from clipcheck.fixtures.trained import catalogue, combined


@pytest.mark.cases(family=catalogue.steps)
def test_a_step_matches_one_device(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.trajectories)
def test_ten_steps_follow_one_device(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.accumulation)
def test_microbatches_add_up(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.context_parallel)
def test_a_split_sequence_changes_nothing(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.precision)
def test_mixed_precision_and_loss_scaling(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.sharp_16_bits)
def test_no_sum_is_kept_in_16_bits(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.inside_an_engine)
def test_an_engine_keeps_track_of_every_parameter(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=combined.cases)
def test_features_work_together(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.logged_norm_under_two_placements)
def test_logged_norm_under_two_placements(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.inf_norm_with_adam)
def test_inf_norm_with_adam(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.expert_divide_factor)
def test_expert_divide_factor(outcome: Outcome) -> None:
    outcome.require()


@pytest.mark.cases(family=catalogue.layernorm_on_fsdp_and_tp)
def test_layernorm_on_fsdp_and_tp(outcome: Outcome) -> None:
    outcome.require()
