"""What the text views make of several causes, of an error in the diagnosis, and of too few GPUs."""

import tomllib

import pytest
from msgspec.structs import replace

from clipcheck.core.results import Run
from clipcheck.known.writing import known_file
from clipcheck.reports import markdown, reading, summary_text, tally, terminal
from clipcheck.reports.failures import DIAGNOSIS_FAILED, describe_failure
from clipcheck.reports.findings import findings_of
from tests import samples
from tests.samples import COUNTED_TWICE, LOGGED_LOCALLY


@pytest.fixture
def read(tmp_path):
    return lambda results: reading.read([samples.write(tmp_path / "results.jsonl", results)])


def findings(results):
    (group,), _ = tally.groups_of(results)
    return [(finding.title, finding.smallest.diagnosis, len(finding.results)) for finding in findings_of(group)]


def terminal_text(results):
    return "\n".join(line for line, _ in terminal.summary(results))


def test_a_failure_counts_under_each_of_its_causes_and_once_in_the_verdict(read):
    results = read(samples.with_several_causes())
    assert findings(results) == [
        ("Counted more than once", COUNTED_TWICE.sentence, 2),
        ("Local value logged", LOGGED_LOCALLY.sentence, 1),
        ("Fails grads", None, 1),
    ]
    for text in (markdown.render(results), terminal_text(results)):
        assert "3 of 3 judged cases failed" in text and "mine: Local value logged" in text
        assert text.count(LOGGED_LOCALLY.sentence) == 1


def test_two_causes_of_one_kind_count_once(read):
    second = replace(COUNTED_TWICE, sentence="So is `head.weight`.")
    both = f"{COUNTED_TWICE.sentence} {second.sentence}"
    assert findings(read([samples.failure("basic", COUNTED_TWICE, second)])) == [("Counted more than once", both, 1)]


def test_a_result_without_a_list_of_causes_joins_the_same_finding(read):
    older = replace(samples.failure("basic", COUNTED_TWICE), causes=())
    results = read([older, samples.failure("other", COUNTED_TWICE)])
    assert findings(results) == [("Counted more than once", COUNTED_TWICE.sentence, 2)]


def test_a_known_file_lists_a_case_once_with_all_its_causes(read):
    failure = samples.failure("basic", COUNTED_TWICE, LOGGED_LOCALLY)
    (entry,) = tomllib.loads(known_file(read([failure])))["known"]
    assert (entry["cases"], entry["reason"]) == ([failure.id], failure.diagnosis)


def test_an_error_of_the_diagnosis_stands_beside_the_verdict(read):
    undiagnosed = samples.with_several_causes()[-1]
    results = read([samples.result("basic", "fail", failed=["grads"]), undiagnosed])
    for text in (describe_failure(Run(), undiagnosed), markdown.render(results)):
        assert "grads: failed" in text and DIAGNOSIS_FAILED in text and 'File "counting.py"' in text
    assert f"The first is {undiagnosed.id} for mine: KeyError: <lost>" in terminal_text(results)


def test_want_of_gpus_goes_by_the_field_and_not_by_the_reason(read):
    lacking = samples.result("big", "skip", reason="The machine is too small.", needs_gpus=8)
    other = samples.result("other", "skip", reason="needs 8 GPUs, says the adapter")
    assert summary_text.want_of_gpus(tally.groups_of(read([samples.result(), other]))[0]) == ""
    assert "Some cases were skipped for want of GPUs: 1 of 2" in terminal_text(read([samples.result(), lacking, other]))
