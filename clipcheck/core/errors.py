"""Defines the one error for bad input."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the next step."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean ...?' if one of the choices is close to the word, or else an empty string."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
