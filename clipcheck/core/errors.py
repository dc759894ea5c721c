"""The one error for bad input."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the next step."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """' Did you mean ...?' if one of the choices is close, otherwise nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
