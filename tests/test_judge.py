import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipcheck.core import reference
from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.verdict import Call, Reading
from clipcheck.fixtures import registry
from clipcheck.fixtures.planted.job import Seen
from clipcheck.fixtures.planted.observe import pieces_of
from clipcheck.fixtures.planted.plan import plan_of
from clipcheck.fixtures.planted.values import expect, plant
from clipcheck.fixtures.selection import Selection
from clipcheck.judge import check_repeatable, judge_call
from clipcheck.judge.parity import Side, check_parity
from tests.conftest import cases

BASIC = "planted/fsdp2-tp2/L2/fp32/basic"


def perfect(case, draw=0, seed=0, error=0.0):
    """What a right implementation would show, or one that is off by a relative error."""
    case = cases(case)[0] if isinstance(case, str) else case
    plan, draw = plan_of(case), case.recipe.draws[draw]
    planting = plant(case, plan, draw, seed)
    expected = expect(case, plan, draw, planting, 1e-6)
    norm = float(round_to(expected.norm * (1 + error), expected.dtype))
    scaled = [round_to(values * expected.coefficient * (1 + error), expected.dtype) for values in planting.local]
    seen = [Seen(Reading(norm, norm), values) for values in scaled]
    return Call(expected, [each.reading for each in seen], pieces_of(case, planting, seen))


def with_reading(call, rank, **changes):
    readings = [r._replace(**changes) if i == rank else r for i, r in enumerate(call.readings)]
    return dataclasses.replace(call, readings=readings)


def with_piece(call, name, rank, change):
    def changed(piece):
        return (
            piece._replace(after=change(piece.after.copy())) if (piece.param, piece.ranks) == (name, (rank,)) else piece
        )

    return dataclasses.replace(call, pieces=[changed(piece) for piece in call.pieces])


def test_the_reference_on_numbers_known_by_heart():
    values = np.array([3.0, -4.0])
    assert [reference.norm(values, p) for p in (1, 2, math.inf)] == [7, 5, 4]
    assert reference.coefficient(5, 2, 3) == 0.25
    assert reference.coefficient(5, 9, 1e-6) == 1


@given(st.floats(width=32, allow_nan=False), st.sampled_from(sorted(FORMATS)))
def test_rounding_agrees_with_torch(value, dtype):
    assert round_to(value, dtype) == torch.tensor(value).to(getattr(torch, FORMATS[dtype].torch_name)).item()


def test_a_perfect_call_is_bitwise():
    assert judge_call(perfect(BASIC)).failed(bitwise=True) == []


ORDINARY = [
    c
    for c in registry.all_cases(Selection())
    if c.suite != "trained" and c.dtype == "fp32" and c.recipe.name in ("basic", "uneven")
]


@given(st.sampled_from(ORDINARY), st.integers(0, 1000), st.sampled_from([1e-5, -1e-5]))
def test_one_part_in_100_000_fails_on_ordinary_fp32_cases(case, seed, error):
    assert judge_call(perfect(case, seed=seed)).failed() == []
    assert judge_call(perfect(case, seed=seed, error=error)).failed() == [
        "norm",
        "logged",
        "coefficient",
        "grads",
    ]


ONE_RANK = [c for c in cases("planted/*", layout="fsdp1") if c.recipe.model != "large" and not c.recipe.draws[0].absent]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_torch_on_one_device_passes_every_case(seed):
    """So no case demands more range or precision than one device gives."""
    from clipcheck.fixtures.planted.plan import dtypes_of

    for case in ONE_RANK:
        plan, draw = plan_of(case), case.recipe.draws[0]
        planting = plant(case, plan, draw, seed)
        if planting.max_norm is None:
            continue
        parameters = []
        for span, dtype in zip(plan.spans, dtypes_of(case, plan), strict=True):
            grad = torch.tensor(planting.whole[span]).to(getattr(torch, FORMATS[dtype].torch_name))
            parameters.append(torch.nn.Parameter(torch.zeros_like(grad)))
            parameters[-1].grad = grad
        norm = torch.nn.utils.clip_grad_norm_(parameters, planting.max_norm, case.p).item()
        seen = [Seen(Reading(norm, norm), torch.cat([p.grad.double() for p in parameters]).numpy())]
        call = Call(expect(case, plan, draw, planting, 1e-6), [seen[0].reading], pieces_of(case, planting, seen))
        assert judge_call(call).failed() == [], case.id


