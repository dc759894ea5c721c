"""What the terminal and the reports show: findings, advice, what was not judged, and the verdict."""

import math
import re
import tomllib

import pytest
from msgspec.structs import replace

from clipcheck.core.results import AdviceRecord, CauseRecord, End, ImplRecord, LooseEntry, Run
from clipcheck.known.writing import known_file
from clipcheck.reports import html, markdown, reading, summary_text, tally, terminal
from clipcheck.reports.cause_text import title
from clipcheck.reports.cause_text.phrases import with_few_digits
from clipcheck.reports.failures import DIAGNOSIS_FAILED, describe_failure
from clipcheck.reports.findings import findings_of
from tests import made_up_results, samples
from tests.samples import COUNTED_TWICE, LOGGED_LOCALLY

COUNTED_TITLE = "Counted more than once, (Replicate, Shard(0)) along `ddp`"


@pytest.fixture
def read(tmp_path):
    return lambda results, **fields: reading.read([samples.write(tmp_path / "results.jsonl", results, **fields)])


def findings(results):
    (group,), _ = tally.groups_of(results)
    return [(finding.title, finding.example.diagnosis, len(finding.results)) for finding in findings_of(group)]


def terminal_text(results):
    return "\n".join(line for line, _ in terminal.summary(results))


def test_a_failure_counts_under_each_of_its_causes_and_once_in_the_verdict(read):
    results = read(samples.with_several_causes())
    assert findings(results) == [
        (COUNTED_TITLE, COUNTED_TWICE.sentence, 2),
        ("Fails grads", None, 1),
        ("Local value logged", LOGGED_LOCALLY.sentence, 1),
    ]
    for text in (markdown.render(results), terminal_text(results)):
        assert "3 of 3 judged cases failed" in text and "mine: Local value logged" in text
        assert text.count(LOGGED_LOCALLY.sentence) == 1


def test_two_causes_of_one_kind_count_once(read):
    second = replace(COUNTED_TWICE, sentence="So is `head.weight`.")
    both = f"{COUNTED_TWICE.sentence} {second.sentence}"
    assert findings(read([samples.failure("basic", COUNTED_TWICE, second)])) == [(COUNTED_TITLE, both, 1)]


def test_results_without_a_list_of_causes_are_grouped_by_their_first(read):
    older = [replace(samples.failure(name, COUNTED_TWICE), causes=()) for name in ("basic", "other")]
    assert findings(read(older)) == [("Counted more than once", COUNTED_TWICE.sentence, 2)]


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
    assert "For want of GPUs, 1 case could not run." in terminal_text(read([samples.result(), lacking, other]))


def views(results):
    return terminal_text(results), markdown.render(results), html.render(results)


@pytest.mark.parametrize(
    "others", [[], [samples.result(status="unsupported", impl="Idle")]], ids=["none", "unsupported"]
)
def test_an_implementation_with_no_judged_case_is_named_in_the_verdict(read, others):
    results = read([samples.result(), *others], impls={"mine": ImplRecord(), "Idle": ImplRecord()})
    for view in views(results):
        assert "INCOMPLETE. No case was judged for Idle. Otherwise, 1 case passed" in view
        assert "NOT JUDGED" in view and "judged case passed" not in view
    assert 'id="verdict" class="partial"' in html.render(results)


@pytest.mark.parametrize(("end", "words"), [(None, "The run was cut short"), (End(harness_errors=2), "The harness")])
def test_a_run_with_cases_missing_never_reads_as_all_passed(read, end, words):
    for view in views(read([samples.result("a"), samples.result("b")], end=end)):
        assert f"INCOMPLETE. {words}" in view and "judged cases passed" not in view


def test_cases_that_were_skipped_after_timeouts_make_the_verdict_incomplete(read):
    results = read([samples.result("a", "hang", known=True), samples.result("b", "skip", trouble="It always hangs.")])
    for view in views(results):
        assert "INCOMPLETE. Cases of mine were skipped after repeated timeouts." in view and "No new" not in view


def test_a_run_that_selected_nothing_says_so(read):
    for view in views(read([], impls={"a": ImplRecord(), "b": ImplRecord()})):
        assert "INCOMPLETE. No case was judged for a and b." in view


def test_an_implementation_that_passes_everything_gets_one_line(read):
    lines = terminal_text(read([samples.result("a"), samples.result("b")])).splitlines()
    assert lines == ["All 2 judged cases passed, under torch 2.13.0 on cpu with gloo.", "  mine: 2 pass"]


def test_what_was_not_judged_is_summarised_by_reason(read):
    withheld = [
        samples.result(name, "unsupported", reason="it has no group", unlock="Write a Clipper.") for name in "ab"
    ]
    for view in views(read([samples.result(), *withheld, samples.result("c", "skip", reason="too large")])):
        assert view.count("it has no group") == view.count("Write a Clipper.") == 1
        assert "too large" in view
    assert "  2 unsupported: it has no group. Write a Clipper." in terminal_text(read(withheld))


