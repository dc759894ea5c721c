"""Every fault in the catalogue is caught, and is given its own cause."""

import re
from unittest import mock

import pytest

from clipcheck.core.rank_states import HarnessError
from clipcheck.faults import catalogue
from clipcheck.fixtures import one_rank, registry
from clipcheck.fixtures.selection import Selection
from clipcheck.fixtures.trained.trainer import TorchTrainer
from clipcheck.reports.cause_text import TITLES
from clipcheck.reports.cause_text.phrases import with_few_digits
from tests.conftest import ROOT, cases

FAULTS = catalogue()
SECOND_CAUSES = {"clips-those-of-the-first-step": ["uneven"], "frozen-gradients-skipped": ["uneven"]}
"""A parameter that never reaches the clip is missing from the norm, and is not scaled either."""


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught_and_named(run_fault, name):
    result = run_fault(name)
    assert result.problems
    kinds = list(dict.fromkeys(cause.kind for cause in result.causes))
    assert kinds == [FAULTS[name].cause, *SECOND_CAUSES.get(name, [])], result.diagnosis
    assert not result.diagnosis_error


@pytest.mark.parametrize("name", ["reduces-a-cpu-tensor", "cpu-zero-on-an-empty-stage", "accumulates-on-the-cpu"])
def test_a_tensor_on_the_wrong_device_shows_only_on_gpus(lab, name):
    assert lab.run(f"fault:{name}", FAULTS[name].shown_by).status == "pass"


def test_the_quick_profile_holds_the_case_of_every_clip_fault_but_those_of_unusual_inputs():
    quick = {case.id for case in registry.all_cases(Selection("quick"))}
    clip_faults = [fault for fault in FAULTS.values() if not issubclass(fault.implementation, TorchTrainer)]
    beyond = [fault for fault in clip_faults if fault.shown_by not in quick]
    assert {fault.implementation.__module__ for fault in beyond} == {"clipcheck.faults.inputs"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "replicated-over-counted",
            "(Shard(0), Replicate) on (fsdp, tp) is counted 2 times, once for each rank of `tp`",
        ),
        ("stage-local-norm", "never reduced over `pp`"),
        ("expert-factor-missing", "2 is the size of `ep`"),
        ("accumulation-summed", "3 is the number of microbatches"),
        ("gradless-rank-returns-early", "ranks 1, 2 waiting in all_reduce"),
    ],
)
def test_the_diagnosis_names_the_axis(run_fault, name, words):
    assert words in run_fault(name).diagnosis


@pytest.mark.parametrize(
    "name",
    [
        *("summed-over-replicas", "norm-in-bf16", "only-one-rank-clips", "always-squares"),
        *("max-norm-ignored", "wrong-epsilon", "coefficient-in-bf16", "clipped-group-by-group"),
    ],
)
def test_no_other_case_gets_a_wrong_cause(lab, name):
    results = [
        lab.run(f"fault:{name}", case)
        for case in cases("*", layout=FAULTS[name].shown_by.split("/")[1], profile="quick")
    ]
    assert {result.cause for result in results if result.problems} - {"unexplained"} == {FAULTS[name].cause}


def test_evidence_that_fits_no_cause_is_shown(lab):
    result = lab.run("tests.subjects.unruly:adds_a_sine", "planted/fsdp2/L2/fp32/basic")
    assert result.cause == "unexplained"
    assert with_few_digits(result.checks["norm"].message) in result.diagnosis


def test_an_unexplained_failure_changes_no_later_diagnosis(lab):
    chosen = cases(*(f"planted/fsdp2/L2/fp32/{name}" for name in ("basic", "uneven", "other-dims", "frozen")))

    def diagnose(in_order, timeout):  # each timeout has a runner of its own, which remembers no probe
        results = [lab.run("tests.subjects.unruly:wrong_on_dense_gradients", c, timeout=timeout) for c in in_order]
        return {
            result.id: (result.status, result.cause, result.diagnosis, result.diagnosis_error) for result in results
        }

    forwards = diagnose(chosen, 60)
    assert [(status, cause, error) for status, cause, _, error in forwards.values()] == [
        ("fail", "unexplained", "")
    ] * 4
    assert diagnose(chosen[::-1], 61) == forwards


