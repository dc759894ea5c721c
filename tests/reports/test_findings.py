"""Which failures are one finding, which case leads it, what its cases share, and how findings are ranked."""

import pytest
from msgspec.structs import replace

from clipcheck.core.features import FEATURES
from clipcheck.core.results import CauseRecord, CheckRecord, RankRecord, Run
from clipcheck.reports import case_traits, tally
from clipcheck.reports.findings import ranked_findings
from clipcheck.reports.harm import Harm, harm_of
from clipcheck.reports.reading import Results, Section
from tests.samples import case


def cause(kind, placement="", axes="", parameters=()):
    return CauseRecord(kind=kind, placement=placement, axes=axes.split(), parameters=parameters, sentence=placement)


def fails(where, *causes, status="fail", failed=("norm", "grads"), **fields):
    causes = causes or [cause("precision")]
    return case(where, status, failed=failed, causes=causes, cause=causes[0].kind, **fields)


def found(*results):
    return ranked_findings(tally.groups_of(Results([Section(Run(), list(results))]))[0])


def titles(*results):
    return [(finding.title, len(finding.results)) for finding in found(*results)]


def over(placement, axes):
    return cause("over-counted", placement, axes)


LAYER_NORM = over("(Shard(0), Replicate) on (fsdp, tp)", "tp")


def test_the_fault_on_a_common_placement_is_a_finding_of_its_own_and_comes_first():
    rare = over("(Replicate, Replicate) on (fsdp, tp)", "tp")
    findings = found(
        *(fails(f"fsdp2/L{p}/fp32/replicated-some", over("(Replicate) on (fsdp)", "fsdp")) for p in "123"),
        fails("fsdp2-tp2/L2/fp32/scalars", rare, LAYER_NORM),
        fails("fsdp2-tp2/L1/fp32/basic", LAYER_NORM),
        fails("fsdp2-tp2/L2/bf16/basic", LAYER_NORM),
    )
    assert [(finding.title, len(finding.results)) for finding in findings] == [
        ("Counted more than once, (Shard(0), Replicate) along `tp`", 3),
        ("Counted more than once, (Replicate) along `fsdp`", 3),
        ("Counted more than once, (Replicate, Replicate) along `tp`", 1),
    ]
    assert findings[0].example.id == "planted/fsdp2-tp2/L2/bf16/basic"
    assert {result.diagnosis for result in findings[0].results} == {LAYER_NORM.sentence}


def test_a_placement_is_the_same_on_a_mesh_with_more_axes():
    on_three_axes = over("(Replicate, Shard(0), Replicate) on (ddp, fsdp, tp)", "ddp tp")
    layer_norm, hybrid = found(
        fails("ddp2-fsdp2-tp2/L2/fp32/basic", on_three_axes),
        fails("fsdp2-cp2-tp2/L2/fp32/basic", over("(Shard(0), Replicate) on (fsdp_cp, tp)", "tp")),
        fails("fsdp2-tp2/L2/fp32/basic", LAYER_NORM),
    )
    assert (layer_norm.site.axis, len(layer_norm.results), hybrid.site.axis, len(hybrid.results)) == ("tp", 3, "ddp", 1)
    assert on_three_axes.placement in layer_norm.other_placements


STRIDED = cause("never-reduced", "(_StridedShard(0), Shard(0)) on (fsdp, tp)", "fsdp")
ON_DIM_1 = cause("never-reduced", "(Shard(1)) on (fsdp_cp)", "fsdp_cp")
ON_DIM_0 = cause("never-reduced", "(Shard(0), Replicate) on (fsdp, tp)", "fsdp")
SAME_FAULT = {
    "every parameter": [[cause("never-reduced", "", "fsdp")], [STRIDED], [ON_DIM_1]],
    "two kinds of shard at once": [[ON_DIM_0, STRIDED], [ON_DIM_1]],
    "it follows a parameter": [[cause("left-out", each, "", ["bias"])] for each in ("plain", "(Shard(0)) on (tp)")],
    "a plain tensor has no axes": [[over("plain", "ddp")], [over("plain", "fsdp tp")]],
    "an axis whose size fits": [[cause("gradient-factor", "", "ddp")], [cause("gradient-factor", "plain", "fsdp")]],
    "the placement is incidental": [[cause("nan-lost", "plain")], [cause("nan-lost", "(Shard(0)) on (tp)")]],
}


@pytest.mark.parametrize("failures", SAME_FAULT.values(), ids=SAME_FAULT)
def test_one_fault_is_one_finding(failures):
    (finding,) = found(*(fails(f"fsdp2/L2/fp32/{number}", *causes) for number, causes in enumerate(failures)))
    assert len(finding.results) == len(failures)


def test_kinds_of_shard_that_fail_apart_are_two_findings():
    assert titles(fails("fsdp2-tp2/L2/fp32/basic", STRIDED), fails("fsdp2-cp2/L2/fp32/other-dims", ON_DIM_1)) == [
        ("Never reduced, (_StridedShard(0), Shard(0)) along `fsdp`", 1),
        ("Never reduced, (Shard(1)) along `fsdp`", 1),
    ]