def test_advice_comes_below_the_findings_with_its_most_ordinary_case(read):
    def advised(case_id, sentence):
        return samples.case(case_id, advice=[AdviceRecord(kind="gathers", title="Gathers", sentence=sentence)])

    passed = [advised("fsdp2/Linf/fp16/basic", "It gathers some."), advised("fsdp4/L2/fp32/basic", "It gathers all.")]
    for view in views(read([*passed, samples.failure("basic", LOGGED_LOCALLY)])):
        assert view.index("Local value logged") < view.index("mine: Gathers") < view.index("It gathers all.")
        assert "It gathers some." not in view and "--case planted/fsdp4/L2/fp32/basic" in view
    assert "All 2 judged cases passed" in terminal_text(read(passed))


def test_the_loaded_file_is_shown(read):
    results = read([samples.result()], impls={"mine": ImplRecord(file="/site/clip.py")})
    for view in ("\n".join(terminal.header(results.sections[0].run)), *views(results)[1:]):
        assert "/site/clip.py" in view


def test_a_failure_says_how_it_differs_from_the_known_one(read):
    changed = replace(samples.failure("rough", COUNTED_TWICE), unlike_known="It was listed as a rounding fault.")
    for view in (describe_failure(Run(), changed), *views(read([samples.failure("basic", COUNTED_TWICE), changed]))):
        assert changed.unlike_known in view


def test_loose_known_failures_get_a_notice_with_the_way_out(read):
    end = End(loose_known=[LooseEntry(impl="mine", file="old.toml", count=3, replacement="[[known]]\nseed = 7")])
    for view in views(read([samples.result()], end=end)):
        assert "mine in old.toml name no cause" in view and "[[known]]\nseed = 7" in view


def many_findings(count, known=False):
    """Return failures with so many faults, among cases that were not judged for as many reasons."""
    results = []
    for number in range(count):
        cause = CauseRecord(kind="trigger", detail=f"fault {number}", sentence="It is wrong. " * 999, fix="Mend it.")
        advice = [AdviceRecord(kind=f"advice {number}", sentence="It is slow. " * 99)]
        results.append(replace(samples.failure(cause.detail, cause), advice=advice, known=known))
        results.append(samples.result(f"left-{number}", "unsupported", f"impl{number}", reason=f"{number} " * 99))
    return results


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("count", [1, 5, 300])
def test_a_run_ends_in_40_lines_with_the_verdict_the_findings_and_what_was_not_judged(
    read, monkeypatch, columns, count
):
    monkeypatch.setenv("COLUMNS", str(columns))
    worst = replace(COUNTED_TWICE, fix="Count it once.")
    text = terminal_text(read([*many_findings(count), samples.failure("basic", worst)]))
    assert sum(math.ceil(len(line) / columns) or 1 for line in text.splitlines()) <= terminal.MOST_ROWS == 40 - 4
    parts = ["judged cases failed", COUNTED_TITLE, worst.sentence, "Fix: Count it once.", "Not judged"]
    assert sorted(parts, key=text.index) == parts
    named = len(re.findall(r"\d\. mine: Wrong on one kind of input", text))
    assert named == count or f"The report has {count - named} more finding" in text


def test_with_only_known_failures_the_worst_is_named(read):
    text = terminal_text(
        read([*many_findings(30, known=True), replace(samples.failure("basic", COUNTED_TWICE), known=True)])
    )
    assert f"1. mine: {COUNTED_TITLE}" in text and "all known. The worst: mine: Wrong on one kind of input" in text


@pytest.mark.parametrize("count", [40, 2000])
def test_the_markdown_fits_a_comment_and_keeps_each_section(read, count):
    end = End(loose_known=[LooseEntry(impl="mine", file="old.toml", count=3, replacement="[[known]]\n" * 20_000)])
    text = markdown.render(read([*many_findings(count), *made_up_results.layouts_to_compare()], end=end))
    assert 50_000 < len(text) <= 65_536
    assert text.count("#### mine: Wrong on one kind") == text.count("**Fix:** Mend it.") > 5
    assert all(words in text for words in ("judged cases failed", "## Not judged", "## Cross-placement parity"))
    assert text.count("<details") == text.count("</details>") and text.count("```") % 2 == 0


def test_every_view_ends_a_finding_with_its_fix(read):
    failure = samples.failure("basic", replace(COUNTED_TWICE, fix="Count it once."))
    for view in (describe_failure(Run(), failure), *views(read([failure]))):
        assert view.index("is counted") < view.index("--case") < view.index("Count it once.")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("1.4142135381698608 for 1.0", "1.41421 for 1.0"),
        ("44.19488143920898; expected 44.19488092528364", "44.1948814; expected 44.1948809"),
        ("1.0000000000000002 for 1.0", "1.0000000000000002 for 1.0"),
        (
            "2.5000000372529030e-08 at 10.20.30.40 in torch 2.13.0.dev20261231",
            "2.5e-08 at 10.20.30.40 in torch 2.13.0.dev20261231",
        ),
    ],
)
def test_numbers_have_only_the_digits_that_tell_them_apart(text, shown):
    assert with_few_digits(text) == shown


def test_titles_have_their_key_words():
    error = "ValueError: All operands in aten.stack.default must have the same mesh, but got DeviceMesh(2) and another."
    assert title("raises", "ValueError: All operands in aten.stack.default must have the same", error).endswith(
        "same mesh"
    )
    assert [title("crash", detail) for detail in ("of SIGABRT", "with exit code 3")] == [
        "Crashes with SIGABRT",
        "Crashes with exit code 3",
    ]