def test_each_check_fails_alone():
    call = perfect(BASIC)
    next_up = float(np.nextafter(np.float32(call.readings[0].norm), np.float32(1e9)))

    def nudge(after):
        return np.nextafter(after.astype(np.float32), np.float32(0)).astype(float)

    def spoil_smallest(after):
        after[np.abs(after).argmin()] *= 2
        return after

    assert judge_call(with_reading(call, 2, logged=1.0)).failed() == ["logged"]
    assert judge_call(with_reading(call, 2, norm=next_up)).failed() == ["ranks_agree"]
    assert judge_call(with_reading(call, 0, touched=("the weight w",))).failed() == ["untouched"]
    assert judge_call(with_reading(call, 0, flaws=(("w", "became None"),))).failed() == ["grads"]
    assert judge_call(with_piece(call, "blocks.0.norm.weight", 1, nudge)).failed() == ["replicas_agree"]
    assert judge_call(with_piece(call, "head.weight", 3, spoil_smallest)).failed() == ["grads"]
    above = perfect("planted/fsdp2-tp2/L2/fp32/max-norm-far-above")
    assert judge_call(with_piece(above, "head.weight", 3, nudge)).failed() == ["untouched"]
    assert judge_call(with_piece(call, "head.weight", 3, nudge)).failed() == []
    assert "grads" in judge_call(with_piece(call, "head.weight", 3, nudge)).failed(bitwise=True)


@pytest.mark.parametrize("factor", [2.0, -1.0, 0.0, math.nan, math.inf])
def test_a_failure_names_the_rank_and_parameter(factor):
    verdict = judge_call(with_piece(perfect(BASIC), "head.weight", 3, lambda after: after * factor))
    assert verdict.failed() == ["coefficient", "grads"]
    assert verdict.checks["grads"].ranks == (3,)
    assert "head.weight on rank 3" in verdict.checks["coefficient"].message
    assert list(verdict.wrong) == ["head.weight"]


def test_nonfinite_must_reach_every_rank_one_way():
    call = perfect("planted/fsdp2/L2/fp32/nan-on-rank-1", draw=1)
    one_raises = with_reading(call, 0, raised="RuntimeError")
    assert judge_call(call).failed() == []
    assert judge_call(with_reading(one_raises, 1, raised="RuntimeError")).failed() == []
    assert judge_call(one_raises).failed() == ["nonfinite"]
    assert judge_call(with_reading(call, 0, norm=-1.0)).failed() == ["nonfinite"]
    assert judge_call(perfect("planted/fsdp2/L2/fp32/nan-error-if-nonfinite-on", draw=1)).failed() == ["nonfinite"]


def test_repeatable_sees_drift_and_staleness():
    first, other, last = (perfect("planted/fsdp2/L2/fp32/repeated", draw=i) for i in range(3))
    assert check_repeatable([first, other, last]).grade == "bitwise"
    assert check_repeatable([first, other, with_reading(last, 1, norm=1.0)]).grade == "outside"
    assert (
        "earlier norm" in check_repeatable([first, with_reading(other, 1, norm=first.readings[1].norm), last]).message
    )


@pytest.mark.parametrize(("value", "grade"), [(1.0, "bitwise"), (1 + 2**-23, "within bound"), (1.001, "outside")])
def test_parity_grades(value, grade):
    sides = [Side(name, {"the norm": np.array([v])}, {"the norm": 1e-6}) for name, v in (("a", value), ("b", 1.0))]
    assert check_parity(*sides, "fp32").grade == grade
