"""The results file: its schema, and what is made of a damaged one."""

import json
import math
import os
import resource
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clipcheck import cli, diff
from clipcheck.core import results as records
from clipcheck.core.errors import InputError
from clipcheck.known import read_entries
from clipcheck.known.writing import known_file
from clipcheck.reports import html, markdown, reading, tally, terminal
from clipcheck.reports.schema import schema_text
from clipcheck.reports.writing import to_line
from tests import samples
from tests.conftest import ROOT, read_lines
from tests.made_up_results import compared, trained

SCHEMA_FILE = ROOT / "reports/results.schema.json"
VALIDATOR = jsonschema.Draft202012Validator(json.loads(SCHEMA_FILE.read_text()))
RECORDS = [kind for kind in vars(records).values() if kind in msgspec.Struct.__subclasses__()]


@pytest.fixture
def kept():
    """The path of a results file that needs no ranks to make."""
    return ROOT / "tests/formats/schema-1.jsonl"


def test_the_checked_in_schema_is_current():
    command = "python -m clipcheck.reports.schema > reports/results.schema.json"
    assert SCHEMA_FILE.read_text() == schema_text(), f"Regenerate it: {command}"
    jsonschema.Draft202012Validator.check_schema(VALIDATOR.schema)


def test_written_lines_fit_the_schema_and_read_back(tmp_path):
    results = [*samples.with_several_causes(), samples.hostile(), samples.result("big", "skip", needs_gpus=8)]
    path = samples.write(tmp_path / "results.jsonl", results, impls={"mine": records.ImplRecord()})
    for line in read_lines(tmp_path):
        VALIDATOR.validate(line)
    assert [to_line(result) for _, result in reading.read([path])] == list(map(to_line, results))
    assert read_lines(tmp_path)[1]["causes"][0]["axes"] == ["ddp"]


@pytest.mark.parametrize("change", [{"status": "fine"}, {"norms": ["big"]}, {"ranks": [{}]}, {"suite": "x"}])
def test_the_schema_refuses_what_is_never_written(change):
    line = json.loads(to_line(samples.result()))
    assert VALIDATOR.is_valid(line) and not VALIDATOR.is_valid(line | change)


def test_a_result_without_details_has_only_the_fields_that_are_always_present():
    line = json.loads(to_line(samples.result(norms=[], collectives=None)))
    assert " ".join(line) == "kind id impl suite layout norm dtype status failed known diagnosis seconds"


def test_non_finite_numbers_are_strings_in_the_file_and_floats_in_a_record():
    line = json.loads(to_line(samples.result(norms=(math.inf, np.float64("-inf"), 0.0, None, math.nan))))
    assert line["norms"] == ["inf", "-inf", 0.0, None, "nan"]
    VALIDATOR.validate(line)
    *others, last = reading.parse_record(line, "here").norms
    assert others == [math.inf, -math.inf, 0.0, None] and math.isnan(last)


def test_real_results_fit_the_schema(sample):
    lines = read_lines(sample.parent)
    assert {line.get("status") for line in lines} == {None, "pass", "fail", "error", "unsupported"}
    for line in lines:
        VALIDATOR.validate(line)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_every_field_is_in_the_docs(record):
    docs = (ROOT / "docs/formats.md").read_text()
    assert [name for name in record.__struct_fields__ if f"`{name}`" not in docs] == []


def test_a_file_of_schema_1_opens_whole():
    """This file stands for those that users have kept. Never change it."""
    path = ROOT / "tests/formats/schema-1.jsonl"
    (section,) = reading.read([path]).sections
    again = [json.loads(to_line(record)) for record in (section.run, *section.results, section.end)]
    for line, kept in zip(again, map(json.loads, path.read_text().splitlines()), strict=True):
        assert samples.holds(line, kept), kept


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\n\n").rstrip().encode(),
        lambda text: text.replace('"kind":', '"later":[1],"kind":').encode(),
    ],
    ids=["BOM", "CRLF", "blank lines", "unknown fields"],
)
def test_other_ways_of_saving_read_the_same(kept, tmp_path, saved):
    (tmp_path / "results.jsonl").write_bytes(saved(kept.read_text()))
    assert markdown.render(reading.read([tmp_path])) == markdown.render(reading.read([kept]))


def test_a_cut_off_line_is_left_out_and_mentioned(kept, tmp_path):
    *whole, last, _ = kept.read_text().splitlines(keepends=True)
    (tmp_path / "results.jsonl").write_text("".join(whole) + last[:40])
    results = reading.read([tmp_path])
    assert len(list(results)) == len(whole) - 1
    assert all("cut off" in text and "cut short" in text for text in (markdown.render(results), html.render(results)))


