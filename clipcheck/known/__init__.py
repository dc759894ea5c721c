"""Known failures: reading their files, and matching them against results. docs/ci.md has the format."""

from clipcheck.known.entries import Entry
from clipcheck.known.matching import Matcher
from clipcheck.known.reading import read_entries, read_shipped, shipped

__all__ = ["Entry", "Matcher", "read_entries", "read_shipped", "shipped"]
