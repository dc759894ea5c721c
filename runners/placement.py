"""Starts each rank from one of a family of launchers, so that ranks differ in hash seed and address space.

torchrun's agent can fork only itself. For a rank that belongs to a sibling of the agent's launcher, the agent's
worker is a proxy: it has the sibling fork the rank, passes signals on, and ends as the rank does.

    agent ── worker (proxy) ┄┄ sibling launcher ── keeper ── rank
"""

import contextlib
import multiprocessing
import os
import resource
import signal
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from clipcheck.runners import rank
from clipcheck.runners.launcher import Launcher, lifeline, parent_launcher


def launcher_index(number: int, launchers: int) -> int:
    """Return which launcher forks a rank.

    Each round is shifted by one, so that ranks 0 and 4, the ends of a pipeline on 8 ranks, differ too.
    """
    return (number + number // launchers) % launchers


def start_rank(spec: rank.RankSpec, agent: int, listener: int | None, lease: list[int]) -> NoReturn:
    """Turn one of the agent's workers into a rank, or into a proxy for one.

    Rank 0, which serves the store on `listener`, is always the worker itself.
    """
    family = parent_launcher().family()
    index = 0 if spec.agent.alike else launcher_index(int(os.environ["RANK"]), len(family))
    if index == 0:
        rank.main(spec, agent, os.getpid(), listener)
    if listener is not None:
        os.close(listener)
    _be_proxy(family[index], spec, lease)


def _be_proxy(launcher: Launcher, spec: rank.RankSpec, lease: list[int]) -> NoReturn:
    rank.die_with_parent()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    keeper = launcher.fork(_keep_rank, spec, variables, os.getpid(), len(lease))
    for descriptor in lease:
        reduction.send_handle(keeper, descriptor, 0)
    pid = keeper.recv()

    def pass_on(number: int, frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, pass_on)
    code = keeper.recv()
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the rank's own core dump is the one that matters
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _keep_rank(proxy: Connection, spec: rank.RankSpec, variables: dict[str, str], worker: int, locks: int) -> None:
    """Fork the rank from a child of the sibling launcher, and end it when its proxy ends."""
    for _ in range(locks):
        reduction.recv_handle(proxy)
    os.environ.update(variables)
    process = multiprocessing.get_context("fork").Process(target=rank.main, args=(spec, os.getpid(), worker, None))
    process.start()
    with contextlib.suppress(OSError):
        proxy.send(process.pid)
        if process.sentinel not in wait([proxy, process.sentinel, lifeline()]):
            process.kill()
        process.join()
        proxy.send(process.exitcode)
