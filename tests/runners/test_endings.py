"""However a run ends, it leaves no process behind, and its results open."""

import os
import signal

import pytest

from clipcheck import cli
from clipcheck.reports import reading
from tests.conftest import eventually, living, read_lines

BLOCKS = ("--impl", "tests.subjects.witness:then_blocks", "--case", "planted/fsdp2/L[12]/fp32/basic")


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_nothing_is_left_ten_seconds_after_a_signal(runs, tmp_path, capsys, how, workers):
    process = runs.start(*BLOCKS, "-n", workers)
    family = runs.wait_until_blocked()
    assert eventually(lambda: len((tmp_path / "report/results.jsonl").read_text().splitlines()) == 2, 10)
    assert len(family) >= 5
    if how == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal(getattr(signal, how))
    assert eventually(lambda: not living(family), 10), living(family)
    assert process.wait(30) != 0
    assert (tmp_path / "report/report.md").exists() == (how != "SIGKILL")
    assert [(r.norm, r.status) for _, r in reading.read([tmp_path / "report"])] == [("1", "pass")]
    assert cli.main(["report", str(tmp_path / "report"), "--out", str(tmp_path / "again")]) == 0
    assert "cut short" in capsys.readouterr().out


@pytest.mark.slow
def test_two_runs_at_once_do_not_collide(runs, tmp_path):
    first = runs.start(*BLOCKS, "-n", "0", "--case-timeout", "300")
    runs.wait_until_blocked()
    second = runs.start("--impl", "control", "--case", "planted/fsdp2/*/fp32/basic", "-n", "0")
    assert (second.wait(300), first.poll()) == (0, None), second.output()
    assert {line.get("impl") for line in read_lines(tmp_path / "report/run-2")[1:-1]} == {"control"}
    assert [line["impl"] for line in read_lines(tmp_path / "report")[1:]] == [BLOCKS[1]]


def test_one_node_listens_on_loopback_only(runs):
    cases = ("--case", "planted/fsdp2/L2/fp32/basic", "--case", "trained/fsdp2/L2/fp32/mlp")
    process = runs.start("--impl", "tests.subjects.witness:clip", *cases, GLOO_SOCKET_IFNAME="eth0")
    assert process.wait(300) == 0, process.output()
    assert {address for seen in runs.seen() for address in seen["listening"]} == {"127.0.0.1"}
