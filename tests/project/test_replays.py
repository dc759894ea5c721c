"""The replay table agrees with what `make findings` runs, and names only cases and releases that exist."""

import re
import tomllib

import pytest

from clipcheck.adapters import ADAPTERS
from clipcheck.core.causes import CauseKind
from clipcheck.fixtures import registry
from matrix.releases import environment_of
from matrix.replays import agrees, read_replays
from matrix.run import ROOT, read
from tests.samples import case

REPLAYS = read_replays()
SCRIPTS = tomllib.loads((ROOT / "matrix/findings.toml").read_text())


def version(release):
    return release.rpartition("-")[2]


def rows_of(section):
    table = (ROOT / "docs/findings.md").read_text().split("\n## Replays")[section + 1]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\| \w+ \d+ .*", table)]


def test_the_second_table_has_a_row_for_each_whole_job():
    assert [(thread.split()[1], wrong, job, cause) for thread, _, wrong, _, job, cause in rows_of(1)] == [
        (replay.thread.rpartition("/")[2], version(replay.wrong), replay.job, replay.cause)
        for replay in REPLAYS.values()
        if replay.job
    ]


def test_the_table_has_a_row_for_each_replay_and_no_other():
    rows = rows_of(0)
    assert [(f"replay {thread}".lower().replace(" ", "_"), *rest) for thread, _, *rest in rows] == [
        (name, version(each.wrong), version(each.right), each.impl, each.case, each.cause)
        for name, each in REPLAYS.items()
        if not each.job
    ]


@pytest.mark.parametrize("name", REPLAYS)
def test_a_replay_names_what_exists(name):
    replay = REPLAYS[name]
    package = replay.wrong.rpartition("-")[0]
    assert name.removesuffix("_job") == f"replay_{package}_{replay.thread.rpartition('/')[2]}"
    assert replay.cause in set(CauseKind)
    if replay.job:
        assert (ROOT / "matrix/replay_jobs" / replay.job.split()[0]).is_file()
        for release in filter(None, (replay.wrong, replay.right)):
            assert any(pin.endswith(f"=={version(release)}") for pin in environment_of(release).packages)
        return
    assert replay.impl in ADAPTERS
    assert registry.find(replay.case) is not None
    for release in (replay.wrong, replay.right):
        environment = environment_of(release)
        assert f"{package}=={version(release)}" in [*environment.packages, f"torch=={environment.torch}"]


def test_every_script_has_its_releases():
    for release in {release for entry in SCRIPTS.values() for releases in entry.values() for release in releases}:
        assert environment_of(release).name == release


def test_a_release_without_a_file_changes_one_pin():
    older, pinned = environment_of("deepspeed-0.18.9"), read("deepspeed-0.19.8")
    assert set(older.packages) ^ set(pinned.packages) == {"deepspeed==0.18.9", "deepspeed==0.19.8"}
    assert older.variables_on("cpu") == pinned.variables_on("cpu")


@pytest.mark.parametrize("release", ["nothing-1.0", "torch-2.8.0", "deepspeed"])
def test_a_release_that_no_file_can_pin_is_refused(release):
    with pytest.raises(LookupError, match="Add a file to matrix/environments/"):
        environment_of(release)


@pytest.mark.parametrize(
    ("status", "cause", "shows_the_bug", "shows_the_fix"),
    [
        ("fail", "exponent", True, False),
        ("error", "raises", False, False),
        ("pass", "", False, True),
        ("unsupported", "", False, False),
    ],
)
def test_only_the_stated_cause_shows_a_bug_and_only_a_pass_its_fix(status, cause, shows_the_bug, shows_the_fix):
    replay, result = REPLAYS["replay_deepspeed_8313"], case("fsdp2/L1/fp32/basic", status, cause=cause)
    assert (agrees(replay, result, True), agrees(replay, result, False)) == (shows_the_bug, shows_the_fix)
