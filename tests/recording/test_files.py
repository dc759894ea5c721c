"""The files and options of `record`, `compare` and `parity`, and the views of their results."""

import itertools
import json
import runpy
import shlex
import shutil
import subprocess
import sys

import jsonschema
import pytest

from clipcheck import cli
from clipcheck.capture.positions import Declared, plain_piece
from clipcheck.commands.options import declarations_of
from clipcheck.core.errors import InputError
from clipcheck.core.recording_format import Launch, Settings
from clipcheck.recording import folders
from clipcheck.recording.declarations import read_declarations
from clipcheck.recording.reading import read_recording
from tests.conftest import ROOT, read_lines
from tests.made_up_jobs import Job, compare
from tests.project.test_action import as_variables
from tests.recording.test_verdicts import ON_DDP, ON_FSDP, ON_FSDP_TP, NeverSummed, Summed


def refusal(capsys, *arguments):
    assert cli.main(list(map(str, arguments))) == 4
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("record --out run", "give the job's command after `--`"),
        ("record --out run -- no-such-command", "there is no command 'no-such-command'"),
        ("record --out run --steps 0 -- true", "not a whole number from 1 up"),
        ("record --out run --timeout nan -- true", "not a number of seconds"),
        ("record --out run --clip clip -- true", "should be pkg.mod:function"),
        ("record --out run --clip gone.py:clip -- true", "there is no file gone.py"),
        ("record --out run --start-from run -- true", "is about to be replaced"),
        ("record --out run --start-from gone -- true", "gone is not a folder"),
        ("record --out other --start-from run -- true", "Record that job again with --keep-weights"),
        (f"record --out run --clip {ROOT}/tests/jobs/small.py:norm_off -- true", "Did you mean 'norm_of'?"),
        ("record --out run --clip a:clip --clip b:clip -- true", "--clip is given twice"),
        ("record --out run --known gone.toml -- true", "cannot read gone.toml"),
        ("record --out run/launch-made-up/launch.json -- true", "cannot write"),
        ("compare run .", "holds no recording"),
        ("compare run ./run", "is given twice"),
        ("parity --run one=true", "give --run at least twice"),
        ("parity --run one=true --run One=true", "is given twice"),
        ("parity --run one=true --run ../two=true", "give a name of letters"),
        ("parity --run one=true --run true", "then = and the command"),
        ("parity --run one=true --run two=true --declare twoo=x.toml", "Did you mean 'two'?"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    Job(steps=1).write(tmp_path / "run")
    assert words in refusal(capsys, *arguments.split())
    assert read_recording(tmp_path / "run").steps == [1]


RECORD, PARITY = "record --out out -- touch ran", "parity --run 'a=touch ran' --run b=true --report-dir out"
COMPARE, RUN, MERGE = "compare job --report-dir out", "run -n0 --report-dir out", "report job --out out"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *itertools.product([RECORD, PARITY, COMPARE, RUN, MERGE], ["results.jsonl", "report.md", "report.html"]),
        *itertools.product([RECORD], ["initial-weights/model.pt", "nudged-run/x", "launch-1/launch.json"]),
        (RECORD, "alignment.json"),
        (PARITY, "recordings/b/reference-run/notes.txt"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_before_the_job_starts(tmp_path, monkeypatch, capsys, command, name):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["compare", str(Job(steps=1).write(tmp_path / "job")), "--report-dir=job"]) == 0
    mine = tmp_path / "out" / name
    mine.parent.mkdir(parents=True)
    mine.write_text('{"mine": 1}')
    assert "clipcheck did not write it" in refusal(capsys, *shlex.split(command))
    assert (mine.read_text(), (tmp_path / "ran").exists()) == ('{"mine": 1}', False)


def test_a_file_that_the_job_makes_in_the_folder_is_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["record", "--out=.", "--", "sh", "-c", "echo mine > results.jsonl"]) == 5
    assert ((tmp_path / "results.jsonl").read_text(), "wrote run-2" in capsys.readouterr().out) == ("mine\n", True)


def test_no_secret_is_stored_or_shown(tmp_path, capsys):
    command = "HF_TOKEN=first-s3cret sh -c 'echo using $HF_TOKEN; exit 1' --hub_token second-s3cret"
    assert cli.main(["parity", f"--run=a={command}", "--run=b=true", f"--report-dir={tmp_path}"]) == 2
    shown = "".join(capsys.readouterr())
    stored = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert "using REDACTED" in shown and not any("s3cret" in text for text in [shown, *stored])


