"""Keeps results small in memory. Cases repeat most of their records, such as a check that holds bit for bit."""

import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from clipcheck.core.results import Result

_MOST_REMEMBERED = 10_000
_WHOLE = (
    *("id", "impl", "suite", "layout", "norm", "dtype", "features", "mesh", "expected"),
    *("norms", "logged", "coefficients", "failed", "diagnosis", "cause", "cause_detail", "reason", "unlock"),
)
_BY_MEMBER = ("before", "after", "params", "steps", "calls", "causes", "ranks")
_BY_NAME = ("checks", "first_step")
_bits_of = msgspec.msgpack.Encoder().encode


class SharedValues:
    """Gives equal parts of results one object."""

    def __init__(self) -> None:
        self._values: dict[str, dict[bytes, Any]] = {name: {} for name in (*_WHOLE, *_BY_MEMBER, *_BY_NAME)}

    def share(self, result: Result) -> Result:
        """Return an equal result."""
        fields: dict[str, Any] = {}
        for name, known in self._values.items():
            if not (value := getattr(result, name)):
                continue
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            if name in _BY_MEMBER:
                value = [known.setdefault(_bits_of(member), member) for member in value]
            elif name in _BY_NAME:
                value = {key: known.setdefault(_bits_of(check), check) for key, check in value.items()}
            else:
                value = known.setdefault(_bits_of(value), value)
            fields[name] = value
        return msgspec.structs.replace(result, **fields)


class PackedLines:
    """Lines of text, which are kept compressed."""

    _LINES_IN_A_BLOCK = 200

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._latest: list[str] = []

    def append(self, line: str) -> None:
        """Add a line, without its ending."""
        self._latest.append(line)
        if len(self._latest) == self._LINES_IN_A_BLOCK:
            self._blocks.append(zlib.compress("\n".join(self._latest).encode(), 1))
            self._latest = []

    def __iter__(self) -> Iterator[str]:
        for block in self._blocks:
            yield from zlib.decompress(block).decode().split("\n")
        yield from self._latest
