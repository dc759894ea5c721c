"""torchrun's elastic agent for one pool, in a child of a launcher. It also ends the ranks it started."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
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
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from clipcheck.runners import devices, placement, rank, signed_connection
from clipcheck.runners.devices import Target
from clipcheck.runners.launcher import end_group, lifeline, read_tail, run_folder
from clipcheck.runners.messages import AgentSpec

LOOPBACK = "127.0.0.1"
_MEET_SECONDS = 86_400  # a later node may be waiting for its GPUs; the pool keeps the deadlines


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


class StaticRendezvous(StaticTCPRendezvous):
    """Several nodes, by torchrun's static rendezvous. Its c10d one would unpickle what anyone puts in the store.

    Every agent is a client of the store, which has a process of its own, for the same reason as above.
    """

    def __init__(self, parameters: RendezvousParameters) -> None:
        muster: AgentSpec = parameters.get("muster")
        assert muster.store is not None
        super().__init__(*muster.store, muster.node, muster.nodes, muster.run_id, _MEET_SECONDS)
        self._store = dist.TCPStore(*muster.store, timeout=self.timeout)

    def get_backend(self) -> str:
        return "static-client"


def serve_store(pool: Connection, host: str) -> None:
    """Serve the store of a pool that spans nodes, until the pool hangs up."""
    listener = signed_connection.listen(host)
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    pool.send((host, store.port))
    wait([pool, lifeline()])


def run(pool: Connection, muster: AgentSpec, target: Target) -> None:
    """Start this node's ranks, and stay until the pool hangs up."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    folder = Path(tempfile.mkdtemp(prefix="", dir=run_folder()))
    keeper = threading.Thread(target=_keep, args=(pool, folder), daemon=True)
    keeper.start()
    try:
        lease = devices.reserve(target, muster.ranks, run_folder())  # the ranks hold it too, until all are gone
        pool.send("")
        _launch(folder, muster, target, lease.descriptors() if lease else [])
    except ChildFailedError:
        pass  # the pool has seen the rank's connection close, and will ask what happened
    except Exception:
        pool.send(traceback.format_exc())
    keeper.join()


def _launch(folder: Path, muster: AgentSpec, target: Target, lease: list[int]) -> None:
    listener = None if muster.store else socket.create_server((LOOPBACK, 0), backlog=max(128, muster.ranks))
    handler = LoopbackRendezvous if listener else StaticRendezvous
    backend = "loopback" if listener else "static-client"
    rendezvous_handler_registry.register(backend, handler)
    config = LaunchConfig(
        min_nodes=muster.nodes,
        max_nodes=muster.nodes,
        nproc_per_node=muster.ranks,
        run_id=muster.run_id,
        rdzv_backend=backend,
        rdzv_configs={"port": listener and listener.getsockname()[1], "muster": muster},
        local_addr=LOOPBACK,
        start_method="fork",
        max_restarts=0,
        monitor_interval=0.25,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
    )
    spec = rank.RankSpec(folder, muster, target)
    elastic_launch(config, placement.start_rank)(spec, os.getpid(), listener and listener.fileno(), lease)


def _keep(pool: Connection, folder: Path) -> None:
    """Answer the pool until it hangs up or the run ends. Then leave nothing behind."""
    children: dict[int, BaseProcess] = {}
    try:
        while wait([pool, lifeline()]) == [pool]:
            request, pids = pool.recv()
            children.update({cast(int, child.pid): child for child in multiprocessing.active_children()})
            if request == "logs":
                pool.send("\n".join(read_tail(log) for log in sorted(folder.glob("rank*.log"))))
            else:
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
