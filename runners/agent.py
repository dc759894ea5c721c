"""torchrun's elastic agent for one pool, in a child of a launcher. It also ends the ranks it started."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import threading
import time
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from clipcheck.runners import rank
from clipcheck.runners.devices import Target
from clipcheck.runners.launcher import end_group, lifeline, read_tail

LOOPBACK = "127.0.0.1"


class LoopbackRendezvous(RendezvousHandler):
    """One node. The agent runs no store thread, since a fork could catch that thread holding a lock.

    Rank 0 serves the ranks' store instead, on a socket that is already bound to loopback.
    """

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._run_id = parameters.run_id
        self._port = int(parameters.get("port"))

    def get_backend(self) -> str:
        return "loopback"

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo(LOOPBACK, self._port))

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """Nobody else can join, so there is nothing to close."""

    def num_nodes_waiting(self) -> int:
        return 0

    def get_run_id(self) -> str:
        return self._run_id

    def shutdown(self) -> bool:
        return True


def run(pool: Connection, folder: Path, size: int, target: Target) -> None:
    """Start `size` ranks, and stay until the pool hangs up."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    rendezvous_handler_registry.register("loopback", LoopbackRendezvous)
    keeper = threading.Thread(target=_keep, args=(pool, folder), daemon=True)
    keeper.start()
    listener = socket.create_server((LOOPBACK, 0), backlog=max(128, size))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=size,
        run_id=folder.name,
        rdzv_backend="loopback",
        rdzv_configs={"port": listener.getsockname()[1]},
        local_addr=LOOPBACK,
        start_method="fork",
        max_restarts=0,
        monitor_interval=0.25,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
    )
    try:
        elastic_launch(config, rank.main)(folder, target, os.getpid(), listener.fileno())
    except ChildFailedError:
        pass  # the pool has seen the rank's connection close, and will ask what happened
    except Exception:
        pool.send(traceback.format_exc())
    keeper.join()


def _keep(pool: Connection, folder: Path) -> None:
    """Answer the pool until it hangs up or the run ends. Then leave nothing behind."""
    children: dict[int, BaseProcess] = {}
    try:
        while wait([pool, lifeline()]) == [pool]:
            request, pids = pool.recv()
            children.update({cast(int, child.pid): child for child in multiprocessing.active_children()})
            pool.send(_examine(children, pids, folder) if request == "examine" else None)
    except (EOFError, OSError):
        pass
    finally:
        living = multiprocessing.active_children()
        for child in living:
            child.kill()
        for child in living:
            child.join(5)
        shutil.rmtree(folder, ignore_errors=True)
        end_group()


def _examine(
    children: dict[int, BaseProcess], pids: dict[int, tuple[int, str]], folder: Path
) -> dict[int, tuple[int | None, str]]:
    """Each rank's exit code and last output. A silent rank is made to print its stack first."""
    silent = [pid for pid, state in pids.values() if state == "silent"]
    for pid in silent:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
    if silent:
        time.sleep(0.1)
    report = {}
    for number, (pid, state) in pids.items():
        child = children.get(pid)
        deadline = time.monotonic() + 5
        while state == "dead" and child and child.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.005)
        report[number] = (child.exitcode if child else None, read_tail(rank.log_path(folder, number)))
    return report
