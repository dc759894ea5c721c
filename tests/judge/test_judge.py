"""The checks on one call of a clip, and on several."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipcheck.core import reference
from clipcheck.core.geometry import PARTIAL, shard
from clipcheck.core.observation import assemble
from clipcheck.judge.calls import check_repeatable, judge_call
from clipcheck.judge.parity import Side, check_parity
from tests.numpy_ranks.numpy_prober import EPS, GRID, Call, Clip, lay_out
from tests.numpy_ranks.properties import models, norm_types, quick

LINEAR = "blocks.1.linear"


def perfect(error=0.0, **options):
    """Return what a clip shows that rounds only its results, or one that is also off by a relative error."""
    expected = Call(**options).observe().expected

    def coefficient(job, norms):
        return np.full(norms.shape, reference.coefficient(expected.norm, job.max_norm, EPS) * (1 + error))

    return Call(Clip(norm=lambda job, norms: norms * (1 + error), coefficient=coefficient), **options).observe()


def with_capture(call, rank, **changes):
    captures = [each._replace(**changes) if i == rank else each for i, each in enumerate(call.captures)]
    return assemble(call.expected, call.params, captures)


def with_reading(call, rank, **changes):
    return with_capture(call, rank, reading=call.readings[rank]._replace(**changes))


def with_shard(call, name, rank, change):
    after = [
        dataclasses.replace(each, values=change(each.values.copy())) if each.param == name else each
        for each in call.captures[rank].after
    ]
    return with_capture(call, rank, after=after)


def test_the_reference_on_numbers_known_by_heart():
    values = np.array([3.0, -4.0])
    assert [reference.norm(values, p) for p in (1, 2, math.inf)] == [7, 5, 4]
    assert reference.coefficient(5, 2, 3) == 0.25
    assert reference.coefficient(5, 9, 1e-6) == 1


def test_a_perfect_call_is_bitwise():
    assert judge_call(perfect()).failed(bitwise=True) == []


@quick
@given(models(), norm_types, st.sampled_from([1e-5, -1e-5]))
def test_one_part_in_100_000_fails_in_fp32(params, p, error):
    assert judge_call(perfect(error, params=params, p=p)).failed() == ["norm", "logged", "coefficient", "grads"]


def test_each_check_fails_alone():
    call = perfect()
    next_up = float(np.nextafter(np.float32(call.readings[0].norm), np.float32(1e9)))

    def nudge(after):
        return np.nextafter(after.astype(np.float32), np.float32(0)).astype(float)

    def spoil_smallest(after):
        after[np.abs(after).argmin()] *= 2
        return after

    assert judge_call(with_reading(call, 2, logged=1.0)).failed() == ["logged"]
    assert judge_call(with_reading(call, 2, norm=next_up)).failed() == ["ranks_agree"]
    assert judge_call(with_reading(call, 0, touched=("the weight w",))).failed() == ["untouched"]
    assert judge_call(with_capture(call, 0, after=call.captures[0].after[1:])).failed() == ["grads"]
    assert judge_call(with_shard(call, "blocks.0.norm", 1, nudge)).failed() == ["replicas_agree"]
    assert judge_call(with_shard(call, LINEAR, 3, spoil_smallest)).failed() == ["grads"]
    assert judge_call(with_shard(perfect(threshold=100), LINEAR, 3, nudge)).failed() == ["untouched"]
    assert judge_call(with_shard(call, LINEAR, 3, nudge)).failed() == []
    assert "grads" in judge_call(with_shard(call, LINEAR, 3, nudge)).failed(bitwise=True)


def test_a_partial_gradient_does_not_widen_the_bound_of_another():
    params = (
        lay_out(GRID, "partial", (6,), fsdp=PARTIAL, tp=PARTIAL),
        lay_out(GRID, LINEAR, (4, 6), fsdp=shard(0), tp=shard(1)),
    )
    call = perfect(params=params)
    too_far = call.expected.bounds.element("fp32") + 3 * 2.0**-24  # six terms would allow five more roundings
    assert "grads" in judge_call(with_shard(call, LINEAR, 3, lambda after: after * (1 + too_far))).failed()


@pytest.mark.parametrize("factor", [2.0, -1.0, 0.0, math.nan, math.inf])
def test_a_failure_names_the_rank_and_parameter(factor):
    verdict = judge_call(with_shard(perfect(), LINEAR, 3, lambda after: after * factor))
    assert verdict.failed() == ["coefficient", "grads"]
    assert verdict.checks["grads"].ranks == (3,)
    assert f"{LINEAR} on rank 3" in verdict.checks["coefficient"].message
    assert list(verdict.wrong) == [LINEAR]


def test_nonfinite_must_reach_every_rank_one_way():
    call = all_raise = Call(poison=math.nan).observe()
    for rank in range(len(call.readings)):
        all_raise = with_reading(all_raise, rank, raised="RuntimeError")
    assert judge_call(call).failed() == []
    assert judge_call(all_raise).failed() == []
    assert judge_call(with_reading(call, 0, raised="RuntimeError")).failed() == ["nonfinite"]
    assert judge_call(with_reading(call, 0, norm=-1.0)).failed() == ["nonfinite"]
    assert judge_call(Call(poison=math.nan, error_if_nonfinite=True).observe()).failed() == ["nonfinite"]


def test_repeatable_sees_drift_and_staleness():
    first, other, last = (perfect(seed=seed) for seed in (0, 1, 0))
    stale = with_reading(other, 1, norm=first.readings[1].norm)
    assert check_repeatable([first, other, last]).grade == "bitwise"
    assert check_repeatable([first, other, with_reading(last, 1, norm=1.0)]).grade == "outside"
    assert "earlier norm" in check_repeatable([first, stale, last]).message


@pytest.mark.parametrize(("value", "grade"), [(1.0, "bitwise"), (1 + 2**-23, "within bound"), (1.001, "outside")])
def test_parity_grades(value, grade):
    sides = [Side(name, {"the norm": np.array([v])}, {"the norm": 1e-6}) for name, v in (("a", value), ("b", 1.0))]
    assert check_parity(*sides, "fp32").grade == grade
