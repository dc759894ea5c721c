"""The bounds, set against the planted cases and against torch on one device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.observation import RankCapture, Reading, assemble
from clipcheck.core.shards import Shard
from clipcheck.fixtures import registry
from clipcheck.fixtures.planted.plan import params_of
from clipcheck.fixtures.planted.values import expected_of, plant
from clipcheck.fixtures.selection import Selection
from clipcheck.judge.calls import judge_call
from tests.conftest import cases

ORDINARY = [
    case
    for case in registry.all_cases(Selection())
    if case.suite != "trained" and case.dtype == "fp32" and case.recipe.name in ("basic", "uneven")
]
ONE_RANK = [
    case
    for case in cases("planted/*", layout="fsdp1")
    if case.recipe.model != "large" and not case.recipe.draws[0].absent
]


def failed_checks(case, seed, clip):
    """Judge a case's first call. `clip` takes one rank's gradients, and returns its norm and the clipped ones."""
    draw = case.recipe.draws[0]
    planting, params = plant(case, draw, seed), {param.name: param for param in params_of(case, draw)}
    expected = expected_of(case, draw, planting, 1e-6)

    def shards(rank, gradients):
        return [Shard(n, (rank,), params[n].dtype, params[n].parts[rank], values) for n, values in gradients.items()]

    captures = []
    for rank, given_to_rank in enumerate(planting.inputs):
        norm, after = clip(given_to_rank.gradients, params, expected)
        captures.append(RankCapture(Reading(norm, norm), shards(rank, given_to_rank.gradients), shards(rank, after)))
    return judge_call(assemble(expected, list(params.values()), captures)).failed()


def off_by(error):
    def clip(gradients, params, expected):
        factor = expected.coefficient * (1 + error)
        norm = float(round_to(expected.norm * (1 + error), expected.dtype))
        return norm, {name: round_to(values * factor, expected.dtype) for name, values in gradients.items()}

    return clip


def torch_clip(gradients, params, expected):
    parameters = {}
    for name, values in gradients.items():
        grad = torch.tensor(values).to(getattr(torch, FORMATS[params[name].dtype].torch_name))
        parameters[name] = torch.nn.Parameter(torch.zeros_like(grad))
        parameters[name].grad = grad
    norm = torch.nn.utils.clip_grad_norm_(parameters.values(), expected.max_norm, expected.p).item()
    return norm, {name: parameter.grad.double().numpy() for name, parameter in parameters.items()}


@given(st.floats(width=32, allow_nan=False), st.sampled_from(sorted(FORMATS)))
def test_rounding_agrees_with_torch(value, dtype):
    assert round_to(value, dtype) == torch.tensor(value).to(getattr(torch, FORMATS[dtype].torch_name)).item()


@given(st.sampled_from(ORDINARY), st.integers(0, 1000), st.sampled_from([1e-5, -1e-5]))
def test_one_part_in_100_000_fails_on_ordinary_fp32_cases(case, seed, error):
    assert failed_checks(case, seed, off_by(0.0)) == []
    assert failed_checks(case, seed, off_by(error)) == ["norm", "logged", "coefficient", "grads"]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_torch_on_one_device_passes_every_case(seed):
    """So no case demands more range or precision than one device gives."""
    for case in ONE_RANK:
        if case.recipe.draws[0].threshold != "none":
            assert failed_checks(case, seed, torch_clip) == [], case.id
