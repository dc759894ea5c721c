"""What `clipcheck list` prints."""

import argparse
import sys
from collections.abc import Iterator, Mapping

from clipcheck import subjects
from clipcheck.core import layouts
from clipcheck.core.features import FEATURES
from clipcheck.fixtures import registry
from clipcheck.fixtures.plugin.options import read_selection
from clipcheck.reports.summary_text import plural

TOPICS = ("impls", "layouts", "cases", "features")


def _columns(rows: Mapping[str, str], indent: str = "") -> Iterator[str]:
    width = max(map(len, rows), default=0)
    for name, text in rows.items():
        yield f"{indent}{name:{width}}  {text}"


def lines(options: argparse.Namespace) -> Iterator[str]:
    """Yield the lines for the chosen topic or, without one, for the implementations and the layouts."""
    selection = read_selection(options)
    if options.topic == "cases":
        yield from (case.id for case in registry.all_cases(selection, options.trainer))
        if selection.profile == "quick" and not options.trainer:
            print("clipcheck list: these are a clip function's cases. --trainer lists a trainer's.", file=sys.stderr)
    if options.topic == "features":
        yield from _columns(FEATURES)
    if options.topic in (None, "impls"):
        states = {
            name: "installed" if subjects.is_installed(adapter) else f"not installed: {adapter.install}"
            for name, adapter in subjects.named_adapters().items()
        }
        states |= {name: f"refused, since it names both {both}" for name, both in subjects.clashes().items()}
        yield "Implementations:"
        yield from _columns(states, indent="  ")
    if options.topic in (None, "layouts"):
        yield "Layouts (any other valid one works too):"
        held = filter(selection.holds, layouts.BUILT_IN)
        yield from _columns({str(layout): plural(layout.ranks, "rank") for layout in held}, indent="  ")
