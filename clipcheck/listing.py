"""What `clipcheck list` prints."""

import argparse
from collections.abc import Iterator

from clipcheck import subjects
from clipcheck.core import layouts
from clipcheck.core.features import FEATURES
from clipcheck.fixtures import registry
from clipcheck.fixtures.plugin.options import read_selection
from clipcheck.reports.summary_text import plural

TOPICS = ("impls", "layouts", "cases", "features")


def lines(options: argparse.Namespace) -> Iterator[str]:
    selection = read_selection(options)
    if options.topic == "cases":
        yield from (case.id for case in registry.all_cases(selection))
    if options.topic == "features":
        yield from (f"{name:22}{meaning}" for name, meaning in FEATURES.items())
    if options.topic in (None, "impls"):
        yield "Implementations:"
        for name, adapter in subjects.named_adapters().items():
            state = "installed" if subjects.is_installed(adapter) else f"not installed: {adapter.install}"
            yield f"  {name:20}{state}"
    if options.topic in (None, "layouts"):
        yield "Layouts (any other valid one works too):"
        yield from (f"  {layout!s:20}{plural(layout.ranks, 'rank')}" for layout in layouts.BUILT_IN)
