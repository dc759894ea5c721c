"""The combined cases cover what they promise, within what an implementation supports. No ranks are needed."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from clipcheck.core.layouts import parse_layout
from clipcheck.core.policies import token_weights
from clipcheck.fixtures import registry
from clipcheck.fixtures.selection import Selection
from clipcheck.fixtures.trained import combined, data, factors, models
from clipcheck.fixtures.trained.cases import CHANGED_STEP
from clipcheck.fixtures.trained.covering import Covering
from clipcheck.fixtures.trained.factors import VALUES, Factors
from clipcheck.fixtures.trained.shrinking import shrink

OPTIONAL = {"mixed-precision", "loss-scale", "cpu-offload", "checkpointing", "short-window", "unused-on-steps"}
FSDP2 = parse_layout("fsdp2")


def anything(case):
    return True


def only_data_parallel(case):
    return case.layout.sizes.keys() <= {"ddp", "fsdp"} and not case.features & {*OPTIONAL, "unused-on-ranks"}


def like_an_engine(case):
    """It has only Adam, a loss scale only in fp16, and offload only on shards and without ragged microbatches."""
    return (
        case.layout.sizes.keys() <= {"ddp", "fsdp", "tp"}
        and "adam" in case.features
        and ("loss-scale" in case.features) == (case.dtype == "fp16")
        and ("cpu-offload" not in case.features or ("fsdp" in case.layout and "ragged" not in case.features))
    )


def values_of(case):
    return (("layout", case.layout), *factors.nearest(case)._asdict().items())


def combinations(cases, strength):
    return {each for case in cases for each in itertools.combinations(values_of(case), strength)}


def valid_cases(layouts, supports, most_unusual, samples=3000):
    """Every valid step with few values that are not the plainest, and random ones. No covering code is used."""
    unusual = [(name, value) for name, values in VALUES.items() for value in values[1:]]
    chosen = [Factors(**dict(each)) for n in range(most_unusual + 1) for each in itertools.combinations(unusual, n)]
    generator = random.Random(0)
    chosen += [Factors(*map(generator.choice, VALUES.values())) for _ in range(samples)]
    steps = itertools.product(layouts, chosen)
    return list(filter(supports, (factors.to_case(la, 2.0, each) for la, each in steps if factors.is_valid(la, each))))


@pytest.mark.parametrize(
    ("selection", "for_trainer", "supports"),
    [
        (Selection(), False, combined.built_in_trainer_takes),
        (Selection(), True, anything),
        (Selection(), True, only_data_parallel),
        (Selection(), True, like_an_engine),
        (Selection("quick"), True, only_data_parallel),
        (Selection(layouts=(FSDP2,)), True, only_data_parallel),
        (Selection(layouts=(parse_layout("pp3-ddp2-tp2"),)), True, anything),
        (Selection(patterns=("trained/fsdp2/*",)), True, anything),
        (Selection(max_ranks=2, dtypes=("bf16",)), True, anything),
    ],
)
def test_the_default_profile_has_every_valid_pair(selection, for_trainer, supports):
    offered = registry.family_cases(combined.cases, selection, for_trainer, supports)
    given = [case for case in offered if case.p == 2 and supports(case)]

    def is_possible(case):
        return selection.holds(case.layout) and selection.wants_dtype(case.dtype) and supports(case)

    layouts = [FSDP2] if selection.patterns else selection.layouts or combined.LAYOUTS
    possible = valid_cases(layouts, is_possible, most_unusual=2, samples=1000)
    assert len(combinations(possible, 2)) > 200
    assert combinations(possible, 2) - combinations(given, 2) == set()
    in_fp32 = [[case for case in cases if case.dtype == "fp32"] for cases in (possible, given)]
    assert combinations(in_fp32[0], 2) - combinations(in_fp32[1], 2) == set()


@pytest.mark.parametrize("supports", [anything, only_data_parallel, like_an_engine])
@pytest.mark.parametrize("p", [1.0, math.inf])
def test_a_trainer_meets_every_value_under_every_norm(supports, p):
    given = [case for case in combined.cases(Selection(), True, supports) if case.p == p and supports(case)]
    possible = valid_cases(combined.LAYOUTS, supports, most_unusual=2, samples=300)
    assert combinations(possible, 1) == combinations(given, 1)


@pytest.mark.parametrize("variant", ["fp32/nan-in-head", "fp16/inf-in-head"])
def test_a_spoiled_head_has_the_only_row_of_gradients_that_is_not_finite(variant):
    case = registry.find(f"trained/ddp2/L2/{variant}+2-groups")
    model = models.build(case.scenario, case.sizes, 0, torch.float32, "cpu")
    for step in range(case.scenario.steps):
        inputs, labels = map(torch.from_numpy, data.global_batch(case.scenario, case.sizes, 0, 0, step))
        model.zero_grad()
        models.token_losses(case.scenario, model(inputs), labels).sum().backward()
        spoiled = {name: (~each.grad.isfinite()).nonzero()[:, 0] for name, each in model.named_parameters()}
        rows = {name: set(rows.tolist()) for name, rows in spoiled.items() if len(rows)}
        assert rows == ({"head.weight": {case.sizes.vocabulary - 1}} if step == 1 else {})


@pytest.mark.parametrize("supports", [anything, only_data_parallel])
def test_the_full_profile_has_every_valid_triple(supports):
    given = filter(supports, combined.cases(Selection("full", norms=(2.0,)), True, supports))
    possible = valid_cases(combined.LAYOUTS, supports, most_unusual=1, samples=800)
    assert combinations(possible, 3) - combinations(given, 3) == set()


@pytest.mark.parametrize("seed", range(20))
def test_a_covering_array_misses_nothing_that_brute_force_finds(seed):
    generator = random.Random(seed)
    sizes = [generator.randint(2, 4) for _ in range(5)]
    pairs = [generator.sample(range(5), 2) for _ in range(3)]
    banned = [[(factor, generator.randrange(sizes[factor])) for factor in pair] for pair in pairs]

    def is_allowed(row):
        return not any(all(row[factor] == value for factor, value in ban) for ban in banned)

    def held(rows, strength):
        return {each for row in rows for each in itertools.combinations(enumerate(row), strength)}

    everything = list(filter(is_allowed, itertools.product(*map(range, sizes))))
    for strength in (2, 3):
        rows = Covering(sizes, is_allowed, blunting=0).rows(strength)
        assert all(map(is_allowed, rows))
        assert held(rows, strength) == held(everything, strength)


def test_an_id_holds_the_whole_case():
    cases = valid_cases([FSDP2, parse_layout("pp4-tp2")], anything, most_unusual=1, samples=300)
    assert [combined.find(case.id) for case in cases] == cases
    name = "moe.clips-even.adam.bf16-reduction.loss-scale.frozen-block.tokenless-rank.short-window.inf"
    everything = f"trained/ddp3/L1/bf16/{name}+3-microbatches+ragged+cpu-offload+2-groups+checkpointing"
    assert registry.find(everything).id == everything


@pytest.mark.parametrize(
    "variant",
    ["fp16/mlp.clips-odd", "fp32/mlp.nan.clips-odd", "fp32/mlp.clips-odd+5-microbatches", "fp8/mlp.clips-odd"],
)
def test_an_id_of_no_valid_case_is_not_found(variant):
    assert registry.find(f"trained/fsdp2/L2/{variant}") is None


@pytest.mark.parametrize("layout", ["ddp2", "fsdp3", "fsdp2-cp2-tp2"])
def test_the_ranks_get_each_valid_token_once(layout):
    for case in valid_cases([parse_layout(layout)], anything, most_unusual=2, samples=0):
        for step in (0, CHANGED_STEP):
            labels = data.global_batch(case.scenario, case.sizes, 0, 0, step).labels
            ranks = range(0, case.layout.ranks, case.layout["tp"])
            parts = [part.positions for rank in ranks for part in data.microbatches(case, step, labels, rank)]
            held = np.bincount(np.concatenate([part.ravel() for part in parts]), minlength=labels.size)
            assert held.max() == 1 and held[labels.ravel() != data.IGNORED].all()
            tokens = [data.count_tokens(labels.ravel()[part]) for part in parts]
            assert (0 in tokens) or "tokenless-rank" not in case.features
            assert (len({len(part) for part in parts}) > 1) == case.method.ragged


@pytest.mark.parametrize(
    ("mean", "weights"),
    [
        ("tokens", [[1, 1], [1, 1]]),
        ("microbatches", [[3, 1], [3 / 8, 3]]),
        ("global-microbatches", [[2 / 3, 2], [2 / 3, 2]]),
        ("ranks", [[1.5, 1.5], [0.75, 0.75]]),
    ],
)
def test_each_mean_weighs_the_tokens_as_it_says(mean, weights):
    assert token_weights(mean, np.array([[1, 3], [8, 0]])) == pytest.approx(np.array(weights))


def test_shrinking_keeps_only_what_the_fault_needs():
    def fails(each):
        return factors.is_valid(FSDP2, each) and each.offload and each.microbatches != "one"

    busy = Factors(
        "moe", "ragged", "fp16", True, True, True, "tokenless", "even", "adam", 2, True, "short-window", "nan"
    )
    assert shrink(busy, fails, []) == Factors(microbatches="several", offload=True)
