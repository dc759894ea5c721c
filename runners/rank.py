"""Runs in each rank: it joins the group, and then runs the jobs that the pool sends."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from clipcheck.core.rank_states import raised_state
from clipcheck.runners import blame, devices, introspection, signed_connection
from clipcheck.runners.launcher import read_tail
from clipcheck.runners.messages import AgentSpec, Done, Excused, Heartbeat, Raised

HEARTBEAT_SECONDS = 0.1
_LARGEST_LOG = 1 << 20
_PR_SET_PDEATHSIG = 1


def log_path(folder: Path, rank: int) -> Path:
    """Return the file that takes a rank's output."""
    return folder / f"rank{rank}.log"


class RankSpec(NamedTuple):
    """Holds what every rank of an agent is told."""

    folder: Path
    agent: AgentSpec
    target: devices.Target


def main(spec: RankSpec, parent: int, worker: int, listener: int | None) -> NoReturn:
    """Be a rank until the pool hangs up, and then exit.

    `worker` is the process that the agent knows as this rank: either this one, or its proxy.
    """
    folder, agent, target = spec
    number = int(os.environ["RANK"])
    log = log_path(folder, number)
    _detach(log)
    _schedule_as_batch()
    code = 0
    try:
        pool = Client(agent.pool, "AF_UNIX") if isinstance(agent.pool, str) else signed_connection.connect(agent.pool)
        pool.send((number, worker))
        rank = _RankServer(number, pool, log, parent, target)
        devices.join_group(target, _open_store(number, listener))
        rank.serve()
    except SystemExit as stop:
        traceback.print_exc()
        code = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stderr.flush()
    os._exit(code)  # tearing down the interpreter with live groups can abort


def fence(names: list[str], device: str) -> None:
    """Sum a token over the named groups. It goes wrong if one of them has an operation outstanding."""
    groups = introspection.groups()
    with blame.under_test():
        for group in (groups[name] for name in names if name in groups):
            token = torch.full((3,), 41, device=device)
            dist.all_reduce(token, group=group)
            if token.tolist() != [41 * group.size()] * 3:
                raise RuntimeError("the next all_reduce on the group gave a wrong sum")


def set_up_and_connect(function: Callable[..., Any], *args: Any) -> None:
    """Call the function, and connect the groups that it makes.

    NCCL may connect a group only at its first collective, which must not happen inside a case.
    """
    earlier = introspection.groups()
    function(*args)
    made = [group for name, group in sorted(introspection.groups().items()) if name not in earlier]
    for group in (dist.group.WORLD, *made):
        token = torch.zeros(1, device="cuda")
        dist.all_reduce(token, group=group)
        token.item()


def _describe(error: BaseException) -> str:
    lines = "".join(traceback.format_exception_only(error)).strip()
    return introspection.format_stack(traceback.extract_tb(error.__traceback__)) + lines[:4000]


def _open_store(number: int, listener: int | None) -> dist.Store:
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if listener is not None and number == 0:
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    if listener is not None:
        os.close(listener)
    return dist.TCPStore(host, port)


def _detach(log: Path) -> None:
    """Send output and stack dumps to the log, and die with the parent even while blocked."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
    faulthandler.register(signal.SIGTERM, 2, all_threads=False, chain=True)
    die_with_parent()


def _schedule_as_batch() -> None:
    """Keep this rank's threads from preempting others when they wake. With more ranks than cores, that saves time."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends. On other systems this does nothing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _RankServer:
    def __init__(
        self, number: int, pool: signed_connection.Channel, log: Path, parent: int, target: devices.Target
    ) -> None:
        self._number = number
        self._pool = pool
        self._log = log
        self._parent = parent
        self._target = target
        self._lock = threading.Lock()
        self._started: float | None = None
        self._device_is_busy: Callable[[], bool] = lambda: False
        self._read_stack = introspection.stack_reader()
        blame.tell_pool = self._excuse
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _excuse(self, is_excused: bool) -> None:
        with self._lock:
            self._pool.send(Excused(is_excused))

    def serve(self) -> None:
        """Run each job that arrives, and send back its result, until the pool hangs up."""
        self._device_is_busy = devices.queue_watcher(self._target)
        snapshot = introspection.TorchState()
        reply: Done | Raised | None = None
        while True:
            try:
                function, args, is_setup = self._pool.recv()
            except EOFError:
                return
            if isinstance(reply, Raised):
                os.ftruncate(2, 0)  # the pool has read that job's output from the log
            self._started = time.monotonic()
            reply = self._run(function, args, snapshot)
            if is_setup:
                snapshot.protect_groups()
            with self._lock:
                self._started = None
                self._pool.send(reply)

    def _run(self, function: Callable[..., Any], args: tuple, snapshot: introspection.TorchState) -> Done | Raised:
        before = introspection.operations()
        try:
            value = function(*args)
        except SystemExit:
            raise
        except BaseException as error:
            stack = _describe(error)
            if error.__cause__ is not None:
                stack += f"\ncaused by:\n{_describe(error.__cause__)}"
            has_changed = bool(snapshot.damage() or snapshot.patched())
            intact = (
                blame.is_stateless(error)
                and not has_changed
                and introspection.operations() == before
                and devices.still_works(self._target)
            )
            return Raised(raised_state(self._number, error, stack), blame.is_charged(error) or has_changed, intact)
        finally:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
        output = ""
        if os.fstat(2).st_size:
            output = read_tail(self._log)
            os.ftruncate(2, 0)
        issued = {name: count - before.get(name, 0) for name, count in introspection.operations().items()}
        return Done(value, issued, snapshot.damage(), snapshot.patched(), output)

    def _send_heartbeats(self) -> None:
        job, starved_before = None, 0.0
        while os.getppid() == self._parent:
            time.sleep(HEARTBEAT_SECONDS)
            started = self._started
            if started is None or time.monotonic() - started < HEARTBEAT_SECONDS:
                continue
            if os.fstat(2).st_size > _LARGEST_LOG:
                os.ftruncate(2, 0)
            if job != started:
                job, starved_before = started, introspection.starved_seconds()
            frames = self._read_stack()
            collective, caller, stack = introspection.locate(frames)
            if not collective and self._device_is_busy():
                collective = "a collective on the GPU"
            position = hash((stack, introspection.count_operations()))
            starved = introspection.starved_seconds() - starved_before
            heartbeat = Heartbeat(
                position, collective, caller, stack, time.process_time(), starved, introspection.connects(frames)
            )
            with self._lock, contextlib.suppress(OSError):
                if self._started == started:
                    self._pool.send(heartbeat)
        os._exit(1)
