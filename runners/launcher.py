"""A launcher is a process that forks a child for each request. It has imported torch, so its children need not.

Requests arrive on a Unix socket in a folder that only this user can enter. Every descendant holds the
read end of one pipe, the lifeline, and ends itself when the process that started the launcher has gone.

Forked processes share a hash seed and an address space, and the ranks of a real job do not. So a launcher has
siblings: other interpreters with the same imports, each with a seed and addresses of its own.
"""

import contextlib
import gc
import importlib
import itertools
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Sequence
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from clipcheck.core.rank_states import HarnessError
from clipcheck.runners import devices

T = TypeVar("T")

HASH_SEEDS = (3, 266, 431, 465)
"""Among these seeds, a set of any two axis names, or of "dense" and "expert" and the like, has both orders."""
AGENT_MODULE = "clipcheck.runners.agent"
"""A launcher's children run this module's functions, so it is imported before they are forked."""
_IMPORT_SECONDS = 600.0
_LONGEST_FOLDER = 70  # a socket's whole path must fit in about 100 bytes
_lifeline = -1
_folder = Path()
_address = ""
_launcher_pid = -1
_held_blocks: list[bytes] = []


class PreloadError(Exception):
    """The function given to `Launcher.derive` raised, hung or killed its process."""


class Launcher:
    """Sends requests to a launcher. Any process of this user can make such a handle from the address."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.folder = Path(address).parent
        self._session: Connection | None = None

    def family(self) -> list["Launcher"]:
        """Return this launcher and its siblings."""
        addresses = (_sibling_address(self.address, index) for index in itertools.count())
        return list(map(Launcher, itertools.takewhile(os.path.exists, addresses))) or [self]

    def fork(self, task: Callable[..., None], *args: Any) -> Connection:
        """Run `task(connection, *args)` in a new child, and return the other end of the connection."""
        try:
            connection = Client(self.address, "AF_UNIX")
            connection.send((task, args))
        except OSError as error:
            raise HarnessError(f"the launcher has gone: {error}\n{self.log()}") from error
        return connection

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Evaluate a function in a long-lived child, which has the launcher's imports."""
        if self._session is None:
            self._session = self.fork(_answer_calls)
        try:
            self._session.send((function, args))
            ok, value = _receive(self._session)
        except (EOFError, OSError) as error:
            self.close()
            raise HarnessError(f"{function.__name__} did not return\n{self.log()}") from error
        if not ok:
            raise HarnessError(value)
        return value

    def derive(self, preload: Callable[..., T], *args: Any) -> tuple["Launcher", T]:
        """Fork a family of launchers that have also run `preload`. Return the first, with what `preload` returned."""
        address = str(self.folder / f"{uuid.uuid4().hex[:12]}.sock")
        with contextlib.ExitStack() as stack:
            connections = [
                stack.enter_context(member.fork(_become_launcher, _sibling_address(address, index), preload, args))
                for index, member in enumerate(self.family())
            ]
            try:
                answers = list(map(_receive, connections))
            except (EOFError, OSError) as error:
                raise PreloadError(f"the process died or hung while importing\n{self.log()}") from error
        for ok, value in answers:
            if not ok:
                raise PreloadError(value)
        return Launcher(address), answers[0][1]

    def end(self) -> None:
        """End a family of launchers that `derive` made. They otherwise hold their memory until the run is over."""
        for member in self.family():
            member.fork(_end_launcher).close()

    def log(self) -> str:
        """Return the end of what the launchers have printed."""
        return read_tail(self.folder / "launcher.log")

    def close(self) -> None:
        """End the child that `call` uses. The launcher itself goes on."""
        if self._session is not None:
            self._session.close()
            self._session = None


