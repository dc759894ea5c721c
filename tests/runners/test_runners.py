"""A rank that misbehaves is charged to its own case, and the next case runs as if nothing had happened."""

import os
import pickle
import subprocess
import sys
import threading
from multiprocessing import Pipe
from unittest import mock

import psutil
import pytest

from clipcheck.core.geometry import whole_mesh
from clipcheck.core.layouts import parse_layout
from clipcheck.core.rank_states import HarnessError, RanksFailed, RankState, raised_state
from clipcheck.core.text import name_ranks
from clipcheck.runners.devices import Target
from clipcheck.runners.messages import Done, Heartbeat
from clipcheck.runners.pool import Pool, watch_for
from clipcheck.runners.rank_processes import Site
from clipcheck.runners.remote_call import RemoteFunction
from clipcheck.runners.watch import BUSY_HEARTBEATS, QUIET_HEARTBEATS, Watch
from tests.conftest import CPU, SIM, eventually, living

L1, L2 = "planted/fsdp2/L1/fp32/basic", "planted/fsdp2/L2/fp32/basic"


@pytest.mark.parametrize(
    ("name", "status", "told", "in_stack"),
    [
        ("raises", "error", "rank 1 raised ValueError: no <b>L1</b> | here; rank 0 waiting in", "_raise"),
        ("segfaults", "crash", "rank 1 died of SIGSEGV", "unruly.py"),
        ("aborts_deep_down", "crash", "rank 1 died of SIGABRT", "the reason for the crash"),
        ("exits", "crash", "rank 1 died with exit code 3", "unruly.py"),
        ("vanishes", "crash", "rank 1 died with exit code 0", ""),
        ("deadlocks", "hang", "deadlock: rank 1 waiting in all_reduce at unruly.py", "all_reduce"),
        ("spins", "hang", "rank 1 running at unruly.py", "_spin"),
        ("sleeps", "hang", "no result within 2 s: rank 1 running at unruly.py", "unruly.py"),
        ("holds_the_gil", "hang", "rank 1 running", "unruly.py"),
        ("floods", "hang", "rank 1 running", "_flood"),
        ("leaves_a_collective", "error", "a collective was left unmatched", ""),
        ("destroys_the_group", "error", "destroyed a process group", ""),
        ("patches", "fail", "", ""),
    ],
)
def test_trouble_is_charged_to_its_own_case(lab, name, status, told, in_stack):
    impl, timeout = (
        f"tests.subjects.unruly:{name}",
        60.0 if name in ("deadlocks", "leaves_a_collective") else 2.0,
    )
    before, during, after = (lab.run(impl, case, timeout=timeout) for case in (L2, L1, L2))
    assert [before.status, during.status, after.status] == ["pass", status, "pass"]
    assert told in during.trouble
    assert not in_stack or in_stack in during.ranks[1].stack


@pytest.mark.parametrize(
    ("name", "target", "are_kept"),
    [
        ("all_raise_statelessly", CPU, True),
        ("all_raise_statelessly", SIM, True),
        ("all_raise", CPU, False),
        ("one_raises_statelessly", CPU, False),
        ("all_raise_after_a_patch", CPU, False),
        ("all_raise_out_of_step", CPU, False),
        ("all_raise_after_a_gpu_collective", SIM, False),
    ],
)
def test_ranks_outlive_an_error_only_if_it_left_nothing_behind(lab, name, target, are_kept):
    first, between, second = (lab.run(f"tests.subjects.unruly:{name}", case, target) for case in (L1, L2, L1))
    assert [first.status, between.status, second.status] == ["error", "pass", "error"]
    assert (first.ranks[1].detail == second.ranks[1].detail) == are_kept


def test_ranks_that_outlive_an_error_show_only_the_next_cases_output(lab):
    results = [lab.run("tests.subjects.unruly:all_raise_statelessly", L1) for _ in range(2)]
    assert [result.ranks[0].output.count("about to raise") for result in results] == [1, 1]


@pytest.mark.parametrize("name", ["is_slow", "is_chatty", "talks_point_to_point", "changes_the_default_dtype"])
def test_odd_but_right_functions_pass(lab, name):
    assert [lab.run(f"tests.subjects.unruly:{name}", case).status for case in (L1, L2)] == ["pass", "pass"]


def test_ranks_are_reused_and_run_under_the_elastic_agent(launcher):
    pool = Pool(Site(launcher.address), 2, CPU, 60)
    try:
        assert pool.run(os.getpid, [()] * 2) == pool.run(os.getpid, [()] * 2)
        assert all(pool.run(os.getenv, [("TORCHELASTIC_RUN_ID",)] * 2))
        with pytest.raises(HarnessError, match="invalid literal"):
            pool.run(int, [("1",), ("one",)])
        assert not pool.usable
    finally:
        pool.close()


def test_control_and_torch_share_their_ranks_and_no_other_code_does(lab):
    layout, process_id = parse_layout("fsdp2"), RemoteFunction("os", "getpid")
    meshes = [whole_mesh(layout.axes)]
    control, torch, other = (
        lab.bench().run(lab.host(name), layout, meshes, process_id, [(), ()])
        for name in ("control", "torch", "fault:tied-counted-twice")
    )
    assert control == torch
    assert not set(control) & set(other)


def test_a_derived_family_of_launchers_can_be_ended(launcher):
    derived, _ = launcher.derive(os.getpid)
    processes = []
    for member in derived.family():
        processes.append(psutil.Process(member.call(os.getppid)))
        member.close()
    assert len(living(processes)) == 4
    derived.end()
    assert eventually(lambda: not living(processes), 10)
    assert launcher.call(abs, -1) == 1


