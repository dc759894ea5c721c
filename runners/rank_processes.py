"""Starts the ranks of one pool, under one agent on each node, and keeps the connections to them."""

import contextlib
import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from clipcheck.core.rank_states import HarnessError
from clipcheck.runners import signed_connection
from clipcheck.runners.devices import Target
from clipcheck.runners.gateway import RemoteLauncher
from clipcheck.runners.launcher import AGENT_MODULE, Launcher, listen
from clipcheck.runners.messages import AgentRequest, AgentSpec, Liveness, RankReports
from clipcheck.runners.remote_call import RemoteFunction
from clipcheck.runners.signed_connection import Channel, NotAuthentic, SignedConnection

START_SECONDS = 300.0
"""A healthy NCCL start can take a minute, and several may be under way at once."""
_RUN_AGENT = RemoteFunction(AGENT_MODULE, "run")
_SERVE_STORE = RemoteFunction(AGENT_MODULE, "serve_store")


@dataclass(frozen=True)
class Site:
    """Names the launchers that a pool's ranks are forked from."""

    launcher: str
    others: tuple[RemoteLauncher, ...] = ()
    """There is one for each further node."""
    host: str = ""
    """Those nodes reach this one at this address."""
    alike: bool = False
    """If true, every rank of a node is forked from one launcher. Only a diagnosis asks for that."""


def spread(ranks: int, nodes: int) -> list[int]:
    """Return how many ranks each node gets. They are spread evenly, so that even a small layout crosses nodes."""
    share, spare = divmod(ranks, nodes)
    return [share + 1 if node < spare else share for node in range(min(ranks, nodes))]


class RankProcesses:
    """Holds the running ranks of one pool, and their agents. It raises `HarnessError` if they do not start."""

    def __init__(self, site: Site, size: int, target: Target) -> None:
        self.ranks: dict[int, Channel] = {}
        self._pids: dict[int, int] = {}
        self._agents: list[Channel] = []
        self._store: Connection | None = None
        self._shares = spread(size, 1 + len(site.others))
        local = Launcher(site.launcher)
        path = local.folder / f"{uuid.uuid4().hex[:12]}.sock"
        try:
            with signed_connection.listen(site.host) if len(self._shares) > 1 else listen(str(path)) as listener:
                self._start_agents(local, site, listener, target)
                self._accept_ranks(listener, size)
        except (EOFError, OSError) as error:
            logs = self._logs()
            self.close()
            raise HarnessError(f"the ranks did not start: {error}\n{logs}\n{local.log()}") from error
        except BaseException:
            self.close()
            raise
        finally:
            path.unlink(missing_ok=True)

    def _start_agents(self, local: Launcher, site: Site, listener: socket.socket, target: Target) -> None:
        """Each agent leases its GPUs before the next is started, so that two pools never wait for each other."""
        address, store = listener.getsockname(), None
        if len(self._shares) > 1:
            self._store = local.fork(_SERVE_STORE, site.host)
            address, store = address[:2], self._store.recv()
        launchers: Sequence[Launcher | RemoteLauncher] = [local, *site.others]
        run_id = uuid.uuid4().hex
        for node, share in enumerate(self._shares):
            spec = AgentSpec(run_id, address, share, node, len(self._shares), store, site.alike)
            self._agents.append(launchers[node].fork(_RUN_AGENT, spec, target))
            if failure := self._agents[-1].recv():
                raise ConnectionError(failure)

    def _accept_ranks(self, listener: socket.socket, size: int) -> None:
        while len(self.ranks) < size:
            others = [channel.fileno() for channel in (*self._agents, *self.ranks.values())]
            if wait([listener, *others], START_SECONDS) != [listener]:
                raise ConnectionError("one died or hung")
            accepted = listener.accept()[0]
            try:
                channel: Channel = SignedConnection(accepted, True) if self._store else Connection(accepted.detach())
            except NotAuthentic:
                continue
            number, self._pids[number] = channel.recv()
            self.ranks[number] = channel
        for agent in self._agents:
            _ask(agent, "adopt")

    def _logs(self) -> str:
        logs = []
        for agent in self._agents:
            with contextlib.suppress(EOFError, OSError):
                logs.append(str(_ask(agent, "logs")))
        return "\n".join(logs)

    def examine(self, liveness: Mapping[int, Liveness]) -> RankReports:
        """Ask the agents for each rank's exit code and last output."""
        report: RankReports = {}
        for agent, share in zip(self._agents, self._shares, strict=True):
            numbers = range(len(report), len(report) + share)
            try:
                report |= _ask(agent, "examine", {n: (self._pids[n], liveness[n]) for n in numbers})
            except (EOFError, OSError) as error:
                raise HarnessError("torchrun's agent has gone; was it, or its node, killed?") from error
        return report

    @property
    def closed(self) -> bool:
        """Return whether `close` has been called."""
        return self._agents[0].closed

    def close(self) -> None:
        """Hang up on the agents, which makes them end their ranks."""
        for channel in (*self._agents, *self.ranks.values()):
            channel.close()
        if self._store is not None:
            self._store.close()


def _ask(agent: Channel, request: AgentRequest, argument: Any = None) -> Any:
    agent.send((request, argument))
    return agent.recv()
