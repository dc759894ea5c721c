"""The results file: its schema, and what is made of a damaged one."""

import dataclasses
import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clipcheck import cli
from clipcheck.core.errors import InputError
from clipcheck.core.results import KINDS
from clipcheck.known.writing import known_file
from clipcheck.reports import diff, html, markdown, reading, tally, terminal
from clipcheck.reports.decoding import DECODERS
from clipcheck.reports.writing import to_line
from tests import samples
from tests.conftest import ROOT, read_lines

SCHEMA = json.loads((ROOT / "reports/results.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def test_real_results_fit_the_schema(sample):
    lines = read_lines(sample.parent)
    assert {line.get("status") for line in lines} == {None, "pass", "fail", "error", "unsupported"}
    for line in lines:
        VALIDATOR.validate(line)
    assert not VALIDATOR.is_valid(lines[1] | {"status": "fine"})


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_is_in_the_schema_the_reader_and_the_docs(kind):
    fields = {field.name for field in dataclasses.fields(KINDS[kind])}
    assert fields == set(SCHEMA["$defs"][kind]["properties"]) - {"kind", "schema"} == set(DECODERS[KINDS[kind]])
    assert [name for name in fields if f"`{name}`" not in (ROOT / "docs/results.md").read_text()] == []


def test_a_file_of_schema_1_opens_whole():
    """This file stands for those that users have kept. Never change it."""
    path = ROOT / "tests/formats/schema-1.jsonl"
    (section,) = reading.read([path]).sections
    again = [json.loads(to_line(record)) for record in (section.run, *section.results, section.end)]
    for line, kept in zip(again, map(json.loads, path.read_text().splitlines()), strict=True):
        assert {name: line[name] for name in kept} == kept


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\n\n").rstrip().encode(),
        lambda text: text.replace('"kind":', '"later":[1],"kind":').encode(),
    ],
    ids=["BOM", "CRLF", "UTF-16", "blank lines", "unknown fields"],
)
def test_other_ways_of_saving_read_the_same(sample, tmp_path, saved):
    (tmp_path / "results.jsonl").write_bytes(saved(sample.read_text()))
    assert markdown.render(reading.read([tmp_path])) == markdown.render(reading.read([sample]))


def test_a_cut_off_line_is_left_out_and_mentioned(sample, tmp_path):
    *whole, last, _ = sample.read_text().splitlines(keepends=True)
    (tmp_path / "results.jsonl").write_text("".join(whole) + last[:40])
    results = reading.read([tmp_path])
    assert len(list(results)) == len(whole) - 1
    assert all("cut off" in text and "cut short" in text for text in (markdown.render(results), html.render(results)))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ('{\n "name": "other"\n}', "not a clipcheck results file"),
        ("[1, 2]", "not a clipcheck results file"),
        ('{"kind": "run", "schema": 2}', "Upgrade clipcheck"),
        ('{"kind": "run", "schema": 1}\n{"kind": "result", "id": "a"}', "line 2: the result has no 'impl'"),
        ('{"kind": "run", "schema": 1}\n{oops\n{"kind": "end"}', "line 2 is not JSON"),
    ],
)
def test_a_bad_file_gets_a_message_and_exit_4(tmp_path, capsys, text, words):
    (tmp_path / "bad.jsonl").write_text(text)
    assert cli.main(["report", str(tmp_path / "bad.jsonl"), "--out", str(tmp_path / "out")]) == 4
    assert words in capsys.readouterr().err


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(*path, key), *places(item, (*path, key))]]


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 0, 1e308, "nan", "x", "", [], [1], {}, {"a": 1}]))
def test_any_one_wrong_value_is_refused_or_shown(sample, tmp_path, chance, value):
    lines = read_lines(sample.parent)
    *path, last = chance.choice(places(lines))
    owner = lines
    for key in path:
        owner = owner[key]
    owner[last] = value
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, lines)))
    try:
        results = reading.read([tmp_path])
    except InputError as error:
        assert "results.jsonl" in str(error)
    else:
        assert all([markdown.render(results), html.render(results), known_file(results), *terminal.summary(results)])
        assert not diff.compare(results, results).changes


