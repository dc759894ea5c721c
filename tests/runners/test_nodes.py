"""These tests run two nodes, both on loopback."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from clipcheck.runners import signed_connection
from clipcheck.runners.rank_processes import spread
from clipcheck.runners.signed_connection import NotAuthentic, SignedConnection
from tests.conftest import eventually, living, read_lines

SECRET = "a secret for the tests"


def endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"


def start(runs, *arguments):
    where = endpoint()
    return [runs.start(*arguments, "--nnodes=2", f"--node-rank={i}", where, CLIPCHECK_SECRET=SECRET) for i in (0, 1)]


def test_two_nodes_give_one_report(runs, tmp_path):
    impls = ["--impl=tests.subjects.witness:clip", "--impl=tests.subjects.unruly:segfaults"]
    cases = [f"--case=planted/{layout}/L[12]/fp32/basic" for layout in ("fsdp1", "fsdp2", "fsdp3", "fsdp2-tp2")]
    first, second = start(runs, *impls, *cases, "--case=trained/fsdp2/L2/fp32/mlp", "-n", "2")
    assert (first.wait(400), second.wait(30)) == (1, 0), first.output() + second.output()
    run, *results, end = read_lines(tmp_path / "report")
    assert (run["nodes"], len(results), end["harness_errors"]) == (2, 18, 0)
    bad = [result for result in results if result["status"] != "pass"]
    assert {(result["status"], result["norm"]) for result in bad} == {("crash", "1")}
    assert len(bad) == 3 and all("rank 1 died of SIGSEGV" in result["trouble"] for result in bad)
    assert {(s["rank"], s["node"]) for s in runs.seen() if s["ranks"] == 4} == {(0, 0), (1, 0), (2, 1), (3, 1)}
    assert SECRET not in (tmp_path / "report/results.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_ends_the_run_and_nobody_is_charged(runs, tmp_path, lost):
    nodes = start(runs, "--impl=tests.subjects.witness:then_blocks", "--case=planted/fsdp2/*/fp32/basic")
    family = runs.wait_until_blocked()
    nodes[lost].kill()
    assert nodes[1 - lost].wait(60) == 2, nodes[1 - lost].output()
    assert "has gone" in nodes[1 - lost].output()
    assert eventually(lambda: not living(family), 10), living(family)
    assert {line["status"] for line in read_lines(tmp_path / "report")[1:]} == {"pass"}


def test_a_node_with_another_secret_is_refused_and_the_run_goes_on(runs):
    options = ["--impl=control", "--case=planted/fsdp2/L2/fp32/basic", "--nnodes=2", endpoint()]
    first = runs.start(*options, "--node-rank=0", CLIPCHECK_SECRET=SECRET)
    stranger = runs.start(*options, "--node-rank=1", CLIPCHECK_SECRET=SECRET.upper())
    assert (stranger.wait(200), "same CLIPCHECK_SECRET" in stranger.output()) == (4, True)
    second = runs.start(*options, "--node-rank=1", CLIPCHECK_SECRET=SECRET)
    assert (first.wait(200), second.wait(30)) == (0, 0), first.output() + second.output()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--nnodes=2"], "needs --node-rank"),
        (["--nnodes=2", "--node-rank=2"], "from 0 to 1"),
        (["--nnodes=2", "--node-rank=1"], "needs --rdzv-endpoint"),
        (["--nnodes=2", "--node-rank=0", "--rdzv-endpoint=127.0.0.1:29400"], "needs CLIPCHECK_SECRET"),
    ],
)
def test_bad_options_exit_4(runs, arguments, words):
    process = runs.start(*arguments, CLIPCHECK_SECRET="")
    assert (process.wait(60), words in process.output()) == (4, True)


def test_ranks_are_spread_evenly():
    assert [spread(ranks, 3) for ranks in (1, 2, 3, 8)] == [[1], [1, 1], [1, 1, 1], [3, 3, 2]]


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def server(monkeypatch):
    """Yield the address of a server, and a future of the first two messages that it receives."""
    monkeypatch.setenv(signed_connection.SECRET, SECRET)

    def serve():
        connection = SignedConnection(listener.accept()[0], is_server=True)
        return connection.recv(), connection.recv()

    with signed_connection.listen("127.0.0.1") as listener, ThreadPoolExecutor(1) as thread:
        yield listener.getsockname(), thread.submit(serve)


def test_signed_messages_arrive(server):
    address, messages = server
    client = signed_connection.connect(address)
    client.send("one")
    client.send(bytes(3_000_000))
    assert messages.result(30) == ("one", bytes(3_000_000))


@pytest.mark.parametrize("flaw", ["no handshake", "unsigned", "replayed"])
def test_nothing_else_is_unpickled(server, tmp_path, flaw):
    address, messages = server
    payload = pickle.dumps(Touch(tmp_path / "touched"))
    if flaw == "no handshake":
        client = Connection(socket.create_connection(address).detach())
        client.send_bytes(payload)
    else:
        client = signed_connection.connect(address)
        client.send("one")
        if flaw == "unsigned":
            client._connection.send_bytes(bytes(32) + payload)
        else:
            client._sent -= 1
            client.send_bytes(payload)
    with pytest.raises(NotAuthentic):
        messages.result(30)
    assert not (tmp_path / "touched").exists()
