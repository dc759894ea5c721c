"""The docs agree with the product."""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import clipcheck
from clipcheck import fuzzing
from clipcheck.adapters import ADAPTERS
from clipcheck.commands import options
from clipcheck.fixtures.plugin.options import add_options
from tests.conftest import ROOT
from tests.recorded_jobs import LOOPBACK, VARIABLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
README = PAGES[0].read_text()


def missing(names, page):
    text = (ROOT / page).read_text()
    return [name for name in names if not re.search(rf"[`(/.]{re.escape(name)}[`) .]", text)]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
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


def test_the_code_names_only_pages_that_exist():
    search = ["git", "grep", "-oh", r"docs/[a-z-]*\.md", "--", ":!tests/formats"]
    named = subprocess.run(search, cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert [page for page in set(named) if not (ROOT / page).exists()] == []


def test_the_manual_stays_short():
    assert len(PAGES[1:]) <= 14 and sum(len(page.read_text().split()) for page in PAGES[1:]) <= 17_000


def commands_of_the_readme():
    """Return each command, with the lines that it is shown to print."""
    commands = []
    for kind, block in re.findall(r"(?s)```(sh|console)\n(.*?)```", README):
        for line in block.replace("\\\n", "").splitlines():
            if kind == "sh" or line.startswith("$ "):
                commands.append((line.removeprefix("$ ").partition("  #")[0].strip(), []))
            elif line not in ("", "..."):
                commands[-1][1].append(line)
    return commands


@pytest.mark.ranks
@pytest.mark.parametrize(("command", "shown"), commands_of_the_readme(), ids=lambda value: str(value)[:30])
def test_the_readmes_commands_run_and_print_what_it_shows(tmp_path, command, shown):
    """CI itself runs `make` and installs the checkout, so those two are only tried dry."""
    command = command.replace("make ", f"make --dry-run -C {ROOT} ").replace(
        "torchrun", f"torchrun {' '.join(LOOPBACK)}"
    )
    command = command.replace("install .", f"install --dry-run --no-deps --no-build-isolation {ROOT}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = VARIABLES | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == any(line.startswith("FAIL") for line in shown), done.stdout + done.stderr
    assert [line for line in shown if line.strip().removesuffix(" ...") not in done.stdout] == [], done.stdout
