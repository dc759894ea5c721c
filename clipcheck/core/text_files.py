"""The one place that reads users' text files."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from clipcheck.core.errors import InputError

MIB = 1 << 20
DEEPEST = 100
"""Lists and tables may lie this many levels inside one another."""


def read_text(path: Path, most_bytes: int = 64 * MIB) -> str:
    """Return the text of a UTF-8 file, which may have a byte order mark and any kind of line ending."""
    try:
        with path.open("rb") as file:
            is_too_large = path.stat().st_size > most_bytes
            data = b"" if is_too_large else file.read(most_bytes + 1)  # a pipe does not tell its size
        if is_too_large or len(data) > most_bytes:
            raise InputError(
                f"{path} is larger than the limit of {most_bytes // MIB:,} MiB. Check the path, or split the file."
            )
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8. If PowerShell's `>` wrote it, it is "
            "UTF-16: convert it with `iconv -f UTF-16 -t UTF-8`, or write it with `| Set-Content -Encoding utf8 FILE`."
        ) from error


def parse_nested(parse: Callable[[str], Any], text: str, where: str) -> Any:
    """Return what a parser of JSON or TOML makes of the text, or raise `InputError` if that is nested too deeply."""
    refusal = f"{where} is nested deeper than the limit of {DEEPEST} levels. Check that it is the right file."
    try:
        value = parse(text)
    except RecursionError:
        raise InputError(refusal) from None
    level = [value]
    for _ in range(DEEPEST):
        items = (item for each in level if isinstance(each, dict | list) for item in _items(each))
        level = [item for item in items if isinstance(item, dict | list)]
        if not level:
            return value
    raise InputError(refusal)


def _items(nested: dict | list) -> Iterable[Any]:
    return nested.values() if isinstance(nested, dict) else nested
