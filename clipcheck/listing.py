"""What `clipcheck list` prints."""

import argparse
from collections.abc import Iterator, Mapping

from clipcheck import subjects
from clipcheck.core import layouts
from clipcheck.core.features import FEATURES
from clipcheck.fixtures import registry
from clipcheck.fixtures.plugin.options import read_selection
from clipcheck.reports.summary_text import plural

TOPICS = ("impls", "layouts", "cases", "features")


def _columns(rows: Mapping[str, str], indent: str = "") -> Iterator[str]:
    width = max(map(len, rows))
    for name, text in rows.items():
        yield f"{indent}{name:{width}}  {text}"


def lines(options: argparse.Namespace) -> Iterator[str]:
    """Yield the lines for the chosen topic or, without one, for the implementations and the layouts."""
    selection = read_selection(options)
    if options.topic == "cases":
        yield from (case.id for case in registry.all_cases(selection))
    if options.topic == "features":
        yield from _columns(FEATURES)
    if options.topic in (None, "impls"):
        states = {
            name: "installed" if subjects.is_installed(adapter) else f"not installed: {adapter.install}"
            for name, adapter in subjects.named_adapters().items()
        }
        yield "Implementations:"
        yield from _columns(states, indent="  ")
    if options.topic in (None, "layouts"):
        yield "Layouts (any other valid one works too):"
        yield from _columns({str(layout): plural(layout.ranks, "rank") for layout in layouts.BUILT_IN}, indent="  ")
