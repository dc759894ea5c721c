import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from clipcheck import subjects
from clipcheck.fixtures import registry
from clipcheck.fixtures.bench import Bench, host, start_launcher
from clipcheck.fixtures.layouts import parse_layout
from clipcheck.fixtures.selection import Selection
from clipcheck.fixtures.trials import run_case
from clipcheck.runners.devices import Target

ROOT = Path(__file__).parent.parent
CPU = Target("cpu", "gloo")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def cases(*patterns, layout=None, profile="full"):
    layouts = [layout] if layout else dict.fromkeys(pattern.split("/")[1] for pattern in patterns)
    found = list(registry.all_cases(Selection(profile, tuple(map(parse_layout, layouts)), (), patterns)))
    assert found, patterns
    return found


@pytest.fixture(scope="session")
def launcher():
    root = start_launcher()
    yield root
    root.close()


class Lab:
    """Runs cases on real ranks, without a pytest session around them."""

    def __init__(self, launcher):
        self.launcher = launcher
        self.benches = {}
        self.hosts = {}

    def bench(self, timeout=60.0, seed=0):
        return self.benches.setdefault((timeout, seed), Bench(CPU, seed, timeout, bitwise=False))

    def host(self, impl):
        if impl not in self.hosts:
            self.hosts[impl] = host(self.launcher, subjects.resolve([impl])[0], CPU)
        return self.hosts[impl]

    def run(self, impl, case, **options):
        case = cases(case)[0] if isinstance(case, str) else case
        return run_case(self.bench(**options), self.host(impl), case)


@pytest.fixture
def lab(launcher):
    made = Lab(launcher)
    yield made
    for bench in made.benches.values():
        bench.close()


def read_lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.fixture
def run_suite(tmp_path):
    """`pytest suites/` in a process of its own."""

    def run(*arguments, folder="report"):
        command = [sys.executable, "-m", "pytest", "suites/", "-p", "no:cacheprovider", *arguments]
        command.append(f"--report-dir={tmp_path / folder}")
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)

    return run
