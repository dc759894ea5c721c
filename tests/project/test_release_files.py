"""The files and names of the first release, commit 338c143, still work. Nothing here starts ranks."""

import dataclasses
import inspect
import json
import lzma
import re
import tomllib

import jsonschema
import pytest
from msgspec.structs import replace

import clipcheck
from clipcheck import cli, known
from clipcheck.adapters import ADAPTERS
from clipcheck.core.features import FEATURES
from clipcheck.core.results import BAD, STATUSES, CheckRecord
from clipcheck.faults import catalogue
from clipcheck.reports import reading
from clipcheck.reports.cause_text import TITLES
from clipcheck.reports.writing import to_line
from tests.conftest import ROOT, read_lines
from tests.samples import RELEASE, holds

NAMES = json.loads((RELEASE / "names.json").read_text())
RESULTS = reading.read([RELEASE])
RUN = RESULTS.sections[0].run
FAILURES = {result.impl: result for result in RESULTS.sections[0].results if result.status in BAD}
VANISHED = "vanished, or moved to other ranks"


def printed(capsys, *arguments):
    assert cli.main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_the_results_have_every_status_and_suite():
    assert {result.status for _, result in RESULTS} == set(STATUSES)
    assert {result.suite for _, result in RESULTS} == {"planted", "parity", "trained", "audit"}


def test_every_field_survives_reading_and_writing():
    records = [record for section in RESULTS.sections for record in (section.run, *section.results, section.end)]
    for record, kept in zip(records, read_lines(RELEASE), strict=True):
        assert holds(json.loads(to_line(record)), kept), kept


def test_every_line_fits_the_schema():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "reports/results.schema.json").read_text()))
    for line in read_lines(RELEASE):
        validator.validate(line)


def test_the_reports_show_every_failure_and_the_terminal_counts_them(tmp_path, capsys):
    terminal = printed(capsys, "report", RELEASE, "--out", tmp_path)
    reports = [(tmp_path / name).read_text() for name in ("report.md", "report.html")]
    for view in (terminal, *reports):
        assert "28 of 33 judged cases failed, besides 1 known failure (1 unsupported and 1 skipped)" in view
    for view in reports:
        assert [impl for impl, result in FAILURES.items() if f"--impl {impl} --case {result.id}" not in view] == []
    listed = [impl for impl, result in FAILURES.items() if f"  {impl}: 1 {result.outcome}" in terminal]
    assert f"The report has {len(FAILURES) - len(listed)} more implementations." in terminal
    assert "No regression. 33 cases judged in both." in printed(capsys, "diff", RELEASE, tmp_path)


def test_known_names_the_same_failures_as_it_did(capsys):
    def named(text):
        entries = tomllib.loads(text)["known"]
        return {(each["impl"], case, tuple(each["checks"])) for each in entries for case in each["cases"]}

    assert named(printed(capsys, "known", RELEASE)) == named((RELEASE / "known.toml").read_text())


@pytest.mark.parametrize("impl", FAILURES)
def test_repro_gives_a_script_or_a_command(capsys, impl):
    result = FAILURES[impl]
    text = printed(capsys, "repro", RELEASE, result.id, "--impl", impl)
    if result.suite == "trained":
        assert text == RUN.rerun_command(impl, result.id) + "\n"
    else:
        assert result.id in text and compile(text, "repro.py", "exec")


def for_any_cause(entries):
    """Return the entries as they are once `causes = "any"` is added to each."""
    return [dataclasses.replace(entry, is_loose=False) for entry in entries]


def test_the_known_file_lists_every_failure_and_covers_it_once_it_says_so():
    entries = known.read_entries([RELEASE / "known.toml"])
    as_written, upgraded = known.Matcher(entries, RUN), known.Matcher(for_any_cause(entries), RUN)
    for impl, result in FAILURES.items():
        failure = replace(result, known=False)
        assert "names no cause" in as_written.mark(failure).unlike_known and upgraded.mark(failure).known, impl


def test_each_quoted_message_is_one_that_the_release_wrote():
    entries = known.read_entries([RELEASE / "known-by-message.toml"])
    assert [entry.message for entry in entries if not entry.explains(FAILURES[entry.impl[0]])] == []
    assert {check for entry in entries for check in entry.checks} == {*NAMES["checks"], "error", "hang", "crash"}


@pytest.mark.parametrize("written", ["became None", "became torch.float32 of local shape (2, 3)"])
def test_an_entry_that_quotes_an_old_wording_says_so_and_matches_once_it_is_upgraded(written):
    check = CheckRecord(grade="outside", message=f"step 1: the gradient of embed.weight on rank 0 {written}")
    result = replace(FAILURES["wrong_clips.py:DropsAGradient"], failed=["grads"], checks={"grads": check})
    old = known.Entry(impl=(result.impl,), cases=("*",), checks=("grads",), reason="Lost.", message=VANISHED)
    marked = known.Matcher([old], RUN).mark(result)
    assert not marked.known and f"its message does not hold {VANISHED!r}" in marked.unlike_known
    assert known.Matcher([dataclasses.replace(old, message="on rank 0 became")], RUN).mark(result).known


def test_every_case_id_still_exists(capsys):
    released = set(lzma.decompress((RELEASE / "case-ids.txt.xz").read_bytes()).decode().split())
    assert len(released) == 10_570
    assert released - set(printed(capsys, "list", "cases", "--profile", "full").split()) == set()


@pytest.mark.parametrize("command", NAMES["commands"])
def test_every_command_still_has_its_options(capsys, command):
    with pytest.raises(SystemExit) as exit_:
        raise SystemExit(cli.main([command, "--help"]))
    assert exit_.value.code == 0
    assert set(NAMES["commands"][command]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_every_name_still_exists():
    """The names of checks are held by known-by-message.toml, since the reader refuses one that it does not know."""
    today = {"features": FEATURES, "causes": TITLES, "adapters": ADAPTERS, "faults": catalogue()}
    assert [name for kind, names in today.items() for name in NAMES[kind] if name not in names] == []


def test_the_public_api_is_whole():
    assert set(NAMES["api"]) <= set(clipcheck.__all__)
    assert list(inspect.signature(clipcheck.audit).parameters)[: len(NAMES["audit"])] == NAMES["audit"]
    for name, members in NAMES["members"].items():
        kind = getattr(clipcheck, name)
        annotated = [field for base in kind.__mro__ for field in inspect.get_annotations(base)]
        assert set(members) <= {*dir(kind), *annotated}, name
