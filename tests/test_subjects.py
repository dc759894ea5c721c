"""An `--impl` value is loaded and called in the right way, or refused with one clear message."""

import pytest

from clipcheck import subjects
from clipcheck.core.errors import InputError


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def clip(parameters): ...", r"signature is \(parameters\)"),
        ("def clip(parameters, max_norm, norm_type, group): ...", "group"),
        ("def clip(parameters, max_norm, pp_mesh): ...", "does not fit"),
        ("def clipp(parameters, max_norm, norm_type): ...", "Did you mean 'clipp'"),
        ("import no_such_package", "No module named 'no_such_package'"),
        ("def clip(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
        ("import os; os._exit(0)", "died"),
        ("clip = 3", "not a function"),
        ("class clip: ...", "subclass of clipcheck.Clipper"),
        ("async def clip(a, b, c): ...", "ordinary function"),
        ("import clipcheck\nclass clip(clipcheck.Clipper): ...", "abstract"),
        (
            "from clipcheck.adapters.control import Control\nclass clip(Control): limits = {'pipline': ''}",
            "'pipeline'",
        ),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_message(lab, tmp_path, source, cause):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        lab.host(f"{tmp_path}/mine.py:clip")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("troch", "Did you mean 'torch'"), ("x.py", "Name the function"), ("no/x.py:f", "no file")],
)
def test_unknown_names(name, cause):
    with pytest.raises(InputError, match=cause):
        subjects.resolve([name])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (a, b, c),
        lambda *args, **kwargs: (*args, *kwargs),
        lambda a, b, eps=0, norm_type=None: (a, b, norm_type),
        lambda a, norm_type, max_norm: (a, max_norm, norm_type),
    ],
)
def test_arguments_reach_the_right_parameters(function):
    class Context:
        pp_mesh = None

    assert subjects.adapt(function).make().clip("parameters", 1.0, 2.0, Context) == ("parameters", 1.0, 2.0)
