"""Advice is given for what a clip does, and never for what it only resembles."""

import itertools

import numpy as np
import pytest

from clipcheck.core.advice import Advice, AdviceKind, Measurement
from clipcheck.core.expected import ClipArguments, WholeGradient, expect
from clipcheck.core.floats import round_to
from clipcheck.core.geometry import PARTIAL, shard
from clipcheck.core.observation import RankCapture, Reading, Traffic, assemble
from clipcheck.fixtures.planted.plan import params_of
from clipcheck.judge import advice
from clipcheck.reports import advice_text
from tests.conftest import CPU, ROOT, SIM, cases
from tests.pure.numpy_prober import lay_out

SPLIT, GATHERS, GROWS, GROUP, NONFINITE = AdviceKind
GRID = (("fsdp", 2),)
ROUNDINGS = ("tensor power", "stage power", "stage norm", "stage norm's power", "total power", "norm")
OF_A_STAGE = {name for name in ROUNDINGS if name.startswith("stage")}


def call(tensors=4, size=64, sent=(1,), new_groups=0, place=None):
    params = [lay_out(GRID, f"w{i}", (size,), fsdp=place or shard(0)) for i in range(tensors)]
    captures = [RankCapture(Reading(0.0, 0.0, collectives=len(sent), traffic=Traffic(tuple(sent), new_groups)))] * 2
    return assemble(expect([], ClipArguments(2.0, 1.0, 1e-6), 2), params, captures)


def advice_on_splits(norm_of, dtype, p):
    """`norm_of` takes the values of each stage."""
    a, b, c = advice.SPLIT_VALUES[dtype]
    expected = expect([WholeGradient(np.array([value]), dtype) for value in (a, b, c)], ClipArguments(p, 1.0, 1e-6), 2)
    norms = [float(norm_of(stages)) for stages in ([[a, b], [c]], [[a], [b, c]])]
    return advice.split_dependent_norm(*(assemble(expected, [], [RankCapture(Reading(n, n))] * 2) for n in norms))


@pytest.mark.parametrize("p", advice.SPLIT_NORMS)
@pytest.mark.parametrize("dtype", advice.SPLIT_VALUES)
def test_every_rounding_of_a_stage_is_seen_and_no_other(dtype, p):
    for rounded in (set(each) for count in range(7) for each in itertools.combinations(ROUNDINGS, count)):

        def held(name, value, rounded=rounded):
            return round_to(value, dtype if name in rounded else "fp32")

        def stage(values):
            power = held("stage power", sum(held("tensor power", value**p) for value in values))
            return held("stage norm's power", held("stage norm", power ** (1 / p)) ** p)

        def norm(stages):
            return held("norm", held("total power", sum(map(stage, stages))) ** (1 / p))

        assert bool(advice_on_splits(norm, dtype, p)) == bool(rounded & OF_A_STAGE), rounded


@pytest.mark.parametrize(
    "norm",
    [
        lambda stages: np.linalg.norm(stages[0]),
        lambda stages: sum(map(np.linalg.norm, stages)),
        lambda stages: max(map(np.linalg.norm, stages)),
        lambda stages: np.nan,
    ],
)
def test_stages_that_are_combined_wrongly_are_not_blamed_on_16_bits(norm):
    assert advice_on_splits(norm, "bf16", 2.0) is None


@pytest.mark.parametrize("layout", ["pp2", "pp3", "pp4", "pp2-fsdp2-tp2", "pp3-tp2", "pp2-fsdp4-ep2"])
def test_the_two_splits_move_one_value_between_stages(layout):
    (case,) = cases(f"planted/{layout}/L2/bf16/basic")
    params = {param.name: param for param in params_of(case, case.recipe.draws[0])}
    one, other = advice.two_splits(list(params.values()))
    here, there = (params[name] for name in one.keys() ^ other.keys())
    assert list(one.values()) == list(other.values())
    assert here.stages != there.stages and here.placement == there.placement


def test_gathering_is_traffic_that_grows_with_the_gradients():
    found = advice.gathers_gradients(call(sent=[32] * 4), call(size=512, sent=[256] * 4))
    assert found == Advice(GATHERS, Measurement(128, 128), Measurement(1024, 1024))
    assert advice.gathers_gradients(call(sent=[4096]), call(size=512, sent=[4096])) is None
    assert advice.gathers_gradients(call(sent=[8]), call(size=512, sent=[64])) is None  # a norm for every 16 elements


