"""Rewrites the table of recorded jobs in docs/frameworks.md from the outcomes that `make jobs` has left.

python -m matrix.recorded [FOLDER]
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from matrix.run import ROOT

_TABLE = re.compile(r"(?s)(?<=<!-- recorded -->\n).*(?=<!-- /recorded -->)")
_COMMANDS = ("check", "parity")
Outcome = dict[str, Any]


def _job_cell(feature: str, outcomes: dict[str, Outcome]) -> str:
    """Name a job, and whatever kept it from passing both commands."""
    troubles = []
    for command in _COMMANDS:
        if command not in outcomes:
            troubles.append(f"`{command}` not run")
        elif code := outcomes[command]["code"]:
            troubles.append(f"`{command}` exits {code}")
    return f"{feature} (**{', '.join(troubles)}**)" if troubles else feature


def _row(framework: str, jobs: dict[str, dict[str, Outcome]]) -> str:
    outcomes = [outcome for job in jobs.values() for outcome in job.values()]
    torch = sorted({outcome["torch"] for outcome in outcomes if outcome["torch"]})
    devices = sorted({outcome["device"] for outcome in outcomes if outcome["device"]})
    causes = []
    for outcome in outcomes:
        if outcome["column"] == "fault":
            causes += [f"`{cause.split()[0]}`" for cause in outcome["causes"]] or ["**missed**"]
    cells = [
        framework,
        ", ".join([*torch, *devices]),
        "; ".join(_job_cell(feature, job) for feature, job in jobs.items()),
        ", ".join(dict.fromkeys(causes)),
    ]
    return f"| {' | '.join(cells)} |"


def table(folder: Path) -> str:
    """Return the table in Markdown, with a row for each release."""
    outcomes = [json.loads(file.read_text()) for file in folder.glob("*.json")]
    releases: dict[str, dict[str, dict[str, Outcome]]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome["place"]):
        jobs = releases.setdefault(f"{outcome['framework']} {outcome['release']}", {})
        jobs.setdefault(outcome["feature"], {})[outcome["column"]] = outcome
    rows = ["| release | torch, device | jobs that pass | planted faults were named |", "| --- | --- | --- | --- |"]
    rows += [_row(release, jobs) for release, jobs in releases.items()]
    return "\n".join(rows) + "\n"


def main() -> None:
    """Rewrite the table."""
    folder = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "clipcheck-report/jobs"
    if not any(folder.glob("*.json")):
        raise SystemExit(f"{folder} holds no outcomes. Run `make jobs` first.")
    page = ROOT / "docs/frameworks.md"
    page.write_text(_TABLE.sub(lambda _: table(folder), page.read_text()))


if __name__ == "__main__":
    main()