class RootLauncher(Launcher):
    """Starts the first launcher and its siblings, and ends them and all their descendants on `close`."""

    def __init__(self, imports: Sequence[str] = (), on_loopback: bool = True, ranks: int = len(HASH_SEEDS)) -> None:
        """`ranks` is the size of the largest pool to come, which needs no more launchers than that."""
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER - len("/clipcheck-12345678")
        folder = Path(tempfile.mkdtemp(prefix="clipcheck-", dir=None if short else "/tmp"))
        super().__init__(str(folder / "root.sock"))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {
            **os.environ,
            **({"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} if on_loopback else {}),
            **devices.ENVIRONMENT,
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        program = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.main(*sys.argv[1:3])"
        self._processes = []
        for index, seed in enumerate(HASH_SEEDS[:ranks]):
            with listen(_sibling_address(self.address, index)) as listener, (folder / "launcher.log").open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-c", program, str(listener.fileno()), " ".join(imports), *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[listener.fileno()],
                    env={**environment, "PYTHONHASHSEED": str(seed)},
                    start_new_session=True,
                )
            self._processes.append(process)

    def close(self) -> None:
        """End every launcher and all their descendants, and remove the run's folder."""
        super().close()
        for process in self._processes:
            assert process.stdin is not None
            process.stdin.close()
        for process in self._processes:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _sibling_address(address: str, index: int) -> str:
    return f"{address}{index}" if index else address


def parent_launcher() -> Launcher:
    """Return the launcher that this process descends from."""
    return Launcher(_address)


def read_tail(path: Path, size: int = 6000) -> str:
    """Return the last `size` bytes of a file as text, or an empty string if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size).decode(errors="replace").strip()
    except OSError:
        return ""


def lifeline() -> int:
    """Return a descriptor that becomes readable once the run is over, however it ended."""
    return _lifeline


def run_folder() -> Path:
    """Return the private folder that is removed when the run is over. Only a launcher's descendants know it."""
    return _folder


def shift_addresses(seed: str) -> None:
    """Hold some blocks of each of Python's small sizes, so that later objects lie elsewhere than under another seed.

    A set of objects is ordered by the low bits of their addresses, which the system does not randomise.
    """
    chance = random.Random(seed)
    _held_blocks.extend(bytes(size) for size in range(8, 512, 16) for _ in range(chance.randrange(64)))


def end_group() -> NoReturn:
    """End this process and whatever it started."""
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("SIGKILL returned")


def main(descriptor: str, imports: str) -> NoReturn:
    """Become a launcher: import torch and the named modules, then serve the listening socket `descriptor`."""
    global _lifeline, _folder
    _lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    listener = socket.socket(fileno=int(descriptor))
    _folder = Path(listener.getsockname()).parent
    _end_with_run(lambda: shutil.rmtree(_folder, ignore_errors=True), grace=0.2)
    gc.disable()
    shift_addresses(os.environ["PYTHONHASHSEED"])
    from clipcheck import torch_private  # this imports torch, which only the launcher's own process may do

    torch_private.import_dynamo()  # or every rank would import it for itself
    for module in (AGENT_MODULE, *imports.split()):
        importlib.import_module(module)
    _serve(listener)


def listen(address: str) -> socket.socket:
    """Return a Unix socket that listens at the address."""
    return socket.create_server(address, family=socket.AF_UNIX, backlog=128)


def _receive(connection: Connection) -> Any:
    if not connection.poll(_IMPORT_SECONDS):
        raise TimeoutError(f"no answer in {_IMPORT_SECONDS:.0f} s")
    return connection.recv()


def _end_with_run(clean_up: Callable[[], None] = lambda: None, grace: float = 0.1) -> None:
    """End this process group when the run is over. The grace lets children go first, and be reaped."""

    def watch() -> None:
        select.select([_lifeline], [], [])
        time.sleep(grace)
        clean_up()
        end_group()

    threading.Thread(target=watch, daemon=True).start()


def _serve(listener: socket.socket) -> NoReturn:
    global _address, _launcher_pid
    _address, _launcher_pid = listener.getsockname(), os.getpid()
    gc.freeze()  # the collector would otherwise touch, and so copy, every page in every child
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with Connection(listener.accept()[0].detach()) as connection:
            sys.stdout.flush()
            if os.fork() == 0:
                listener.close()
                _run_task(connection)


def _run_task(connection: Connection) -> NoReturn:
    os.setsid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        task, args = connection.recv()
        task(connection, *args)
    except BaseException:
        traceback.print_exc()
    end_group()


def _end_launcher(_: Connection) -> None:
    os.kill(_launcher_pid, signal.SIGKILL)


def _answer_calls(connection: Connection) -> None:
    _end_with_run(grace=0)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args = connection.recv()
            try:
                connection.send((True, function(*args)))
            except Exception:
                connection.send((False, traceback.format_exc()))


def _become_launcher(connection: Connection, address: str, preload: Callable[..., Any], args: tuple) -> None:
    _end_with_run()
    try:
        value = preload(*args)
    except BaseException as error:
        connection.send((False, str(error) if isinstance(error, PreloadError) else traceback.format_exc()))
        return
    listener = listen(address)
    connection.send((True, value))
    connection.close()
    _serve(listener)
