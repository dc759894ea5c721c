"""`clipcheck compare`: judges recordings, each by itself and against the first."""

import argparse
import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from clipcheck import known
from clipcheck.commands import reporting
from clipcheck.core.errors import InputError
from clipcheck.core.memory import without_collections
from clipcheck.recording.reading import read_recording
from clipcheck.recording.together import judge
from clipcheck.reports import writing


@without_collections()
def compare(options: argparse.Namespace) -> int:
    """Judge the recordings, and return the exit code."""
    entries = known.read_entries(options.known)
    paths = [options.reference, *options.others]
    writing.check_replaceable(options.report_dir)
    recordings = [read_recording(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    for recording in recordings:
        declared = recording.settings
        settings = dataclasses.replace(
            declared, clip=options.clip or declared.clip, policies=(*declared.policies, *options.policy)
        )
        recording.launches[0] = dataclasses.replace(recording.launches[0], settings=settings)
    return reporting.report(judge(recordings), options.report_dir, entries, options.words, options.bitwise)


def _names(paths: Sequence[Path]) -> list[str]:
    """Return the names of the folders, with as much of their paths as tells them apart."""
    resolved = [path.resolve() for path in paths]
    if len(set(resolved)) < len(resolved):
        (twice, _), *_ = Counter(resolved).most_common()
        raise InputError(f"{twice} is given twice. Give each recording once.")
    names = [path.name for path in resolved]
    alike = [path for path in resolved if names.count(path.name) > 1]
    return [str(path.relative_to(os.path.commonpath(alike))) if path in alike else path.name for path in resolved]
