"""Generated cases, their ids and their shrinking. Nothing here starts ranks."""

import functools
import hashlib
import itertools
import json
import math
import re

import numpy as np
import pytest
import torch

from clipcheck import cli
from clipcheck.capture.tensors import read_shard
from clipcheck.core.errors import InputError
from clipcheck.core.features import FEATURES, OPTIONAL_STEP_FEATURES
from clipcheck.core.floats import torch_name
from clipcheck.core.layouts import parse_layout
from clipcheck.core.observation import RankCapture, Reading, assemble
from clipcheck.core.shards import add_terms
from clipcheck.fixtures import registry
from clipcheck.fixtures.generated import ids, series, soundness
from clipcheck.fixtures.generated.space import elements_of, is_selected, parameters_of
from clipcheck.fixtures.planted import observe
from clipcheck.fixtures.planted.features import features_of
from clipcheck.fixtures.planted.plan import params_of, plan_of
from clipcheck.fixtures.planted.values import expected_of, plant, whole_gradients
from clipcheck.fixtures.searching.shrinking import shrink
from clipcheck.fixtures.selection import Selection
from clipcheck.judge.calls import judge_call
from tests.conftest import ROOT

OF_TRAINING = list(FEATURES)[list(FEATURES).index("training") :]


@functools.cache
def drawn():
    found = itertools.islice(series.series(Selection(), seed=1), 900)
    return [case for case in found if elements_of(case) < 100_000]


def test_no_case_has_shards_that_dtensor_gathers_wrongly():
    case = soundness.parse("generated/fsdp2-cp2-ep2/L2/fp32/experts=2:efsdp=P:ep=S0,call,ranks=1.0.2.3")
    assert soundness.gathers_unevenly(case)
    assert soundness.made_sound(case).id == case.id.removesuffix(",ranks=1.0.2.3")
    fixed = registry.all_cases(Selection("full", (parse_layout("fsdp2-tp2"),), (), ("planted/*-mesh",)))
    ordered = [each for each in (*drawn(), *fixed) if each.recipe.order]
    assert len(ordered) > 30 and not any(map(soundness.gathers_unevenly, ordered))


def test_an_id_holds_the_whole_case():
    for case in drawn():
        assert registry.find(case.id) == case, case.id


def test_every_kind_of_input_is_drawn_and_is_in_a_fixed_profile():
    wanted = FEATURES.keys() - {*OF_TRAINING, *OPTIONAL_STEP_FEATURES}
    assert wanted - set().union(*map(features_of, drawn())) == {"millions"}  # `drawn` drops those
    selection = Selection("full", tuple(map(parse_layout, ["ddp2-fsdp2", "fsdp2-tp2", "pp2-cp2-ep2"])))
    fixed = [case for case in registry.all_cases(selection) if case.suite == "planted"]
    assert wanted - set().union(*map(features_of, fixed)) == set()


def test_the_seed_decides_the_cases():
    def first(seed):
        return [case.id for case in itertools.islice(series.series(Selection(max_ranks=2), seed), 30)]

    assert first(5) == first(5)
    assert len(set(first(5)) & set(first(6))) < 5


def test_the_options_narrow_the_cases():
    selection = Selection(layouts=(parse_layout("tp3"),), norms=(1.5,), dtypes=("bf16",))
    found = list(itertools.islice(series.series(selection, 0), 100))
    assert {(str(c.layout), c.p_of(draw), c.dtype) for c in found for draw in c.recipe.draws} == {("tp3", 1.5, "bf16")}
    assert all(is_selected(case, selection) for case in found)


def on_one_device(case, draw):
    planting = plant(case, draw, 0)
    parameters = {}
    for param, whole in zip(params_of(case, draw), whole_gradients(case, draw, planting), strict=True):
        if param.live:
            grad = torch.tensor(whole.values).to(getattr(torch, torch_name(param.dtype, param.is_complex)))
            assert np.array_equal(grad.to(torch.complex128).numpy(), whole.values, equal_nan=True), case.id
            parameters[param.name] = torch.nn.Parameter(torch.zeros_like(grad))
            parameters[param.name].grad = grad
    before = [read_shard(name, parameter.grad) for name, parameter in parameters.items()]
    max_norm = math.inf if planting.max_norm is None else planting.max_norm
    norm = torch.nn.utils.clip_grad_norm_(list(parameters.values()), max_norm, case.p_of(draw)).item()
    after = [read_shard(name, parameter.grad) for name, parameter in parameters.items()]
    return assemble(expected_of(case, draw, planting, 1e-6), (), [RankCapture(Reading(norm, norm), before, after)])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_no_case_demands_more_than_torch_gives_on_one_device():
    for case in drawn():
        if "error_if_nonfinite" not in features_of(case):
            for draw in case.recipe.draws:
                assert judge_call(on_one_device(case, draw)).failed() == [], case.id


