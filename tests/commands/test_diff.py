"""`clipcheck diff` and `clipcheck known`."""

import pytest

from clipcheck import cli, known
from clipcheck.core.results import CheckRecord, End
from clipcheck.reports.writing import to_line
from tests.samples import HOSTILE, hostile, result, write

EXACT, CLOSE = ({"norm": CheckRecord(grade=grade)} for grade in ("bitwise", "within bound"))
PASS, LOGGED = result(), result(status="fail", failed=["logged"])


def run_diff(tmp_path, capsys, old, new, *options):
    files = write(tmp_path / "old.jsonl", old, "2.10.0"), write(tmp_path / "new.jsonl", new, "2.13.0")
    return cli.main(["diff", *map(str, files), *options]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "options", "code", "headings"),
    [
        (PASS, PASS, [], 0, []),
        (LOGGED, LOGGED, [], 0, []),
        (PASS, LOGGED, [], 1, ["Broke"]),
        (PASS, result(status="fail", failed=["logged"], known=True), [], 1, ["Broke"]),
        (PASS, result(status="hang"), [], 1, ["Broke"]),
        (LOGGED, result(status="fail", failed=["norm", "logged"]), [], 1, ["Broke"]),
        (LOGGED, result(status="crash"), [], 1, ["Broke"]),
        (LOGGED, PASS, [], 0, ["Fixed"]),
        (result(status="error"), LOGGED, [], 1, ["Fails in another way"]),
        (result(status="error"), PASS, [], 0, ["Fixed"]),
        (result(status="skip"), LOGGED, [], 1, ["Newly judged, and failing"]),
        (
            result(status="skip"),
            result(status="fail", failed=["logged"], known=True),
            [],
            0,
            ["Newly judged, and a known failure"],
        ),
        (PASS, result(status="unsupported"), [], 1, ["No longer run"]),
        (PASS, None, [], 1, ["No longer run"]),
        (PASS, None, ["--allow-missing"], 0, ["No longer run"]),
        (result(checks=EXACT), result(checks=CLOSE), [], 0, ["Lost bitwise parity"]),
        (result(checks=EXACT), result(checks=CLOSE), ["--bitwise"], 1, ["Lost bitwise parity"]),
    ],
)
def test_each_kind_of_change(tmp_path, capsys, old, new, options, code, headings):
    got, text = run_diff(tmp_path, capsys, [old, result("other")], [*filter(None, [new]), result("other")], *options)
    assert (got, [block.splitlines()[0] for block in text.split("\n\n")[1:-1]]) == (code, headings)


def test_runs_with_nothing_in_common_never_pass(tmp_path, capsys):
    assert run_diff(tmp_path, capsys, [PASS], [result(impl="other")])[0] == 1
    assert run_diff(tmp_path, capsys, [PASS], [result(impl="other")], "--allow-missing")[0] == 4


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("", "cut short"),
        (to_line(End(harness_errors=1)), "the harness itself failed on 1 case"),
        (to_line(result("other", "skip", trouble="No rank returned.")) + to_line(End()), "after repeated timeouts"),
    ],
)
def test_a_run_that_is_not_whole_never_passes(tmp_path, capsys, side, ending, words):
    files = {name: write(tmp_path / f"{name}.jsonl", [PASS]) for name in ("old", "new")}
    files[side].write_text(files[side].read_text().removesuffix(to_line(End())) + ending)
    assert cli.main(["diff", *map(str, files.values()), "--allow-missing"]) == 5
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("A regression cannot be ruled out.") and words in last


def test_an_implementation_that_is_no_longer_judged_never_passes(tmp_path, capsys):
    old, new = [PASS, result(impl="other")], [PASS, result(impl="other", status="unsupported")]
    code, text = run_diff(tmp_path, capsys, old, new, "--allow-missing")
    assert (code, "The new run judged no case of other." in text) == (5, True)


def test_a_known_file_holds_any_text(tmp_path, capsys):
    odd = result("odd", "fail", failed=["norm", "grads"], diagnosis='a "b" \\ \x7f \x00 \ud800\nc')
    assert cli.main(["known", str(write(tmp_path / "r.jsonl", [hostile(), odd, PASS]))]) == 0
    (tmp_path / "k.toml").write_text(capsys.readouterr().out)
    entries = {entry.impl: (entry.cases, entry.checks) for entry in known.read_entries([tmp_path / "k.toml"])}
    assert entries == {(HOSTILE.strip(),): ((PASS.id,), ("error",)), ("mine",): ((odd.id,), ("norm", "grads"))}
