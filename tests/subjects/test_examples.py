"""The examples in docs/test-your-framework.md work as printed."""

import re

import pytest

from clipcheck import subjects
from clipcheck.adapters import ADAPTERS
from clipcheck.core.errors import InputError
from tests.conftest import ROOT, cases

PAGE = (ROOT / "docs/test-your-framework.md").read_text()


@pytest.mark.parametrize(
    ("file", "layout", "profile"),
    [("my_function.py", "tp2", "quick"), ("my_clipper.py", "pp2", "default"), ("my_trainer.py", "ddp2", "default")],
)
def test_the_example_passes(lab, tmp_path, file, layout, profile):
    (tmp_path / file).write_text(re.search(rf"```python\n(# {file}\n.*?)```", PAGE, re.DOTALL)[1])
    impl = f"{tmp_path}/" + re.search(rf"--impl ({file}:\w+)", PAGE)[1]
    chosen = cases("trained/*" if "trainer" in file else "*", layout=layout, profile=profile)
    results = [lab.run(impl, case) for case in chosen]
    assert [(r.id, r.failed, r.trouble) for r in results if r.status not in ("pass", "unsupported")] == []
    assert sum(result.status == "pass" for result in results) > 10


def test_an_entry_point_gives_an_adapter_a_name(tmp_path, monkeypatch):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    group = re.search(r'entry-points\."(.*)"', PAGE)[1]
    (info / "entry_points.txt").write_text(f"[{group}]\nmine = my_package.testing:MyClipper\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert subjects.Subject("mine", "my_package.testing:MyClipper") in subjects.resolve(["all"])


def test_a_framework_that_is_not_installed_gives_its_install_command():
    with pytest.raises(InputError, match="pip install megatron-core"):
        subjects.resolve(["megatron"])


@pytest.mark.parametrize("name", ADAPTERS)
def test_every_adapter_exists_and_is_in_the_matrix(name):
    module, _, attribute = ADAPTERS[name].target.partition(":")
    assert f"class {attribute}(" in (ROOT / f"{module.replace('.', '/')}.py").read_text()
    assert any(f'"{name}"' in path.read_text() for path in (ROOT / "matrix/environments").glob("*.toml"))
