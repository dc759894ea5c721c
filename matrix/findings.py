"""Runs each script in findings/ on the releases that have its fault, and on those that have fixed it.

python -m matrix.findings [PATTERN ...]
"""

import fnmatch
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from matrix.run import ROOT, build, read

# A script that cannot run also exits 1, but never gets as far as printing the right value.
_SHOWN = re.compile(r"should be|: got |^\S* ?\w+Error: |EnforceNotMet")


def confirm(script: Path, name: str, has_fault: bool) -> bool:
    environment = read(name)
    python = build(environment)
    options = shlex.split(re.findall(r"(?s)torchrun (.*?) THIS_FILE", script.read_text())[0].replace("\\", ""))
    variables = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", **environment.variables_on("cpu")}
    variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [str(python), "-m", "torch.distributed.run", *options, str(script)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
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
    releases = tomllib.loads((ROOT / "matrix/findings.toml").read_text())
    names = [name for name in releases if any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[1:] or ["*"])]
    if not names:
        raise SystemExit(f"No finding matches. There are: {', '.join(releases)}")
    outcomes = [
        confirm(ROOT / f"findings/{name}.py", environment, key == "wrong")
        for name in names
        for key, environments in releases[name].items()
        for environment in environments
    ]
    print(f"{sum(outcomes)} of {len(outcomes)} runs agree with matrix/findings.toml")
    return int(not all(outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
