"""Starts Python in one release of a framework, for the scripts in findings/ and for the replays.

A release is named like a file in matrix/environments/ or matrix/replay_environments/. One that has no file, such as
deepspeed-0.18.9, takes the pins of that package's newest file of the same major version, and changes only its own.
`make matrix` runs only those in the first folder.
"""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from matrix.run import ROOT, Environment, build, read

_FOLDERS = ("environments", "replay_environments")


def environment_of(release: str) -> Environment:
    """Return the release's pinned environment. Raises LookupError if no file pins its package."""
    files = {path.stem: path for folder in _FOLDERS for path in (ROOT / "matrix" / folder).glob("*.toml")}
    if release in files:
        return read(release, files[release].parent)
    package, _, version = release.rpartition("-")
    versions = [name.rpartition("-")[2] for name in files if name.rpartition("-")[0] == package]
    versions.sort(key=lambda other: (Version(other).major == Version(version).major, Version(other)), reverse=True)
    for other in versions:
        environment, old = read(f"{package}-{other}", files[f"{package}-{other}"].parent), f"{package}=={other}"
        if old in environment.packages:
            pins = [f"{package}=={version}" if pin == old else pin for pin in environment.packages]
            return dataclasses.replace(environment, name=release, impls=[], trainers=[], packages=pins)
    raise LookupError(f"No environment pins the package of {release}. Add a file to matrix/environments/.")


def run_module(release: str, module: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Build the release's environment if need be, and run `python -m module` in it, on the CPU."""
    environment = environment_of(release)
    python = build(environment)
    variables = environment.variables_on("cpu") | {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [python, "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=600)
