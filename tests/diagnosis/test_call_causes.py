"""The causes of one failing call of a clip."""

import dataclasses
import itertools
import math
import pickle
import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.floats import round_to
from clipcheck.core.geometry import PARTIAL, REPLICATE, shard
from clipcheck.core.param_layout import Role
from clipcheck.core.probing import Trigger
from clipcheck.core.rank_states import RanksFailed, raised_state
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.diagnosis import attempt, diagnose_call, gravest, on_one_rank
from clipcheck.judge.calls import judge_call
from clipcheck.reports.cause_text import TITLES, detail, sentence
from tests.numpy_ranks import numpy_faults as faults
from tests.numpy_ranks.numpy_faults import coefficient, counting, epsilon, norm
from tests.numpy_ranks.numpy_prober import (
    EPS,
    GRID,
    MODEL,
    Call,
    Clip,
    causes_of,
    lay_out,
    powers_of,
    reduce,
    right_share,
)
from tests.numpy_ranks.properties import models, norm_types, quick

ALL_RANKS = tuple(range(6))
NORMS, LINEARS = ("blocks.0.norm", "blocks.1.norm"), ("blocks.0.linear", "blocks.1.linear")
WITH_PARTIAL = (*MODEL, lay_out(GRID, "gate", (4,), fsdp=shard(0), tp=PARTIAL))
STAGES = (("pp", 3), ("fsdp", 2))
TIED = (lay_out(STAGES, "embedding", (4, 3), (0, 2), fsdp=shard(0)), lay_out(STAGES, "body", (4,), (1,), fsdp=shard(0)))


def call(*steps, **options):
    return Call(Clip(**{name: step for each in steps for name, step in each.items()}), **options)


def when(trigger, fault):
    """Return a call whose clip has the fault only with the trigger."""
    ((name, wrong),) = fault.items()

    def step(job, *arguments):
        return (wrong if trigger in job.unusual else getattr(Clip, name))(job, *arguments)

    return call({name: step}, unusual=frozenset({trigger}))


def scale(change):
    return {"scale": lambda job, name, rank, values, coefficient: change(name, rank, values, coefficient)}


def extras(ranks, **fields):
    return {"afterwards": lambda job: job.extras.update(dict.fromkeys(ranks, fields))}


def through(dtype):
    return norm(lambda job, norms: np.sqrt(round_to(norms**2, dtype)))


def running_mean():
    seen = []

    def change(job, norms):
        seen.append(norms)
        return np.mean([*seen, 0 * norms], axis=0)

    return norm(change)


def next_up(values):
    return np.nextafter(np.float32(values), np.float32(np.inf)).astype(float)


def signed_share(job, param):
    sums = np.array([job.grads[param.name][rank].sum() for rank in range(job.size)])
    return reduce(param, sums, **{axis: np.sum for axis, role in param.roles.items() if role is Role.SPLIT})


def raises_on_probes(job):
    if job.max_norm > 1e9:
        raise RanksFailed("error", [raised_state(0, ValueError("too large"))])


DOUBLED = norm(lambda job, norms: 2 * norms)
RETURNS_NORM_WEIGHT_UNREDUCED = {
    "returned": lambda job, norms: np.sqrt(sum(right_share(job, param, fsdp=None) for param in job.params))
}
RETURNS_NONE = extras(ALL_RANKS, norm=None, returned="None")
LOSES_NAN = norm(lambda job, norms: np.where(np.arange(6) < 3, 1.0, norms))

