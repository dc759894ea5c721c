"""The docs agree with the product."""

import argparse
import re
import tomllib

import pytest

import clipcheck
from clipcheck import fuzzing
from clipcheck.adapters import ADAPTERS
from clipcheck.commands import options
from clipcheck.fixtures.plugin.options import add_options
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def missing(names, page):
    text = (ROOT / page).read_text()
    return [name for name in names if not re.search(rf"[`(/.]{re.escape(name)}[`) .]", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_every_page_option_name_and_adapter_is_documented():
    parser = argparse.ArgumentParser(add_help=False)
    add_options(parser.add_argument)
    assert missing([page.name for page in PAGES[1:]], "README.md") == []
    assert missing([*re.findall(r"--[\w-]+", parser.format_usage()), *clipcheck.__all__], "docs/commands.md") == []
    for add in (options.add_record_options, options.add_compare_options, options.add_parity_options):
        add((parser := argparse.ArgumentParser(add_help=False)).add_argument)
        assert missing(re.findall(r"--[\w-]+", parser.format_usage()), "docs/commands.md") == []
    fuzzing.add_options(parser := argparse.ArgumentParser(add_help=False))
    assert missing(re.findall(r"--[\w-]+", parser.format_usage()), "docs/commands.md") == []
    assert missing(ADAPTERS, "docs/frameworks.md") == []


def test_every_finding_has_a_row_and_is_run_without_clipcheck():
    scripts = sorted((ROOT / "findings").glob("*.py"))
    assert missing([script.name for script in scripts], "docs/findings.md") == []
    assert set(tomllib.loads((ROOT / "matrix/findings.toml").read_text())) == {script.stem for script in scripts}
    assert [script.name for script in scripts if "clipcheck" in script.read_text()] == []