def feed(watch, heartbeats, collective="all_reduce", cpu=0.0, moving=False, connecting=False):
    for i in range(heartbeats):
        for rank in (0, 1):
            position = i if moving else 0
            inside = collective if rank == 1 else "barrier"
            watch.record(rank, [Heartbeat(position, inside, "", "", i * cpu, 0.0, connecting and rank == 1)])
    return watch


def test_only_ranks_that_are_all_idle_in_collectives_are_deadlocked():
    many = QUIET_HEARTBEATS + 2
    assert feed(Watch(60), many).deadlocked({0, 1})
    assert not feed(Watch(60), QUIET_HEARTBEATS - 1).deadlocked({0, 1})
    assert not feed(Watch(60), many, collective="").deadlocked({0, 1})
    assert not feed(Watch(60), many, moving=True).deadlocked({0, 1})
    assert not feed(Watch(60), many).deadlocked({0, 1, 2})
    assert not feed(Watch(60), many, cpu=0.05).deadlocked({0, 1})
    assert feed(Watch(60), BUSY_HEARTBEATS + 2, cpu=0.05).deadlocked({0, 1})


def test_nccl_is_given_time_to_connect():
    a_minute, nccl = 600, Target("cuda", "nccl", 2)
    assert not feed(watch_for(nccl, 60), BUSY_HEARTBEATS - 1).deadlocked({0, 1})
    assert feed(watch_for(nccl, 60), BUSY_HEARTBEATS + 2).deadlocked({0, 1})
    assert not feed(watch_for(Target("cuda", "nccl", 2, offloads=True), 60), a_minute).deadlocked({0, 1})
    for target in (nccl, SIM):
        connecting = feed(watch_for(target, 60), a_minute, connecting=True)
        assert not connecting.deadlocked({0, 1})
        assert (connecting.timed_out(120), connecting.timed_out(1000)) == (False, True)


def test_a_step_that_dies_before_the_clip_is_not_charged_to_the_clip(lab):
    with pytest.raises(HarnessError, match=r"before the code under test was called: .*died"):
        lab.run("tests.subjects.broken_torch:gathering", "trained/fsdp2/L2/fp32/mlp")
    assert lab.run("tests.subjects.unruly:segfaults", "trained/fsdp2/L1/fp32/mlp").status == "crash"


def test_time_without_a_core_does_not_count():
    watch = Watch(60)
    assert watch.timed_out(61)
    watch.record(0, [Heartbeat(0, "", "", "", 1.0, starved=50.0)])
    assert not watch.timed_out(100)


@pytest.mark.parametrize(
    ("error", "detail", "message"),
    [
        (ValueError("\n first: line\nsecond"), "ValueError: first: line", "first: line"),
        (ValueError(), "ValueError", ""),
        (ValueError("x" * 400), "ValueError: " + "x" * 288, "x" * 288),
    ],
)
def test_an_exception_is_recorded_as_fields(error, detail, message):
    expected = RankState(1, "raised", detail, "stack", exception="ValueError", message=message)
    assert raised_state(1, error, "stack") == expected


def test_an_exception_is_found_by_its_type_and_not_by_text():
    states = [RankState(0, "running", "TypeError: only words"), raised_state(1, ValueError("TypeError: quoted"))]
    failure = RanksFailed("error", states)
    assert (failure.raised(TypeError), failure.raised(ValueError)) == ("", "TypeError: quoted")


def test_a_remote_function_imports_its_module_only_when_called():
    assert pickle.loads(pickle.dumps(RemoteFunction("math", "hypot")))(3, 4) == 5
    absent = pickle.loads(pickle.dumps(RemoteFunction("no_such_module", "run")))
    with pytest.raises(ModuleNotFoundError):
        absent()


def test_the_process_that_owns_the_pools_does_not_import_torch():
    program = "import sys, clipcheck.fixtures.plugin, clipcheck.faults; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_rank_names():
    assert [name_ranks(r) for r in ([3], [2, 0], range(8), [0, 1, 2, 5])] == [
        "rank 3",
        "ranks 0, 2",
        "ranks 0-7",
        "ranks 0-2, 5",
    ]


@pytest.mark.slow
def test_reading_a_ranks_stack_never_crashes_it(lab):
    result = lab.run("tests.subjects.unruly:is_watched_closely", "planted/fsdp2/L2/fp32/basic")
    assert result.status == "pass", result.trouble


def test_heartbeats_that_are_read_late_show_no_deadlock(monkeypatch):
    """Rank 0 waited for rank 1 while the pool was kept from reading. Rank 1 has returned, and rank 0 is about to."""
    ours, theirs = zip(Pipe(), Pipe(), strict=True)
    processes = mock.Mock(ranks=dict(enumerate(ours)), examine=lambda ranks: dict.fromkeys(ranks, (None, "")))
    monkeypatch.setattr("clipcheck.runners.pool.RankProcesses", lambda *_: processes)
    for _ in range(3 * QUIET_HEARTBEATS):
        theirs[0].send(Heartbeat(0, "all_reduce", "", "", 0.0, 0.0))
    theirs[1].send(Done(1, {}, "", "", ""))
    threading.Timer(0.3, theirs[0].send, [Done(0, {}, "", "", "")]).start()
    assert Pool(None, 2, CPU, 60).run(print, [(), ()]) == [0, 1]
