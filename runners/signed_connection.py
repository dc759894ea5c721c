"""Connects nodes. Every message is signed with the run's secret, and checked before it is unpickled.

Messages are not encrypted. The secret itself never travels: each node reads it from its environment.
"""

import hmac
import os
import pickle
import secrets
import socket
import struct
from multiprocessing.connection import Connection
from typing import Any

SECRET = "CLIPCHECK_SECRET"
_HANDSHAKE_SECONDS = 30
_BYTES = 32

Address = tuple[str, int]


class NotAuthentic(ConnectionError):
    """The other end does not hold the secret, or a message was changed, dropped or replayed."""


class SignedConnection:
    """Stands in for a `Connection`. Fresh nonces give each connection and direction a key of its own."""

    def __init__(self, connected: socket.socket, is_server: bool) -> None:
        self.local_host: str = connected.getsockname()[0]
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _keep_alive(connected)
        self._connection = Connection(os.dup(connected.fileno()))
        self._sent = self._received = 0
        with connected:
            try:
                _limit_reads(connected, _HANDSHAKE_SECONDS)
                self._shake_hands(is_server)
                _limit_reads(connected, 0)
            except (EOFError, OSError) as error:
                self._connection.close()
                raise NotAuthentic(f"the other end does not hold the same {SECRET}") from error

    def _shake_hands(self, is_server: bool) -> None:
        nonce = secrets.token_bytes(_BYTES)
        self._connection.send_bytes(nonce)
        other = self._connection.recv_bytes(_BYTES)
        if len(other) != _BYTES:
            raise NotAuthentic
        secret = os.fsencode(os.environ[SECRET])
        nonces = nonce + other if is_server else other + nonce
        server_key, client_key = (hmac.digest(secret, side + nonces, "sha256") for side in (b"server", b"client"))
        self._own_key = server_key if is_server else client_key
        self._other_key = client_key if is_server else server_key
        if not is_server:  # the client proves itself first, so a stranger gets nothing to guess against
            self.send_bytes(b"")
        self._receive(_BYTES)
        if is_server:
            self.send_bytes(b"")

    def send_bytes(self, payload: bytes) -> None:
        """Sign the bytes and send them."""
        self._connection.send_bytes(_tag(self._own_key, self._sent, payload) + payload)
        self._sent += 1

    def _receive(self, longest: int | None = None) -> bytes:
        frame = self._connection.recv_bytes(longest)
        tag, payload = frame[:_BYTES], frame[_BYTES:]
        if not hmac.compare_digest(tag, _tag(self._other_key, self._received, payload)):
            raise NotAuthentic("a message had the wrong signature")
        self._received += 1
        return payload

    def recv_bytes(self) -> bytes:
        """Return the next message's bytes, or raise `NotAuthentic` if its signature is wrong."""
        return self._receive()

    def send(self, value: Any) -> None:
        """Pickle the value, sign it and send it."""
        self.send_bytes(pickle.dumps(value, 5))

    def recv(self) -> Any:
        """Check the next message's signature, and return its unpickled value."""
        return pickle.loads(self._receive())

    def poll(self, timeout: float = 0.0) -> bool:
        """Return whether a message, or the end of the connection, arrives within the timeout."""
        return self._connection.poll(timeout)

    def fileno(self) -> int:
        """Return the socket's descriptor."""
        return self._connection.fileno()

    @property
    def closed(self) -> bool:
        """Return whether this end has been closed."""
        return self._connection.closed

    def close(self) -> None:
        """Close this end."""
        self._connection.close()


Channel = Connection | SignedConnection


def connect(address: Address) -> SignedConnection:
    """Return a connection to a server that has proved that it holds the secret."""
    return SignedConnection(socket.create_connection(address, _HANDSHAKE_SECONDS), is_server=False)


def listen(host: str, port: int = 0) -> socket.socket:
    """Return a TCP socket that listens at that address. Port 0 picks a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=256)


def _tag(key: bytes, number: int, payload: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "big") + payload, "sha256")


def _limit_reads(connected: socket.socket, seconds: int) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def _keep_alive(connected: socket.socket) -> None:
    """Probe an idle connection, so that a node that vanishes is noticed in about a minute."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
