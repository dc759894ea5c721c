"""Reads the file in which users say where their plain shards lie, and how their names map."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from clipcheck.core.declarations import Declarations, DeclaredShard, Rename
from clipcheck.core.errors import InputError, check_names
from clipcheck.core.text_files import convert, read_toml

_PAGE = "recording.md"


def read_declarations(*paths: Path) -> Declarations:
    """Return what some TOML files together declare, or raise `InputError`. The rules of the first come first."""
    joined = Declarations()
    for path in paths:
        declared = _read_file(path)
        if joined.mesh and declared.mesh and list(joined.mesh.items()) != list(declared.mesh.items()):
            raise InputError(f"{path} has another [mesh] than an earlier --declare. Give all the axes in one file.")
        joined = Declarations(
            joined.mesh or declared.mesh, joined.shard + declared.shard, joined.rename + declared.rename
        )
    return joined


def _read_file(path: Path) -> Declarations:
    data = read_toml(path)
    declared = convert(data, Declarations, path, _PAGE)
    check_names(path, "key", data, _keys(Declarations))
    for key, kind in (("shard", DeclaredShard), ("rename", Rename)):
        for number, table in enumerate(data.get(key, ()), 1):
            check_names(f"{path}, {key} {number}", "key", table, _keys(kind))
    if declared == Declarations():
        raise InputError(f"{path} declares nothing. Give it a [mesh], a [[shard]] or a [[rename]]. See docs/{_PAGE}.")
    sizes = [*declared.mesh.values(), *(shard.length for shard in declared.shard if shard.length is not None)]
    sizes += [shard.fused for shard in declared.shard]
    if min(sizes, default=1) < 1:
        raise InputError(f"{path} has a size of {min(sizes)}. Give shard axis, `length` and `fused` at least 1.")
    for rule in declared.rename:
        try:
            re.sub(rule.pattern, rule.to, "")
        except (re.error, IndexError) as error:
            raise InputError(
                f"{path}: cannot rename {rule.pattern!r} to {rule.to!r}: {error}. "
                "Give a regular expression and its replacement, as Python's re.sub takes them."
            ) from error
    return declared


def _keys(kind: Any) -> list[str]:
    """Return the fields of a dataclass. A job's processes load these types, so they cannot be msgspec's Structs."""
    return [field.name for field in dataclasses.fields(kind)]
