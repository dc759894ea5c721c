"""Runs clipcheck with the action's inputs, which no shell ever sees, and adds the report to the job's summary."""

import os
import shlex
from pathlib import Path

from clipcheck import cli

REPORT = Path("clipcheck-report/report.md")

impls = [line.strip() for line in os.environ["IMPL"].splitlines() if line.strip()]
if not impls:
    raise SystemExit("clipcheck: the input `impl` is empty. Name a function, such as my_package.clip:clip_grad_norm.")
arguments = [*(f"--impl={impl}" for impl in impls), f"--profile={os.environ['PROFILE']}"]
arguments += [f"--known={os.environ['KNOWN']}"] if os.environ["KNOWN"] else []
code = cli.main(["run", *arguments, *shlex.split(os.environ["ARGS"]), f"--report-dir={REPORT.parent}"])
if code != cli.USAGE_ERROR and REPORT.exists():
    with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("ab") as summary:
        summary.write(REPORT.read_bytes())
raise SystemExit(code)
