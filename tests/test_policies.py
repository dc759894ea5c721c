"""A trainer is held to the policies that it declares, and is told which to declare."""

import pytest

from clipcheck.core.errors import InputError
from clipcheck.fixtures import completing, registry
from clipcheck.fixtures.selection import Selection
from tests.conftest import CPU

NAN = "fp32/mlp.clips-odd.nan"
UNEVEN = "fp32/mlp.clips-odd.tokenless-rank+3-microbatches+ragged"
SCALED = "fp16/mlp.clips-odd.loss-scale.inf"


@pytest.fixture
def run(lab):
    return lambda name, case: lab.run(f"tests.subjects.by_hand:{name}", registry.find(f"trained/ddp2/L2/{case}"))


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("ByHand", [NAN, SCALED, "bf16/fp32-reduction", "bf16/sharp+4-microbatches+cancelling-ranks"]),
        ("AppliesSaysSo", [NAN, "fp32/mlp.clips-even.adam.inf"]),
        ("Raises", [NAN]),
        ("RaisesSaysSo", [NAN]),
        ("GrowsLaterSaysSo", [SCALED, "fp16/grad-scaler"]),
        ("MicrobatchMeansSaysSo", [UNEVEN]),
        ("GlobalMicrobatchMeansSaysSo", [UNEVEN]),
        ("RankMeansSaysSo", [UNEVEN]),
        ("MomentumSaysSo", [NAN, "fp32/moe.clips-odd.frozen-block.zero-gradients"]),
    ],
)
def test_a_right_trainer_passes(run, name, cases):
    assert [(result.status, list(result.advice)) for result in (run(name, case) for case in cases)] == [
        ("pass", [])
    ] * len(cases)


@pytest.mark.parametrize(
    ("name", "case", "cause", "words"),
    [
        ("AppliesSaysSkip", NAN, "nonfinite-step", "weights become non-finite"),
        ("SkipsSaysRaise", NAN, "nonfinite-step", "it skips the step"),
        ("RaisesSaysSkip", NAN, "raises", "the norm is not finite"),
        ("RaisesOnOneRank", NAN, "raises-unevenly", "ank 1"),
        ("GrowsLater", SCALED, "loss-scale-schedule", 'loss_scale_schedule = "own"'),
        ("MicrobatchMeans", "fp32/uneven-tokens+3-microbatches", "token-weighting", '`loss_mean` as "microbatches".'),
        ("RankMeansSaysMicrobatches", "fp32/uneven-tokens+3-microbatches", "token-weighting", 'as "ranks".'),
        ("Momentum", "fp32/mlp", "unexplained", "own_optimizer = True"),
        ("SumsWithMomentum", "fp32/mlp", "gradient-factor", "2 is the size of `ddp`"),
    ],
)
def test_another_policy_than_the_declared_one_is_named(run, name, case, cause, words):
    result = run(name, case)
    assert (result.cause, words in result.diagnosis) == (cause, True), result.diagnosis


def test_applying_a_nan_without_saying_so_passes_with_advice(run):
    result = run("Applies", NAN)
    assert (result.status, [each.kind for each in result.advice]) == ("pass", ["nonfinite-applied"])


def test_a_clip_that_nothing_shows_is_not_a_pass(run):
    assert run("HiddenMomentumSaysSo", "fp32/mlp").status == "unsupported"


def test_a_mistyped_policy_is_refused(lab):
    with pytest.raises(InputError, match=r"on_nonfinite cannot be 'skips'\. Did you mean 'skip'"):
        lab.host("tests.subjects.by_hand:Mistyped")


def test_a_combined_case_is_diagnosed_on_what_the_fault_needs(lab):
    busy = "trained/fsdp2/L2/bf16/transformer.clips-even.adam.uneven-tokens+3-microbatches+ragged+cpu-offload+2-groups"
    (cause,) = lab.run("fault:offload-drops-microbatches", registry.find(busy)).causes
    assert cause.kind == "microbatches-dropped"
    assert cause.simpler_case == "trained/fsdp2/L2/fp32/mlp.clips-odd+3-microbatches+cpu-offload"


def test_cases_are_added_for_what_an_engine_supports(lab, run):
    impl, ddp2 = lab.host("tests.subjects.by_hand:OnlyAdam"), registry.find(f"trained/ddp2/L2/{NAN}").layout
    selection = Selection(layouts=(ddp2,))
    shared = set(registry.all_cases(selection, for_trainer=True))
    added = [case for case in completing.combined_cases(impl, selection, CPU) if case not in shared]
    assert len(added) > 5 and all("adam" in case.features for case in added)
    assert run("OnlyAdam", added[0].id.removeprefix("trained/ddp2/L2/")).status == "pass"
