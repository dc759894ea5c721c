"""Lets the first node use the launchers of another."""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from clipcheck.core.rank_states import HarnessError
from clipcheck.runners import signed_connection
from clipcheck.runners.launcher import Launcher
from clipcheck.runners.signed_connection import Address, SignedConnection


@dataclass(frozen=True)
class RemoteLauncher:
    """Sends requests to a launcher on another node, through that node's gateway."""

    gateway: Address
    address: str
    """This is the launcher's address on its own node."""

    def fork(self, task: Callable[..., None], *args: Any) -> SignedConnection:
        """Run `task(connection, *args)` in a new child there, and return the other end of the connection."""
        try:
            connection = signed_connection.connect(self.gateway)
            connection.send((self.address, task, args))
        except OSError as error:
            raise HarnessError(f"the node at {self.gateway[0]} has gone: {error}") from error
        return connection


def open_gateway(host: str) -> Address:
    """Relay requests to this node's launchers until this process ends, and return the address that takes them."""
    listener = signed_connection.listen(host)

    def accept() -> None:
        while True:
            threading.Thread(target=_relay, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[:2]


def _relay(accepted: socket.socket) -> None:
    """Fork what is asked for, and pass messages both ways until either end hangs up."""
    with (
        contextlib.suppress(EOFError, OSError, HarnessError),
        contextlib.closing(SignedConnection(accepted, True)) as far,
    ):
        address, task, args = far.recv()
        with Launcher(address).fork(task, *args) as near:
            while True:
                source, sink = (near, far) if near.fileno() in wait([near.fileno(), far.fileno()]) else (far, near)
                sink.send_bytes(source.recv_bytes())