def test_a_last_line_may_be_cut_off_at_any_byte(tmp_path):
    path = samples.write(tmp_path / "results.jsonl", [samples.result(diagnosis="`ddp` × `tp` gives √2")])
    first, last, _ = path.read_bytes().splitlines(keepends=True)
    for length in range(1, len(last) - 1):
        path.write_bytes(first + last[:length])
        assert reading.read([path]).warnings == ["The last line of results.jsonl was cut off, and is left out."]


def test_a_utf_16_file_is_refused_with_the_way_out(kept, tmp_path, capsys):
    (tmp_path / "results.jsonl").write_text(kept.read_text(), encoding="utf-16")
    assert cli.main(["known", str(tmp_path)]) == 4
    assert "Save the file as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"norms": [1.0, "big"]}, r"Expected `float \| null`, got `str` - at `\$.norms\[1\]`"),
        ({"checks": {"norm": {"ranks": 3}}}, r"at `\$.checks.*ranks`"),
        ({"mesh": [["fsdp", 0]]}, r"at `\$.mesh"),
        ({"status": "flaky"}, r"'flaky' - at `\$.status`.*upgrade"),
        ({"norms": ["\ud800"]}, "surrogates"),
    ],
)
def test_a_wrong_value_is_refused_with_its_line_and_field(tmp_path, change, words):
    line = json.loads(to_line(samples.result())) | change
    (tmp_path / "results.jsonl").write_text(to_line(records.Run()) + json.dumps(line))
    with pytest.raises(InputError, match=f"results.jsonl, line 2: .*{words}") as refusal:
        reading.read([tmp_path])
    assert "Restore the file, or delete that line" in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ('{\n "name": "other"\n}', "not a clipcheck results file"),
        ("[1, 2]", "not a clipcheck results file"),
        ('{"kind": "run", "schema": 2}', "Upgrade clipcheck"),
        ('{"kind": "run", "schema": 1}\n{"kind": "result", "id": "a"}', "line 2: Object missing required field `impl`"),
        ('{"kind": "run", "schema": 1}\n{oops\n{"kind": "end"}', "line 2 is not JSON"),
    ],
)
def test_a_bad_file_gets_a_message_and_exit_4(tmp_path, capsys, text, words):
    (tmp_path / "bad.jsonl").write_text(text)
    assert cli.main(["report", str(tmp_path / "bad.jsonl"), "--out", str(tmp_path / "out")]) == 4
    assert words in capsys.readouterr().err


def test_a_file_that_is_nested_too_deeply_is_refused(kept, tmp_path, capsys):
    nested = "[" * 100_000 + "]" * 100_000
    (tmp_path / "results.jsonl").write_text(kept.read_text() + f'{{"kind": "end", "later": {nested}}}\n{{}}')
    assert (cli.main(["known", str(tmp_path)]), "line 15 is not JSON" in capsys.readouterr().err) == (4, True)
    (tmp_path / "known.toml").write_text(f"schema = {nested}")
    with pytest.raises(InputError, match="not valid TOML"):
        read_entries([tmp_path / "known.toml"])


def test_a_file_that_is_too_large_is_refused(tmp_path, capsys):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(reading.MOST_BYTES + 1)
    assert (cli.main(["known", str(tmp_path / "large")]), "limit of 1,024 MiB" in capsys.readouterr().err) == (4, True)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_entries([tmp_path / "large"])


@pytest.mark.parametrize("arguments", ["known {kept}", "list cases", "report {kept} --out out", "run"])
def test_a_full_disk_gets_one_line_and_exit_4(kept, tmp_path, arguments):
    with (tmp_path / "output").open("w") as output:
        done = subprocess.run(
            [sys.executable, "-B", "-m", "clipcheck", *(word.format(kept=kept) for word in arguments.split())],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    (line,) = done.stderr.strip().splitlines()
    assert (done.returncode, "Free some space" in line) == (4, True)
    assert {path.name for path in tmp_path.glob("out/*")} <= {".merged"}


def places(value, path=()):
    """Return the path of every value inside a JSON value."""
    if not isinstance(value, dict | list):
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [place for key, item in items for place in [(*path, key), *places(item, (*path, key))]]


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 0, 1e308, "nan", "x", "", [], [1], {}, {"a": 1}]))
def test_any_one_wrong_value_is_refused_or_shown(kept, tmp_path, chance, value):
    *lines, end = kept.read_text().splitlines()
    newer = [*samples.with_several_causes(), compared("tp2"), compared("tp4", 2), trained("tp2", (2, 1, 1))]
    lines = [json.loads(line) for line in (*lines, *map(to_line, newer), end)]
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


def test_reports_never_import_torch(kept, tmp_path):
    program = "import sys; from clipcheck import cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "report", kept, "--out", tmp_path]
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