# Each fault, with the kind, some words and some fields of its only cause.
ONE_FAULT = {
    "sum over copies": (
        call(faults.OVER_COUNTED),
        "over-counted",
        "`blocks.0.norm` (Shard(0), Replicate) on (fsdp, tp) is counted 3 times, once for each rank of `tp`. "
        "So it is for `blocks.1.norm`.",
        {"parameters": NORMS, "placement": "(Shard(0), Replicate) on (fsdp, tp)", "axes": ("tp",), "factor": 3},
    ),
    "tied weights": (
        call(counting({"embedding": {"pp": np.sum}}), params=TIED),
        "over-counted",
        "2 times, once for each stage that holds it",
        {"axes": ("pp",), "factor": 2},
    ),
    "one parameter of a group": (
        call(counting({"1.norm": {"tp": np.sum}})),
        "over-counted",
        "`blocks.1.norm`",
        {"parameters": ("blocks.1.norm",)},
    ),
    "one parameter of a group, which could pass for L2": (
        call(counting({"0.linear": 2}), p=1.0),
        "miscounted",
        "`blocks.0.linear`",
        {"factor": 2},
    ),
    "mean over shards": (
        call(counting({"linear": {"tp": np.mean}})),
        "under-counted",
        "1/3 times: its share is divided by the size of `tp`",
        {"parameters": LINEARS, "axes": ("tp",), "factor": 1 / 3},
    ),
    "odd weight": (
        call(counting({"": 5})),
        "miscounted",
        "So is every other parameter",
        {"factor": 5, "placement": ""},
    ),
    "skipped": (call(counting({"bias": 0})), "left-out", "left out", {"parameters": ("bias",), "factor": 0}),
    "first rank only": (
        call(counting({"linear": {"tp": faults.first_rank}})),
        "left-out",
        "only on the first rank of `tp`",
        {"axes": ("tp",)},
    ),
    "max for sum": (call(counting({"linear": {"tp": np.max}})), "reduce-op", "with MAX", {"axes": ("tp",)}),
    "sum for max": (call(counting({"linear": {"tp": np.sum}}), p=math.inf), "reduce-op", "with SUM", {"axes": ("tp",)}),
    "norms of shards added": (call(counting({"linear": {"tp": faults.add_norms}})), "reduce-op", "a sum of norms", {}),
    "norms of copies added": (call(counting({"bias": {"tp": faults.add_norms}})), "reduce-op", "copies on `tp`", {}),
    "terms measured apart": (
        call(counting({"gate": {"add_terms": False, "tp": np.sum}}), params=WITH_PARTIAL),
        "partial-not-summed",
        "before they are added over `tp`",
        {"parameters": ("gate",), "axes": ("tp",)},
    ),
    "no root": (call(norm(lambda job, norms: norms**2)), "exponent", "a power 2 of a norm", {}),
    "tensors joined as L1": (
        call({"root": lambda job, shares: np.sqrt(shares).sum(axis=0)}),
        "exponent",
        "combines the norms of tensors as L1 does: 3 and 4 give 7, not 5",
        {},
    ),
    "no absolute value": (call({"share": signed_share}, p=1.0), "sign", "+3 alone gives 3, and -3 -3", {}),
    "root of inf": (call(norm(lambda job, norms: norms**0), p=math.inf), "constant", "1/p root", {}),
    "running mean": (call(running_mean()), "stale", "depends on earlier calls", {}),
    "history": (when(Trigger.HISTORY, DOUBLED), "stale", "State is carried over", {"factor": 2}),
    "epsilon in the norm": (call(norm(lambda job, norms: norms + 1e-3)), "epsilon", "zero gradients give 0.001", {}),
    "large squares": (call(through("fp32"), scale=2.0**70), "overflow", "at an ordinary scale", {"factor": None}),
    "small squares": (call(through("fp32"), scale=2.0**-90), "underflow", "underflows", {"factor": 0}),
    "norm in bf16": (call(norm(lambda job, norms: round_to(norms, "bf16"))), "precision", "rounding to 16 bits", {}),
    "wrong in one dtype": (
        call(norm(lambda job, norms: norms * (1.5 if job.dtype == "bf16" else 1)), dtype="bf16"),
        "precision",
        "lost in bf16",
        {"dtype": "bf16"},
    ),
    "generator": (when(Trigger.GENERATOR, DOUBLED), "trigger", "only with a generator of parameters", {"factor": 2}),
    "keyword": (when(Trigger.KEYWORDS, DOUBLED), "trigger", "only with foreach=True", {}),
    "norm capped": (
        call(norm(lambda job, norms: np.minimum(norms, 1e4)), scale=2.0**20),
        "trigger",
        "only at this scale",
        {},
    ),
    "returns None": (call(extras([4], norm=None, returned="None")), "no-norm", "None on rank 4", {"ranks": (4,)}),
    "returns the coefficient": (
        call({"returned": lambda job, norms: job.max_norm / (norms + EPS)}),
        "other-value",
        "returns the coefficient",
        {},
    ),
    "returns the clipped norm": (
        call({"returned": lambda job, norms: 0 * norms + job.max_norm}),
        "other-value",
        "the norm after clipping",
        {"factor": 0.3},
    ),
    "logs a local norm": (call(faults.LOGS_LOCAL), "local-logged", "The clip is right, but", {"ranks": ALL_RANKS}),
    "logs twice the norm": (call({"logged": lambda job, n: 2 * n}), "unexplained", "logged norm is", {"factor": 2}),
    "one rank returns an ulp more": (
        call({"returned": lambda job, norms: np.where(np.arange(6) == 1, next_up(norms), norms)}),
        "rank-rounding",
        "round the norm differently",
        {"ranks": (1,)},
    ),
    "a wrong norm within the bound of bf16": (
        call(RETURNS_NORM_WEIGHT_UNREDUCED, params=(lay_out(GRID, "large", (24, 24)), MODEL[1]), dtype="bf16"),
        "never-reduced",
        "It fails in fp32 too",
        {"parameters": ("blocks.0.norm",), "bases": (Basis.ORDINARY_DTYPE,)},
    ),
    "one rank scales by an ulp more": (
        call(scale(lambda name, rank, values, c: next_up(values * c) if rank == 1 else values * c)),
        "rank-rounding",
        "round the scaling differently",
        {},
    ),
    "no scaling": (call(faults.NOT_SCALED), "not-scaled", "The norm is right, but no gradient", {"factor": 1 / 0.3}),
    "generator used up": (when(Trigger.GENERATOR, faults.NOT_SCALED), "not-scaled", "only with a generator", {}),
    "scaled twice": (call(faults.SCALED_TWICE), "scaled-twice", "0.3 is applied twice", {"factor": 0.3}),
    "no cap": (
        call(coefficient(lambda job, norms, right: job.max_norm / (norms + EPS)), threshold=4),
        "threshold",
        "not capped at 1",
        {"factor": 4},
    ),
    "half of max_norm": (call(coefficient(lambda job, n, c: c / 2)), "threshold", "as if max_norm", {"factor": 0.5}),
    "slack near the threshold": (
        call(coefficient(lambda job, n, c: np.where(c > 0.9, 1, c)), threshold=0.95),
        "threshold",
        "An ordinary max_norm is right",
        {},
    ),
    "hidden by the threshold": (
        call(coefficient(lambda job, n, c: np.minimum(1, 2 * c)), threshold=0.9),
        "threshold",
        "It fails at an ordinary threshold too.",
        {"bases": (Basis.ORDINARY_THRESHOLD,)},
    ),
    "large epsilon": (call(epsilon(1e-3)), "epsilon", "epsilon were 0.001, not 1e-06", {}),
    "no epsilon, tiny norm": (call(epsilon(0), scale=2.0**-24), "epsilon", "it acts as if epsilon were 0,", {}),
    "small epsilon in fp64": (call(epsilon(1e-8), dtype="fp64"), "epsilon", "epsilon were 1e-08", {"dtype": "fp64"}),
    "coefficient in bf16": (call(coefficient(lambda job, n, c: round_to(c, "bf16"))), "precision", "; expected", {}),
    "elements in bf16": (
        call(scale(lambda name, rank, values, c: round_to(values * c, "bf16"))),
        "precision",
        "lost in scaling: fp32",
        {},
    ),
    "negated": (call(coefficient(lambda job, n, c: -c)), "unexplained", "by -0.3; expected 0.3", {"factor": -1}),
    "infinite factor": (call(coefficient(lambda job, n, c: c / 0)), "nonfinite-scaling", "become NaN or inf", {}),
    "skips a parameter": (call(faults.SKIPS_BIAS), "uneven", "leaves `bias` unscaled", {"parameters": ("bias",)}),
    "skips a rank": (
        call(scale(lambda name, rank, values, c: values if rank == 5 else values * c)),
        "uneven",
        "leaves the gradients on rank 5 unscaled",
        {"ranks": (5,)},
    ),
    "halves one shard": (
        call(scale(lambda name, rank, values, c: values * c / (2 if (name, rank) == ("bias", 1) else 1))),
        "uneven",
        "`bias` on rank 1 by 0.15; expected 0.3 for all",
        {"factor": 0.5},
    ),
    "own norm": (call(faults.OWN_NORM), "uneven", "Each parameter is clipped by its own norm", {}),
    "local coefficient": (
        call(coefficient(lambda job, n, c: job.max_norm / (faults.local_norms(job) + EPS))),
        "uneven",
        "Each rank clips by the norm of its own shards",
        {},
    ),
    "clamps": (call(scale(lambda name, rank, values, c: values.clip(-0.2, 0.2))), "uneven", "Elements of one", {}),
    "writes a weight": (call(faults.TOUCHES_WEIGHT), "side-effect", "the weight bias changed", {"ranks": (1,)}),
    "scales weights in place of gradients": (call(faults.TOUCHES_WEIGHT, faults.NOT_SCALED), "side-effect", "", {}),
    "drops a gradient": (
        call(faults.DROPS_GRADIENT),
        "side-effect",
        "bias on rank 2 became None",
        {"parameters": ("bias",), "ranks": (2,)},
    ),
    "loses a NaN": (
        call(LOSES_NAN, poison=math.nan),
        "nan-lost",
        "The NaN in `blocks.0.linear` on rank 5 is lost",
        {"parameters": ("blocks.0.linear",), "ranks": (0, 1, 2)},
    ),
    "one rank raises": (call(extras([5], raised="no"), poison=math.inf), "raises-unevenly", "not ranks 0-4", {}),
    "no rank raises": (call(poison=math.nan, error_if_nonfinite=True), "nonfinite-ignored", "is ignored", {}),
    "no known cause": (call(faults.NO_KNOWN_CAUSE), "unexplained", "each parameter is counted once", {"factor": 1.07}),
    "a miscount that does not give the value": (
        call(faults.OVER_COUNTED, faults.NO_KNOWN_CAUSE),
        "unexplained",
        "once for each rank of `tp`, but that does not account for the value",
        {},
    ),
    "a factor for each rank": (
        call(norm(lambda job, norms: norms * np.arange(1, 7))),
        "unexplained",
        "No sum, maximum or mean over mesh axes",
        {},
    ),
    "raises on probes": (call(DOUBLED, {"afterwards": raises_on_probes}), "unexplained", "gave no answer", {}),
}


