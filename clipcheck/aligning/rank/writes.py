"""Keeps a trial away from the user's files.

What the job writes lies in a private tree, under the same path, where it and its other ranks find it again.
What it deletes or renames only seems to be gone. So a trial replaces no checkpoint, and leaves none that a later run
would resume from. This covers Python's own functions, and the writers of torch, safetensors and tokenizers.

Until it starts to train, the job really makes new files, since other programs may have to read those. Only the files
that were there before it are guarded then.
"""

import builtins
import errno
import functools
import io
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from clipcheck.core.importing import after_import

VARIABLE = "CLIPCHECK_DIVERTED_TO"
"""Processes that a rank starts find the private tree in this variable."""

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "HF_HOME")
_CACHES = ("~/.triton", "~/.cache/torch_extensions", "~/.cache/huggingface", "/proc", "/sys")
"""Compilers and other programs read what is written there."""
_NATIVE_WRITERS = (
    ("torch._C", "PyTorchFileWriter", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
    ("tokenizers", "Tokenizer.save", 1),
    ("tokenizers", "models.Model.save", 1),
)
"""Each is a module, a function in it, and which of its arguments is the path."""
_NOTHING_TO_LOSE = ("", ".lock", ".pid", ".tmp")
"""Before training, a script removes stale files with such suffixes, as that of a rendezvous, for native code's sake."""
_READERS = ("stat", "lstat", "access", "chmod", "utime", "scandir", "readlink", "listxattr")
_real = {name: getattr(os, name) for name in ("open", "lstat", "listdir", "mkdir", "replace", "unlink", "rmdir")}
_real_open, _real_rmtree = io.open, shutil.rmtree


def _exists(path: Any) -> bool:
    try:
        _real["lstat"](path)
    except (OSError, TypeError, ValueError):
        return False
    return True


def _is_within(path: str, folders: set[str]) -> bool:
    return path in folders or any(str(parent) in folders for parent in Path(path).parents)


def _holds_data_from_before(path: str, started: float) -> bool:
    try:
        status = _real["lstat"](path)
        if stat.S_ISDIR(status.st_mode):
            return any(_holds_data_from_before(f"{path}/{name}", started) for name in _real["listdir"](path))
    except OSError:
        return False
    return status.st_size > 0 and status.st_ctime < started and Path(path).suffix not in _NOTHING_TO_LOSE


class _Tree:
    """Says where each of the job's paths really lies."""

    def __init__(self, root: Path, launch: Path) -> None:
        self._root, self._temporary = str(root), tempfile.gettempdir()
        caches = [*filter(None, map(os.environ.get, _CACHE_VARIABLES)), *_CACHES]
        self._free = {str(root.parent.parent), str(launch), *(str(Path(cache).expanduser()) for cache in caches)}
        self._started = min((path.stat().st_mtime for path in root.parent.glob("*")), default=time.time())
        self.is_training = False

    def _is_removed(self, real: str) -> bool:
        """The marks lie on disk, so that all ranks agree on them."""
        if not _exists(f"{self._root}/removed"):
            return False
        return any(_exists(f"{self._root}/removed{path}.removed") for path in (real, *Path(real).parents))

    def _note_removed(self, real: str) -> None:
        mark = Path(f"{self._root}/removed{real}.removed")
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def _guarded(self, path: Any) -> tuple[str, str] | None:
        """As `_locate`, for a path that is about to be changed."""
        located = self._locate(path)
        if located is None or self.is_training:
            return located
        real, private = located
        is_diverted = self._is_removed(real) or (_exists(private) and not _exists(f"{private}/."))
        return located if is_diverted or _holds_data_from_before(real, self._started) else None

    def _locate(self, path: Any) -> tuple[str, str] | None:
        """Return the user's path and the private one, or None if the job may write there."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        real = os.path.normpath(Path(os.fsdecode(path)).absolute())
        is_device = real.startswith("/dev/") and not real.startswith("/dev/shm/")
        if is_device or real.startswith(f"{self._temporary}/torchinductor_") or _is_within(real, self._free):
            return None
        return real, f"{self._root}/files{real}"

    def for_reading(self, path: Any) -> Any:
        """Return the private path if the job has written or removed it. A folder of the user's stays the user's."""
        if not _exists(self._root) or (located := self._locate(path)) is None:
            return path
        real, private = located
        if self._is_removed(real):
            return private
        return private if _exists(private) and not (_exists(real) and _exists(f"{private}/.")) else path

    def for_writing(self, path: Any) -> Any:
        """Return the private path, whose folder then exists."""
        if (located := self._guarded(path)) is None:
            return path
        Path(located[1]).parent.mkdir(parents=True, exist_ok=True)
        return located[1]

    def _for_opening(self, path: Any, truncates: bool, creates: bool) -> Any:
        if truncates:
            return self.for_writing(path)
        existing = self.for_reading(path)
        return self.for_writing(path) if creates and not _exists(existing) else existing

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """As `open`. A file that exists may be appended to, as a log is."""
        if not kwargs.get("opener"):  # that calls `os.open` itself
            file = self._for_opening(file, "w" in mode, "a" in mode or "x" in mode)
        return _real_open(file, mode, *args, **kwargs)

    def open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        """As `os.open`."""
        if dir_fd is None:
            path = self._for_opening(path, bool(flags & os.O_TRUNC), bool(flags & os.O_CREAT))
        return _real["open"](path, flags, mode, dir_fd=dir_fd)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        """As `os.mkdir`."""
        existing = self.for_reading(path)
        _real["mkdir"](existing if _exists(existing) else self.for_writing(path), mode, dir_fd=dir_fd)

    def listdir(self, path: Any = ".") -> list[Any]:
        """As `os.listdir`, with the names of both trees."""
        names = _real["listdir"](self.for_reading(path))
        if not _exists(self._root) or (located := self._locate(path)) is None or isinstance(path, bytes):
            return names
        real, private = located
        written = _real["listdir"](private) if _exists(private) else []
        return list(dict.fromkeys([*(name for name in names if not self._is_removed(f"{real}/{name}")), *written]))

    def remove(self, remove: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """As a function that removes a file or a folder."""
        located = None if kwargs.get("dir_fd") is not None else self._guarded(path)
        if located is None:
            return remove(path, *args, **kwargs)
        real, private = located
        is_the_users = _exists(real) and not self._is_removed(real)
        if _exists(private) or not is_the_users:
            remove(private, *args, **kwargs)
        if is_the_users:
            self._note_removed(real)

    def rename(self, source: Any, target: Any, **kwargs: Any) -> None:
        """As `os.replace`. A file of the user's stays where it is, and an empty one stands for it."""
        located, is_target_guarded = self._guarded(source), self._guarded(target) is not None
        if located is not None and _exists(located[0]) and not self._is_removed(located[0]):
            stand_in = Path(self.for_writing(source))
            if Path(located[0]).is_dir():
                stand_in.mkdir(exist_ok=True)
            else:
                stand_in.touch()
            self._note_removed(located[0])
        source, target = self.for_reading(source), self.for_writing(target)
        try:
            _real["replace"](source, target, **kwargs)
        except OSError as error:  # only one of the two lies in the private tree, which may be on another disk
            if error.errno != errno.EXDEV or (located is not None) == is_target_guarded:
                raise
            is_folder = Path(source).is_dir()
            (shutil.copytree if is_folder else shutil.copy)(source, target)
            (_real_rmtree if is_folder else _real["unlink"])(source)

    def watch(self, event: str, args: tuple[Any, ...]) -> None:
        """Let the job use its new temporary files, and stop a function that it took from `os` before the diversion."""
        if (
            event in ("tempfile.mkdtemp", "tempfile.mkstemp")
            and str(Path(os.fsdecode(args[0])).parent) == self._temporary
        ):
            self._free.add(os.fsdecode(args[0]))
        paths: tuple[Any, ...] = ()
        if (event == "open" and args[2] & os.O_TRUNC and not _is_diverting_opener(args)) or (
            event in ("os.remove", "os.rmdir", "shutil.rmtree") and args[1] in (None, -1)
        ):
            paths = args[:1]
        elif event == "os.rename" and "__pycache__" not in str(args[1]):
            paths = args[:2]
        for located in filter(None, map(self._guarded, paths)):
            if _exists(located[0]):
                raise PermissionError(f"clipcheck does not let a trial run replace or delete {located[0]}")


def _is_diverting_opener(args: tuple[Any, ...]) -> bool:
    """`open` names the path before it gives it to an opener, which may yet divert it."""
    return args[1] is not None and sys._getframe(2).f_code is _Tree.open.__code__


def _with_path(function: Callable[..., Any], position: int, locate: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def located(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and kwargs.get("dir_fd") is None:
            args = (*args[:position], locate(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return located


def divert(root: Path, launch: Path) -> None:
    """Send all this process's writes to the tree under `root`, for good. The recorder's go to `launch` as ever."""
    guard(root, launch).is_training = True
    os.environ[VARIABLE] = str(root)


@functools.cache
def guard(root: Path, launch: Path) -> _Tree:
    """Send there the writes that would replace or delete a file that is older than all that lies beside `root`."""
    tree = _Tree(root, launch)
    for module in (builtins, io):
        vars(module).update(open=tree.open)
    for name in filter(vars(os).get, _READERS):
        setattr(os, name, _with_path(getattr(os, name), 0, tree.for_reading))
    for name in ("link", "symlink"):
        setattr(os, name, _with_path(getattr(os, name), 1, tree.for_writing))
    unlink = functools.partial(tree.remove, _real["unlink"])
    vars(os).update(unlink=unlink, remove=unlink, rmdir=functools.partial(tree.remove, _real["rmdir"]))
    vars(os).update(open=tree.open_descriptor, mkdir=tree.mkdir, listdir=tree.listdir)
    vars(os).update(rename=tree.rename, replace=tree.rename)
    vars(shutil).update(rmtree=functools.partial(tree.remove, _real_rmtree))
    sys.addaudithook(tree.watch)

    def divert_writer(name: str, position: int, module: ModuleType) -> None:
        *parents, function = name.split(".")
        owner = functools.reduce(getattr, parents, module)
        if hasattr(owner, function):  # not every release has each
            setattr(owner, function, _with_path(getattr(owner, function), position, tree.for_writing))

    for module_name, name, position in _NATIVE_WRITERS:
        after_import(module_name, functools.partial(divert_writer, name, position))
    return tree
