"""The matrix runs something in every environment, and nothing that would have no case."""

import pytest

from matrix.run import ROOT, planned_runs, read

NAMES = [path.stem for path in (ROOT / "matrix/environments").glob("*.toml")]


@pytest.mark.parametrize("profile", [None, "quick", "default"])
def test_every_environment_has_a_run(profile):
    assert [name for name in NAMES if not planned_runs(read(name), profile)] == []


def test_clip_functions_are_tried_in_training_too():
    assert planned_runs(read("d9d-0.24.0"), None) == [
        ("clip", ["d9d"], "quick"),
        ("step", ["d9d", "d9d-sync"], "default"),
    ]


def test_the_quick_profile_trains_with_trainers_only():
    assert planned_runs(read("d9d-0.24.0"), "quick") == [("clip", ["d9d"], "quick"), ("step", ["d9d-sync"], "quick")]
    assert planned_runs(read("torch-2.9.1"), "quick") == [("clip", ["control", "torch"], "quick")]
