"""Defines the one error for bad input."""

import difflib
import errno
from collections.abc import Collection, Iterable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""A write fails with one of these on a full disk, past a quota, or past a limit on the size of a file."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the next step."""


def cannot_write(what: object, error: OSError) -> InputError:
    """Return the error for a file that could not be written."""
    step = "Free some space, or write elsewhere." if error.errno in NO_ROOM else "Choose another folder."
    return InputError(f"cannot write {what}: {error.strerror}. {step}")


def not_ours(path: object) -> InputError:
    """Return the error for a file that would be replaced, and that clipcheck did not write."""
    return InputError(f"{path} would be replaced, and clipcheck did not write it. Choose another folder, or move it.")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean ...?' if one of the choices is close to the word, or else an empty string."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_names(where: object, what: str, names: Iterable[str], choices: Collection[str]) -> None:
    """Raise `InputError` for the first of the names that is not one of the choices."""
    for name in names:
        if name not in choices:
            step = f"Use: {', '.join(choices)}." if choices else "Leave it out."
            raise InputError(f"{where}: unknown {what} {name!r}.{suggest(name, choices)} {step}")