@pytest.mark.parametrize(("faulty", "kind", "words", "fields"), ONE_FAULT.values(), ids=ONE_FAULT)
def test_one_fault_gets_exactly_one_cause(faulty, kind, words, fields):
    (cause,) = causes_of(faulty)
    assert cause.kind == kind
    assert words in sentence(cause)
    assert re.fullmatch(r"[A-Z`].*[^.]\.", sentence(cause))
    for name, value in fields.items():
        assert getattr(cause, name) == (pytest.approx(value, rel=1e-5) if name == "factor" and value else value)
    assert sentence(pickle.loads(pickle.dumps(cause))) == sentence(cause)
    assert len(faulty.log) == len(set(faulty.log)), "a probe or a variant was repeated"


SEVERAL_FAULTS = {
    "two groups, two kinds": (
        call(counting({"linear": {"tp": None}, "bias": 0})),
        [("never-reduced", LINEARS), ("left-out", ("bias",))],
    ),
    "two groups, two axes": (
        call(counting({"norm": {"tp": np.sum}, "bias": {"fsdp": np.sum}})),
        [("over-counted", NORMS), ("over-counted", ("bias",))],
    ),
    "norm and scaling": (call(faults.OVER_COUNTED, faults.SCALED_TWICE), [("over-counted", NORMS), "scaled-twice"]),
    "norm and one gradient": (call(faults.OVER_COUNTED, faults.SKIPS_BIAS), ["over-counted", ("uneven", ("bias",))]),
    "local norms and no scaling": (
        call({"share": powers_of}, faults.NOT_SCALED),
        [("never-reduced", LINEARS), ("never-reduced", NORMS), "not-scaled"],
    ),
    "no norm and no scaling": (call(RETURNS_NONE, faults.NOT_SCALED), ["no-norm", "not-scaled"]),
    "no norm and a wrong factor, which is not guessed at": (call(RETURNS_NONE, faults.OVER_COUNTED), ["no-norm"]),
    "norm and logging": (call(faults.OVER_COUNTED, faults.LOGS_LOCAL), ["over-counted", "local-logged"]),
    "scaling and logging": (call(faults.SCALED_TWICE, faults.LOGS_LOCAL), ["scaled-twice", "local-logged"]),
    "side effect and scaling": (call(faults.DROPS_GRADIENT, faults.SCALED_TWICE), ["side-effect", "scaled-twice"]),
    "lost NaN and side effect": (call(LOSES_NAN, faults.TOUCHES_WEIGHT, poison=math.nan), ["nan-lost", "side-effect"]),
    "all at once": (
        call(faults.OVER_COUNTED, faults.NOT_SCALED, faults.LOGS_LOCAL, faults.TOUCHES_WEIGHT),
        ["over-counted", "not-scaled", "local-logged", "side-effect"],
    ),
}


