import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from hypothesis import settings

from clipcheck import subjects
from clipcheck.core.layouts import parse_layout
from clipcheck.fixtures import registry
from clipcheck.fixtures.case_runner import CaseRunner, load_implementation, start_launcher
from clipcheck.fixtures.running import run_case
from clipcheck.fixtures.selection import Selection
from clipcheck.runners.devices import Target
from clipcheck.runners.launcher import Launcher

ROOT = Path(__file__).parent.parent
CPU = Target("cpu", "gloo")
SIM = Target("sim", "nccl", gpus=8)
SHARED_GPU = Target("sim", "gloo", gpus=1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Mark the tests that start ranks through a fixture, so that `make test-fast` can leave them out."""
    for item in items:
        if {"launcher", "run_suite", "runs", "recorder", "warm_recorder"} & set(item.fixturenames):
            item.add_marker("ranks")


def pytest_collection_finish():
    gc.freeze()  # torch's modules live to the end, and every full collection would walk them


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

    def bench(self, timeout=60.0, seed=0, target=CPU):
        return self.benches.setdefault((timeout, seed, target), CaseRunner(target, seed, timeout, bitwise=False))

    def host(self, impl, target=CPU):
        if (impl, target) not in self.hosts:
            self.hosts[impl, target] = load_implementation(self.launcher, subjects.resolve([impl])[0], target)
        return self.hosts[impl, target]

    def run(self, impl, case, target=CPU, **options):
        found = registry.find(case) if isinstance(case, str) else case
        assert found, case
        return run_case(self.bench(target=target, **options), self.host(impl, target), found)

    def close(self):
        for bench in self.benches.values():
            bench.close()
        for host in self.hosts.values():
            Launcher(host.loaded_at).end()


@pytest.fixture
def lab(launcher):
    made = Lab(launcher)
    yield made
    made.close()


@pytest.fixture
def run_fault(lab, tmp_path_factory, worker_id):
    """Runs a fault of the catalogue, by default on the case that shows it. All tests and workers share each result."""
    own = tmp_path_factory.getbasetemp()
    folder = own if worker_id == "master" else own.parent

    def run(name, case=None, seed=0):
        from clipcheck.faults import catalogue  # it imports torch

        fault = catalogue()[name]
        case = case or fault.shown_by
        saved = folder / f"fault-{uuid.uuid5(uuid.NAMESPACE_URL, f'{name} {case} {seed}')}"
        with FileLock(saved.with_suffix(".lock")):
            if not saved.exists():
                result = lab.run(f"fault:{name}", case, SIM if fault.device == "sim" else CPU, seed=seed)
                saved.write_bytes(pickle.dumps(result))
            return pickle.loads(saved.read_bytes())

    return run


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


class Runs:
    """Starts `pytest suites/` in the background, and finds every process that descends from it."""

    def __init__(self, folder):
        self.folder = folder
        self.witness = folder / "witness"
        self.witness.mkdir()
        self.started = []

    def start(self, *arguments, **variables):
        command = [sys.executable, "-m", "pytest", "suites/", "-q", "-p", "no:cacheprovider", *arguments]
        log = self.folder / f"{len(self.started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, f"--report-dir={self.folder / 'report'}"],
                cwd=ROOT,
                env={**os.environ, "WITNESS": str(self.witness), **variables},
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` ignores it
            )
        process.output = log.read_text
        self.started.append(process)
        return process

    def seen(self):
        return [json.loads(line) for path in self.witness.glob("*.jsonl") for line in path.read_text().splitlines()]

    def wait_until_blocked(self):
        assert eventually((self.witness / "blocked").exists, 120), self.started[0].output()
        return [child for process in self.started for child in psutil.Process(process.pid).children(recursive=True)]


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, processes))


@pytest.fixture
def runs(tmp_path):
    made = Runs(tmp_path)
    yield made
    for process in made.started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    """Records real jobs, each only once."""
    from tests.recorded_jobs import JobRecorder

    return JobRecorder(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="session")
def warm_recorder(tmp_path_factory):
    """The same without torchrun, for tests that are not about how a job is started and stopped."""
    from tests.warm_jobs import WarmRecorder

    return WarmRecorder(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="session")
def sample(launcher, tmp_path_factory):
    """The path of a real results file."""
    from tests.samples import write_sample

    path, made = tmp_path_factory.mktemp("sample") / "results.jsonl", Lab(launcher)
    write_sample(made, path)
    made.close()
    return path
