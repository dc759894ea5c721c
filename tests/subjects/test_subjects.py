"""An `--impl` value is loaded and called in the right way, or refused with one clear message."""

import functools
import subprocess
import sys
import types

import pytest

import clipcheck
from clipcheck import cli, repro, subjects
from clipcheck.core.errors import InputError
from clipcheck.core.results import ImplRecord, Run
from tests import samples
from tests.conftest import ROOT

CONTEXT = types.SimpleNamespace(pp_mesh=None)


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


def with_eps(parameters, max_norm, eps=1e-6, p=2.0):
    assert eps < 1e-5
    return parameters, max_norm, p


@functools.wraps(with_eps)
def wrapped_by_other_names(a, b, c):
    return with_eps(a, b, p=c)


@functools.wraps(with_eps)
def wrapped_blindly(*args, **kwargs):
    return with_eps(*args, **kwargs)


class Swapped(clipcheck.Clipper):
    eps = 1e-8

    def clip(self, ctx, params, *, order, clip_norm):
        assert ctx is CONTEXT
        return params, clip_norm, order


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (a, b, c),
        lambda p, m, n: (p, m, n),
        lambda p, m, eps=0, ord=2: (p, m, ord),
        lambda *args, **kwargs: (*args, *kwargs),
        lambda a, b, eps=0, norm_type=None: (a, b, norm_type),
        lambda a, norm_type, max_norm: (a, max_norm, norm_type),
        lambda params, p, max_grad_norm: (params, max_grad_norm, p),
        lambda max_value, order, parameters: (parameters, max_value, order),
        lambda *, params, clip_norm, ord: (params, clip_norm, ord),
        lambda parameters, max_norm, p, /: (parameters, max_norm, p),
        lambda parameters, max_norm, norm_type, clip_value=None, p=None: (parameters, max_norm, norm_type),
        lambda parameters, max_norm, kind=2.0, p=0.5: (parameters, max_norm, kind),
        with_eps,
        functools.partial(with_eps, eps=1e-8),
        wrapped_by_other_names,
        wrapped_blindly,
        Swapped,
        Swapped(),
    ],
)
def test_arguments_reach_the_right_parameters(function):
    assert subjects.adapt(function).make().clip("parameters", 1.0, 3.0, CONTEXT) == ("parameters", 1.0, 3.0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda parameters, max_norm, eps=1e-6: 0, "eps, in its place, is something else"),
        (lambda parameters, max_norm, eps: 0, "eps, in its place"),
        (lambda parameters, max_norm, guard=1e-6, **kwargs: 0, "guard, in its place"),
        (lambda parameters, max_norm, group=None: 0, "group, in its place"),
        (lambda parameters, max_norm, skip=False: 0, "skip, in its place"),
        (lambda parameters, max_norm, foreach=None: 0, "foreach, in its place"),
        (lambda parameters, p, other: 0, "p, in its place"),
        (lambda parameters, max_norm, p=2, ord=2: 0, "both p and ord"),
        (lambda parameters, max_norm, a=None, b=2.0: 0, "both a and b"),
        (lambda parameters, p=2, max_norm=1, /, **kwargs: 0, "positional-only"),
    ],
)
def test_a_signature_that_leaves_doubt_is_refused(function, cause):
    with pytest.raises(InputError, match=f"{cause}.*wrap it in a small function"):
        subjects.adapt(function)


@pytest.mark.parametrize(
    ("found", "eps"),
    [
        (lambda a, b, c, epsilon=1e-8: 0, 1e-8),
        (functools.partial(with_eps, eps=0), 0.0),
        (lambda a, b, c, eps=0.1: 0, 1e-6),
        (Swapped, 1e-8),
    ],
)
def test_a_small_default_epsilon_is_the_declared_one(found, eps):
    assert subjects.adapt(found).make().eps == eps


@pytest.mark.parametrize(
    ("kind", "keywords", "call"),
    [
        ("function", subjects.adapt(with_eps).keywords, "under_test(given, max_norm=max_norm, p=norm_type)"),
        ("clipper", subjects.adapt(Swapped).keywords, "clip(params=given, clip_norm=max_norm, order=norm_type, ctx="),
        ("function", ["max_norm", "pp_mesh"], "under_test(given, max_norm, norm_type, pp_mesh=pp_mesh)"),
        ("clipper", ["max_norm", "norm_type"], "clipper.clip(given, max_norm, norm_type, context)"),
    ],
)
def test_a_repro_script_binds_as_the_run_did(kind, keywords, call):
    run = Run(impls={"mine": ImplRecord(kind=kind, target="mine:clip", keywords=keywords)})
    assert call in repro.script(run, samples.result(status="fail"))


def write_files(folder, names, text="def clip(a, b, c): ..."):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def loaded_from(tmp_path, impl, then=""):
    """Loads it in a new process. As under the `clipcheck` command, the current folder is not on its path."""
    installed = [str(tmp_path / "site"), str(ROOT)]
    program = f"import sys; sys.path[:0] = {installed!r}; from clipcheck import subjects\n"
    program += f"print(subjects.declare(*subjects.resolve([{impl!r}])).file); {then}"
    done = subprocess.run([sys.executable, "-P", "-c", program], cwd=tmp_path, capture_output=True, text=True)
    return done.stdout.strip() + done.stderr