def test_the_ranks_are_given_the_whole_gradients_between_them():
    for case in drawn():
        draw = case.recipe.draws[0]
        planting, params, plan = plant(case, draw, 0), params_of(case, draw), plan_of(case, draw)
        numbers = {param.name: number for number, param in enumerate(params)}
        held = [shard for rank in range(case.layout.ranks) for shard in observe._planted(params, planting, rank)]
        for shard in add_terms(held):
            expected = planting.whole[plan.positions[numbers[shard.param]][shard.ranks[0]]]
            values = shard.values.view(np.complex128) if shard.is_complex else shard.values
            assert np.array_equal(values, expected), case.id


def fingerprint(case, seed):
    digest = hashlib.sha256()
    for draw in case.recipe.draws:
        for given in plant(case, draw, seed).inputs:
            digest.update(f"{given.max_norm and format(given.max_norm, '.9g')} {case.p_of(draw)}".encode())
            for name, values in given.gradients.items():
                digest.update(name.encode() + values.tobytes())
    return digest.hexdigest()[:12]


def test_ids_that_were_released_still_mean_the_same_under_any_seed():
    released = json.loads((ROOT / "tests/formats/generated-ids.json").read_text())
    assert {case_id: fingerprint(soundness.parse(case_id), seed=7) for case_id in released} == released


@pytest.mark.parametrize(
    ("case_id", "words"),
    [
        ("generated/fsdp2/L2/fp32", "five parts"),
        ("generated/fsdp2/L2/fp32/linear=2:fsdp=S0", "a parameter and a call"),
        ("generated/fsdp2/L2/fp8/linear=2:fsdp=S0,call", "no dtype 'fp8'"),
        ("generated/fsdp2/L0.5/fp32/linear=2:fsdp=S0,call", "from 1 to"),
        ("generated/fsdp2/L2/fp32/linear=2:fsdp=S0:colour=red,call", "'colour=red' is none of"),
        ("generated/fsdp2/L2/fp32/linear=2:fsdp=S0,call:values=ruff", "'rough'"),
        ("generated/fsdp2/L2/fp32/linear=2:tp=S0,call", "nearest case is generated/fsdp2/L2/fp32/linear=2:plain,call"),
        ("generated/fsdp2/L2/fp32/linear=99999x99999:fsdp=S0,call", "more than"),
        ("generated/fsdp2/L2/fp32/linear=2:fsdp=S0:copies=0,call", "out of range"),
        ("generated/fsdp2/L2/fp16/linear=2:fsdp=S0,call:scale=30", "fp16 cannot hold"),
        ("generated/fsdp2/L2/bf16/linear=2:fsdp=S0:complex,call", "nearest case"),
        ("generated/fsdp2/Linf/fp32/linear=0:fsdp=S0,call", "empty tensor"),
        ("generated/fsdp9999999/L2/fp32/linear=2:fsdp=S0,call", "ranks"),
    ],
)
def test_a_damaged_id_is_refused_with_the_reason(case_id, words, capsys):
    with pytest.raises(InputError, match=words):
        soundness.parse(case_id)
    assert cli.main(["list", "cases", "--case", case_id]) == 4
    assert words in capsys.readouterr().err


def holds(case, test):
    return any(map(test, params_of(case, case.recipe.draws[0])))


@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda case: True, r"fsdp1/L2/fp32/linear=1:(fsdp=\w+|plain),call"),
        (lambda case: holds(case, lambda p: p.averaged_over > 1), r"fsdp2/L2/fp32/linear=1:fsdp=Pavg,call"),
        (
            lambda case: "bf16" in case.dtype and holds(case, lambda p: p.shard_count > 1 and not p.placement.plain),
            r"fsdp2/L2/bf16/linear=2:fsdp=S0,call",
        ),
        (lambda case: parameters_of(case) > 40, r"fsdp1/L2/fp32/linear=1:(fsdp=\w+|plain):copies=41,call"),
        (lambda case: "nan" in features_of(case), r"fsdp1/L2/fp32/linear=1:(fsdp=\w+|plain),call,call:mark=nan"),
    ],
)
def test_shrinking_leaves_only_what_a_fault_needs(fails, smallest):
    failing = list(filter(fails, drawn()))[:12]
    assert failing
    for case in failing:
        small = shrink(case, fails, lambda: True)
        assert re.fullmatch(ids.PREFIX + smallest, small.id), case.id


def test_shrinking_can_be_stopped_at_any_time():
    case, tries = max(drawn(), key=lambda each: len(each.id)), []
    assert shrink(case, lambda each: not tries.append(each), lambda: len(tries) < 2) == tries[-1]
    assert len(tries) == 2
