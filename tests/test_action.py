"""The script behind the composite action."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.ranks
def test_it_publishes_a_failing_run_and_expands_nothing(tmp_path):
    (tmp_path / "$(touch x) my clip.py").write_text("def clip(parameters, max_norm, norm_type):\n    return 1.0\n")
    inputs = {"IMPL": "control\n$(touch x) my clip.py:clip\n", "PROFILE": "quick", "KNOWN": ""}
    inputs |= {"ARGS": "--case 'planted/fsdp2/L2/fp32/basic' --layout fsdp2", "GITHUB_STEP_SUMMARY": "summary.md"}
    done = subprocess.run(
        [sys.executable, ROOT / ".github/actions/clipcheck/run.py"],
        cwd=tmp_path,
        env={**os.environ, **inputs, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "1 of 2 judged cases failed" in (tmp_path / "summary.md").read_text()
    assert not (tmp_path / "x").exists()