@pytest.mark.parametrize(
    ("impl", "files", "expected"),
    [
        ("pkg.mod:clip", "pkg/__init__.py pkg/mod.py site/pkg/__init__.py site/pkg/mod.py", "pkg/mod.py"),
        ("pkg.mod:clip", "pkg/mod.py site/pkg/__init__.py site/pkg/mod.py", "pkg/mod.py"),
        ("pkg.mod:clip", "pkg/mod.py site/pkg/mod.py", "pkg/mod.py"),
        ("pkg.mod:clip", "pkg/notes.txt site/pkg/__init__.py site/pkg/mod.py", "site/pkg/mod.py"),
        ("random:clip", "random.py", "random.py"),
    ],
)
def test_the_current_folder_comes_first(tmp_path, impl, files, expected):
    write_files(tmp_path, files)
    assert loaded_from(tmp_path, impl) == str(tmp_path / expected)


def test_a_file_imports_its_own_package_from_the_current_folder(tmp_path):
    write_files(tmp_path, "pkg/__init__.py site/pkg/__init__.py")
    write_files(tmp_path, "pkg/mod.py", "from pkg import clip")
    output = loaded_from(tmp_path, "pkg/mod.py:clip", "print(sys.modules['pkg'].__file__)")
    assert output.splitlines() == [str(tmp_path / "pkg/mod.py"), str(tmp_path / "pkg/__init__.py")]


def test_the_current_folder_does_not_shadow_later_imports_of_the_standard_library(tmp_path):
    write_files(tmp_path, "mine.py")
    write_files(tmp_path, "colorsys.py", "raise SystemExit('shadowed')")
    assert loaded_from(tmp_path, "mine:clip", "import colorsys") == str(tmp_path / "mine.py")


def test_a_local_package_that_python_cannot_prefer_is_refused(tmp_path):
    write_files(tmp_path, "importlib/__init__.py importlib/util.py")
    assert "but Python takes importlib from" in loaded_from(tmp_path, "importlib.util:clip")


def test_a_built_in_adapter_records_where_its_framework_is(lab):
    assert lab.host("torch").declaration.file.endswith("/torch/__init__.py")


def register(folder, package, line):
    write_files(folder, f"{package}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    write_files(folder, f"{package}-1.dist-info/entry_points.txt", f"[clipcheck.implementations]\n{line}\n")


@pytest.mark.parametrize("names", [["torch"], ["mine"], ["all"], []])
def test_a_name_with_two_meanings_is_refused_when_it_is_used(tmp_path, monkeypatch, capsys, names):
    register(tmp_path, "one", "torch = one:clip\nmine = one:clip\nshared = one:clip")
    register(tmp_path, "two", "mine = two:clip\nshared = one:clip")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"one:clip, registered by one.*--impl pkg\.module:name"):
        subjects.resolve(names)
    assert [subject.name for subject in subjects.resolve(["control", "shared"])] == ["control", "shared"]
    assert (cli.main(["list", "impls"]), capsys.readouterr().out.count("refused")) == (0, 2)


class Limited(Swapped):
    limits = {"partial": "they are summed first"}

    def unsupported(self, case):
        return "only L2" if case.norm_type != 2 else super().unsupported(case)


class OnlyDdp(clipcheck.Trainer):
    handles = frozenset({"ddp"})
    setup = step = weights = None


@pytest.mark.parametrize(
    ("name", "features", "layout", "p", "reason", "unlock"),
    [
        ("with_eps", "plain-shards experts", "ep", 2, "plain-tensor experts", "Write a Clipper"),
        ("with_eps", "tied pipeline", "pp", 2, "tied weights", "Write a Clipper"),
        ("with_eps", "pipeline", "pp", 2, "pipeline stages", "`pp_mesh`"),
        ("with_eps", "measure-only", "ddp", 2, "max_norm=None", "write a Clipper with `measures = True`"),
        ("Limited", "measure-only", "ddp", 2, "max_norm=None", "set `measures = True`"),
        ("Limited", "foreach", "ddp", 2, "calls that pass foreach", "`foreach`"),
        ("Limited", "partial", "ddp", 2, "a Partial gradient: they are summed first", 'remove "partial"'),
        ("Limited", "", "ddp", 1, "only L2", "`unsupported`"),
        ("OnlyDdp", "", "tp", 2, "layouts with tp", 'add "tp" to `handles`'),
        ("OnlyDdp", "loss-scale", "ddp", 2, "steps with loss-scale", 'add "loss-scale" to `handles`'),
    ],
)
def test_a_withheld_case_says_its_kind_and_what_would_unlock_it(name, features, layout, p, reason, unlock):
    usual = {"dtypes": frozenset({"fp32"}), "device": "cpu", "backend": "gloo"}
    case = clipcheck.Case(layout={layout: 2}, norm_type=p, features=frozenset(features.split()), **usual)
    withheld = subjects.why_unsupported(subjects.Subject(name, f"{__name__}:{name}"), case)
    assert withheld.reason.startswith(reason) and unlock in withheld.unlock