def test_every_declare_applies(tmp_path):
    texts = {"mesh": "[mesh]\ntp = 2", "other": "[mesh]\npp = 2", "names": "[[rename]]\npattern = 'x'\nto = ''"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    declared = declarations_of([f"{tmp_path}/mesh", f"b={tmp_path}/names", f"{tmp_path}/names"], ["a", "b"])
    assert [(each.mesh, len(each.rename)) for each in declared.values()] == [({"tp": 2}, 1), ({"tp": 2}, 2)]
    with pytest.raises(InputError, match="has another"):
        declarations_of([f"{tmp_path}/mesh", f"{tmp_path}/other"], ["a"])


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = {
    "Upgrade clipcheck": lambda launch: replace(launch / "launch.json", '"format":1', '"format":2'),
    "launch.json is damaged": lambda launch: (launch / "launch.json").write_text("[]"),
    "jsonl is damaged: line 2": lambda launch: replace(launch / "rank-1-made-up.jsonl", '{"axes"', "{axes"),
    "it is too short": lambda launch: (launch / "rank-1-made-up.bin").write_bytes(b"1234"),
    "No such file": lambda launch: (launch / "rank-1-made-up.bin").unlink(),
    "a piece that does not exist": lambda launch: (launch / "rank-1-made-up.bin").write_bytes(b"\x7f" * 10**6),
    "names a piece that does not exist": lambda launch: replace(
        launch / "rank-1-made-up.jsonl", '"pieces":[0,', '"pieces":[99,'
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_recording_is_refused(tmp_path, capsys, words):
    DAMAGE[words](Job(**ON_DDP).write(tmp_path) / "launch-made-up")
    assert words in refusal(capsys, "compare", tmp_path, "--report-dir", tmp_path)


def test_a_recording_that_is_cut_off_anywhere_opens(tmp_path):
    launch = Job(**ON_DDP, steps=2).write(tmp_path) / "launch-made-up"
    (launch / "ending.json").unlink()
    whole, codes = (launch / "rank-1-made-up.jsonl").read_bytes(), set()
    for size in range(0, len(whole), len(whole) // 12):
        (launch / "rank-1-made-up.jsonl").write_bytes(whole[: min(size, len(whole) - 2)])
        codes.add(cli.main(["compare", str(tmp_path), f"--report-dir={tmp_path}"]))
    assert codes == {5}


def test_a_new_launch_replaces_those_that_have_ended_and_keeps_the_running(tmp_path):
    Job(steps=1).write(tmp_path)
    (tmp_path / "notes.txt").touch()
    here, there = (Launch(1, "", (), "", host, "", Settings()) for host in (folders.socket.gethostname(), "elsewhere"))
    with folders.new_launch(tmp_path, here) as first, folders.new_launch(tmp_path, there) as second:
        assert set(folders.launches(tmp_path)) == {first, second}
    with folders.new_launch(tmp_path, here) as third:
        assert set(folders.launches(tmp_path)) == {second, third}
    assert (tmp_path / "notes.txt").exists()


def test_folders_of_one_name_are_told_apart(tmp_path):
    paths = [str(Job(steps=1).write(tmp_path / parent / "run")) for parent in "ab"]
    assert cli.main(["compare", *paths, f"--report-dir={tmp_path}"]) == 0
    assert [line["id"] for line in read_lines(tmp_path)[1:-1]] == ["recorded/a/run", "recorded/b/run"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "declares nothing"),
        ("[mesh\n", "not valid TOML"),
        ("[mesh]\ntp = 0", "at least 1"),
        ('[mesh]\ntp = "2"', "Expected `int`"),
        ('[[shards]]\nnames = "*"', "Did you mean 'shard'?"),
        ('[[shard]]\nnames = "*"\ndim = 0', "missing required field `axis`"),
        ('[[rename]]\npattern = "("\nto = ""', "regular expression"),
        ("[[rename]]\npattern = 'a'\nto = '\\2'", "regular expression"),
    ],
)
def test_a_bad_declaration_is_refused(tmp_path, text, words):
    (tmp_path / "layout.toml").write_text(text)
    with pytest.raises(InputError) as raised:
        read_declarations(tmp_path / "layout.toml")
    assert words in str(raised.value)


def test_the_documented_declarations_place_and_rename(tmp_path):
    (tmp_path / "layout.toml").write_text((ROOT / "docs/check.md").read_text().split("```toml")[1].split("```")[0])
    declared = Declared(read_declarations(tmp_path / "layout.toml"), {}, world_size=4)
    piece = declared.place(plain_piece(declared.name("model.blocks.0.up.weight"), (3, 5), "fp32"))
    assert (piece.name, piece.shape, piece.runs) == ("blocks.0.up.weight", (6, 5), (((0, 3),), ((0, 5),)))
    assert declared.notes == []


def test_compare_needs_no_torch(tmp_path):
    paths = [job.write(tmp_path / name) for name, job in {"one": Job(), "wrong": NeverSummed(**ON_FSDP_TP)}.items()]
    script = "import sys; sys.modules['torch'] = None; from clipcheck.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "compare", *paths], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, "never summed over `tp`" in done.stdout) == (1, "", True)


def test_the_results_follow_the_schema_and_every_view_has_the_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # on a narrow terminal, four jobs' sentences leave no rows for the table
    compare(tmp_path, Job(), Job(**ON_FSDP), Job(**ON_FSDP, seed=1), NeverSummed(**ON_FSDP_TP))
    schema = json.loads((ROOT / "reports/results.schema.json").read_text())
    for line in read_lines(tmp_path / "report"):
        jsonschema.validate(line, schema)
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("layers.1.norm.weight"))
    assert row.split(maxsplit=2)[1:] == ["bitwise", "copies differ by 0.79 WRONG"]
    markdown = (tmp_path / "report/report.md").read_text()
    assert "|  | job0 | job1 | job2 | job3 |" in markdown
    assert "| verdict | pass | pass | **no verdict** | **FAIL** |" in markdown


def test_known_covers_a_fault_and_no_other(tmp_path, capsys):
    compare(tmp_path / "first", Job(), NeverSummed(**ON_FSDP_TP, steps=1))
    capsys.readouterr()
    assert cli.main(["known", str(tmp_path / "first/report")]) == 0
    (tmp_path / "known.toml").write_text(capsys.readouterr().out)
    options = [f"--known={tmp_path / 'known.toml'}"]
    code, result = compare(tmp_path / "same", Job(), NeverSummed(**ON_FSDP_TP, steps=1), options=options)
    assert (code, result["known"]) == (0, True)
    both = type("Job", (NeverSummed, Summed), {})(**ON_FSDP_TP)
    assert compare(tmp_path / "worse", Job(), both, options=options)[0] == 1


@pytest.mark.parametrize(("job", "code"), [(Job(**ON_FSDP), 0), (Summed(**ON_FSDP), 1), (Job(**ON_FSDP, seed=1), 1)])
def test_diff_sees_a_job_that_breaks_or_is_no_longer_comparable(tmp_path, job, code):
    compare(tmp_path / "old", Job(), Job(**ON_FSDP))
    compare(tmp_path / "new", Job(), job)
    assert cli.main(["diff", str(tmp_path / "old/report"), str(tmp_path / "new/report")]) == code


def test_repro_says_that_it_has_no_script_for_a_job(tmp_path, capsys):
    compare(tmp_path, Job(), Summed(**ON_FSDP))
    assert "recorded" in refusal(capsys, "repro", tmp_path / "report", "recorded/job1")


def test_the_action_compares_jobs(tmp_path, monkeypatch):
    """Each command copies a made-up rank's files into its launch."""
    made = {"one": Job(), "wrong": Summed(**ON_FSDP)}
    lines = [
        f'{name}=cp {job.write(tmp_path / name)}/*/rank-* "$PYTHON_CLIPCHECK_RECORDING"; env > seen'
        for name, job in made.items()
    ]
    monkeypatch.chdir(tmp_path)
    inputs = {"IMPL": "", "PARITY": "\n".join(lines), "KNOWN": "", "ARGS": "", "GITHUB_STEP_SUMMARY": "summary.md"}
    for name, value in as_variables(inputs).items():
        monkeypatch.setenv(name, value)
    assert runpy.run_path(str(ROOT / ".github/actions/clipcheck/run.py"))["main"]() == 1
    assert "CLIPCHECK_INPUT" not in (tmp_path / "seen").read_text() and "PARITY" not in (tmp_path / "seen").read_text()
    assert "3 is the size of `fsdp`" in (tmp_path / "summary.md").read_text()


def test_recordings_of_format_1_still_open_and_match_new_summaries(tmp_path):
    kept = shutil.copytree(ROOT / "tests/formats/recording-1", tmp_path / "kept")
    assert cli.main(["compare", str(kept / "one"), str(kept / "two"), f"--report-dir={tmp_path}"]) == 1
    assert [cause["kind"] for cause in read_lines(tmp_path)[2]["causes"]] == ["over-counted"]
    new = Job(**ON_FSDP, steps=1).write(tmp_path / "new")
    assert cli.main(["compare", str(kept / "made-up"), str(new), "--bitwise", f"--report-dir={tmp_path}"]) == 0
