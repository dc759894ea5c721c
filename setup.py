"""Refuses to build from a checkout that has no symbolic links. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

LINKS = ("clipcheck/fixtures", "clipcheck/reports", "clipcheck/runners", "clipcheck/suites")

if broken := [link for link in LINKS if not Path(link).is_dir()]:
    raise SystemExit(
        f"clipcheck cannot be built here: {', '.join(broken)} should be symbolic links to folders, and are not. "
        "git writes links as plain files where core.symlinks is off. Clone again with "
        "`git clone -c core.symlinks=true`. On Windows, turn on Developer Mode first."
    )

setup()
