"""Builds one pinned environment for each framework and version, runs the suite in each, and merges the results.

python -m matrix.run [NAME ...] [--build-only] [-- options for pytest]

A NAME is a file in matrix/environments/, without .toml, or a pattern. The default is all of them.
Every environment runs on one device: the CPU, unless the options for pytest name another with --device.
"""

import argparse
import fnmatch
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from clipcheck import sim

ROOT = Path(__file__).resolve().parent.parent
BUILT = ROOT / ".envs"
HARNESS = [
    "hypothesis==6.177.3",
    "jinja2==3.1.6",
    "msgspec==0.23.0",
    "packaging==26.4",
    "psutil==7.2.2",
    "pytest==9.2.0",
    "pytest-xdist==3.9.0",
]
_OWN_PLUGINS_ONLY = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # a plugin in the shared base may not suit a pinned package


@dataclass(frozen=True)
class Environment:
    name: str
    impls: list[str] = field(default_factory=list)
    """Clip functions. They get the quick profile and the trained cases, unless the options name a profile."""
    trainers: list[str] = field(default_factory=list)
    """They get the trained cases."""
    torch: str = "2.13.0"
    python: str = "3.11"
    """Used only where torch comes from conda-forge."""
    conda: bool = True
    """Whether conda-forge has a CPU build of that torch."""
    packages: list[str] = field(default_factory=list)
    """Installed without their dependencies, which would bring another torch. So list every one, pinned."""
    variables: dict[str, str] = field(default_factory=dict)
    cpu_variables: dict[str, str] = field(default_factory=dict)
    """Further variables for building, and for running on the CPU."""

    def variables_on(self, device: str) -> dict[str, str]:
        if device != "cpu":
            return self.variables
        return self.variables | self.cpu_variables | {"CUDA_VISIBLE_DEVICES": ""}  # or a framework would take a GPU


def read(name: str, folder: Path = ROOT / "matrix/environments") -> Environment:
    return Environment(name, **tomllib.loads((folder / f"{name}.toml").read_text()))


def call(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, check=True, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def base_python(environment: Environment, needs_cuda: bool) -> Path:
    """An interpreter with the right torch. Environments share it, since torch is most of their size."""
    if importlib.metadata.version("torch").partition("+")[0] == environment.torch:
        return Path(sys.executable)
    takes_cpu_build = environment.conda and not needs_cuda and shutil.which("micromamba")
    folder = BUILT / f"base-torch-{environment.torch}{'-cuda' if needs_cuda else ''}"
    python, stamp = folder / "bin/python", folder / ".ready"
    if not stamp.exists():
        shutil.rmtree(folder, ignore_errors=True)
        if takes_cpu_build:  # conda-forge has small CPU builds
            wanted = [f"python={environment.python}", f"pytorch={environment.torch}=cpu*", "numpy", "pip"]
            call("micromamba", "create", "--yes", "--prefix", folder, "--channel", "conda-forge", *wanted)
        else:
            call(sys.executable, "-m", "venv", folder)
            call(python, "-m", "pip", "install", f"torch=={environment.torch}", "numpy")
    if not stamp.exists() or stamp.read_text() != str(HARNESS):
        call(python, "-m", "pip", "install", *HARNESS)
        stamp.write_text(str(HARNESS))
    return python


def site_packages(python: Path) -> str:
    return subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True).strip()


def build(environment: Environment, device: str = "cpu") -> Path:
    BUILT.mkdir(exist_ok=True)
    with FileLock(BUILT / f"{environment.name}.lock"):
        base, folder = base_python(environment, device == "cuda"), BUILT / environment.name
        python, stamp, recipe = folder / "bin/python", folder / ".ready", f"{base} {environment.packages}"
        if stamp.exists() and stamp.read_text() == recipe:
            return python
        shutil.rmtree(folder, ignore_errors=True)
        call(base, "-m", "venv", "--without-pip", folder)
        Path(site_packages(python), "base.pth").write_text(f"{ROOT}\n{site_packages(base)}\n")
        if environment.packages:
            options = ["--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed"]
            call(python, "-m", "pip", "install", *options, *environment.packages, **environment.variables_on("cpu"))
        stamp.write_text(recipe)
        return python