@pytest.mark.parametrize(("faulty", "expected"), SEVERAL_FAULTS.values(), ids=SEVERAL_FAULTS)
def test_one_fault_does_not_hide_another(faulty, expected):
    causes = causes_of(faulty)
    assert [
        c.kind if isinstance(e, str) else (c.kind, c.parameters) for c, e in zip(causes, expected, strict=True)
    ] == (expected)
    if causes[0].kind in ("over-counted", "no-norm"):
        assert not any(" is right, but" in sentence(cause) for cause in causes)


SUMS_OVER_ALL_RANKS = counting({"": {"fsdp": np.sum, "tp": np.sum, "add_terms": False}})
NORM_OVER_TP = ("over-counted", "(Shard(0), Replicate) on (fsdp, tp)", ("tp",))
BIAS_OVER_BOTH = ("over-counted", "(Replicate, Replicate) on (fsdp, tp)", ("fsdp", "tp"))
NEVER_REDUCED = [
    ("never-reduced", "(Shard(0), Shard(1)) on (fsdp, tp)", ("fsdp", "tp")),
    ("never-reduced", "(Shard(0), Replicate) on (fsdp, tp)", ("fsdp",)),
]
PLACEMENTS_AT_FAULT = {
    "sum over all ranks": (call(SUMS_OVER_ALL_RANKS), [NORM_OVER_TP, BIAS_OVER_BOTH]),
    "the rare placement first": (call(SUMS_OVER_ALL_RANKS, params=MODEL[::-1]), [BIAS_OVER_BOTH, NORM_OVER_TP]),
    "with Partial terms": (
        call(SUMS_OVER_ALL_RANKS, params=WITH_PARTIAL),
        [NORM_OVER_TP, BIAS_OVER_BOTH, ("partial-not-summed", "(Shard(0), Partial) on (fsdp, tp)", ("tp",))],
    ),
    "one axis, two placements": (
        call(counting({"": {"tp": np.sum}})),
        [NORM_OVER_TP, ("over-counted", "(Replicate, Replicate) on (fsdp, tp)", ("tp",))],
    ),
    "no reduction at all": (call({"share": powers_of}), NEVER_REDUCED),
    "returns a local norm": (call({"returned": lambda job, norms: faults.local_norms(job)}), NEVER_REDUCED),
}


