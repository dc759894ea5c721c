"""The adapters and known-failure files of the first release, commit 338c143, still work on real ranks."""

import dataclasses

import pytest

from clipcheck import known
from clipcheck.core.results import BAD
from clipcheck.reports import reading
from tests.project.test_release_files import VANISHED, for_any_cause
from tests.samples import RELEASE

RELEASED = reading.read([RELEASE]).sections[0]
FAILURES = [result for result in RELEASED.results if result.status in BAD]


@pytest.mark.parametrize(
    ("impl", "case"),
    [
        ("my_function.py:my_clip", "planted/tp2/L2/fp32/basic"),
        ("my_clipper.py:MyClipper", "planted/pp2/L2/fp32/tied"),
        ("my_trainer.py:MyTrainer", "trained/ddp2/L2/fp32/mlp"),
    ],
)
def test_the_example_passes(lab, impl, case):
    result = lab.run(f"{RELEASE}/{impl}", case)
    assert result.status == "pass", result


@pytest.mark.parametrize("released", FAILURES, ids=lambda result: result.impl)
def test_the_known_files_match_the_same_failure_today(lab, monkeypatch, released):
    monkeypatch.chdir(RELEASE)
    today = lab.run(released.impl, released.id, timeout=3.0 if released.cause == "stuck" else 60.0)
    assert known.Matcher(for_any_cause(known.read_entries([RELEASE / "known.toml"])), RELEASED.run).mark(today).known, (
        today
    )
    quoting = [entry for entry in known.read_entries([RELEASE / "known-by-message.toml"]) if today.impl in entry.impl]
    # CHANGELOG.md gives this step.
    upgraded = [dataclasses.replace(entry, message=entry.message.replace(VANISHED, "became")) for entry in quoting]
    assert [entry.message for entry in upgraded if not entry.explains(today)] == [], today