def test_shards_merge_and_the_worst_repeat_is_kept(tmp_path, capsys):
    one = samples.write(tmp_path / "1.jsonl", [samples.result("a", "fail", failed=["norm"]), samples.result("b")])
    two = samples.write(tmp_path / "2.jsonl", [samples.result("a"), samples.result("c", "skip")])
    other = samples.write(tmp_path / "3.jsonl", [samples.result("a")], torch="2.9.1")
    assert cli.main(["report", str(one), str(two), str(other), "--out", str(tmp_path / "out")]) == 0
    groups, repeats = tally.groups_of(reading.read([tmp_path / "out"]))
    assert [(group.label, tally.in_words(tally.count(group.results))) for group in groups] == [
        ("mine (torch 2.9.1)", "1 pass"),
        ("mine (torch 2.13.0)", "1 fail, 1 pass, 1 skip"),
    ]
    assert (repeats, "repeated a case" in capsys.readouterr().out) == (1, True)


def test_a_merge_never_replaces_another_run(tmp_path):
    kept = samples.write(tmp_path / "results.jsonl", [samples.result("a")]).read_text()
    assert cli.main(["report", str(samples.write(tmp_path / "2.jsonl", [])), "--out", str(tmp_path)]) == 4
    assert (tmp_path / "results.jsonl").read_text() == kept


def test_markdown_keeps_users_text_as_text(tmp_path):
    text = markdown.render(reading.read([samples.write(tmp_path / "r.jsonl", [samples.hostile()])]))
    outside_code = "".join(text.split("```")[::2])
    assert "<script" not in outside_code and "<img" not in outside_code
    row = next(line for line in text.splitlines() if line.endswith("**1 error** |"))
    assert row.replace("\\|", "").count("|") == 3


def test_markdown_stays_within_a_step_summary(tmp_path):
    failures = [samples.result(impl=f"f{i}", status="fail", diagnosis="é" * 3000) for i in range(400)]
    text = markdown.render(reading.read([samples.write(tmp_path / "r.jsonl", failures)]))
    assert 900_000 < len(text.encode()) < 2**20 and text.endswith("everything.*\n")


def test_reports_never_import_torch(sample, tmp_path):
    program = "import sys; from clipcheck import cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "report", sample, "--out", tmp_path]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def test_a_terminal_that_has_only_ascii_still_gets_the_report(tmp_path):
    path = samples.write(tmp_path / "r.jsonl", [samples.result(status="fail", diagnosis="`ddp` × `tp`")])
    command = [sys.executable, "-m", "clipcheck", "report", path, "--out", tmp_path / "out"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (done.returncode, rb"`ddp` \xd7 `tp`" in done.stdout) == (0, True), done.stderr


def test_a_project_adopts_the_suite_and_gets_junit_xml(run_suite, tmp_path, capsys):
    options = ["--impl", samples.RAISES, "--impl", "fault:inf-root", "--case", "planted/fsdp2/*/fp32/basic", "-n", "2"]
    assert run_suite(*options, f"--junitxml={tmp_path / 'junit.xml'}").returncode == 1
    failures = [node.text for node in ElementTree.parse(tmp_path / "junit.xml").iter("failure")]
    assert len(failures) == 2 and any("no <b>L1</b> | here" in text for text in failures)
    for line in read_lines(tmp_path / "report"):
        VALIDATOR.validate(line)
    assert cli.main(["known", str(tmp_path / "report")]) == 0
    (tmp_path / "known.toml").write_text(capsys.readouterr().out)
    again = run_suite(*options, "--known", str(tmp_path / "known.toml"))
    assert (again.returncode, "2 xfailed" in again.stdout) == (0, True), again.stdout