def test_summing_partial_gradients_is_no_gathering():
    small, large = call(sent=[64] * 4, place=PARTIAL), call(size=512, sent=[512] * 4, place=PARTIAL)
    assert advice.gathers_gradients(small, large) is None


def test_many_collectives_are_advised_against_only_if_they_grow():
    found = advice.collectives_grow(call(sent=[1] * 4), call(tensors=8, sent=[1] * 8))
    assert found == Advice(GROWS, Measurement(4, 4), Measurement(8, 8))
    assert advice.collectives_grow(call(sent=[1] * 20), call(tensors=8, sent=[1] * 20)) is None


def test_a_group_that_is_made_once_is_fine():
    assert advice.group_in_each_call(call(new_groups=2), call(new_groups=2)).kind is GROUP
    assert advice.group_in_each_call(call(new_groups=2), call()) is None
    assert advice.group_in_each_call(call(), call(new_groups=1)) is None


def test_one_vector_of_norms_needs_no_further_calls():
    frugal, wasteful = call(tensors=8, sent=[8]), call(tensors=8, sent=[32] * 8)
    assert not advice.may_gather(frugal) and not advice.may_grow(call(sent=[4]), frugal)
    assert advice.may_gather(wasteful) and advice.may_grow(call(sent=[32] * 4), wasteful)


@pytest.mark.parametrize("kind", AdviceKind)
def test_every_kind_is_worded_with_its_figures_and_documented(kind):
    sentence = advice_text.sentence(Advice(kind, Measurement(37, 5), Measurement(74, 10), dtype="bf16"))
    assert "74" in sentence and advice_text.TITLES[kind]
    assert ("10" if kind is NONFINITE else "37") in sentence  # before the step, no weight is spoiled
    assert f"`{kind}`" in (ROOT / "docs/advice.md").read_text()


def run(lab, name, case, target=CPU):
    result = lab.run(f"{ROOT}/tests/subjects/wasteful.py:{name}", case, target)
    return result.status, {each.kind for each in result.advice}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("PerTensor", {GROWS}),
        ("PerTensorFunctional", {GROWS}),
        ("PerTensorCompiled", {GROWS}),
        ("PerTensorDTensor", {GROWS}),
        ("FullTensors", {GATHERS, GROWS}),
        ("GathersFlat", {GATHERS}),
        ("ReducesSquares", {GATHERS}),
        ("GathersObjects", {GATHERS}),
        ("GathersNorms", set()),
        ("GathersNormObjects", set()),
        ("Coalesced", set()),
        ("FixedBuffer", set()),
        ("ChecksOnce", set()),
        ("NewGroup", {GROUP}),
        ("NewMesh", {GROUP}),
        ("DestroysItsGroup", {GROUP}),
        ("KeepsItsGroup", set()),
    ],
)
def test_traffic_is_seen_in_every_style(lab, name, kinds):
    assert run(lab, name, "planted/fsdp2/L2/fp32/basic") == ("pass", kinds)


@pytest.mark.parametrize(
    ("name", "dtype", "kinds"),
    [
        ("RoundsEachStage", "bf16", {SPLIT}),
        ("ReducesIn16Bits", "fp16", {SPLIT}),
        ("RoundsEachTensor", "bf16", set()),
        ("RoundsAtTheEnd", "bf16", set()),
    ],
)
def test_only_a_stage_in_16_bits_depends_on_the_split(lab, name, dtype, kinds):
    assert run(lab, name, f"planted/pp2/L2/{dtype}/basic") == ("pass", kinds)


def test_simulated_gpus_give_the_same_advice(lab):
    assert run(lab, "FullTensors", "planted/fsdp2/L2/fp32/basic", SIM) == ("pass", {GATHERS, GROWS})


def test_a_failing_case_gets_advice_too(lab):
    assert run(lab, "WastefulAndWrong", "planted/fsdp2/L2/fp32/basic") == ("fail", {GATHERS, GROWS})


def test_an_error_in_the_further_calls_costs_the_case_nothing(lab):
    assert run(lab, "RefusesWideWeights", "planted/fsdp2/L2/fp32/basic") == ("pass", set())