@pytest.mark.parametrize(
    ("broken", "case", "cause"),
    [
        ("clipcheck.fixtures.planted.probing.PlantedProber.probe", "planted/ddp2-fsdp2/L2/fp32/basic", "unexplained"),
        ("clipcheck.diagnosis.diagnose_step", "trained/ddp2-fsdp2/L2/fp32/mlp", "unexplained"),
        ("clipcheck.fixtures.set_order._is_open", "planted/ddp2-fsdp2/L2/fp32/basic", "over-counted"),
    ],
)
def test_an_exception_in_diagnosis_keeps_the_verdict(lab, monkeypatch, broken, case, cause):
    monkeypatch.setattr(broken, mock.Mock(side_effect=HarnessError("the launcher has gone")))
    result = lab.run("fault:summed-over-replicas", case)
    assert (result.status, result.failed[0], result.cause) == ("fail", "norm", cause)
    assert "HarnessError: the launcher has gone" in result.diagnosis_error


def test_one_bug_does_not_hide_another(lab):
    result = lab.run("tests.subjects.unruly:skips_vectors_and_scales_weights", "planted/fsdp2/L2/fp32/basic")
    kinds = {cause.kind: cause for cause in result.causes}
    assert (result.cause, "side-effect" in kinds) == ("left-out", True)
    assert "blocks.0.norm.weight" in kinds["left-out"].parameters


def test_a_harness_error_on_one_rank_is_raised_in_its_own_case(lab, monkeypatch):
    impl, (parity, alone) = (
        lab.host("control"),
        cases("parity/fsdp2/L2/fp32/basic") + cases("planted/fsdp1/L2/fp32/basic"),
    )
    monkeypatch.setattr(one_rank, "run_case", mock.Mock(side_effect=HarnessError("only once")))
    shared = one_rank.OneRank(lab.bench(), [(impl, parity), (impl, alone)])
    assert shared.result(impl, parity) is None
    with pytest.raises(HarnessError, match="only once"):
        shared.result(impl, alone)


def test_a_parity_failure_is_charged_to_the_side_that_is_wrong(lab):
    result = lab.run("tests.subjects.unruly:skips_a_world_of_one", "parity/fsdp2/L2/fp32/basic")
    assert (list(result.failed), result.cause) == (["parity"], "left-out")
    assert result.diagnosis.startswith("This layout is right, and fsdp1 is not.")


def test_a_mean_over_copies_is_not_blamed_for_another_fault(lab):
    assert lab.run("tests.subjects.unruly:averages_copies_in_fp32", "planted/ddp2/L2/fp64/basic").cause == "precision"


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("L3/bf16/linear=4:fsdp=S0,call:salt=2:scale=-26", "precision"),
        ("L3/bf16/linear=4:fsdp=S0,call:salt=2:scale=24", "precision"),
        ("L3/fp16/linear=4:fsdp=S0,call:salt=2:scale=-12", "underflow"),
    ],
)
def test_a_root_with_a_rounded_exponent_is_told_from_an_underflow(lab, case, cause):
    assert lab.run("torch", f"generated/fsdp2/{case}").cause == cause


def test_a_passing_case_is_never_probed_and_a_group_is_probed_once(lab, monkeypatch):
    bench, jobs = lab.bench(), []
    run = bench.run
    monkeypatch.setattr(bench, "run", lambda *args: jobs.append(args) or run(*args))

    def count(impl, recipe):
        jobs.clear()
        lab.run(impl, f"planted/ddp2-fsdp2/L2/fp32/{recipe}")
        return len(jobs)

    assert count("control", "basic") == 2  # the second call looks for advice
    assert count("control", "max-norm-above") == 1
    assert count("fault:summed-over-replicas", "basic") > 2
    assert count("fault:summed-over-replicas", "max-norm-above") == 1


def test_the_docs_count_the_faults_and_list_every_cause():
    assert f"a catalogue of {len(FAULTS)} wrong" in (ROOT / "docs/causes.md").read_text()
    assert set(TITLES) <= set(re.findall(r"`([\w-]+)`", (ROOT / "docs/causes.md").read_text()))
    assert {fault.cause for fault in FAULTS.values()} <= set(TITLES)
