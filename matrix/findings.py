"""Runs each script in findings/ and each replay, on the releases that have its fault and on those that have fixed it.

python -m matrix.findings [PATTERN ...]

A PATTERN matches names in matrix/findings.toml and matrix/replays.toml. The default is all of them.
"""

import fnmatch
import re
import shlex
import sys
import tomllib
from pathlib import Path

from matrix import replays
from matrix.releases import run_module
from matrix.run import ROOT

# A script that cannot run also exits 1, but never gets as far as printing the right value.
_SHOWN = re.compile(r"should be|: got |^\S* ?\w+Error: |EnforceNotMet")


def confirm(script: Path, name: str, has_fault: bool) -> bool:
    """Run a script on one release, print what it showed, and return whether that agrees with `has_fault`."""
    options = shlex.split(re.findall(r"(?s)torchrun (.*?) THIS_FILE", script.read_text())[0].replace("\\", ""))
    done = run_module(name, "torch.distributed.run", *options, script)
    shown = [line for line in f"{done.stdout}\n{done.stderr}".splitlines() if _SHOWN.search(line)]
    shown = [line for line in shown if "ChildFailedError" not in line]
    agrees = "should be" in done.stdout and bool(done.returncode) == has_fault
    verdict = ("has the fault" if has_fault else "is right") if agrees else f"UNEXPECTED: exit {done.returncode}"
    print(
        f"{script.stem} on {name}: {verdict}",
        *(line[:200] for line in list(dict.fromkeys(shown))[:4]),
        sep="\n    ",
        flush=True,
    )
    if not agrees:
        print(done.stdout[-1500:], done.stderr[-3000:], flush=True)
    return agrees


def main() -> int:
    """Run what the patterns choose, and return 1 unless every run agrees with its entry."""
    scripts, bugs = tomllib.loads((ROOT / "matrix/findings.toml").read_text()), replays.read_replays()
    chosen = {name for pattern in sys.argv[1:] or ["*"] for name in fnmatch.filter([*scripts, *bugs], pattern)}
    if not chosen:
        raise SystemExit(f"No finding or replay matches. There are: {', '.join([*scripts, *bugs])}")
    outcomes = [
        confirm(ROOT / f"findings/{name}.py", release, key == "wrong")
        for name in scripts
        if name in chosen
        for key, releases in scripts[name].items()
        for release in releases
    ]
    for name in (name for name in bugs if name in chosen):
        outcomes.append(replays.confirm(name, bugs[name], has_fault=True))
        if bugs[name].right:
            outcomes.append(replays.confirm(name, bugs[name], has_fault=False))
    print(f"{sum(outcomes)} of {len(outcomes)} runs agree with matrix/findings.toml and matrix/replays.toml")
    return int(not all(outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
