"""Reads the file in which users say where their plain shards lie, and how their names map."""

import dataclasses
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from clipcheck.core.declarations import Declarations, DeclaredShard, Rename
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.text_files import parse_nested, read_text

_HELP = "docs/recording.md describes the file."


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
    try:
        data = parse_nested(tomllib.loads, read_text(path), str(path))
        declared = msgspec.convert(data, Declarations)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line and run again.") from error
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}. {_HELP}") from error
    _check_keys(str(path), data, Declarations)
    for key, kind in (("shard", DeclaredShard), ("rename", Rename)):
        for number, table in enumerate(data.get(key, ()), 1):
            _check_keys(f"{path}, {key} {number}", table, kind)
    if declared == Declarations():
        raise InputError(f"{path} declares nothing. Give it a [mesh], a [[shard]] or a [[rename]]. {_HELP}")
    sizes = [*declared.mesh.values(), *(each.length for each in declared.shard if each.length is not None)]
    sizes += [each.fused for each in declared.shard]
    if min(sizes, default=1) < 1:
        raise InputError(f"{path} has a size of {min(sizes)}. Give each axis, `length` and `fused` at least 1.")
    for rule in declared.rename:
        try:
            re.sub(rule.pattern, rule.to, "")
        except (re.error, IndexError) as error:
            raise InputError(
                f"{path}: cannot rename {rule.pattern!r} to {rule.to!r}: {error}. "
                "Give a regular expression and its replacement, as Python's re.sub takes them."
            ) from error
    return declared


def _check_keys(where: str, table: dict[str, Any], kind: Any) -> None:
    keys = [field.name for field in dataclasses.fields(kind)]
    for key in table:
        if key not in keys:
            raise InputError(f"{where}: unknown key {key!r}.{suggest(key, keys)} The keys are {', '.join(keys)}.")