def planned_runs(environment: Environment, profile: str | None) -> list[tuple[str, list[str], str]]:
    """The kind, the implementations and the profile of each run. The quick profile trains with no clip function."""
    trainers = environment.trainers if profile == "quick" else environment.impls + environment.trainers
    runs = [("clip", environment.impls, profile or "quick"), ("step", trainers, profile or "default")]
    return [(kind, names, chosen) for kind, names, chosen in runs if names]


def run(
    environment: Environment, python: Path, device: str, profile: str | None, options: list[str], out: Path
) -> list[tuple[Path, int]]:
    """Each report folder, with pytest's exit code."""
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    outcomes = []
    for kind, names, chosen in planned_runs(environment, profile):
        folder = out / f"{environment.name}-{kind}"
        (folder / "results.jsonl").unlink(missing_ok=True)
        command = [str(python), "-m", "pytest", "-n", "auto", "-q", "--tb=no", "-rN", f"--profile={chosen}"]
        command += ["-p", "xdist", *(f"--impl={name}" for name in names), f"--report-dir={folder}"]
        command += [f"--device={device}", "suites/test_trained.py" if kind == "step" else "suites/", *options]
        variables = os.environ | environment.variables_on(device) | {"PATH": path, **_OWN_PLUGINS_ONLY}
        outcomes.append((folder, subprocess.run(command, cwd=ROOT, env=variables).returncode))
    return outcomes


def _take_own_options(options: argparse.Namespace, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Of pytest's options, `--device` also decides how environments are built, and `--profile` what they run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", choices=("cpu", "sim", "cuda"), default="cpu")
    parser.add_argument("--profile")
    return parser.parse_known_args(words, options)


def main() -> int:
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "clipcheck-report/matrix")
    options, for_pytest = _take_own_options(parser.parse_args(words[:cut]), words[cut + 1 :])
    files = sorted(path.stem for path in (ROOT / "matrix/environments").glob("*.toml"))
    for pattern in options.names:
        if not fnmatch.filter(files, pattern):
            parser.error(f"no environment is named {pattern}. There are: {', '.join(files)}")

    summary, folders = {}, []
    for name in (name for name in files if any(fnmatch.fnmatch(name, pattern) for pattern in options.names)):
        print(f"== {name}", flush=True)
        environment = read(name)
        if options.device == "sim" and Version(environment.torch) < Version(sim.OLDEST_TORCH):
            print(f"left out: simulated GPUs need torch {sim.OLDEST_TORCH} or later")
            continue
        try:
            python = build(environment, options.device)
        except subprocess.CalledProcessError as error:
            print((error.stdout or b"")[-3000:].decode(errors="replace"), flush=True)
            summary[name] = "could not be installed"
            continue
        out = options.out.resolve()
        outcomes = []
        if not options.build_only:
            outcomes = run(environment, python, options.device, options.profile, for_pytest, out)
        folders += [folder for folder, _ in outcomes if (folder / "results.jsonl").exists()]
        summary[name] = next((f"pytest exited {code}" for _, code in outcomes if code), "ok")
    if folders:
        merge = [sys.executable, "-m", "clipcheck", "report", *map(str, folders), f"--out={options.out.resolve()}"]
        merged = subprocess.run(merge, cwd=ROOT, stdout=subprocess.DEVNULL).returncode == 0
        summary["merged report"] = "ok" if merged else "could not be written"
    print("\n".join(f"{name:28}{state}" for name, state in summary.items()))
    print(f"The reports are in {options.out}" * bool(folders))
    return int(set(summary.values()) != {"ok"})


if __name__ == "__main__":
    raise SystemExit(main())
