"""What is built from a checkout, with and without its symbolic links."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from setuptools import find_packages

from tests.conftest import ROOT

LINKS = [path.relative_to(ROOT) for path in (ROOT / "clipcheck").iterdir() if path.is_symlink()]


@pytest.fixture
def checkout(tmp_path):
    """A copy of all that a build reads."""
    for folder in ("clipcheck", *(link.name for link in LINKS)):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    return tmp_path


def build(checkout):
    program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return subprocess.run([sys.executable, "-c", program], cwd=checkout, capture_output=True, text=True)


def test_the_package_list_names_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted(find_packages(ROOT, include=["clipcheck", "clipcheck.*"]))


def test_the_wheel_has_every_file(checkout):
    folders = [checkout / "clipcheck", *(checkout / link for link in LINKS)]
    files = {path.relative_to(checkout).as_posix() for each in folders for path in each.rglob("*") if path.is_file()}
    done = build(checkout)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next((checkout / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("clipcheck/")} == files


def test_a_checkout_without_symbolic_links_fails_to_build_and_says_why(checkout):
    for link in LINKS:  # as git writes them where core.symlinks is off
        target = (checkout / link).readlink()
        (checkout / link).unlink()
        (checkout / link).write_text(str(target))
    done = build(checkout)
    assert done.returncode != 0 and "git clone -c core.symlinks=true" in done.stderr
    assert [link for link in LINKS if str(link) not in done.stderr] == []
    assert not list(checkout.glob("dist/*.whl"))


def test_installing_never_replaces_torch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [name for name in dependencies if name.startswith("torch")] == []
