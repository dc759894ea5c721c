"""Runs torchrun's elastic agent for one pool, in a child of a launcher. It also ends the ranks that it started."""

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
from torch.distributed.elastic.rendezvous import RendezvousParameters, rendezvous_handler_registry
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from clipcheck.runners import leases, placement, rank, signed_connection
from clipcheck.runners.devices import Target
from clipcheck.runners.launcher import end_group, lifeline, read_tail, run_folder
from clipcheck.runners.messages import AgentRequest, AgentSpec, Liveness, RankReports

LOOPBACK = "127.0.0.1"
_BACKEND = "static-client"
_MEET_SECONDS = 86_400  # a later node may be waiting for its GPUs; the pool keeps the deadlines
_MOST_READ = 1 << 20
_MOST_KEPT = 6000


class StaticRendezvous(StaticTCPRendezvous):
    """Joins agents by torchrun's static rendezvous. Its c10d one would unpickle whatever is in the store.

    No agent runs a store thread, since a fork could catch it holding a lock. Several nodes meet in a store that has a
    process of its own. On one node, rank 0 serves the ranks' store, on a socket that is already bound to loopback.
    """

    def __init__(self, parameters: RendezvousParameters) -> None:
        spec: AgentSpec = parameters.get("spec")
        host, port = spec.store or (LOOPBACK, parameters.get("port"))
        super().__init__(host, port, spec.node, spec.nodes, spec.run_id, _MEET_SECONDS)
        self._store = dist.TCPStore(host, port, timeout=self.timeout) if spec.store else dist.HashStore()

    def get_backend(self) -> str:
        """Return the name under which this handler is registered."""
        return _BACKEND

    @property
    def use_agent_store(self) -> bool:
        """Return whether the ranks meet in the same store as the agents."""
        return self.world_size > 1


def serve_store(pool: Connection, host: str) -> None:
    """Serve the store of a pool that spans nodes, until the pool hangs up."""
    listener = signed_connection.listen(host)
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    pool.send((host, store.port))
    wait([pool, lifeline()])


def run(pool: Connection, spec: AgentSpec, target: Target) -> None:
    """Start this node's ranks, and stay until the pool hangs up."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    folder = Path(tempfile.mkdtemp(prefix="", dir=run_folder()))
    answering = threading.Thread(target=_answer_pool, args=(pool, folder), daemon=True)
    answering.start()
    try:
        lease = leases.reserve(target, spec.ranks, run_folder())  # the ranks hold it too, until all are gone
        pool.send("")
        _launch(folder, spec, target, lease.descriptors() if lease else [])
    except ChildFailedError:
        pass  # the pool has seen the rank's connection close, and will ask what happened
    except Exception:
        pool.send(traceback.format_exc())
    answering.join()


def _launch(folder: Path, spec: AgentSpec, target: Target, lease: list[int]) -> None:
    listener = None if spec.store else socket.create_server((LOOPBACK, 0), backlog=max(128, spec.ranks))
    rendezvous_handler_registry.register(_BACKEND, StaticRendezvous)
    config = LaunchConfig(
        min_nodes=spec.nodes,
        max_nodes=spec.nodes,
        nproc_per_node=spec.ranks,
        run_id=spec.run_id,
        rdzv_backend=_BACKEND,
        rdzv_configs={"port": listener and listener.getsockname()[1], "spec": spec},
        local_addr=LOOPBACK,
        start_method="fork",
        max_restarts=0,
        monitor_interval=0.25,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
    )
    rank_spec = rank.RankSpec(folder, spec, target)
    elastic_launch(config, placement.start_rank)(rank_spec, os.getpid(), listener and listener.fileno(), lease)


def _answer_pool(pool: Connection, folder: Path) -> None:
    """Answer the pool until it hangs up or the run ends. Then leave nothing behind."""
    children: dict[int, BaseProcess] = {}
    request: AgentRequest
    try:
        while wait([pool, lifeline()]) == [pool]:
            request, pids = pool.recv()
            children.update({cast(int, child.pid): child for child in multiprocessing.active_children()})
            if request == "logs":
                pool.send("\n".join(read_tail(log) for log in sorted(folder.glob("rank*.log"))))
            elif request == "examine":
                pool.send(_examine(children, pids, folder))
            else:
                pool.send(None)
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


def _examine(children: dict[int, BaseProcess], pids: dict[int, tuple[int, Liveness]], folder: Path) -> RankReports:
    """Return each rank's exit code and last output. A silent rank is made to print its stack first."""
    silent = [pid for pid, liveness in pids.values() if liveness == "silent"]
    for pid in silent:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
    if silent:
        time.sleep(0.1)
    report = {}
    for number, (pid, liveness) in pids.items():
        child = children.get(pid)
        deadline = time.monotonic() + 5
        while liveness == "dead" and child and child.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.005)
        report[number] = (child.exitcode if child else None, _last_words(rank.log_path(folder, number)))
    return report


def _last_words(log: Path) -> str:
    """Return the end of a rank's log. A crash prints its reason and then every stack, which must not crowd that out."""
    printed, crash, stacks = read_tail(log, _MOST_READ).partition("Fatal Python error")
    return printed[-_MOST_KEPT:] + crash + stacks[:_MOST_KEPT]
