"""Under `record`, a job gets each signal once and has the time to save, and none of its processes is left."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.conftest import eventually, living

JOB = """
import signal, sys, time
from pathlib import Path

caught = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(number, lambda number, frame: caught.append(number))
Path("ready").touch()
while not caught:
    time.sleep(0.01)
print("saving", flush=True)
time.sleep(1)
Path("saved").write_text(" ".join(signal.Signals(number).name for number in caught))
"""


@pytest.fixture
def start(recorder, tmp_path):
    started = []

    def start(wrap=lambda words: words):
        words = recorder.words("record", "--out=run", "--", *wrap([sys.executable, "-c", JOB]))
        process = psutil.Popen(
            words, cwd=tmp_path, env=recorder.environment, start_new_session=True, stdout=subprocess.DEVNULL
        )
        started.append(process)
        assert eventually((tmp_path / "ready").exists, 60)
        started.extend(process.children(recursive=True))
        return process

    yield start
    has_ended = eventually(lambda: not living(started), 30)
    for process in living(started):
        process.kill()
    assert has_ended


def guardian_of(record):
    (guardian,) = (child for child in record.children() if "guardian.py" in " ".join(child.cmdline()))
    return guardian


def to_every_process(record, number):
    for process in (record, *record.children(recursive=True)):
        process.send_signal(number)


SENDERS = {
    "terminal": lambda record, number: os.killpg(record.pid, number),
    "kill": lambda record, number: record.send_signal(number),
    "guardian": lambda record, number: guardian_of(record).send_signal(number),
    "scheduler": to_every_process,
}


@pytest.mark.parametrize(
    ("sender", "name", "code"),
    [
        ("terminal", "SIGINT", 2),
        ("terminal", "SIGUSR1", 5),
        ("kill", "SIGINT", 2),
        ("kill", "SIGHUP", 5),
        ("guardian", "SIGTERM", 2),
        ("scheduler", "SIGUSR1", 5),
    ],
)
def test_the_job_gets_a_signal_once(start, tmp_path, sender, name, code):
    record = start()
    SENDERS[sender](record, signal.Signals[name])
    assert (record.wait(60), (tmp_path / "saved").read_text()) == (code, name)


def test_a_script_saves_though_the_shell_around_it_dies_of_the_signal(start, tmp_path):
    record = start(lambda words: ["sh", "-c", f"{shlex.join(words)}; true"])
    os.killpg(record.pid, signal.SIGUSR1)
    assert (record.wait(60), (tmp_path / "saved").read_text()) == (2, "SIGUSR1")


@pytest.mark.parametrize("victim", ["record", "guardian"])
def test_the_job_saves_and_ends_whichever_of_ours_is_killed(start, tmp_path, victim):
    record = start()
    (record if victim == "record" else guardian_of(record)).kill()
    assert record.wait(60) == (-signal.SIGKILL if victim == "record" else 2)
    assert eventually((tmp_path / "saved").exists, 30)


def test_the_job_ends_if_both_are_killed_at_once(start):
    record = start()
    guardian = guardian_of(record)
    job = guardian.children()
    guardian.suspend()
    record.kill()
    guardian.kill()
    assert job and eventually(lambda: not living(job), 30)
