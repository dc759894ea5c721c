"""How earlier releases worded the messages that have since changed.

An entry's `message` may quote any release's wording. Whoever rewords a check's message or a result's trouble adds a
row here, so that the files which users have kept still match.
"""

import re
from typing import NamedTuple

from clipcheck.core.results import Result


class Rewording(NamedTuple):
    """One message as it is written now, and as an earlier release wrote it."""

    suites: tuple[str, ...]
    """The suites in which the earlier release used the other wording."""
    now: str
    """A regular expression."""
    earlier: str
    """Its replacement, which may refer to its groups."""


REWORDINGS = (
    Rewording(
        suites=("trained",),
        now=r"(the gradient of \S+ on rank \d+) became (?:None|torch\.\w+ of local shape \([\d, ]*\))",
        earlier=r"\1 vanished, or moved to other ranks",
    ),
    Rewording(suites=("trained",), now="it is no multiple of that", earlier="it is about nan times that"),
)


def wordings(result: Result) -> list[str]:
    """Return the result's trouble and messages as one text, followed by that text in each earlier wording."""
    text = " ".join([result.trouble, *(check.message for check in result.checks.values())])
    return [text, *(re.sub(row.now, row.earlier, text) for row in REWORDINGS if result.suite in row.suites)]
