"""One fault gets one cause, whether the suite, an audit or a recording shows it."""

import pytest

from clipcheck.runners.pool import Pool
from clipcheck.runners.rank_processes import Site
from tests.conftest import CPU
from tests.jobs import one_fault
from tests.recorded_jobs import causes_of, job

CAUSES = {
    "none": [],
    "summed-not-averaged": ["gradient-factor ddp"],
    "one-tripled": ["gradient-factor"],
    "one-lost": ["lost-gradient"],
    "frozen-trained": ["stray-gradient"],
    "not-summed": ["never-summed ddp"],
    "not-cleared": ["stale"],
    "cleared-for-each-microbatch": ["microbatches-dropped"],
    "replicas-counted": ["over-counted ddp"],
    "not-scaled": ["not-scaled"],
    "scaled-twice": ["scaled-twice"],
}
OF_SEVERAL_PASSES = {"not-cleared", "cleared-for-each-microbatch"}
"""An audit is called once, after the last backward pass, so it has no evidence of these."""


def in_words(causes):
    return [" ".join([kind, *axes]) for kind, axes in causes]


@pytest.fixture(scope="module")
def two_ranks(launcher):
    pool = Pool(Site(launcher.address), 2, CPU, 300)
    yield pool
    pool.close()


@pytest.mark.parametrize("fault", CAUSES)
def test_the_suite_names_it(lab, fault):
    scenario = "adapters" if fault == "frozen-trained" else "mlp+3-microbatches"
    result = lab.run(f"tests.jobs.one_fault:with_{fault.replace('-', '_')}", f"trained/ddp2/L2/fp32/{scenario}")
    assert in_words((cause.kind, cause.axes) for cause in result.causes) == CAUSES[fault], result.diagnosis
    assert result.status == ("fail" if CAUSES[fault] else "pass")


@pytest.mark.parametrize("fault", [fault for fault in CAUSES if fault not in OF_SEVERAL_PASSES])
def test_an_audit_names_it(two_ranks, fault):
    assert list(map(in_words, two_ranks.run(one_fault.audit_of, [(fault,)] * 2))) == [CAUSES[fault]] * 2


@pytest.mark.parametrize("fault", CAUSES)
def test_a_recording_names_it(warm_recorder, fault):
    commands = job("one_fault.py"), job("one_fault.py", 2, fault)
    named_clip = f"--clip={one_fault.__file__}:clip"
    code, result = warm_recorder.compare(*(warm_recorder.record(command, named_clip) for command in commands))
    assert (code, causes_of(result)) == (int(bool(CAUSES[fault])), CAUSES[fault]), result