@pytest.mark.parametrize(("faulty", "expected"), PLACEMENTS_AT_FAULT.values(), ids=PLACEMENTS_AT_FAULT)
def test_each_miscounted_placement_has_its_own_cause(faulty, expected):
    assert [(cause.kind, cause.placement, cause.axes) for cause in causes_of(faulty)] == expected


def test_a_cause_does_not_depend_on_the_cases_before_it():
    """An unexplained failure once stopped the finer probes, which the second case needs."""
    calls = [call(faults.NO_KNOWN_CAUSE), call(counting({"1.norm": 0})), call(faults.NO_KNOWN_CAUSE, seed=1)]
    orders = [{i: causes_of(calls[i]) for i in order} for order in itertools.permutations(range(3))]
    assert all(found == orders[0] for found in orders)
    assert [orders[0][i][0].kind for i in range(3)] == ["unexplained", "left-out", "unexplained"]


@pytest.mark.parametrize("options", [{"p": 1.0}, {"p": math.inf}, {"threshold": 2}, {"params": WITH_PARTIAL}])
def test_every_unexplained_failure_is_diagnosed_without_error(options):
    diagnosis = attempt(lambda: causes_of(call(faults.NO_KNOWN_CAUSE, **options)))
    assert ([cause.kind for cause in diagnosis.causes], diagnosis.error) == (["unexplained"], "")


def test_an_error_in_the_diagnosis_is_reported_and_not_raised():
    class Broken(Call):
        def probe(self, probes):
            raise TypeError("unhashable")

    diagnosis = attempt(lambda: causes_of(Broken(Clip(**DOUBLED))))
    assert diagnosis.causes == (Cause(CauseKind.UNEXPLAINED, exception="TypeError"),)
    assert "in probe" in diagnosis.error and "TypeError: unhashable" in diagnosis.error
    assert "raised TypeError" in sentence(diagnosis.causes[0])


def test_without_a_prober_a_wrong_norm_is_not_guessed_at():
    observation = call(faults.OVER_COUNTED).observe()
    assert [cause.kind for cause in diagnose_call(observation, judge_call(observation), None)] == ["unexplained"]


