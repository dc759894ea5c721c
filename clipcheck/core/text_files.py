"""The one place that reads users' text files, and that replaces a file whole."""

import contextlib
import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from clipcheck.core.errors import InputError, cannot_write

T = TypeVar("T")

MIB = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path, most_bytes: int = 64 * MIB) -> str:
    """Return the text of a UTF-8 file, which may have a byte order mark and any kind of line ending."""
    return "".join(read_lines(path, most_bytes))


def read_lines(path: Path, most_bytes: int) -> Iterator[str]:
    """Yield the lines of such a file, with their endings."""
    too_large = f"{path} is larger than the limit of {most_bytes // MIB:,} MiB. Check the path, or split the file."
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(too_large)
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            number, left = 0, most_bytes  # a pipe or a device does not tell its size
            while line := file.readline(left + 1):
                number, left = number + 1, left - len(line)
                if left < 0:
                    raise InputError(too_large)
                if not line.isascii() and _UNDECODED.search(line):
                    raise InputError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
                yield line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Return the tables of a TOML file."""
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend it and run again.") from error


def convert(table: Any, kind: type[T], where: object, page: str) -> T:
    """Return a table of a user's file as that type. If it does not fit, the error points to a page of the docs."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}. Mend it as docs/{page} describes.") from error


def write_whole(path: Path, pieces: Iterable[str]) -> None:
    """Write all of a file or, as on a full disk, leave it as it was. An earlier file's permissions are kept."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(pieces)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