def test_factors_of_the_experts_of_an_axis_and_of_neither_are_three_findings():
    causes = [cause("gradient-factor", axes=axes) for axes in ("ep", "fsdp", "")]
    assert len(found(*(fails(f"fsdp4-ep2/L2/fp32/{number}", each) for number, each in enumerate(causes)))) == 3


def test_the_most_ordinary_case_that_does_the_harm_leads():
    (finding,) = found(
        fails("fsdp2/L1/fp32/basic"),
        fails("fsdp2/L2/fp16/basic"),
        fails("fsdp2/L2/fp32/empty-shards", features=["empty-shard"]),
        fails("fsdp2/L2/fp32/basic", failed=["norm", "logged"]),
        fails("fsdp8/L2/fp32/basic", features=["sharded"]),
    )
    assert (finding.example.id, finding.harm) == ("planted/fsdp8/L2/fp32/basic", Harm.TRAINING)


EVERY_CASE = [
    case(f"{layout}/L{p}/{dtype}/{variant}", features=features)
    for layout in ("fsdp2", "fsdp2-tp2")
    for p in ("1", "2", "inf")
    for dtype in ("fp32", "bf16", "fp16")
    for variant, features in (("basic", []), ("empty-shards", ["empty-shard"]), ("huge", []))
]


@pytest.mark.parametrize(
    ("is_wrong", "words"),
    [
        (lambda case: case.dtype != "fp32", "only in 16 bits"),
        (lambda case: case.dtype == "fp16", "only in fp16"),
        (lambda case: case.norm == "inf", "only with the inf norm"),
        (lambda case: case.norm == "2", "only with the L2 norm"),
        (lambda case: case.norm == "inf" and case.features, "only with an empty shard and with the inf norm"),
        (lambda case: case.norm != "inf" and "tp" in case.layout, "only with `tp` and with a norm other than inf"),
        (lambda case: case.dtype == "fp16" and case.variant == "huge", "only in fp16 and in the huge cases"),
        (lambda case: True, ""),
    ],
)
def test_a_finding_says_what_its_cases_share(is_wrong, words):
    (finding,) = found(*(replace(each, status="fail") if is_wrong(each) else each for each in EVERY_CASE))
    assert finding.shared == words


def test_what_no_passed_case_lacks_is_not_claimed():
    others = [case("fsdp2/L2/fp16/basic"), case("fsdp2/L1/fp16/rough"), case("fsdp2/L2/fp32/basic", "unsupported")]
    (finding,) = found(fails("fsdp2/L2/fp16/huge"), *others)
    assert finding.shared == "only in the huge cases"


def broken(status, kind, *states):
    ranks = [RankRecord(rank=rank, state=state) for rank, state in enumerate(states)]
    return fails("fsdp2/L2/fp32/basic", cause(kind), status=status, failed=(), ranks=ranks)


def wrong(kind, *failed, **fields):
    return fails("fsdp2/L2/fp32/basic", cause(kind), failed=failed, **fields)


@pytest.mark.parametrize(
    ("result", "harm"),
    [
        (wrong("not-scaled", "grads"), Harm.TRAINING),
        (wrong("nan-lost", "nonfinite", "logged"), Harm.TRAINING),
        (wrong("left-out", "parity"), Harm.TRAINING),
        (broken("hang", "deadlock", "waiting", "returned"), Harm.HANG),
        (broken("crash", "mismatched-collective", "died", "raised"), Harm.MISMATCH),
        (broken("error", "raises", "raised", "waiting"), Harm.SOME_RANKS_RAISE),
        (wrong("raises-unevenly", "nonfinite"), Harm.SOME_RANKS_RAISE),
        (wrong("other-value", "norm", "logged", "parity"), Harm.LOGGED),
        (wrong("other-value", "norm", "grads", checks={"grads": CheckRecord(grade="within bound")}), Harm.LOGGED),
        (wrong("local-logged", "norm", "logged", "grads"), Harm.LOGGED),
        (broken("crash", "crash", "died", "waiting"), Harm.CRASH),
        (broken("error", "raises", "raised", "raised"), Harm.ALL_RANKS_RAISE),
        (wrong("not-bitwise", "grads"), Harm.LAST_BITS),
    ],
)
def test_the_harm_goes_by_what_was_seen(result, harm):
    assert harm_of(result) is harm


def test_findings_of_all_implementations_are_new_first_then_by_harm_then_ordinary_first():
    in_order = [
        fails("fsdp8/L2/fp32/basic", impl="f"),
        fails("fsdp2/Linf/fp16/huge", impl="e"),
        replace(broken("hang", "deadlock", "waiting", "returned"), impl="d"),
        replace(wrong("local-logged", "logged"), impl="c"),
        replace(broken("error", "raises", "raised", "raised"), impl="b"),
        fails("fsdp2/L2/fp32/basic", impl="a", known=True),
    ]
    assert [(finding.group.impl, finding.rank) for finding in found(*in_order[::-1])] == [
        ("f", "Training silently changed"),
        ("e", "Training silently changed"),
        ("d", "A hang"),
        ("c", "Only the logged number wrong"),
        ("b", "An error on all ranks"),
        ("a", "Known: training silently changed"),
    ]


def test_every_feature_is_either_ordinary_or_awkward():
    assert sorted([*case_traits._ORDINARY_FEATURES, *case_traits._AWKWARD_FEATURES]) == sorted(FEATURES)