@pytest.mark.parametrize(("check", "kind"), [(CheckName.REPEATABLE, "unrepeatable"), (CheckName.PARITY, "unexplained")])
def test_checks_over_several_calls_are_quoted(check, kind):
    (cause,) = diagnose_call(
        Call().observe(), Verdict({check: Check(OUTSIDE, message="bits differ", ranks=(2,))}), None
    )
    assert (cause.kind, cause.ranks) == (kind, (2,))
    assert sentence(cause).endswith("bits differ.")


def test_the_gravest_call_is_the_first_with_a_wrong_norm():
    steps = [{}, faults.LOGS_LOCAL, faults.NOT_SCALED, DOUBLED, DOUBLED]
    verdicts = [judge_call(call(each).observe()) for each in steps]
    assert [gravest(verdicts[:count]) for count in range(1, 6)] == [None, 1, 2, 3, 3]


def test_the_baseline_of_a_parity_case_keeps_its_cause_and_detail():
    (cause,) = causes_of(when(Trigger.STRIDED, DOUBLED))
    assert sentence(on_one_rank(cause)) == f"This layout is right, and fsdp1 is not. {sentence(cause)}"
    assert detail(on_one_rank(cause)) == "non-contiguous gradients"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("norm in bf16", "norm"),
        ("wrong in one dtype", "norm"),
        ("coefficient in bf16", "coefficient"),
        ("elements in bf16", "gradients"),
        ("writes a weight", "weights"),
        ("drops a gradient", "gradient"),
        ("no cap", "not capped"),
    ],
)
def test_the_detail_tells_apart_faults_of_one_kind_on_any_seed(name, words):
    calls = [dataclasses.replace(ONE_FAULT[name][0], seed=seed, log=[]) for seed in range(3)]
    assert [detail(cause) for each in calls for cause in causes_of(each)] == [words] * 3


@pytest.mark.parametrize("kind", CauseKind)
def test_every_kind_has_a_title_and_can_be_worded_without_evidence(kind):
    assert TITLES[kind.value]
    assert sentence(Cause(kind)).endswith(".")
    assert detail(Cause(kind)) == ""


@quick
@given(models(), norm_types, st.sampled_from([0.01, 0.3, 5]), st.sampled_from(["fp64", "fp32", "bf16"]))
def test_a_right_clip_passes_on_any_layout(params, p, threshold, dtype):
    assert judge_call(Call(params=params, p=p, threshold=threshold, dtype=dtype).observe()).failed() == []


@quick
@given(models(), norm_types)
def test_right_counting_is_never_accused_on_any_layout(params, p):
    spoiled = norm(lambda job, norms: norms * (1.07 if job.max_norm < 1e9 else 1))
    assert [cause.kind for cause in causes_of(call(spoiled, params=params, p=p))] == ["unexplained"]


def with_fault_along(data, params, role, operation, p):
    """Return the causes of a clip that uses the operation for one parameter, along one axis that has the role."""
    places = [(param, axis) for param in params for axis in param.axes if param.roles[axis] is role]
    assume(places)
    target, axis = data.draw(st.sampled_from(places))

    def share(job, param):
        return right_share(job, param, **{axis: operation}) if param is target else right_share(job, param)

    return target, axis, causes_of(call({"share": share}, params=params, p=p))


@quick
@given(st.data(), models((REPLICATE, "split")), st.sampled_from([1.0, 2.0, 3.0]))
def test_a_sum_over_copies_is_named_with_its_axis(data, params, p):
    target, axis, (cause,) = with_fault_along(data, params, Role.REPLICA, np.sum, p)
    assert (cause.kind, cause.axes, cause.factor) == ("over-counted", (axis,), dict(target.grid)[axis])
    assert (cause.parameters, cause.placement) == ((target.name,), str(target.placement))
    assert f"once for each rank of `{axis}`" in sentence(cause)


@quick
@given(st.data(), models(("split", REPLICATE, PARTIAL)), st.sampled_from([1.0, 2.0, 3.0]))
def test_a_missing_reduction_is_named_with_its_axis(data, params, p):
    target, axis, (cause,) = with_fault_along(data, params, Role.SPLIT, None, p)
    assert (cause.kind, cause.axes, cause.parameters) == ("never-reduced", (axis,), (target.name,))
    assert f"never reduced over `{axis}`" in sentence(cause)


def test_a_parameter_without_a_gradient_is_not_probed():
    frozen = dataclasses.replace(lay_out(GRID, "frozen", (6,), fsdp=shard(0)), live=frozenset())
    (cause,) = causes_of(call(faults.OVER_COUNTED, params=(frozen, *MODEL)))
    assert cause.parameters == NORMS
